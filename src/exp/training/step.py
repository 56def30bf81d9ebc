"""One step of GRPO, RLOO or PPO: take a scored batch, find the advantages, update.

An algorithm fills in `add_advantages`, `add_weights` and `reply_losses`. transformers' Trainer then clips the gradients
and steps the optimizer. `experience/source.py` makes the batches, and `passes.py` runs the model.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import torch
import trl
from accelerate.utils import gather_object, set_seed
from accelerate.utils.memory import clear_device_cache
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, TrainerCallback, TrainerState
from trl import GRPOConfig, SyncRefModelCallback

from exp.errors import UserError
from exp.models.policy import disable_dropout
from exp.models.sharding import prepare_frozen
from exp.objectives.losses import bounded, is_clipped, sampler_ratio
from exp.rollout.packing import Tokens
from exp.rollout.self_check import check_fused_head, check_packed_scores
from exp.rollout.settings import derive_seed
from exp.runs.record import Branch
from exp.tasks.task import Task
from exp.training.batch import Batch, ScoredBatch, own_share
from exp.training.experience.engines import load_engine, training_sampling
from exp.training.experience.lag import SAMPLING_SETTINGS
from exp.training.experience.monitor import Metrics
from exp.training.experience.source import BatchSource
from exp.training.experience.step_times import StepTimes
from exp.training.objective import UserObjective, check_is_sum_over_replies
from exp.training.passes import Passes, ScoredRows
from exp.training.preparation import add_scoring_head, balancing_coefficient, prepare_policy
from exp.training.resumable import Resumable

_SOURCES_WORK = {
    *("collect", "add_rewards", "epoch_order", "own_prompts", "add_mean_length", "take_samples"),
    *("next_batch", "draw_prompts", "roll_out", "sample", "score"),
}
_DEALING = -3  # keeps these seeds apart from those of the samples


class OnPolicyTrainer(Resumable):
    source_class = BatchSource

    def __init__(
        self, model: PreTrainedModel, args: GRPOConfig, task: Task, objective: UserObjective | None = None
    ) -> None:
        self.check_overrides()
        self.task, self.objective = task, objective or UserObjective()
        self.sampling = training_sampling(args, task.eval_sampling)
        self.balancing_coef = balancing_coefficient(model, args.router_aux_loss_coef)
        prepare_policy(model, args, task.policy.tokenizer, self.sampling)
        super().__init__(model, args, train_dataset=task.splits.train, processing_class=task.policy.tokenizer)
        add_scoring_head(model, args, ("log_probs", "entropy"))
        self.has_reference = args.beta != 0 or self.objective.reads_reference
        self.ref_model = self._load_reference() if self.has_reference and not isinstance(model, PeftModel) else None
        self.engine = load_engine(task, self.model, args, self.sampling, self.accelerator)
        set_seed(args.seed, device_specific=True)  # afterwards, since vLLM seeds the process too
        self.passes = Passes.for_training(self.accelerator, task.sampler.speed.token_budget, args, model)
        self.metrics = Metrics(self.accelerator)
        self.source = self.source_class(task, args, self.engine, self.metrics)
        self.monitor, self.bounds = self.source.monitor, self.source.bounds
        self.add_callback(_AroundSteps(self))
        self.micro_batches: list[Batch] = []  # of the latest sampled batch
        self.micro_steps = 0

    # The step

    def step(self) -> Tensor:
        """Accumulate the gradients of one optimizer step, and return its loss.

        By default its micro-batches all come from one sampled batch. With `steps_per_generation` or `num_iterations`
        a step may sample several times, or use an earlier step's batch.
        """
        taken = []
        for _ in range(self.current_gradient_accumulation_steps):
            if self.micro_steps % self.batch_uses == 0:
                self.source.batches_left = self.batches_left
                batch = self.source.next_batch(self.state)
                self.micro_batches = self.split(self.add_advantages(self.add_log_probs(batch)))
            taken.append(self.micro_batches[self.micro_steps % len(self.micro_batches)])
            self.micro_steps += 1
        return self.update(Batch.join(taken))

    def add_log_probs(self, batch: Batch) -> Batch:
        if self.needs_old_log_probs:
            batch = replace(batch, old_log_probs=batch.column(self.passes.score(self.model, batch.rows)))
        if self.has_reference:
            with self.reference() as model:
                batch = replace(batch, ref_log_probs=batch.column(self.passes.score(model, batch.rows)))
        return batch

    def add_advantages(self, batch: Batch) -> Batch:
        raise NotImplementedError

    def split(self, batch: Batch) -> list[Batch]:
        """Deal the replies into micro-batches at random. Those of the same steps are sorted by length, to pad less."""
        args, generator = self.args, None
        if self.source.lag:  # other threads may meanwhile run the user's code, which shares the global generator
            generator = torch.Generator().manual_seed(
                derive_seed(args.seed, _DEALING, args.process_index, self.micro_steps)
            )
        order = torch.randperm(len(batch), generator=generator).tolist()
        size, count = args.per_device_train_batch_size, args.steps_per_generation

        def steps_and_length(place: int) -> tuple[int, int]:
            uses = range(self.micro_steps + place // size, self.micro_steps + self.batch_uses, count)
            steps = sum(use // args.gradient_accumulation_steps for use in uses)
            return steps, len(batch.rows[order[place]].completion_ids)

        ordered = [order[place] for place in sorted(range(len(batch)), key=steps_and_length)]
        return [batch.select(ordered[start : start + size]) for start in range(0, len(batch), size)]

    def update(self, batch: Batch) -> Tensor:
        """The step's loss is a sum over replies, so the passes may take them in any grouping."""
        batch = self.add_weights(batch)
        in_passes = torch.zeros_like(batch.weights)

        def loss_of(scores: ScoredRows) -> Tensor:
            losses = self.reply_losses(batch.scored(scores))
            in_passes[list(scores)] = losses.detach()
            return losses.sum()

        idle = self.replies_without_gradient(batch)
        scores = self.passes.score(self.model_wrapped, batch.rows, idle) if self.passes.packs else {}
        scores |= self.backward(batch.rows, sorted(set(range(len(batch))) - set(idle)), loss_of)
        scored = batch.scored({reply: scores.get(reply, self.passes.no_scores) for reply in range(len(batch))})
        losses = self.reply_losses(scored)
        if self.objective.loss or not self.is_built_in():
            check_is_sum_over_replies(in_passes, losses, str(self.objective.loss or type(self).__name__))
        self.record_update(scored)
        return losses.sum()

    def add_weights(self, batch: Batch) -> Batch:
        """Say how the tokens' losses are averaged. That may depend on all replies, which no pass has at once."""
        raise NotImplementedError

    def reply_losses(self, batch: ScoredBatch) -> Tensor:
        """Each reply's part of the step's loss: [replies]."""
        raise NotImplementedError

    def replies_without_gradient(self, batch: Batch) -> list[int]:
        """Those that provably need no backward pass. They are still scored, for the metrics."""
        return []

    def record_update(self, batch: ScoredBatch) -> None:
        self.monitor.observe_sampler_gap(batch)

    # What the stages share

    @classmethod
    def is_built_in(cls) -> bool:
        """False for a user's subclass, about whose loss nothing may be assumed."""
        return cls.__module__.startswith("exp.")

    @property
    def batch_uses(self) -> int:
        """How many micro-batches are taken from one sampled batch."""
        return int(self.args.steps_per_generation * self.args.num_iterations)

    @property
    def batches_left(self) -> int:
        """How many more the run takes, from between two of them."""
        return math.ceil((self._micro_steps_at(self.state.max_steps) - self.micro_steps) / self.batch_uses)

    def _micro_steps_at(self, step: int) -> int:
        """By Trainer's own count, in which an epoch's last step may be short."""
        per_epoch, per_step = self.source.batches_per_epoch * self.batch_uses, self.args.gradient_accumulation_steps
        epoch, steps = divmod(step, math.ceil(per_epoch / per_step))
        return int(epoch * per_epoch + steps * per_step)

    @property
    def compared_replies(self) -> int:
        """How many replies must differ in reward for any of them to teach something."""
        return int(self.args.num_generations)

    @property
    def learns_from_rewards_alone(self) -> bool:
        return self.is_built_in() and not (self.objective.advantage or self.objective.loss)

    @property
    def needs_old_log_probs(self) -> bool:
        """Whether the policy will have changed before the batch is used up. If not, the update gives them."""
        return bool(self.args.gradient_accumulation_steps % self.batch_uses)

    @property
    def corrects_sampler(self) -> bool:
        return bool((self.args.use_vllm or self.source.lag) and self.args.vllm_importance_sampling_correction)

    def sampler_ratios(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The importance weights of what vLLM or earlier weights drew: as they are, and within their bounds."""
        args, (level, action) = self.args, self.args.vllm_importance_sampling_mode.split("_")
        assert batch.old_log_probs is not None
        ratio = sampler_ratio(batch.old_log_probs, batch.sampler_log_probs, batch.mask, per_reply=level == "sequence")
        bounds = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
        return ratio, bounded(ratio, *bounds, truncate=action == "truncate")

    @property
    def stale_clip_range(self) -> tuple[float, float] | None:
        """How far below and above the sampler's probability a stale token's may be pushed. None is any way."""
        return None

    def sampler_weights(self, batch: Batch) -> Tensor:
        """The factor on each token's policy loss."""
        weights = self.sampler_ratios(batch)[1]
        return weights * ~self.clipped_as_stale(batch) if self.source.lag else weights

    def clipped_as_stale(self, batch: Batch) -> Tensor:
        """The loss's own clip counts from this batch's first step, and this from the weights that sampled."""
        assert batch.old_log_probs is not None
        ratio = sampler_ratio(batch.old_log_probs, batch.sampler_log_probs, batch.mask, per_reply=False)
        return is_clipped(ratio, batch.advantages, *self.stale_clip_range or (math.inf, math.inf))

    def record_sampler_ratios(self, batch: Batch) -> None:
        if self.corrects_sampler:
            self.monitor.observe_sampler_ratios(*self.sampler_ratios(batch), batch.mask)
        if self.corrects_sampler and self.source.lag:
            share = self.metrics.token_means(self.clipped_as_stale(batch), batch.mask, len(batch))
            self.record(**{"clip_ratio/stale_mean": share})

    @contextmanager
    def reference(self) -> Iterator[nn.Module]:
        if self.ref_model is not None:
            yield self.ref_model
            return
        with self.model.disable_adapter():  # which starts at zero
            yield self.model

    def backward(
        self, rows: Sequence[Tokens], chosen: Sequence[int], loss_of: Callable[[ScoredRows], Tensor]
    ) -> ScoredRows:
        updates_at_once = "lomo" in self.args.optim.value
        options = {"learning_rate": self.lr_scheduler.get_last_lr()[0]} if updates_at_once else {}
        passes = replace(self.passes, balances_experts=bool(self.balancing_coef))
        return passes.backward(self.model_wrapped, rows, chosen, loss_of, **options)

    def own_share(self, of_all_ranks: Tensor) -> Tensor:
        return own_share(of_all_ranks.flatten(), self.accelerator)

    def record(self, **metrics: float | Tensor) -> None:
        """Log these. Several values of one name between two logs are averaged."""
        self.metrics.record(**metrics)

    # What transformers' Trainer calls

    def get_train_dataloader(self) -> DataLoader[Any]:
        """It only counts an epoch's micro-batches.

        Trainer reads a step's batches before it restores a checkpoint's random state, so a loader that sampled them
        would give a resumed run other ones.
        """
        return DataLoader(range(self.source.batches_per_epoch * self.batch_uses), collate_fn=list)  # type: ignore[arg-type]

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Trainer calls this for each micro-batch. We wait for a step's last, so that packs can span all of them."""
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimizers have modes
            self.optimizer.train()
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()
        with self.metrics.timing("step_time"):
            return self.count_loss(self.step())

    @property
    def unlogged(self) -> dict[str, list[float]]:
        return self.metrics.unlogged

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        super().log(logs | self.metrics.take_means(), start_time)
        self.monitor.show_completions(self.state.global_step)

    def may_save(self) -> bool:
        """True only between sampled batches, since a checkpoint holds none that is partly used."""
        return self.micro_steps % self.batch_uses == 0

    def state_dict(self) -> dict[str, Any]:
        source = self.source.state_dict()
        own = {"micro_steps": self.micro_steps, "generations": source["rounds"], "source": source}
        own["touched_by_rewards"] = self.task.rewards.callers.touched
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.micro_steps = state["micro_steps"]
        per_epoch, per_step = self.source.batches_per_epoch, self.args.gradient_accumulation_steps
        epoch, steps = divmod(self.state.global_step, math.ceil(per_epoch * self.batch_uses / per_step))
        batches = epoch * per_epoch  # by Trainer's own count, in which an epoch's last step may be short
        batches += 0 if self.args.ignore_data_skip else steps * per_step // self.batch_uses
        batches += len(self.source.in_flight)
        self.source.load_state_dict(state.get("source", {}) | {"batches": batches, "rounds": state["generations"]})
        self.task.rewards.callers.touched |= state.get("touched_by_rewards", {})

    def take_new_settings(self, branch: Branch) -> None:
        super().take_new_settings(branch)
        if branch.changes(*SAMPLING_SETTINGS):
            self.source.forget_replies()
        if branch.changes("reward"):  # another function may go by the same name
            self.task.rewards.callers.touched.clear()

    def train(self, resume_from_checkpoint: str | None = None, **options: Any) -> Any:
        with closing(self.source):
            return super().train(resume_from_checkpoint, **options)

    # Before the first step

    @classmethod
    def check_overrides(cls) -> None:
        """Refuse a subclass whose method would silently never be called."""
        ours = {name for base in cls.__mro__ if base.__module__.startswith("exp.") for name in vars(base)}
        own = {name for base in cls.__mro__[: cls.__mro__.index(OnPolicyTrainer)] for name in vars(base)} - ours
        for name in sorted(own & _SOURCES_WORK):
            raise UserError(f"{cls.__name__}.{name} would never be called. Subclass BatchSource, and set source_class.")
        for name in sorted(own and own & set(vars(trl.GRPOTrainer))):  # which takes a second to import
            raise UserError(f"{cls.__name__}.{name} is TRL's, and would never be called. Use algo.loss instead.")

    def choose_paths(self) -> None:
        """Check the fast paths against this model, and say which can't be used."""
        sampler, temperature = self.task.sampler, self.args.temperature
        with self.engine.policy() as policy:
            model_problem = self.engine.check_fast_path(policy)
            with sampler.inference(policy) as model:
                update_problem = model_problem or self._unpackable_option()
                if sampler.speed.fast and not update_problem:
                    update_problem = check_packed_scores(model, temperature)
                update_problem = next(filter(None, gather_object([update_problem])), None)  # ranks must agree
                packs = sampler.speed.fast and not update_problem
                fused_head = packs or check_fused_head(model, temperature) is None
        self.passes = replace(self.passes, packs=packs, plain_head_temperature=None if fused_head else temperature)
        if sampler.speed.fast and not packs and fused_head and not (self._unpackable_option() or self.balancing_coef):
            self.passes = replace(self.passes, micro_batch=None)  # padded, but by the token budget
        if sampler.speed.fast and update_problem:
            self.task.job.note(f"the stock {'path' if model_problem else 'update'} is used: {update_problem}")
        if sampler.speed.fast and not model_problem and (problem := self.engine.why_not_fast()):
            self.task.job.note(f"the stock sampler is used: {problem}")

    def _unpackable_option(self) -> str | None:
        args = self.args
        problems = {
            "trainer.top_entropy_quantile ranks all of a micro-batch's tokens at once": args.top_entropy_quantile < 1,
            "trainer.neftune_noise_alpha gives each copy of a prompt its own noise": args.neftune_noise_alpha,
            "trainer.torch_compile would compile again for every pack": args.torch_compile,
            "LOMO updates the weights in every backward pass": "lomo" in args.optim.value,
        }
        return next((problem for problem, applies in problems.items() if applies), None)

    def _load_reference(self) -> nn.Module:
        reference = self.task.policy.load_start().requires_grad_(False)
        disable_dropout(reference)
        add_scoring_head(reference, self.args, ("log_probs",))
        reference = prepare_frozen(reference, self.accelerator)
        if self.args.sync_ref_model:
            self.add_callback(SyncRefModelCallback(ref_model=reference, accelerator=self.accelerator))
        return reference


class _AroundSteps(TrainerCallback):
    """Tells the source of each change to the weights, before anything else samples from them, and times the step."""

    def __init__(self, trainer: OnPolicyTrainer) -> None:
        self._trainer, self._times = trainer, StepTimes(trainer.source)

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        """Sharded weights can be gathered only once DeepSpeed's engine exists, which Trainer makes in `train`."""
        self._trainer.source.take_weights(self._trainer.model_wrapped, state.global_step)
        self._trainer.choose_paths()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._times.begin()

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self._trainer.source.take_weights(self._trainer.model_wrapped, state.global_step)
        if self._trainer.may_save():
            self._trainer.source.settle()
        self._times.end()
