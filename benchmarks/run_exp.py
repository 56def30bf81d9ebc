"""exp's side: an ordinary run with the default settings, timed by its own metrics."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

from benchmarks.measure import Trial
from benchmarks.workloads import PPO_EPOCHS, WORKLOADS
from exp.rollout import burst
from exp.run import main
from exp.runs.files import rows_from

_EPISODES = {"env": "custom", "env._target_": "benchmarks.workloads.Script", "reward": "[custom,env]"}


def run(trial: Trial) -> list[dict[str, float]]:
    folder, shape = Path(tempfile.mkdtemp(dir=trial.folder)), WORKLOADS[trial.workload]
    record = folder.with_suffix(".jsonl") if trial.record.exists() else trial.record
    settings = {
        "run_dir": folder,
        "hardware.device": trial.device,
        "hardware.processes": 1,
        "model.path": trial.model,
        "dataset._target_": "benchmarks.workloads.prompts",
        "dataset.workload": trial.workload,
        "dataset.model": trial.model,
        "dataset.count": trial.prompts * trial.steps + 2,
        "dataset.eval_size": 2,
        "eval.samples": 1,
        "eval.max_new_tokens": 1,
        "reward.custom.function": "benchmarks.workloads.recording_reward",
        "reward.custom.kwargs.record": record,
        "trainer.max_completion_length": shape.new_tokens,
        "trainer.max_steps": trial.steps,
        "trainer.learning_rate": 1e-6,
        "trainer.save_strategy": "no",
        **(_ppo if trial.settings.get("algo") == "ppo" else _grpo)(trial),
        **(_EPISODES | {"env.max_turns": shape.turns} if shape.turns > 1 else {}),
        **trial.settings,
    }
    with _same_tokens(trial.draws) if trial.device == "cpu" else nullcontext():  # a CUDA graph can't look one up
        if status := main([f"{key}={value}" for key, value in settings.items()]):
            sys.exit(status)
    batches = [json.loads(line) for line in record.read_text().splitlines()]
    return [
        {
            **{name: row[f"time/{name}"] for name in ("step", "sampling", "reward")},
            "reply_tokens": sum(map(len, batch["completions"])),
            "other_replies": batch != recorded,
        }
        for row, batch, recorded in zip(rows_from(folder / "metrics.jsonl", 1), batches, trial.batches(), strict=True)
    ]


@contextmanager
def _same_tokens(file: Path) -> Iterator[None]:
    """Each token is chosen by a random number that follows from the run's seed, but in another precision that may
    choose another. So every choice is still made, and then replaced by the one that this number first gave."""
    known = dict(json.loads(file.read_text())) if file.exists() else {}
    choose = burst.next_tokens

    def replayed(logits: Tensor, draws: Tensor, *more: Any) -> tuple[Tensor, Tensor]:
        own, log_probs = choose(logits, draws, *more)
        pairs = zip(draws.flatten().tolist(), own.flatten().tolist(), strict=True)
        tokens = own.new_tensor([[known.setdefault(draw, token)] for draw, token in pairs])
        return tokens, log_probs + logits.gather(1, tokens) - logits.gather(1, own)

    def next_tokens(logits: Tensor, draws: Tensor, history: Any, sampling: Any) -> tuple[Tensor, Tensor]:
        is_self_check = not sampling.end_ids
        return (choose if is_self_check else replayed)(logits, draws, history, sampling)

    with mock.patch.object(burst, "next_tokens", next_tokens):
        yield
    file.write_text(json.dumps(list(known.items())))


def _grpo(trial: Trial) -> dict[str, Any]:
    return {
        "reward": "custom",
        "trainer.num_generations": WORKLOADS[trial.workload].group,
        "trainer.per_device_train_batch_size": WORKLOADS[trial.workload].group,
        "trainer.gradient_accumulation_steps": trial.prompts,
        "trainer.beta": 0,
    }


def _ppo(trial: Trial) -> dict[str, Any]:
    return {
        "reward": "[rm,custom]",
        "reward.rm.path": trial.reward_model,
        "reward.custom.weight": 0,
        "algo.critic": "rm",
        "trainer.per_device_train_batch_size": trial.prompts,
        "trainer.num_ppo_epochs": PPO_EPOCHS,
        "trainer.num_mini_batches": 1,
    }
