"""What the on-policy step logs, and what it warns of."""

import importlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from datasets import Dataset
from huggingface_hub import CommitScheduler
from torch import Tensor
from transformers import TrainerState
from trl import GRPOConfig
from trl.trainer.utils import print_prompt_completions_sample

from exp.config.parts import sources_of
from exp.config.redaction import redact
from exp.data.mix import SOURCE
from exp.data.rows import Record
from exp.rewards.missing import Silence
from exp.rollout.record import Rollout
from exp.runs.files import Row
from exp.tasks.task import Task
from exp.training.batch import Batch
from exp.training.experience.lag import lag_of

_FAILED_BATCHES = 3  # in a row, that stop a run. One may be due to one row, which a resumed run would meet again.
_LARGE_GAP = 0.1  # in nats for each token, which makes the mean probability 10% off
_TRACKERS_WITH_TABLES = ("wandb", "trackio")


class Metrics:
    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.unlogged: dict[str, list[float]] = defaultdict(list)

    def record(self, **metrics: float | Tensor) -> None:
        for name, value in metrics.items():
            self.unlogged[name] += value.flatten().tolist() if isinstance(value, Tensor) else [float(value)]

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.record(**{name: time.perf_counter() - began})

    def take_means(self) -> dict[str, float | None]:
        known = {name: [v for v in values if not math.isnan(v)] for name, values in self.unlogged.items()}
        self.unlogged.clear()
        return {name: sum(values) / len(values) if values else None for name, values in known.items()}

    def by_micro_batch(self, per_reply: Tensor, size: int) -> Tensor:
        """From this rank's [replies] to all ranks' [micro-batches, replies]."""
        gathered = self.accelerator.gather(per_reply.detach().float().flatten().contiguous())
        return gathered.view(self.accelerator.num_processes, -1, size).transpose(0, 1).flatten(1)

    def token_means(self, values: Tensor, mask: Tensor, size: int) -> Tensor:
        """The mean over the masked tokens of each micro-batch, over all ranks."""
        sums, counts = (self.by_micro_batch(part.sum(-1), size).sum(-1) for part in (values.float() * mask, mask))
        return sums / counts.clamp(min=1)


class Monitor:
    """Its methods are called on every rank."""

    def __init__(self, task: Task, args: GRPOConfig, metrics: Metrics) -> None:
        self._task, self._args, self._metrics = task, args, metrics
        self._samples: list[Row] = []
        self._batch: list[Row] = []  # the samples that the latest batch is made of
        self._from_rewards: list[tuple[str, float]] = []
        self._failed_batches = 0
        self.silence = Silence()
        self._warned_of: set[str] = set()
        self._completions = CompletionsLog(args) if args.log_completions and task.job.is_main else None

    def log_metric(self, name: str, value: float) -> None:
        """For the rewards, which may call it on some ranks only."""
        self._from_rewards.append((name, number if math.isfinite(number := float(value)) else math.nan))

    def take_samples(self) -> list[Row]:
        samples, self._samples = self._samples, []
        return samples

    def observe_rounds(self, rounds: Sequence[int], kept: Sequence[int]) -> None:
        """The round of each group that was sampled for the latest batch, and which of these groups make it up."""
        size, chosen = self._args.num_generations, set(kept)
        samples = self._samples[-len(rounds) * size :]
        for n, sample in enumerate(samples):
            sample |= {"round": rounds[n // size], "kept": n // size in chosen}
        self._batch = [samples[group * size + n] for group in kept for n in range(size)]

    def observe_rollouts(
        self, records: Sequence[Record], rollouts: Sequence[Rollout], state: TrainerState, is_extra_round: bool
    ) -> None:
        """An extra round's tokens count. It is not measured, since what it samples depends on the rewards."""
        sizes = gather_object(
            [(len(r.prompt_ids) + len(r.completion_ids), sum(r.own_tokens), r.stop == "length") for r in rollouts]
        )
        tokens, lengths, cuts = zip(*sizes, strict=True)
        state.num_input_tokens_seen += sum(tokens)
        self._metrics.unlogged["num_tokens"] = [state.num_input_tokens_seen]
        if is_extra_round:
            return
        whole = [length for length, cut in zip(lengths, cuts, strict=True) if not cut] or [0]
        for name, summary in {"mean": statistics.fmean, "min": min, "max": max}.items():
            values = {f"{name}_length": summary(lengths), f"{name}_terminated_length": summary(whole)}  # type: ignore[operator]
            self._metrics.record(**{f"completions/{key}": value for key, value in values.items()})
        self._metrics.record(**{"completions/clipped_ratio": statistics.fmean(cuts)})
        if SOURCE in records[0]:
            self._record_sizes_by_source(gather_object([record[SOURCE] for record in records]), lengths, cuts)
        if self._args.mask_truncated_completions and all(cuts) and self._is_first("all cut"):
            self._task.job.note(
                f"all replies of a step reached trainer.max_completion_length={self._args.max_completion_length}, so "
                "trainer.mask_truncated_completions left nothing to learn from"
            )

    def observe_samples(self, samples: Sequence[Row], prompt_ids: Sequence[int], is_extra_round: bool) -> None:
        """Keep and log the scored replies of all ranks. `prompt_ids` has one id for each group."""
        self._keep(samples, prompt_ids)
        self.silence.observe(samples, self._args.num_generations)
        from_rewards, self._from_rewards = self._from_rewards, []
        if is_extra_round:
            return
        self._failed_batches = self._failed_batches + 1 if all("failure" in sample for sample in samples) else 0
        if not 0 < self._failed_batches < _FAILED_BATCHES:
            self._task.rewards.check_scored(samples)
        self._record_rewards(samples)
        self._record_means([item for sample in samples for item in _metrics_of(sample)])
        self._record_means([item for sample in samples if "source" in sample for item in self._of_source(sample)])
        self._record_means(gather_object(from_rewards))
        self._metrics.record(**self._task.training.observe(samples))
        self._batch = list(samples)

    def observe_advantages(self, advantages: Tensor) -> None:
        """Add their advantages to the saved samples of all ranks."""
        for sample, advantage in zip(self._batch, advantages.flatten().tolist(), strict=False):
            sample["advantage"] = advantage

    def observe_sampler_gap(self, batch: Batch) -> None:
        """The gradient is unbiased only if the sampler and the trainer give each token the same probability."""
        gaps = (batch.old_log_probs - batch.sampler_log_probs).abs()  # type: ignore[operator]
        known = batch.mask & ~gaps.isnan()
        mine = torch.stack([known.sum(), gaps.where(known, 0).sum(), gaps.where(known, 0).max()])
        counts, sums, largest = self._metrics.accelerator.gather(mine).view(-1, 3).T
        if not counts.sum():
            return
        mean = float(sums.sum() / counts.sum())
        name = "sampling/sampling_logp_difference"
        self._metrics.record(**{f"{name}/mean": mean, f"{name}/max": largest.max()})
        if mean > _LARGE_GAP and not lag_of(self._task.job.config) and self._is_first("gap"):
            self._task.job.warn(
                f"the sampler's log-probabilities are {mean:.2f} a token from the trainer's, which biases the "
                "updates. Try model.dtype=float32 or algo.fast=false. With vLLM, keep "
                "trainer.vllm_importance_sampling_correction on."
            )

    def observe_sampler_ratios(self, raw: Tensor, bounded: Tensor, mask: Tensor) -> None:
        """The importance weights that correct for vLLM or a lag, before and after they are bounded."""
        metrics, counted = self._metrics, mask if raw.shape == mask.shape else torch.ones_like(raw).bool()

        def of_all_ranks(values: Tensor) -> Tensor:
            mine = metrics.accelerator.pad_across_processes(values[counted].float(), pad_index=-1)
            return (gathered := metrics.accelerator.gather(mine))[gathered >= 0]

        for name, ratio in {"raw_": of_all_ranks(raw), "": of_all_ranks(bounded)}.items():
            for summary in ("min", "mean", "max") if len(ratio) else ():
                metrics.record(**{f"sampling/{name}importance_sampling_ratio/{summary}": getattr(ratio, summary)()})
        metrics.record(**{"sampling/frac_modified_importance_sampling_ratio": of_all_ranks(raw != bounded).mean()})

    def show_completions(self, step: int) -> None:
        if self._completions:
            self._completions.write(step, self._batch)

    def _keep(self, samples: Sequence[Row], prompt_ids: Sequence[int]) -> None:
        """A step numbers its groups from 0."""
        size = self._args.num_generations
        for n, (sample, total) in enumerate(zip(samples, self._task.rewards.totals(samples, size), strict=True)):
            sample["prompt_id"] = prompt_ids[n // size]
            sample["group"] = len(self._samples) // size
            sample["reward"], sample["advantage"] = total, None
            self._samples.append(sample)

    def _record_rewards(self, samples: Sequence[Row]) -> None:
        totals = [sample["reward"] for sample in samples]
        scored = [sample["rewards"] for sample, total in zip(samples, totals, strict=True) if total is not None]
        for name in samples[0]["rewards"]:
            self._record_spread(f"rewards/{name}/mean", f"rewards/{name}/std", [scores[name] for scores in scored])
        self._record_spread("reward", "reward_std", totals)

    def _of_source(self, sample: Row) -> list[tuple[str, float]]:
        rewards = {f"rewards/{name}/mean": score for name, score in sample["rewards"].items()}
        values = [*_metrics_of(sample), ("reward", sample["reward"]), *rewards.items()]
        return [(f"sources/{sample['source']}/{name}", value) for name, value in values if value is not None]

    def _record_sizes_by_source(self, sources: Sequence[str], lengths: Sequence[int], cuts: Sequence[bool]) -> None:
        for name, values in (("mean_length", lengths), ("clipped_ratio", cuts)):
            self._record_means([(f"sources/{s}/completions/{name}", v) for s, v in zip(sources, values, strict=True)])
        for source in sources_of(self._task.job.config):
            self._metrics.record(**{f"sources/{source}/share": sources.count(source) / len(sources)})

    def _record_spread(self, mean: str, std: str, scores: Sequence[float | None]) -> None:
        given = [score for score in scores if score is not None]
        self._metrics.record(**{mean: statistics.fmean(given) if given else math.nan})
        self._metrics.record(**{std: statistics.stdev(given) if len(given) > 1 else math.nan})

    def _record_means(self, items: Sequence[tuple[str, float]]) -> None:
        by_name = defaultdict(list)
        for name, value in items:
            by_name[name].append(value)
        self._metrics.record(**{name: statistics.fmean(values) for name, values in by_name.items()})

    def _is_first(self, topic: str) -> bool:
        is_first = topic not in self._warned_of
        self._warned_of.add(topic)
        return is_first


def _metrics_of(sample: Row) -> list[tuple[str, float]]:
    """A pooled share comes once for each of its items."""
    counts = sample.get("counts", {})
    return [(name, value) for name, value in sample.get("metrics", {}).items() for _ in range(counts.get(name, 1))]


class CompletionsLog:
    """`trainer.log_completions`: the latest sampled batch as a table, wherever TRL would put one. For rank 0."""

    def __init__(self, args: GRPOConfig) -> None:
        self._args, self._folder = args, Path(args.output_dir, "completions")
        self._uploads: CommitScheduler | None = None

    def write(self, step: int, samples: Sequence[Row]) -> None:
        if not samples:
            return
        samples = redact(list(samples))
        texts = {name: [sample[name] for sample in samples] for name in ("prompt", "completion")}
        rewards, extra = _columns(samples, "rewards"), _columns(samples, "metrics") | _columns(samples, "extra")
        advantages = [sample["advantage"] or 0.0 for sample in samples]
        taken = {"step", *texts, *rewards, "advantage"}
        extra = {f"extra/{name}" if name in taken else name: values for name, values in extra.items()}
        shown = {name: [float("nan") if v is None else v for v in values] for name, values in rewards.items()}
        count = self._args.num_completions_to_print
        print_prompt_completions_sample(*texts.values(), shown, advantages, step, count, extra)
        columns = {"step": [step] * len(samples), **texts, **rewards, **extra, "advantage": advantages}
        table = Dataset.from_dict(columns, on_mixed_types="use_json")
        self._save(table, self._folder / f"completions_{step:05d}.parquet")
        self._send(table)

    def _save(self, table: Dataset, file: Path) -> None:
        try:
            table.to_parquet(file)
        except OSError as error:
            file.unlink(missing_ok=True)
            print(f"{file} can't be written ({error}). The run goes on.")

    def _send(self, table: Dataset) -> None:
        if (repository := self._args.log_completions_hub_repo) and not self._uploads:
            self._uploads = CommitScheduler(repo_id=repository, repo_type="dataset", folder_path=self._folder, every=2)
        for name in (name for name in _TRACKERS_WITH_TABLES if name in self._args.report_to):
            frame, tracker = table.to_pandas(), importlib.import_module(name)
            if self._args.log_unique_prompts:
                frame = frame[~frame["prompt"].astype(str).duplicated()]
            tracker.log({"completions": tracker.Table(dataframe=frame)})


def _columns(samples: Sequence[Row], key: str) -> dict[str, list[object]]:
    rows = [sample.get(key, {}) for sample in samples]
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
