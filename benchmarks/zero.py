"""ZeRO-3 against ZeRO-2 on a model so deep and narrow that a step is all host time, which a GPU would wait for."""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_check.shapes import byte_tokenizer
from benchmarks.measure import Trial
from benchmarks.table import spread
from exp.patching import environment
from exp.run import main
from exp.runs.files import rows_from
from exp.worker.process import output_to

_TURNS = 3
PACKS = 4  # on each rank, in each step
_WARM_UP, _TIMED = 1, 2  # steps
_PROMPT_TOKENS, _GROUP_SIZE = 32, 4
_BUDGET = 80  # a group has 70 tokens, with its chat template and replies
_SHAPE = {
    **{"num_hidden_layers": 36, "hidden_size": 32, "intermediate_size": 96, "vocab_size": 512},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
}


def compare(trial: Trial) -> None:
    folder = Path(trial.folder)
    model = save_narrow_model(folder / "narrow")
    print(f"\nzero: 2 ranks, LoRA on a Qwen3 of 36 layers and width 32, {PACKS} packs a step on each")
    turns = [[_step_seconds(folder, settings(model, stage, trial.device)) for stage in (2, 3)] for _ in range(_TURNS)]
    print(f"=> the median of {_TURNS} turns, and their range.\n| Stage | s/step | Against ZeRO-2 |\n|---|---|---|")
    print(f"| ZeRO-2 | {spread([two for two, _ in turns])} | |")
    print(f"| ZeRO-3 | {spread([three for _, three in turns])} | {spread([three / two for two, three in turns])} |")


def save_narrow_model(folder: Path) -> Path:
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **_SHAPE)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def settings(model: Path, stage: int, device: str) -> list[str]:
    """The budget holds one group, so each makes a pack."""
    steps = _WARM_UP + _TIMED
    return [
        *(f"hardware.device={device}", "hardware.processes=2", f"hardware/deepspeed=zero{stage}"),
        *(f"model.path={model}", "dataset._target_=benchmarks.zero.prompts", f"dataset.count={2 * PACKS * steps + 2}"),
        *("dataset.eval_size=2", "eval.samples=1", "eval.max_new_tokens=1", "trainer.max_completion_length=4"),
        *("reward=custom", "reward.custom.function=benchmarks.zero.reward", "trainer.beta=0"),
        *(f"trainer.num_generations={_GROUP_SIZE}", f"trainer.per_device_train_batch_size={_GROUP_SIZE}"),
        *(f"trainer.gradient_accumulation_steps={PACKS}", f"algo.token_budget={_BUDGET}"),
        *(f"trainer.max_steps={steps}", "trainer.learning_rate=1e-6", "trainer.save_strategy=no"),
    ]


def prompts(count: int) -> list[dict[str, str]]:
    """No two share more than the start of the chat template."""
    return [{"prompt": chr(ord("0") + number) * _PROMPT_TOKENS} for number in range(count)]


def reward(completions: list[str], **_: object) -> list[float]:
    return [float(row % _GROUP_SIZE) for row in range(len(completions))]


def _step_seconds(scratch: Path, given: list[str]) -> float:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    with environment(os.environ), output_to(folder / "terminal"):
        status = main([*given, f"run_dir={folder / 'run'}"])
    if status:
        sys.exit((folder / "terminal").read_text())
    return statistics.fmean(row["time/step"] for row in rows_from(folder / "run" / "metrics.jsonl", _WARM_UP + 1))
