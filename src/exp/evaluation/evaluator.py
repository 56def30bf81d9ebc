"""Sample and score the held-out prompts, each rank taking its share."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset
from transformers import PreTrainedModel, TrainerState

from exp.config.schema import EvalConfig
from exp.data.encoding import PromptEncoder
from exp.evaluation.intervals import Summary, summarise
from exp.rewards.combined import Rewards
from exp.rollout.record import Request
from exp.rollout.sampler import Sampler
from exp.rollout.settings import Sampling, derive_seed
from exp.runs.files import Row


@dataclass(frozen=True)
class Evaluation:
    rows: list[Row]  # one per completion
    reward: Summary
    rewards: dict[str, Summary]

    def summary(self) -> Row:
        return {"reward": self.reward, "rewards": self.rewards}

    def scalars(self) -> dict[str, float | None]:
        return {
            "eval/reward": self.reward["mean"],
            "eval/reward_low": self.reward["low"],
            "eval/reward_high": self.reward["high"],
            **{f"eval/rewards/{name}": summary["mean"] for name, summary in self.rewards.items()},
        }


@dataclass(frozen=True)
class Evaluator:
    config: EvalConfig
    encoder: PromptEncoder
    sampler: Sampler
    sampling: Sampling
    rewards: Rewards

    def evaluate(self, model: PreTrainedModel, prompts: Dataset, ids: Sequence[int], state: TrainerState) -> Evaluation:
        rows = self.sample_and_score(model, prompts, ids, state)
        by_prompt = [list(group) for _, group in itertools.groupby(rows, key=lambda row: row["prompt_id"])]
        each = {
            reward.name: summarise([row["rewards"][reward.name] for row in group] for group in by_prompt)
            for reward in self.rewards.each
        }
        return Evaluation(rows, summarise([row["reward"] for row in group] for group in by_prompt), each)

    def sample_and_score(
        self, model: PreTrainedModel, prompts: Dataset, ids: Sequence[int], state: TrainerState
    ) -> list[Row]:
        """Every rank must call this, with whole weights, and each gets the full result."""
        ranks = PartialState()
        mine = {ids[index]: prompts[index] for index in range(ranks.process_index, len(prompts), ranks.num_processes)}
        rows = sorted(gather_object(self._rows(model, mine, state)), key=lambda row: row["prompt_id"])
        self.rewards.check_scored([row["rewards"] for row in rows])
        return rows

    def _rows(self, model: PreTrainedModel, prompts: dict[int, Row], state: TrainerState) -> list[Row]:
        samples = self.config.samples if self.sampling.temperature else 1  # greedy samples are all the same
        records: list[dict[str, Any]] = []
        requests = []
        for prompt_id, record in prompts.items():
            ids = tuple(self.encoder.encode(record["prompt"]))
            records += [record] * samples
            requests += [Request(ids, prompt_id, derive_seed(self.config.seed, prompt_id, n)) for n in range(samples)]
        rollouts = self.sampler.sample(model, requests, self.sampling)
        return [
            {
                "prompt_id": rollout.group,
                "prompt": record["prompt"],
                "completion": rollout.text,
                "stop": rollout.stop,
                "reward": self.rewards.total(scores),
                "rewards": scores,
            }
            for record, rollout, scores in zip(
                records, rollouts, self.rewards.score(records, rollouts, trainer_state=state), strict=True
            )
        ]
