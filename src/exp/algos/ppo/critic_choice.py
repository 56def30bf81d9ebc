"""`algo.critic`: a head on the policy's trunk, a copy of the policy, or a copy of one of the run's reward models."""

import copy

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from exp.algos.task import Task
from exp.config.schema import RunConfig
from exp.config.suggest import did_you_mean
from exp.errors import UserError
from exp.models.critic import Critic
from exp.models.dropout import disable_dropout
from exp.models.policy import describe_parameters
from exp.models.sharding import unsharded
from exp.rewards.model import RewardModel

_WITHOUT_REWARD_MODEL = ("head", "policy")
_OTHERWISE = "Use algo.critic=head or algo.critic=policy."


def check_critic_name(name: str, config: RunConfig) -> None:
    known = [*_WITHOUT_REWARD_MODEL, *config.reward]
    if name not in known:
        raise UserError(
            f"algo.critic={name} should be head, policy, or the name of one of the run's rewards "
            f"({', '.join(config.reward)}).{did_you_mean(name, known)}"
        )


def load_critic(name: str, task: Task) -> tuple[Critic, str]:
    """The critic, and a line for the plan."""
    if name == "head":
        critic, origin = Critic(task.policy.architecture.hidden_size), "a value head on the policy's trunk"
    elif name == "policy":
        with unsharded():
            trunk = task.policy.load_start().base_model
        critic, origin = _on_own_trunk(trunk, task), "a copy of the policy with a value head"
    else:
        critic, origin = _from_reward_model(name, task), f"a copy of reward.{name}'s model"
    if task.job.config.hardware.deepspeed.stage == 3:  # which gathers parameters into one buffer, of one dtype
        critic.head.to(task.policy.precision.weights)
    return critic.to(task.job.device), f"{origin}; {describe_parameters(critic)}"


def _from_reward_model(name: str, task: Task) -> Critic:
    reward = next(reward.function for reward in task.rewards.each if reward.name == name)
    if not isinstance(reward, RewardModel):
        raise UserError(f"algo.critic={name}, but reward.{name} is not a reward model. {_OTHERWISE}")
    _check_vocabulary(name, task.policy.tokenizer, reward.tokenizer)
    score = getattr(reward.model, "score", None)
    if not isinstance(score, nn.Linear):
        raise UserError(
            f"algo.critic={name} needs a decoder with a linear `score` layer, which a "
            f"{type(reward.model).__name__} is not. {_OTHERWISE}"
        )
    critic = _on_own_trunk(copy.deepcopy(reward.model.base_model).to(task.policy.precision.weights), task)
    with torch.no_grad():
        critic.head.weight.copy_(score.weight[reward.label])
        critic.head.bias.fill_(0 if score.bias is None else score.bias[reward.label])
    return critic


def _on_own_trunk(trunk: PreTrainedModel, task: Task) -> Critic:
    """Trained the way that the policy is: by an adapter, or whole."""
    task.policy.make_trainable(trunk, task_type=None)  # in place
    disable_dropout(trunk)
    if task.job.config.model.gradient_checkpointing:
        trunk.activation_checkpointing_enable()
    return Critic(trunk.config.get_text_config().hidden_size, trunk)


def _check_vocabulary(name: str, policy: PreTrainedTokenizerBase, critic: PreTrainedTokenizerBase) -> None:
    """A critic gives a value for each of the policy's tokens, so it must read them as they are."""
    theirs = critic.get_vocab()
    if differing := [(number, token) for token, number in policy.get_vocab().items() if theirs.get(token) != number]:
        number, token = min(differing)
        raise UserError(
            f"algo.critic={name}: the vocabulary of reward.{name} ({critic.name_or_path}) is not that of model.path "
            f"({policy.name_or_path}). {len(differing):,} tokens differ, such as {token!r}, the policy's {number}.\n"
            f"It still works as a reward. {_OTHERWISE}"
        )
