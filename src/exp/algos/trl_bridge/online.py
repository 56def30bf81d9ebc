"""TRL's GRPOTrainer, with our prompts, sampler and rewards in place of its own."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from accelerate.utils import gather_object
from transformers import PreTrainedModel
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer
from trl.trainer.utils import RepeatSampler

from exp.algos.task import Task
from exp.algos.trl_bridge.resumable import Resumable
from exp.algos.trl_bridge.scoring import own_tokens
from exp.environments.player import Draw, Sample
from exp.models.dropout import disable_dropout
from exp.models.lora import without_reference_adapter
from exp.rollout.record import Request, Rollout
from exp.rollout.settings import Sampling, Stopper, derive_seed
from exp.runs.files import Row

_FAILED_BATCHES = 3  # in a row, that stop a run. One may be due to one row, which a resumed run would meet again.


class OnlineTrainer(Resumable, GRPOTrainer):
    def __init__(self, model: PreTrainedModel, args: GRPOConfig, task: Task) -> None:
        self.task = task
        self.sampling = training_sampling(args, task.eval_sampling)
        self._records: list[Row] = []
        self._rollouts: list[Rollout] = []
        self._from_engine: list[Any] = [None, None]  # vLLM's log-probabilities and candidate tokens
        self._samples: list[Row] = []
        self._totals: list[float | None] = []  # of the latest generation, over all ranks
        self._generations = self._failed_batches = 0
        self._said_all_cut = False
        model.generation_config.eos_token_id = sorted(self.sampling.end_ids)  # TRL and the saved model read it here
        if args.use_vllm:  # TRL hands it these as they are, and the end tokens by itself
            args.generation_kwargs = {**self.sampling.extra, "stop": list(self.sampling.stop_strings)}
        # TRL would load the reference by name, and so miss a custom class, a revision or a merged adapter.
        with (
            mock.patch.object(grpo_trainer, "create_model_from_path", lambda *_, **__: self._load_reference()),
            without_reference_adapter(model),
        ):
            super().__init__(
                model=model,
                args=args,
                train_dataset=task.splits.train,
                processing_class=task.policy.tokenizer,
                reward_funcs=[_named(reward.name) for reward in task.rewards.each],
            )
        self.mask_truncated_completions = False  # done in `_generate_and_score_completions`, which knows stop strings

    @property
    def compared_replies(self) -> int:
        """How many replies must differ in reward for any of them to teach something."""
        return int(self.num_generations)

    @property
    def samples_elsewhere(self) -> bool:
        return bool(self.use_vllm or self.use_transformers_continuous_batching)

    @property
    def samples_sharded(self) -> bool:
        return bool(self._dist.is_zero3 and not self.args.ds3_gather_for_generation)

    def record(self, **metrics: float | torch.Tensor) -> None:
        """Log these. Several values of one name between two logs are averaged."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(float(value))

    def take_samples(self) -> list[Row]:
        """What all ranks have sampled since the last call."""
        samples, self._samples = self._samples, []
        return samples

    def scores(self) -> torch.Tensor:
        """The weighted reward of every rank's latest completions, with NaN where there is none."""
        totals = [math.nan if total is None else total for total in self._totals]
        return torch.tensor(totals, device=self.accelerator.device)

    def may_save(self) -> bool:
        """Only between generations, since completions are not saved."""
        return self._step % (self.args.steps_per_generation * self.num_iterations) == 0

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "micro_steps": self._step, "generations": self._generations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._step, self._generations = state["micro_steps"], state["generations"]
        self._buffered_inputs: list[Any] = []  # at None, TRL guesses the step, wrongly after a short epoch's end

    def _load_reference(self) -> PreTrainedModel:
        reference = self.task.policy.load_start()
        disable_dropout(reference)
        return reference.requires_grad_(False)

    def _get_train_sampler(self, dataset: Any = None) -> RepeatSampler:
        sampler = super()._get_train_sampler(dataset)
        return _ShuffledByEpoch(sampler, lambda: derive_seed(self.args.seed, int(self.state.epoch or 0)))

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.record(**{f"time/{name}": time.perf_counter() - began})

    def _generate(self, prompts: list[Any]) -> Any:
        """We play first. TRL then finds the prompts tokenized and the completions made, and does its accounts."""
        first_row = self.accelerator.process_index * len(prompts)
        draws = [
            Draw(record, row // self.num_generations, derive_seed(self.args.seed, self._generations, row))
            for row, record in enumerate(self._records, first_row)
        ]
        self._generations += 1
        with self._timed("sampling"), self._sampler() as sample:
            self._records, self._rollouts = self.task.player.play(draws, sample)
        prompt_ids, completion_ids, _, *rest = super()._generate(prompts)
        own = [list(map(int, r.own_tokens)) for r in self._rollouts] if self.task.job.config.env else None
        return prompt_ids, completion_ids, own, *rest

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return [list(rollout.prompt_ids) for rollout in self._rollouts], None, {}

    def _generate_single_turn(self, *_: Any, **__: Any) -> tuple[Any, ...]:
        return [list(rollout.completion_ids) for rollout in self._rollouts], *self._from_engine

    @contextmanager
    def _sampler(self) -> Iterator[Sample]:
        if self.samples_elsewhere:
            yield self._sample_elsewhere
            return
        with self.whole_policy(gather=not self.samples_sharded) as policy:
            yield lambda requests: self.task.sampler.sample(policy, requests, self.sampling, self.samples_sharded)

    def _sample_elsewhere(self, requests: Sequence[Request]) -> list[Rollout]:
        """Let TRL's engine sample, and end each completion by our rules."""
        prompts = [list(request.prompt_ids) for request in requests]
        ids, *per_token = super()._generate_single_turn(prompts, None, {}, self.num_generations)
        rollouts = list(map(Stopper(self._tokenizer, self.sampling).finish, requests, ids))
        self._from_engine = [
            rows and [row[: len(r.completion_ids)] for row, r in zip(rows, rollouts, strict=True)] for rows in per_token
        ]
        return rollouts

    def _calculate_rewards(self, *_: Any) -> torch.Tensor:
        """Scores of all ranks' completions: [completions, rewards], with NaN where there is none."""
        rewards = self.task.rewards
        with self._timed("reward"):
            mine = rewards.judge(self._records, self._rollouts, trainer_state=self.state, log_metric=self._log_metric)
        samples = gather_object(mine)
        self._failed_batches = self._failed_batches + 1 if all("failure" in sample for sample in samples) else 0
        if not 0 < self._failed_batches < _FAILED_BATCHES:
            rewards.check_scored(samples)
        self._record_measures([sample.get("metrics", {}) for sample in samples])
        self._samples += samples
        self._totals = [rewards.total(sample["rewards"]) for sample in samples]
        # TRL would take a row that only a reward of weight 0 has scored for a row with a total of 0.
        values = [
            [math.nan if value is None or total is None else value for value in sample["rewards"].values()]
            for sample, total in zip(samples, self._totals, strict=True)
        ]
        return torch.tensor(values, dtype=torch.float32, device=self.accelerator.device)

    def _record_measures(self, rows: list[dict[str, float]]) -> None:
        names = dict.fromkeys(name for row in rows for name in row)
        self.record(**{name: statistics.fmean(row[name] for row in rows if name in row) for name in names})
        if curriculum := self.task.splits.curriculum:
            self.record(**curriculum.observe(rows))

    def _generate_and_score_completions(self, inputs: list[Row]) -> dict[str, Any]:
        self._records = list(map(self.task.posed, inputs))
        # TRL gets only the prompts, or it would take a column named `image` for one.
        batch: dict[str, Any] = super()._generate_and_score_completions([{"prompt": row["prompt"]} for row in inputs])
        self._handle_truncation(batch)
        return batch

    def _handle_truncation(self, batch: dict[str, Any]) -> None:
        """TRL goes by a completion's last token, and so takes one that a stop string ended for one that was cut."""
        ends = [(rollout.stop == "length", sum(rollout.own_tokens)) for rollout in self._rollouts]
        if self.args.mask_truncated_completions:
            batch["completion_mask"][[cut for cut, _ in ends]] = 0
            batch["num_items_in_batch"] = self.accelerator.gather(own_tokens(batch).sum()).sum()
        ends = gather_object(ends)
        if self.args.mask_truncated_completions and all(cut for cut, _ in ends) and not self._said_all_cut:
            self._said_all_cut = True
            self.task.job.note(
                f"all replies of a step reached trainer.max_completion_length={self.max_completion_length}, so "
                "trainer.mask_truncated_completions left nothing to learn from"
            )
        whole = [length for cut, length in ends if not cut] or [0]
        lengths = [length for _, length in ends]  # TRL's would count an environment's tokens
        corrected = {
            **{"mean_length": sum(lengths) / len(lengths), "min_length": min(lengths), "max_length": max(lengths)},
            "clipped_ratio": sum(cut for cut, _ in ends) / len(ends),
            "mean_terminated_length": sum(whole) / len(whole),
            "min_terminated_length": min(whole),
            "max_terminated_length": max(whole),
        }
        for name, value in corrected.items():
            self._metrics["train"][f"completions/{name}"][-1:] = [value]


def training_sampling(args: GRPOConfig, stops: Sampling) -> Sampling:
    extra = {k: v for k, v in (args.generation_kwargs or {}).items() if k not in ("eos_token_id", "stop_strings")}
    if args.cache_implementation and not args.use_vllm:
        extra["cache_implementation"] = args.cache_implementation
    fields = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
    return replace(stops, max_new_tokens=args.max_completion_length, **fields, extra=extra)


def _named(name: str) -> Callable[..., None]:
    """TRL takes the names of its reward metrics from functions. The scoring is `_calculate_rewards`."""

    def reward() -> None:
        raise NotImplementedError

    reward.__name__ = name
    return reward


class _ShuffledByEpoch(torch.utils.data.Sampler[int]):
    """TRL's sampler draws each epoch from one running generator, so a resumed run would replay epoch 0's order."""

    def __init__(self, inner: RepeatSampler, epoch_seed: Callable[[], int]) -> None:
        self._inner, self._epoch_seed = inner, epoch_seed

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[int]:
        self._inner.generator = torch.Generator().manual_seed(self._epoch_seed())
        return iter(self._inner)
