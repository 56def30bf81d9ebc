"""SFT and DPO against TRL's bare trainers. All rows have one length, so every batch costs the same."""

import json
import os
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.measure import Result, Trial
from benchmarks.table import required
from benchmarks.workloads import LORA

_BATCH, _PROMPT_WORDS, _REPLY_WORDS, _HELD_OUT = 4, 40, 48, 2
_WORDS = "the day was good and we like it very much so you".split()  # one token each
_TURNS = ("exp", "TRL", "TRL", "exp", "exp", "TRL")  # the two are closer than a shared machine is steady
_UNTIMED = {"sampling": 0.0, "reward": 0.0}


def compare(trial: Trial) -> None:
    print(f"\n{trial.workload}")
    results: dict[str, list[Result]] = {side: [] for side in _TURNS}
    for side in _TURNS:
        results[side].append(required(replace(trial, runner="offline", settings={"side": side}), side))
    step = {side: fmean(result.step for result in runs) for side, runs in results.items()}
    peak = {side: fmean(result.peak_gb for result in runs) for side, runs in results.items()}
    print(f"=> {step['exp'] / step['TRL']:.2f}x TRL's step time, {peak['exp'] / peak['TRL']:.2f}x its peak memory")


def run(trial: Trial) -> list[dict[str, float]]:
    sides = ["completion"] if trial.workload == "sft" else ["chosen", "rejected"]
    chance = random.Random(0)

    def turn(role: str, words: int) -> list[dict[str, str]]:
        return [{"role": role, "content": " ".join(chance.choices(_WORDS, k=words))}]

    rows = [
        {"prompt": turn("user", _PROMPT_WORDS), **{side: turn("assistant", _REPLY_WORDS) for side in sides}}
        for _ in range(_BATCH * trial.steps + _HELD_OUT)
    ]
    seconds = (_exp if trial.settings["side"] == "exp" else _trl)(trial, rows)
    return [{"step": step, "reply_tokens": _BATCH * len(sides) * _REPLY_WORDS, **_UNTIMED} for step in seconds]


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

    on_gpu, timers, name = trial.device == "cuda", Timers(), trial.workload.upper()
    arguments = getattr(trl, f"{name}Config")(
        output_dir=trial.folder,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
        activation_checkpointing=False,
        **_shared(trial),
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)
    parts = {"train_dataset": Dataset.from_list(rows), "peft_config": LoraConfig(task_type="CAUSAL_LM", **LORA)}
    getattr(trl, f"{name}Trainer")(trial.model, args=arguments, callbacks=[timers], **parts).train()
    return [step["step"] for step in timers.steps]


def _shared(trial: Trial) -> dict[str, Any]:
    sizes = {"per_device_train_batch_size": _BATCH, "max_steps": trial.steps, "pad_to_multiple_of": None}
    return {**sizes, "save_strategy": "no"}
