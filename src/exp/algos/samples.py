"""A rehearsal's look at the first training prompt: what each model will read, and what each reward makes of it."""

import torch
from transformers import TrainerState

from exp.algos.base import Trial
from exp.algos.task import Task
from exp.data.records import reply_to
from exp.errors import UserError
from exp.rewards.combined import Reward, RewardError, Rewards
from exp.rewards.model import RewardModel
from exp.rollout.record import Request
from exp.rollout.settings import Stopper

_REPLY = "I am sorry to hear that."


def show_sample(task: Task, trial: Trial) -> None:
    record = (task.splits.train or task.splits.held_out)[0]
    tokenizer, prompt = task.policy.tokenizer, record["prompt"]
    prompt_ids = task.encoder.encode(prompt)
    reply_ids = [*tokenizer.encode(_REPLY, add_special_tokens=False), min(task.eval_sampling.end_ids)]
    rollout = Stopper(tokenizer, task.eval_sampling).finish(Request(tuple(prompt_ids), 0, 0), reply_ids)
    lines = [("sample", f"the policy reads {tokenizer.decode(prompt_ids)!r}, and suppose it says {rollout.text!r}")]
    for reward in _to_try(task, trial):
        if isinstance(reward.function, RewardModel):
            lines.append(("", f"{reward.name} reads {reward.function.reads(record, reply_to(prompt, rollout.text))!r}"))
        if reward.is_stand_in or trial == "none":
            continue
        rows = task.job.config.trainer.get("num_generations", 1)  # some rewards compare the replies of a group
        try:
            scores = Rewards([reward]).score([record] * rows, [rollout] * rows, trainer_state=TrainerState())
        except RewardError as error:
            advice = "If it can work only on a compute node, set launcher.try_rewards=false."
            slurm = task.job.config.launcher.name == "slurm"
            raise UserError(f"On the first training row, {error}" + f"\n{advice}" * slurm) from error
        lines.append(("", f"{reward.name} gives {scores[0][reward.name]}"))
    task.job.say(lines)


def _to_try(task: Task, trial: Trial) -> list[Reward]:
    if trial != "all":
        return task.rewards.each
    return Rewards.load(task.job.config.reward, task.splits.train.column_names, torch.device("cpu")).each
