"""The README of a trained model."""

import re
import textwrap
from pathlib import Path

from huggingface_hub import ModelCardData

from exp.report.results import result_rows
from exp.runs.folder import RunFolder


def model_card(folder: RunFolder, base_model: str, algorithm: str, adapter: bool, auto_class: str) -> str:
    header = ModelCardData(
        base_model=None if Path(base_model).is_dir() else base_model,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation" if auto_class.endswith("LM") else "text-classification",
        tags=["exp", "trl", algorithm.lower()],
    )
    package, loader = ("peft", "AutoPeftModelForCausalLM") if adapter else ("transformers", auto_class)
    usage = f'from {package} import {loader}\n\nmodel = {loader}.from_pretrained("path/to/this/folder")'
    evaluation = folder.read_evaluation()
    scores = "\n".join("".join(f"{cell:<26}" for cell in row).rstrip() for row in result_rows(evaluation))
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# A model trained with {algorithm}",
        f"{'A LoRA adapter for' if adapter else 'Whole weights, trained from'}:",
        _code(base_model),
        "## Use",
        _code(usage),
        "## Held-out scores",
        f"Mean over {evaluation['after']['reward']['n']} prompts, with 95% interval. They measure what it was "
        "trained for, so they don't show whether it got worse in other ways.",
        _code(scores),
        "## Command",
        _code(folder.read_record()["command"]),
    ]
    return "\n\n".join(sections) + "\n"


def _code(text: str) -> str:
    return textwrap.indent(re.sub(r"\r\n?", "\n", text), "    ")
