"""TRL's side: its GRPOTrainer, unchanged but for timers, made to draw the replies that exp drew."""

import os
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from benchmarks.measure import Trial
from benchmarks.replay import Timers, replaying
from benchmarks.workloads import GROUP_SIZE, LORA, WORKLOADS, reward


def run(trial: Trial) -> list[dict[str, float]]:
    batches, timers = trial.batches(), Timers()

    class Timed(GRPOTrainer):
        def _generate(self, prompts: list[Any]) -> Any:
            batch = batches[self.state.global_step]
            with timers.timing("sampling"), replaying(batch["completions"]):
                result = super()._generate(prompts)
            assert (prompts, result[1]) == (batch["prompts"], batch["completions"])
            timers.steps[-1]["reply_tokens"] = sum(map(len, result[1]))
            return result

        def _calculate_rewards(self, *arguments: Any) -> Any:
            with timers.timing("reward"):
                return super()._calculate_rewards(*arguments)

    on_gpu, micro_batch = trial.device == "cuda", trial.settings["micro_batch"]
    arguments = GRPOConfig(
        output_dir=trial.folder,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
        activation_checkpointing=trial.settings["checkpointing"],
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=trial.prompts * GROUP_SIZE // micro_batch,
        num_generations=GROUP_SIZE,
        max_completion_length=WORKLOADS[trial.workload].new_tokens,
        max_steps=trial.steps,
        shuffle_dataset=False,
        save_strategy="no",
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)
    prompts = Dataset.from_dict({"prompt": [prompt for batch in batches for prompt in batch["prompts"][::GROUP_SIZE]]})
    lora = LoraConfig(task_type="CAUSAL_LM", **LORA)
    Timed(trial.model, reward, arguments, prompts, peft_config=lora, callbacks=[timers]).train()
    return timers.steps
