"""PPO: exp against the last TRL that had a PPOTrainer, on the same tokens."""

import site
import subprocess
import venv
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.measure import Trial
from benchmarks.table import HEADER, compare_in_turns, required
from benchmarks.workloads import PPO_EPISODES, PPO_EPOCHS, WORKLOADS

_OLD_TRL = "1.12.0"


def our_side(trial: Trial) -> Trial:
    _save_reward_model(trial)
    return replace(trial, prompts=PPO_EPISODES, settings={"algo": "ppo"})


def compare(trial: Trial) -> None:
    ours, shape = our_side(trial), WORKLOADS[trial.workload]
    length = f"{shape.prompt_tokens} +/- {shape.spread}" if shape.spread else shape.prompt_tokens
    print(f"\nppo: {PPO_EPISODES} prompts of {length} tokens, at most {shape.new_tokens} new, ", end="")
    print(f"{PPO_EPOCHS} epochs, a separate critic\n{HEADER}")
    python = _old_trl(Path(trial.folder) / "venv")
    required(ours, "exp, for TRL to replay")
    probes = []
    for micro_batch, checkpointing in [(1, True), (1, False), (2 if trial.device == "cpu" else PPO_EPISODES, False)]:
        settings = {"micro_batch": micro_batch, "checkpointing": checkpointing}
        label = f"TRL {_OLD_TRL}: batch {micro_batch}{', ckpt' if checkpointing else ''}"
        theirs = replace(ours, runner="run_trl_ppo", settings=settings)
        probes.append((theirs, required(theirs, label, python)))
    best, _ = min(probes, key=lambda probe: probe[1].step)
    compare_in_turns(ours, best, min(result.peak_gb for _, result in probes), python)


def _old_trl(folder: Path) -> str:
    """A venv with its own TRL, which takes every other package from ours so that only the trainers differ."""
    venv.create(folder, with_pip=True)
    python = str(folder / "bin" / "python")
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", f"trl=={_OLD_TRL}"], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    return python


def _save_reward_model(trial: Trial) -> None:
    """The policy with a random head, since the old trainer takes no reward with another tokenizer."""
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(trial.model, num_labels=1).save_pretrained(trial.reward_model)
    AutoTokenizer.from_pretrained(trial.model).save_pretrained(trial.reward_model)
