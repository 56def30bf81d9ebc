"""TRL's side: its GRPOTrainer, unchanged but for timers, made to draw the replies that exp drew."""

import os
from contextlib import nullcontext
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from benchmarks.measure import Trial
from benchmarks.replay import Timers, replaying
from benchmarks.workloads import LORA, WORKLOADS, prompts, reward

_CUE_TOKENS = 3  # the end of a prompt, which also ends every observation


def run(trial: Trial) -> list[dict[str, float]]:
    shape, timers = WORKLOADS[trial.workload], Timers()
    batches: list[dict[str, Any]]
    if trial.workload == "probe":
        batches = [{"prompts": [row["prompt"]] * shape.group} for row in prompts("probe", trial.model, 1)]
    else:  # a step of `system` takes a CPU a minute or more, beside which warming up counts for little
        batches = trial.batches()[-1:] if trial.device == "cpu" and trial.workload == "system" else trial.batches()

    class Timed(GRPOTrainer):
        def _generate(self, prompts: list[Any]) -> Any:
            batch = batches[self.state.global_step]
            recorded = batch.get("completions")
            with timers.timing("sampling"), replaying(recorded) if recorded and shape.turns == 1 else nullcontext():
                result = super()._generate(prompts)
            assert (prompts, result[1]) == (batch["prompts"], recorded or result[1])
            timers.steps[-1]["reply_tokens"] = sum(map(len, result[1]))
            return result

        def _calculate_rewards(self, *arguments: Any) -> Any:
            with timers.timing("reward"):
                return super()._calculate_rewards(*arguments)

    def play(prompts: list[Any], trainer: GRPOTrainer) -> dict[str, Any]:
        return _play(trainer, prompts, batches[trainer.state.global_step]["completions"])

    dtype, micro_batch = trial.settings["dtype"], trial.settings["micro_batch"]
    arguments = GRPOConfig(
        output_dir=trial.folder,
        use_cpu=trial.device == "cpu",
        bf16=dtype == "bfloat16",
        model_init_kwargs={"dtype": dtype},
        activation_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=trial.prompts * shape.group // micro_batch,
        num_generations=shape.group,
        max_completion_length=shape.new_tokens,
        max_steps=len(batches),
        shuffle_dataset=False,
        save_strategy="no",
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)
    rows = Dataset.from_dict({"prompt": [prompt for batch in batches for prompt in batch["prompts"][:: shape.group]]})
    parts = {
        "peft_config": LoraConfig(task_type="CAUSAL_LM", **LORA),
        "rollout_func": play if shape.turns > 1 else None,
    }
    Timed(trial.model, reward, arguments, rows, callbacks=[timers], **parts).train()
    return timers.steps


def _play(trainer: GRPOTrainer, prompts: list[Any], episodes: list[list[int]]) -> dict[str, Any]:
    """TRL's own loop of turns goes on only after a tool call. This one samples each turn as that one does."""
    starts = trainer._tokenize_prompts(prompts)[0]
    own: list[list[int]] = [[] for _ in episodes]  # for each token so far, whether the model wrote it
    while playing := [row for row, ids in enumerate(episodes) if len(own[row]) < len(ids)]:
        histories = [starts[row] + episodes[row][: len(own[row])] for row in playing]
        turns = [_next_turn(trainer, episodes[row][len(own[row]) :], starts[row][-_CUE_TOKENS:]) for row in playing]
        with replaying([reply for reply, _ in turns]), torch.no_grad():
            replies = trainer._generate_single_turn(histories, None, {}, 1)[0]
        assert replies == [reply for reply, _ in turns]
        for row, (reply, observed) in zip(playing, turns, strict=True):
            own[row] += [1] * len(reply) + [0] * observed
    return {"prompt_ids": starts, "completion_ids": episodes, "logprobs": None, "env_mask": own}


def _next_turn(trainer: GRPOTrainer, ids: list[int], cue: list[int]) -> tuple[list[int], int]:
    """The reply with which these tokens begin, and the length of the observation after it."""
    reply = ids[: trainer.args.max_completion_length]
    reply = reply[: next((n for n, token in enumerate(reply, 1) if token in trainer.eos_token_ids), len(reply))]
    rest = ids[len(reply) :]
    return reply, next((n for n in range(len(cue), len(rest)) if rest[n - len(cue) : n] == cue), len(rest))
