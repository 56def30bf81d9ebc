"""The old TRL's side: its PPOTrainer, unchanged but for timers. Runs in a venv of its own."""

import itertools
import os
from contextlib import nullcontext
from typing import Any
from unittest import mock

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

from benchmarks.measure import Trial
from benchmarks.replay import Timers, replaying
from benchmarks.workloads import LORA, PPO_EPOCHS, WORKLOADS


def run(trial: Trial) -> list[dict[str, float]]:
    batches, timers = trial.batches(), Timers()
    trainer = _trainer(trial)
    trainer.add_callback(timers)
    trainer.dataloader = [_encoded(trainer.processing_class, batch["prompts"]) for batch in batches]  # unshuffled
    generate, get_reward = ppo_trainer.generate, ppo_trainer.get_reward
    recorded = enumerate(ids for batch in batches for ids in batch["completions"])

    def timed_generation(model: Any, queries: torch.Tensor, *more: Any) -> Any:
        episodes, completions = zip(*itertools.islice(recorded, len(queries)), strict=True)
        if episodes[0] % trial.prompts == 0:
            timers.on_step_begin()  # which this trainer never announces
        with timers.timing("sampling"), replaying(completions):
            sequences, logits = generate(model, queries, *more)
        replies = sequences[:, queries.shape[1] :].tolist()
        assert all(reply[: len(ids)] == ids for reply, ids in zip(replies, completions, strict=True))
        assert logits.shape[1] == max(map(len, completions))
        timers.steps[-1]["reply_tokens"] += sum(map(len, completions))
        return sequences, logits

    def timed_reward(model: Any, *arguments: Any) -> Any:
        with timers.timing("reward") if model is trainer.reward_model else nullcontext():
            return get_reward(model, *arguments)

    with mock.patch.multiple(ppo_trainer, generate=timed_generation, get_reward=timed_reward):
        trainer.train()
    return timers.steps


def _trainer(trial: Trial) -> PPOTrainer:
    dtype, micro_batch = trial.settings["dtype"], trial.settings["micro_batch"]
    tokenizer = AutoTokenizer.from_pretrained(trial.model, padding_side="left")
    tokenizer.pad_token_id = 0  # it finds padding by its id, so that must not be the end token's
    policy = AutoModelForCausalLM.from_pretrained(trial.model, dtype=dtype)
    reward, critic = (AutoModelForSequenceClassification.from_pretrained(trial.reward_model, dtype=dtype) for _ in "ab")
    get_peft_model(critic.base_model, LoraConfig(**LORA))  # in place; exp's critic has the same adapter
    arguments = PPOConfig(
        output_dir=trial.folder,
        use_cpu=trial.device == "cpu",
        bf16=dtype == "bfloat16",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=trial.prompts // micro_batch,
        local_rollout_forward_batch_size=trial.prompts,
        total_episodes=trial.prompts * trial.steps,
        num_ppo_epochs=PPO_EPOCHS,
        response_length=WORKLOADS[trial.workload].new_tokens,
        temperature=1.0,
        stop_token="eos",
        num_sample_generations=0,
        save_strategy="no",
    )
    unused = Dataset.from_dict({"input_ids": [[1]] * trial.prompts})
    lora = LoraConfig(task_type="CAUSAL_LM", **LORA)
    return PPOTrainer(arguments, tokenizer, policy, None, reward, unused, critic, eval_dataset=unused, peft_config=lora)


def _encoded(tokenizer: Any, prompts: list[Any]) -> dict[str, torch.Tensor]:
    return tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
