"""What GRPO, RLOO and PPO have in common, from checking their settings to loading the policy."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from torch import nn
from transformers import PreTrainedModel
from trl import GRPOConfig

from exp.algos.base import SamplingAlgorithm, with_eval_sampling, with_work
from exp.config.measures import check_best_step
from exp.config.open_settings import AUTO
from exp.config.scale import FULL_COMPLETION_LENGTH, QUICK_COMPLETION_LENGTH, BatchPlan, Sizes, is_small, plan_batch
from exp.config.schema import SAMPLING_FIELDS, RunConfig
from exp.config.trainer import checked_trainer
from exp.data.splits import HoldOut
from exp.errors import UserError
from exp.job import Job, Trial
from exp.models.policy import disable_dropout
from exp.rewards.combined import check_group_size
from exp.tasks.part import Line
from exp.tasks.task import Task
from exp.training.arguments import training_arguments, try_arguments
from exp.training.estimates.facts import Facts
from exp.training.estimates.memory import TrainingSetup, estimate
from exp.training.estimates.needs import Needs
from exp.training.estimates.plan import (
    RunLength,
    describe_sampling_run,
    describe_training_sampler,
    warn_of_many_epochs,
)
from exp.training.estimates.sizes import with_sampled_steps
from exp.training.estimates.trials import check_same_data, show_sample, try_trainer
from exp.training.estimates.work import Tally, evaluations_in
from exp.training.experience.dynamic_sampling import DynamicSampling
from exp.training.experience.lag import describe_lag, with_lag_defaults
from exp.training.experience.vllm.settings import check_vllm, plan_vllm, within_context
from exp.training.loop import train
from exp.training.objective import UserObjective
from exp.training.online_stage import OnlineStage
from exp.training.preparation import balancing_coefficient, describe_trainable, describe_weights, load_trainable
from exp.training.step import OnPolicyTrainer


class OnPolicyAlgorithm(SamplingAlgorithm):
    """One that learns from its own samples.

    Args:
        lag: Sample this many batches ahead, so that slow rewards or `hardware.samplers` work while the policy trains.
            Batch `n + lag` is sampled by the weights from before update `n`, whatever the timing, so the run still
            resumes exactly. Choose about the time of a slow reward divided by that of a step, and no more, since staler
            samples teach less. They are corrected by importance weights (see `trainer.vllm_importance_sampling_mode`),
            and a token whose ratio has left the clip range gets no gradient.
        dynamic_sampling: A group whose rewards are all equal has advantages of 0, and teaches nothing. The next keys
            spend fewer samples on such groups (Yu et al., 2025). They need `trainer.num_generations` of 2 or more.
        loss: Your own loss, as `module.function`. It gets a batch with `log_probs`, `old_log_probs`, `ref_log_probs`,
            `entropy`, `advantages` and `mask`, each `[replies, tokens]`, and returns each token's loss. That may depend
            on the token's own reply only. It replaces the policy loss, and under GRPO the KL term too.
        loss_kwargs: Keyword arguments for `loss`. A class gets them once, and its instance is called.
    """

    argument_class: ClassVar[type[GRPOConfig]]
    quick_sizes = Sizes(
        learning_rates=(5e-4, 1e-6),
        trainer={
            "max_steps": 15,
            "max_completion_length": QUICK_COMPLETION_LENGTH,
            "gradient_accumulation_steps": 2,
            "save_steps": 10,
        },
    )
    full_sizes: Sizes = Sizes(
        learning_rates=(1e-5, 1e-6),
        batch=512,
        eval_every=50,
        trainer={
            "max_steps": 500,
            "max_completion_length": FULL_COMPLETION_LENGTH,
            "warmup_steps": 10,
            "save_steps": 0,
        },
    )
    objective = UserObjective()
    lag = 0
    dynamic_sampling = DynamicSampling()
    takes_parts = True
    takes_samplers = True

    @abstractmethod
    def complete_trainer(self, trainer: dict[str, Any], config: RunConfig) -> dict[str, Any]:
        """Refuse settings that can't work together, and fill in the algorithm's own defaults."""

    @abstractmethod
    def build_trainer(self, job: Job) -> OnPolicyTrainer:
        """Load the parts, and say the plan."""

    def complete(self, config: RunConfig) -> RunConfig:
        trainer = with_lag_defaults(checked_trainer(config.trainer, self.argument_class), config)
        trainer = self.complete_trainer(trainer, config)
        batch = plan_batch(trainer, config.hardware.world_size)
        self.objective.check(batch.prompts, batch.group_size)
        self.dynamic_sampling.check(config, batch)
        if config.reward and not any(reward.weight for reward in config.reward.values()):
            raise UserError("Every reward has weight 0, so there is nothing to learn. Set a reward.NAME.weight.")
        check_group_size(config.reward, batch.group_size)
        _check_environment(trainer, config)
        _check_samplers(trainer, config)
        check_vllm(trainer, config)
        if not is_small(config) and trainer.get("use_vllm"):  # a product of a thousand ratios strays far from 1
            trainer.setdefault("vllm_importance_sampling_mode", "token_truncate")
        if trainer.get("max_steps") == 0:
            raise UserError("trainer.max_steps=0 trains nothing. To evaluate only, use algo=eval.")
        check_best_step(config := config.model_copy(update={"trainer": trainer}))
        return with_eval_sampling(config)

    def with_fitted_sizes(self, config: RunConfig, facts: Facts) -> RunConfig:
        config = super().with_fitted_sizes(config, facts)
        return with_sampled_steps(config, facts, self.quick_sizes, self.full_sizes) if config.scale == AUTO else config

    def run(self, job: Job) -> None:
        trainer = self.build_trainer(job)
        if self.dynamic_sampling.is_on:
            trainer.source.sample_dynamically(self.dynamic_sampling)
        train(OnlineStage(trainer), self.name.upper())

    def rehearse(self, job: Job, trial: Trial) -> Needs:
        arguments = try_arguments(self.argument_class, job.config)
        batch = plan_batch(job.config.trainer, job.config.hardware.world_size)
        task = self.load_task(job, fewest_training_prompts=batch.prompts)
        check_same_data(job.config, task.splits)
        policy = self.load_policy(task)
        has_reference = arguments.beta != 0 or self.objective.reads_reference
        critic, balances = (
            self.critic_trunk(policy, task),
            bool(balancing_coefficient(policy, arguments.router_aux_loss_coef)),
        )
        teacher = self.frozen_teacher(task)
        training = TrainingSetup(batch, has_reference and not job.config.model.lora, critic, balances, teacher)
        show_sample(task, trial)
        needs = estimate(task, policy, training)
        try_trainer(job, self.argument_class, lambda arguments: OnPolicyTrainer(policy, arguments, task))
        return with_work(needs, task, policy, lambda tally: self._count(tally, task, training, has_reference))

    def passes_over_a_batch(self, config: RunConfig, batch: BatchPlan) -> tuple[int, int]:
        """How often the policy scores a sampled batch without learning, and how often it learns from it."""
        iterations = self.setting(config, "num_iterations")
        return int(batch.per_step % (batch.per_generation * iterations) > 0), iterations

    def _count(self, tally: Tally, task: Task, training: TrainingSetup, has_reference: bool) -> None:
        config, batch, prompts = task.job.config, training.batch, len(task.splits.train)
        steps = RunLength.on_policy(config.trainer, batch, prompts).steps
        batches = steps * batch.per_step / batch.per_generation / self.setting(config, "num_iterations")
        sampled = batches * (1 + tally.end * self.dynamic_sampling.rounds)
        scorings, updates = self.passes_over_a_batch(config, batch)
        trained = [tally.policy, *map(tally.size_of, filter(None, [training.critic]))]
        sweeps = [(model, scorings + updates * model.sweeps) for model in trained] + [(tally.policy, has_reference)]
        sweeps += [(tally.size_of(training.teacher), updates)] if training.teacher else []
        for part in task.training_parts.values():
            share = task.training.passes_per_epoch(part) * len(part.splits.train) / prompts
            limit = part.settings.training_limit or part.settings.reply_limit
            replies = tally.replies(part, batch.prompts, batch.group_size, limit)
            tally.sample("sampling", part, replies, share * sampled)
            tally.reward("rewards", part, replies, share * sampled)
            for model, times in sweeps:
                tally.add("updating", replies.scoring(model, task.sampler.speed.token_budget), share * batches * times)
        tally.evaluate(task, evaluations_in(config, steps))

    def least_memory(self, job: Job, facts: Facts) -> float:
        """Without the cache, which takes what is left. It makes no trainer's arguments, which would join the ranks."""
        config, task = job.config, self.load_task(job)
        policy, batch = self.load_policy(task), plan_batch(config.trainer, config.hardware.world_size)
        penalty = "kl_coef" if hasattr(self.argument_class, "kl_coef") else "beta"
        has_penalty = config.trainer.get(penalty, getattr(self.argument_class, penalty)) != 0
        has_reference = (has_penalty or self.objective.reads_reference) and not config.model.lora
        balances = bool(balancing_coefficient(policy, config.trainer.get("router_aux_loss_coef")))
        others = self.critic_trunk(policy, task), balances, self.frozen_teacher(task)
        needs = estimate(task, policy, TrainingSetup(batch, has_reference, *others))
        return replace(needs, sampling=needs.sampling | {"cache": 0}, sampler={}).peak

    def critic_trunk(self, policy: PreTrainedModel, task: Task) -> nn.Module | None:
        """For a rehearsal: the part of a critic that is a model of its own."""
        return None

    def frozen_teacher(self, task: Task) -> PreTrainedModel | None:
        """The model that `algo=distill` learns from."""
        return None

    def load_task(self, job: Job, fewest_training_prompts: int = 0, hold_out: HoldOut = True) -> Task:
        task = super().load_task(job, fewest_training_prompts, hold_out)
        self.dynamic_sampling.check_task(task)
        return within_context(task) if job.config.trainer.get("use_vllm") else task

    def prepare(self, job: Job) -> tuple[Task, Any]:
        """The task and the trainer's arguments. Under ZeRO-3, only models that load after this load in shards."""
        batch = plan_batch(job.config.trainer, job.config.hardware.world_size)
        task = self.load_task(job, fewest_training_prompts=batch.prompts)
        weights = [reward.factor for reward in task.rewards.each]
        return task, training_arguments(self.argument_class, job, task.policy.precision, reward_weights=weights)

    def setting(self, config: RunConfig, name: str) -> Any:
        """A field of `trainer`, or its default."""
        return config.trainer.get(name, getattr(self.argument_class, name))

    def describe_objective(self, config: RunConfig) -> list[tuple[str, str]]:
        return self.objective.describe()

    def load_policy(self, task: Task) -> PreTrainedModel:
        job, config = task.job, task.job.config
        model = load_trainable(job, task.policy)
        job.say(task.plan(model, describe_weights(task.policy, model), describe_trainable(task.policy, model)))
        job.say(self._describe_sizes(task))
        job.say(self.describe_objective(config))
        job.say(plan_vllm(task, model, self.argument_class))
        if disable_dropout(model):
            job.note("dropout is off: on-policy training needs the same probabilities from every forward pass")
        return model

    def _describe_sizes(self, task: Task) -> list[Line]:
        trainer = task.job.config.trainer
        batch = plan_batch(trainer, task.job.config.hardware.world_size)
        length = RunLength.on_policy(trainer, batch, len(task.splits.train))
        sampling = replace(
            task.eval_sampling, **{name: self.setting(task.job.config, name) for name in SAMPLING_FIELDS}
        )
        return [
            ("batch", batch.describe()),
            ("length", length.describe()),
            *self.dynamic_sampling.describe(task, batch, length.epochs),
            *describe_lag(task),
            *describe_sampling_run(task, describe_training_sampler(task), sampling, length.steps),
            *warn_of_many_epochs(task, length),
        ]


def _check_environment(trainer: dict[str, Any], config: RunConfig) -> None:
    name = "use_transformers_continuous_batching"
    if trainer.get(name) and config.env and (config.env.max_turns > 1 or config.env.max_episodes):
        raise UserError(f"trainer.{name}=True needs env.max_turns=1 and env.max_episodes=null. Remove it.")


def _check_samplers(trainer: dict[str, Any], config: RunConfig) -> None:
    conflicts = {
        "use_transformers_continuous_batching": (False, "they run our sampler or vLLM"),
        "vllm_mode": ("colocate", "they take the server's place"),
        "vllm_tensor_parallel_size": (1, "each has the whole model"),
        "vllm_enable_sleep_mode": (False, "vLLM has their memory to itself"),
    }
    for name, (usual, reason) in conflicts.items() if config.hardware.samplers else ():
        if trainer.get(name, usual) != usual:
            raise UserError(
                f"trainer.{name}={trainer[name]} can't be used with hardware.samplers: {reason}. Remove it."
            )
