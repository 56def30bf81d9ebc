"""A LoRA step with several packs under ZeRO-3, which gathers every layer for each pack, against ZeRO-2's."""

import statistics

from benchmarks.gpu_check.check import Check
from benchmarks.gpu_check.runs import common_settings, train
from benchmarks.gpu_check.shapes import saved_model
from benchmarks.workloads import GROUP_SIZE, WORKLOADS
from exp.runs.files import rows_from

_PACKS, _STEPS = 4, 3  # on each rank; the first step warms up


def run(check: Check) -> None:
    model, figures = saved_model(check, "4b"), {}
    for stage in ("zero2", "zero3"):
        settings = common_settings(check, model, [*_sizes(check, model), f"hardware/deepspeed={stage}"])
        folder = train(check, settings, stage)
        rows = [row for row in rows_from(folder.metrics, 2) if "time/step" in row]
        step, sampling = (statistics.fmean(row[f"time/{name}"] for row in rows) for name in ("step", "sampling"))
        figures[stage] = {"step": step, "sampling": sampling, "peak_gb": folder.read_record().peak_memory_gb}
        check.record(**figures)
    two, three = (figures[stage]["step"] or 0 for stage in ("zero2", "zero3"))
    check.record(summary=f"{three:.2f} s a step under ZeRO-3, {two:.2f} s under ZeRO-2", ratio=three / two)


def _sizes(check: Check, model: str) -> list[str]:
    """The budget holds one group, so each makes a pack."""
    workload = "gpu-tiny" if check.tiny else "gpu-256"
    shape = WORKLOADS[workload]
    return [
        *("dataset._target_=benchmarks.workloads.prompts", f"dataset.workload={workload}", f"dataset.model={model}"),
        *(f"dataset.count={2 * _PACKS * _STEPS + 2}", f"trainer.gradient_accumulation_steps={_PACKS}"),
        *(f"trainer.per_device_train_batch_size={GROUP_SIZE}", f"trainer.max_completion_length={shape.new_tokens}"),
        f"algo.token_budget={shape.prompt_tokens + (GROUP_SIZE + 1) * shape.new_tokens}",
        *("reward.custom.function=benchmarks.workloads.reward", "trainer.beta=0", "eval.max_new_tokens=1"),
        *(f"trainer.max_steps={_STEPS}", "trainer.learning_rate=1e-6", "trainer.save_strategy=no"),
    ]
