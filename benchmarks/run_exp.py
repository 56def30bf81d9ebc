"""exp's side: an ordinary run with the default settings, timed by its own metrics."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import Trial
from benchmarks.workloads import GROUP_SIZE, PPO_EPOCHS, WORKLOADS
from exp.run import main
from exp.runs.files import rows_from


def run(trial: Trial) -> list[dict[str, float]]:
    trial.record.unlink(missing_ok=True)
    folder = Path(tempfile.mkdtemp(dir=trial.folder))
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
        "reward.custom.kwargs.record": trial.record,
        "trainer.max_completion_length": WORKLOADS[trial.workload].new_tokens,
        "trainer.max_steps": trial.steps,
        "trainer.learning_rate": 1e-6,
        "trainer.save_strategy": "no",
        **(_ppo if trial.settings.get("algo") == "ppo" else _grpo)(trial),
        **trial.settings,
    }
    if status := main([f"{key}={value}" for key, value in settings.items()]):
        sys.exit(status)
    return [
        {
            **{name: row[f"time/{name}"] for name in ("step", "sampling", "reward")},
            "reply_tokens": sum(map(len, batch["completions"])),
        }
        for row, batch in zip(rows_from(folder / "metrics.jsonl", 1), trial.batches(), strict=True)
    ]


def _grpo(trial: Trial) -> dict[str, Any]:
    return {
        "reward": "custom",
        "trainer.per_device_train_batch_size": GROUP_SIZE,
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
