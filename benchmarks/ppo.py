"""What PPO's trials need: a reward model, and the last TRL that had a PPOTrainer."""

import site
import subprocess
import venv
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.measure import Trial
from benchmarks.workloads import PPO_EPISODES

_OLD_TRL = "1.12.0"


def our_side(trial: Trial) -> Trial:
    _save_reward_model(trial)
    return replace(trial, prompts=PPO_EPISODES, settings={"algo": "ppo"})


def old_trl(folder: Path) -> str:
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
