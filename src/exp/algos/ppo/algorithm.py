"""From the config to a PPO trainer, with the critic that `algo.critic` names."""

import copy
import math
from functools import partial
from typing import Any

import torch
from pydantic import PositiveInt
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exp.algos.on_policy import OnPolicyAlgorithm
from exp.algos.ppo.actor_critic import Critic
from exp.algos.ppo.trainer import PPOConfig, PPOTrainer
from exp.config.scale import FULL_COMPLETION_LENGTH, QUICK_COMPLETION_LENGTH, BatchPlan, Sizes, is_small, plan_batch
from exp.config.schema import RunConfig
from exp.config.suggest import did_you_mean
from exp.errors import UserError
from exp.job import Job
from exp.models.policy import describe_parameters, disable_dropout
from exp.models.sharding import unsharded
from exp.models.stand_in_tokenizer import is_stand_in
from exp.rewards.protocol import RewardFunction
from exp.tasks.task import Task
from exp.training.estimates.plan import describe_kl
from exp.training.experience.dynamic_sampling import DynamicSampling
from exp.training.experience.lag import Lag
from exp.training.objective import UserFunction, UserObjective

_WITHOUT_REWARD_MODEL = ("head", "policy")
_OTHERWISE = "Use algo.critic=head or algo.critic=policy."


class PPO(OnPolicyAlgorithm):
    """Each token is charged for its KL from the starting model, and the last one earns the reply's reward.

    A step samples one batch and makes several optimizer steps on it. `trainer.max_steps`, `trainer.save_steps`,
    `eval.every` and the learning rate's schedule count these whole steps. A minibatch is drawn from all ranks, so the
    update doesn't depend on their number. Checkpoints hold the critic, and `final_model/` only the policy.

    Args:
        critic: `head` is a value head on the policy's own layers, which costs next to nothing. `policy` is a second
            model that starts as a copy of the policy. A reward's name, such as `rm`, is a second model that starts from
            that reward model, which must be a decoder with the policy's vocabulary. A second model is trained like the
            policy, by LoRA or whole.
        advantage: Refused, because PPO's advantages come from its critic.
    """

    name = "ppo"
    argument_class = PPOConfig
    quick_sizes = Sizes(
        learning_rates=(2e-4, 1e-6),  # a step is several optimizer steps
        trainer={
            "max_steps": 25,
            "max_completion_length": QUICK_COMPLETION_LENGTH,
            "per_device_train_batch_size": 16,
            "save_steps": 10,
        },
    )
    full_sizes = Sizes(
        learning_rates=(1e-5, 1e-6),
        batch=128,
        eval_every=100,
        trainer={
            "max_steps": 1000,
            "max_completion_length": FULL_COMPLETION_LENGTH,
            "warmup_steps": 10,
            "per_device_train_batch_size": 8,
            "save_steps": 0,
        },
    )

    def __init__(
        self,
        critic: str = "head",
        fast: bool = True,
        max_rows: PositiveInt | None = None,
        token_budget: PositiveInt | None = None,
        loss: str | None = None,
        loss_kwargs: dict[str, Any] | None = None,
        advantage: str | None = None,
        dynamic_sampling: DynamicSampling | None = None,
        lag: Lag = 0,
    ) -> None:
        super().__init__(fast, max_rows, token_budget)
        self.lag = lag
        self.dynamic_sampling = DynamicSampling.of(dynamic_sampling)
        if advantage:
            raise UserError("PPO's advantages come from its critic. For algo.advantage, use algo=grpo or algo=rloo.")
        self.objective = UserObjective(loss=UserFunction.load("algo.loss", loss, loss_kwargs))
        self._critic = critic

    def complete_trainer(self, trainer: dict[str, Any], config: RunConfig) -> dict[str, Any]:
        _check_critic_name(self._critic, config)
        trainer = {"num_generations": 1, **trainer}
        episodes = plan_batch(trainer, config.hardware.world_size).per_step
        _check_batch(trainer, episodes)
        _check_kl_control(trainer, episodes)
        if trainer.get("critic_learning_rate") is None:
            # A critic has all to learn, and the low rate of whole weights or of a long run would leave it behind.
            factor = 1 if config.model.lora and is_small(config) else 10
            trainer["critic_learning_rate"] = factor * trainer["learning_rate"]
        if trainer.get("total_episodes"):
            if "num_train_epochs" in trainer:
                raise UserError(
                    "trainer.num_train_epochs is a second length for the run. Set trainer.total_episodes=null."
                )
            trainer.setdefault("max_steps", math.ceil(trainer["total_episodes"] / episodes))
        return trainer

    def describe_objective(self, config: RunConfig) -> list[tuple[str, str]]:
        get = partial(self.setting, config)
        clipped = f"PPO's, with each token's ratio clipped to [{1 - get('cliprange'):g}, {1 + get('cliprange'):g}]"
        loss = f"{'algo.loss' if self.objective.loss else clipped}, plus {get('vf_coef'):g} x the critic's"
        adapted = f", and adapted toward a KL of {get('target'):g}" if get("adap_kl_ctrl") else ""
        kl = describe_kl(get("kl_coef"), "trainer.kl_coef", f"in the reward{adapted}")
        return [*super().describe_objective(config), ("loss", loss), kl]

    def build_trainer(self, job: Job) -> PPOTrainer:
        task, arguments = self.prepare(job)
        origin = _reward_model_for(self._critic, task)  # refuses a wrong one before the policy loads
        policy = self.load_policy(task)
        critic, description = _load_critic(self._critic, origin, policy, task)
        update = f"epochs x minibatches = {arguments.num_ppo_epochs} x {arguments.num_mini_batches} in each step"
        job.say([("critic", description), ("update", update)])
        return PPOTrainer(policy, critic, arguments, task, self.objective)

    def passes_over_a_batch(self, config: RunConfig, batch: BatchPlan) -> tuple[int, int]:
        return 1, self.setting(config, "num_ppo_epochs")

    def critic_trunk(self, policy: PreTrainedModel, task: Task) -> nn.Module | None:
        critic, description = _load_critic(self._critic, _reward_model_for(self._critic, task), policy, task)
        task.job.say([("critic", description)])
        return critic.trunk


def _check_batch(trainer: dict[str, Any], episodes: int) -> None:
    batch = f"a step has {episodes} (trainer.per_device_train_batch_size x gradient_accumulation_steps x devices)"
    if episodes < 2:
        raise UserError(f"PPO needs 2 episodes or more to compare, but {batch}. Raise one of them.")
    if (parts := trainer.get("num_mini_batches", 1)) > episodes:
        raise UserError(f"trainer.num_mini_batches={parts} needs as many episodes, but {batch}. Lower it.")


def _check_kl_control(trainer: dict[str, Any], episodes: int) -> None:
    if not trainer.get("adap_kl_ctrl"):
        if idle := sorted(trainer.keys() & {"target", "horizon"}):
            raise UserError(f"trainer.{idle[0]} steers the adaptive KL coefficient. Add trainer.adap_kl_ctrl=true.")
    elif trainer.get("kl_coef") == 0:
        raise UserError("trainer.adap_kl_ctrl scales the coefficient, so it can't start from 0. Raise trainer.kl_coef.")
    elif (horizon := trainer.get("horizon", PPOConfig.horizon)) < episodes:
        raise UserError(f"trainer.horizon={horizon} counts episodes, and a step has {episodes}. Set at least that.")


def _check_critic_name(name: str, config: RunConfig) -> None:
    """A critic is a head on the policy's trunk, a copy of the policy, or a copy of one of the run's reward models."""
    known = [*_WITHOUT_REWARD_MODEL, *config.reward]
    if name not in known:
        raise UserError(
            f"algo.critic={name} should be head, policy, or the name of one of the run's rewards "
            f"({', '.join(config.reward)}).{did_you_mean(name, known)}"
        )


def _reward_model_for(name: str, task: Task) -> RewardFunction | None:
    """The reward model that the critic starts from, if it starts from one."""
    if name in _WITHOUT_REWARD_MODEL:
        return None
    reward = next(reward.function for reward in task.rewards.each if reward.name == name)
    if reward.label is None:
        raise UserError(f"algo.critic={name}, but reward.{name} is not a reward model. {_OTHERWISE}")
    _check_vocabulary(name, task.policy.tokenizer, reward.tokenizer)
    if not isinstance(getattr(reward.model, "score", None), nn.Linear):
        raise UserError(
            f"algo.critic={name} needs a decoder with a linear `score` layer, which a "
            f"{type(reward.model).__name__} is not. {_OTHERWISE}"
        )
    return reward


def _load_critic(name: str, reward: RewardFunction | None, policy: PreTrainedModel, task: Task) -> tuple[Critic, str]:
    """The critic, and a line for the plan."""
    head = policy.get_output_embeddings()
    width = getattr(head, "original_module", head).in_features  # model.lora.tokens wraps it
    if reward:
        critic, origin = _from_reward_model(reward, task), f"a copy of reward.{name}'s model"
    elif name == "policy":
        with unsharded():
            trunk = task.policy.load_start().base_model
        critic, origin = Critic(width, _trainable(trunk, task)), "a copy of the policy with a value head"
    else:
        critic, origin = Critic(width), "a value head on the policy's trunk"
    if task.policy.is_sharded:  # ZeRO-3 gathers parameters into one buffer, of one dtype
        critic.head.to(task.policy.precision.weights)
    return critic.to(task.job.device), f"{origin}; {describe_parameters(critic)}"


def _from_reward_model(reward: RewardFunction, task: Task) -> Critic:
    trunk, score = copy.deepcopy(reward.model.base_model).to(task.policy.precision.weights), reward.model.score
    critic = Critic(score.in_features, _trainable(trunk, task)).to(task.job.device)
    with torch.no_grad():
        critic.head.weight.copy_(score.weight[reward.label])
        if score.bias is not None:
            critic.head.bias.copy_(score.bias[reward.label])
    return critic


def _trainable(trunk: PreTrainedModel, task: Task) -> PreTrainedModel:
    """Trained the way that the policy is: by an adapter, or whole."""
    try:
        task.policy.make_trainable(trunk, task_type=None)  # in place
    except UserError as error:
        raise UserError(f"algo.critic gets the policy's kind of adapter, which doesn't fit it. {error}") from error
    disable_dropout(trunk)
    if task.job.config.model.gradient_checkpointing:
        trunk.activation_checkpointing_enable()
    return trunk


def _check_vocabulary(name: str, policy: PreTrainedTokenizerBase, critic: PreTrainedTokenizerBase) -> None:
    """A critic gives a value for each of the policy's tokens, so it must read them as they are."""
    if is_stand_in(policy, critic):
        return
    theirs = critic.get_vocab()
    if differing := [(number, token) for token, number in policy.get_vocab().items() if theirs.get(token) != number]:
        number, token = min(differing)
        raise UserError(
            f"algo.critic={name}: the vocabulary of reward.{name} ({critic.name_or_path}) is not that of model.path "
            f"({policy.name_or_path}). {len(differing):,} tokens differ, such as {token!r}, the policy's {number}.\n"
            f"It still works as a reward. {_OTHERWISE}"
        )
