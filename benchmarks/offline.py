"""SFT and DPO, by exp or by TRL's bare trainers. All rows have one length, so every batch costs the same."""

import json
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import Trial
from benchmarks.workloads import LORA

BATCH, _PROMPT_WORDS, _REPLY_WORDS, _HELD_OUT = 4, 40, 48, 2
_WORDS = "the day was good and we like it very much so you".split()  # one token each
ROW_TOKENS = {"sft": 120, "dpo": 240}  # about, with the chat template's own
_UNTIMED = {"sampling": 0.0, "reward": 0.0}


def run(trial: Trial) -> list[dict[str, float]]:
    sides = ["completion"] if trial.workload == "sft" else ["chosen", "rejected"]
    chance = random.Random(0)

    def turn(role: str, words: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(chance.choices(_WORDS, k=words))}]

    rows = [
        {"prompt": turn("user", _PROMPT_WORDS), **{side: turn("assistant", _REPLY_WORDS) for side in sides}}
        for _ in range(BATCH * trial.steps + _HELD_OUT)
    ]
    seconds = (_trl if "micro_batch" in trial.settings else _exp)(trial, rows)
    return [{"step": step, "reply_tokens": BATCH * len(sides) * _REPLY_WORDS, **_UNTIMED} for step in seconds]


def _exp(trial: Trial, rows: list[dict[str, Any]]) -> list[float]:
    from exp.run import main
    from exp.runs.files import rows_from

    data, folder = Path(trial.folder) / "rows.jsonl", Path(tempfile.mkdtemp(dir=trial.folder))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        **{"algo": trial.workload, "run_dir": folder, "model.path": trial.model},
        **{"hardware.device": trial.device, "hardware.processes": 1},
        **{"dataset": "file", "dataset.path": data, "dataset.eval_size": _HELD_OUT},
        **{f"trainer.{name}": "null" if value is None else value for name, value in _shared(trial).items()},
    }
    if status := main([f"{key}={value}" for key, value in settings.items()]):
        sys.exit(status)
    return [row["time/step"] for row in rows_from(folder / "metrics.jsonl", 1)]


def _trl(trial: Trial, rows: list[dict[str, Any]]) -> list[float]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    from benchmarks.replay import Timers

    timers, name = Timers(), trial.workload.upper()
    dtype, micro_batch = trial.settings["dtype"], trial.settings["micro_batch"]
    batch = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH // micro_batch}
    arguments = getattr(trl, f"{name}Config")(
        output_dir=trial.folder,
        use_cpu=trial.device == "cpu",
        bf16=dtype == "bfloat16",
        model_init_kwargs={"dtype": dtype},
        activation_checkpointing=False,
        **_shared(trial) | batch,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)
    parts = {"train_dataset": Dataset.from_list(rows), "peft_config": LoraConfig(task_type="CAUSAL_LM", **LORA)}
    getattr(trl, f"{name}Trainer")(trial.model, args=arguments, callbacks=[timers], **parts).train()
    return [step["step"] for step in timers.steps]


def _shared(trial: Trial) -> dict[str, Any]:
    sizes = {"per_device_train_batch_size": BATCH, "max_steps": trial.steps, "pad_to_multiple_of": None}
    return {**sizes, "save_strategy": "no"}
