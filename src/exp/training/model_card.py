"""The README of a trained model."""

import re
import textwrap
from pathlib import Path

from huggingface_hub import ModelCardData

from exp.config.credentials import mask
from exp.models.rounding import describe_rounding
from exp.runs.folder import RunFolder, as_exported
from exp.terminal.results import result_rows


def model_card(folder: RunFolder, base_model: str, algorithm: str, adapter: bool, auto_class: str) -> str:
    header = ModelCardData(
        base_model=None if Path(base_model).is_dir() else base_model,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-classification" if auto_class.endswith("Classification") else "text-generation",
        tags=["exp", "trl", algorithm.lower()],
    )
    evaluation = as_exported(folder.read_evaluation())
    scores = "\n".join("".join(f"{cell:<26}" for cell in row).rstrip() for row in result_rows(evaluation))
    sections = [
        f"---\n{header.to_yaml()}\n---",
        f"# A model trained with {algorithm}",
        f"{'A LoRA adapter for' if adapter else 'Whole weights, trained from'}:",
        _code(base_model),
        *_merge_note(folder),
        "## Use",
        _code(_usage(base_model, adapter, auto_class)),
        "## Held-out scores",
        f"Mean over {evaluation['after']['reward']['n']} prompts, with 95% interval. They measure what it was "
        "trained for, so they don't show whether it got worse in other ways.",
        _code(scores),
        "## Command",
        _code(mask(folder.read_record()["command"])),
    ]
    return "\n\n".join(sections) + "\n"


def _merge_note(folder: RunFolder) -> list[str]:
    if not (merge := folder.read_record().get("merge")):
        return []
    if merge["dtype"] == "float32":
        return ["A LoRA adapter was merged in float32. Load it so, since 16 bits would round a small adapter away."]
    return [f"A LoRA adapter was merged in. {describe_rounding(**merge).capitalize()}."]


def _usage(base_model: str, adapter: bool, auto_class: str) -> str:
    here = '"path/to/this/folder"'
    if not auto_class.startswith("Auto"):
        return f"# transformers has no {auto_class}, so exp builds it.\nreward=rm reward.rm.path=path/to/this/folder"
    if not adapter:
        return f"from transformers import {auto_class}\n\nmodel = {auto_class}.from_pretrained({here})"
    if auto_class == "AutoModelForCausalLM":
        imports = "from peft import AutoPeftModelForCausalLM\nfrom transformers import GenerationConfig"
        model = f"AutoPeftModelForCausalLM.from_pretrained({here})"
    else:
        imports = f"from peft import PeftModel\nfrom transformers import {auto_class}, GenerationConfig"
        model = f"PeftModel.from_pretrained({auto_class}.from_pretrained({base_model!r}), {here})"
    stops = f"model.get_base_model().generation_config = GenerationConfig.from_pretrained({here})  # its stop tokens"
    return f"{imports}\n\nmodel = {model}\n{stops}"


def _code(text: str) -> str:
    return textwrap.indent(re.sub(r"\r\n?", "\n", text), "    ")
