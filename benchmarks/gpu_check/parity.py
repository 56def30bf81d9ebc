"""One update in bfloat16, by exp and by stock TRL, from the same adapter and on the same replies.

Two right results in bfloat16 differ by rounding, so both are measured against stock TRL in float32. Plain SGD makes
the update a multiple of the gradient. The second step is compared, since in the first the adapter has no effect.
"""

from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model_state_dict, set_peft_model_state_dict
from trl import GRPOConfig, GRPOTrainer

from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.runs import adapter, common_settings, distance, train
from benchmarks.gpu_check.shapes import saved_model
from benchmarks.workloads import GROUP_SIZE, LORA, reward
from exp.private import use_one_gpu
from exp.runs.files import last_row

Weights = dict[str, torch.Tensor]

_TRAINER = {
    **{"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0, "beta": 0.1},
    **{"num_generations": GROUP_SIZE, "per_device_train_batch_size": GROUP_SIZE, "gradient_accumulation_steps": 2},
}
_TIMES_TRLS_ERROR = 2
_LARGEST_ERROR = 0.25  # beyond which TRL's own would prove nothing
_LARGEST_SAMPLER_GAP = 0.03  # in nats a token


def run(check: Check) -> None:
    model, record = saved_model(check, mean_reply_length=24), check.folder / "batches.jsonl"
    settings = [
        *(f"trainer.{name}={value}" for name, value in {**_TRAINER, "max_steps": 2, "save_steps": 1}.items()),
        *("reward.custom.function=benchmarks.workloads.recording_reward", f"reward.custom.kwargs.record={record}"),
    ]
    folder = train(check, common_settings(check, model, settings))
    metrics = last_row(folder.metrics)
    gap = metrics["sampling/sampling_logp_difference/mean"]
    check.record(sampler_gap=gap, kl=metrics["kl"])
    check.require(gap <= _LARGEST_SAMPLER_GAP, f"The sampler's log-probabilities are {gap:.3f} from the trainer's.")

    start, ours = (adapter(folder.checkpoints / f"checkpoint-{step}") for step in (1, 2))
    exact, rounded = (_stock_step(check, model, start, last_row(record), dtype) for dtype in ("float32", "bfloat16"))
    error, trl_error = (distance(weights, exact) / distance(exact, start) for weights in (ours, rounded))
    summary = f"the update is {error:.2%} from that in float32, and stock TRL's is {trl_error:.2%}"
    check.record(summary=summary, error=error, trl_error=trl_error)
    allowed = min(_TIMES_TRLS_ERROR * trl_error, _LARGEST_ERROR)
    check.require(error <= allowed, f"The update may be {allowed:.2%} from that in float32, and is {error:.2%}.")


def _stock_step(check: Check, model: str, start: Weights, batch: dict[str, Any], dtype: str) -> Weights:
    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, *_: Any, **__: Any) -> Any:
            return batch["completions"], None, None

    arguments = GRPOConfig(
        str(check.folder / dtype),
        **_TRAINER,
        use_cpu=check.device == "cpu",
        bf16=dtype == "bfloat16",
        model_init_kwargs={"dtype": dtype, "device_map": None},
        activation_checkpointing=False,
        max_steps=1,
        shuffle_dataset=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    use_one_gpu(arguments)
    # exp puts plain text through the chat template, and TRL only a conversation.
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": p}]} for p in batch["prompts"][::GROUP_SIZE]])
    trainer = Replaying(model, reward, arguments, prompts, peft_config=LoraConfig(task_type="CAUSAL_LM", **LORA))
    set_peft_model_state_dict(trainer.model, start)
    trainer.train()
    return {name: weight.detach().cpu() for name, weight in get_peft_model_state_dict(trainer.model).items()}
