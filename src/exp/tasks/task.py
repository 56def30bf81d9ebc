"""What every sampling algorithm works on: a policy, and the parts on which it is trained and evaluated."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainerState

from exp.config.parts import about_part, working_on
from exp.config.scale import describe_sampling
from exp.config.schema import AGENT, EnvConfig, Normalization
from exp.data.splits import Splits
from exp.job import Job
from exp.models.policy import PolicyLoader
from exp.private import own_attention_kernel
from exp.rewards.combined import Rewards, RoutedRewards
from exp.rollout.sampler import Sampler
from exp.rollout.settings import Sampling
from exp.runs.lineage import precision_changes
from exp.tasks.actor import Policy
from exp.tasks.mix import Mix
from exp.tasks.part import Line, Part, with_stops
from exp.tasks.scores import Evaluation

_AS_MEASURED = ", normalized as measured"


@dataclass(frozen=True)
class Task:
    """It trains on one part or on a mix of several, and evaluates on those and the named sets."""

    job: Job
    policy: PolicyLoader
    sampler: Sampler
    parts: Mapping[str, Part]  # by the key of their settings, with the named sets last
    mix_rewards: RoutedRewards | None = None  # those of `dataset=mix`, which score each record as its source does

    @property
    def training_parts(self) -> dict[str, Part]:
        return {key: part for key, part in self.parts.items() if not part.settings.is_set}

    @property
    def sets(self) -> dict[str, Part]:
        """By name."""
        return {part.settings.name: part for part in self.parts.values() if part.settings.is_set}

    @property
    def dataset(self) -> Part:
        """The one part that is trained on, for the algorithms that take no mix."""
        (part,) = self.training_parts.values()
        return part

    @cached_property
    def training(self) -> Part | Mix:
        """What is trained on: the dataset, or the mix of its sources. The two are used alike."""
        if self.mix_rewards is None:
            return self.dataset
        sources = {part.settings.name: part for part in self.training_parts.values()}
        return Mix(self.job, self.sampler, sources, self.mix_rewards)

    @property
    def splits(self) -> Splits:
        return self.training.splits

    @property
    def rewards(self) -> Rewards:
        return self.training.rewards

    @property
    def eval_sampling(self) -> Sampling:
        return self.training.eval_sampling

    def with_dataset(self, **changes: Any) -> "Task":
        """A copy with other values in those fields of its `dataset`."""
        return replace(self, parts={**self.parts, "": replace(self.dataset, **changes)})

    def with_each_part(self, change: Callable[[Part], Part]) -> "Task":
        return replace(self, parts={key: change(part) for key, part in self.parts.items()})

    def stopping_at(self, end_ids: frozenset[int]) -> "Task":
        """A copy in which every part's replies stop at these tokens too."""
        stops = {"eos_token_id": list(end_ids)}
        return self.with_each_part(lambda part: replace(part, eval_sampling=with_stops(part.eval_sampling, stops)))

    def normalize_reward(self, name: str, scale: Normalization) -> None:
        """Scale the reward in every part that has it with the run's own settings."""
        self.rewards.normalize(name, scale)
        for part in self.parts.values():
            if part.settings.reward.get(name) == self.job.config.reward[name]:
                part.rewards.normalize(name, scale)

    @property
    def longest_reply(self) -> int:
        return max(part.longest_reply for part in self.training_parts.values())

    @property
    def longest_sequence(self) -> int:
        return max(part.splits.longest_prompt + part.longest_reply for part in self.parts.values())

    @property
    def is_open_ended(self) -> bool:
        return any(part.is_open_ended for part in self.training_parts.values())

    @property
    def sequence_bound(self) -> int:
        return (self.policy.context_length or sys.maxsize) if self.is_open_ended else self.longest_sequence

    def evaluate(self, model: Policy, state: TrainerState) -> Evaluation:
        """Score replies to the held-out prompts and the named sets. Called on every rank."""
        evaluation, sets = self.training.evaluate_held_out(model, state), {}
        for name, part in self.sets.items():
            with working_on(part.settings.key):
                sets[name] = replace(part.evaluate_held_out(model, state), fingerprint=part.splits.fingerprint)
        return replace(evaluation, sets=sets, bounds={r.name: r.bound for r in self.rewards.each if r.bound})

    def stateful_parts(self) -> dict[str, Any]:
        """What a checkpoint saves of the data, by the name that it has there."""
        return {
            ".".join(filter(None, [part.settings.name, kind])): stateful
            for part in self.training_parts.values()
            for kind, stateful in (("dataset", part.splits.source), ("curriculum", part.splits.curriculum))
        }

    def save_prompting(self, model_folder: Path) -> None:
        for part in self.training_parts.values():
            part.save_prompting(model_folder)

    @property
    def reward_models(self) -> list[Any]:
        """The rewards that hold weights, each once. They have a `source` and a `model`."""
        functions = {id(r.function): r.function for part in self.parts.values() for r in part.rewards.each}
        return [f for f in functions.values() if f.source]

    @property
    def downloads(self) -> list[Callable[[], str]]:
        return [source.fetch_weights for source in (self.policy.source, *(m.source for m in self.reward_models))]

    def load_whole(self) -> PreTrainedModel:
        model = self.policy.load_for_sampling()
        return model if self.job.config.model.quantization else model.to(self.job.device)

    def load_for_sampling(self) -> PreTrainedModel:
        """The whole policy on this rank's device, where nothing is trained. Says the plan."""
        model = self.load_whole()
        self.job.say(self.plan(model))
        self.check_fast_path(model)
        return model

    def check_fast_path(self, model: PreTrainedModel) -> None:
        """Choose how the model is sampled from, and say why if that is not the fast way."""
        if problem := self.sampler.check_fast_path(model, self.sequence_bound):
            self.job.note(f"the stock sampler is used: {problem}")

    def plan(
        self, model: PreTrainedModel, weights: str = "whole on every device", details: Sequence[Line] = ()
    ) -> list[Line]:
        """`weights` ends the line on the policy, and `details` follow it."""
        kernel = own_attention_kernel(model.config)
        if self.sampler.speed.fast and kernel != "sdpa":
            kernel = f"sdpa on the fast path, else {kernel}"
        env = self.job.config.env
        measured = [name for name, reward in self.job.config.reward.items() if reward.normalize == "measured"]
        return [
            ("policy", f"{self.job.config.model.path} in {self.policy.precision.describe()}, {kernel}; {weights}"),
            *details,
            *self.training.describe(),
            *([("env", _describe_env(env))] if env else []),
            *(
                ("reward", each.describe() + (_AS_MEASURED if each.name in measured else ""))
                for each in self.rewards.each
            ),
            *(line for part in self.sets.values() for line in self._describe_set(part)),
            *(("warning", about_part(key, text)) for key, part in self.parts.items() for text in part.warnings),
            *precision_changes(self.job.config, self.policy.precision.compute.itemsize),
        ]

    def _describe_set(self, part: Part) -> list[Line]:
        shared = {id(reward.function): reward.name for reward in self.rewards.each}
        rewards = "; ".join(shared.get(id(reward.function)) or reward.describe() for reward in part.rewards.each)
        sampling, limit = describe_sampling(part.settings.eval), part.eval_sampling.max_new_tokens
        replies = f"replies are {sampling}, of at most {limit} tokens"
        return part.describe("set", replies, f"scored by {rewards or 'the loss'}")


def _describe_env(env: EnvConfig) -> str:
    if env.target == AGENT:
        return f"the agent {env.arguments['function'] or env.arguments['command']}, for at most {env.max_turns} calls"
    return f"{env.target}, for at most {env.max_turns} {'turns' if env.max_turns > 1 else 'turn'}"
