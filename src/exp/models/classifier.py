"""Load a trained sequence classifier, whole or as a LoRA adapter with its head, and never with random parts."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification

from exp.config.components import import_object
from exp.errors import UserError
from exp.models.adapter import adapter_shapes, dequantized, merged, weight_shapes, with_adapter
from exp.models.source import Source
from exp.models.towers import is_language_model

_LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration")
OUTPUT_LAYER = re.compile(r"(score|classifier|(classifier|classification_head)\.out_proj)\.weight")


class ClassifierLoader:
    """Reads the config and the weights' shapes at once. For the `meta` device it downloads none of the base's."""

    def __init__(self, source: Source, class_path: str | None, device: torch.device) -> None:
        self.source, self._class_path, self._device = source, class_path, device
        self.config: PreTrainedConfig = source.read_config()
        with source.explaining_errors():
            self._adapter_shapes = adapter_shapes(source.adapter) if source.adapter else {}
            shapes = weight_shapes(source.base.weight_files(download=device.type != "meta")) | self._adapter_shapes
        heads = [shape for name, shape in shapes.items() if OUTPUT_LAYER.fullmatch(name)]
        saved_as = (self.config.architectures or [""])[0]
        if source.adapter and any(map(OUTPUT_LAYER.fullmatch, self._adapter_shapes)):
            self._name_labels(source.adapter.file("config.json"), heads[0][0])
        elif heads:
            self.config.num_labels = heads[0][0]  # a config often has just its class's default
        elif saved_as.endswith(_LANGUAGE_MODELS) and not class_path:
            what = (
                f"{source.adapter.path} is an adapter with no head, for" if source.adapter else f"{source.base.path} is"
            )
            raise UserError(f"{source.setting}.path={what} a {saved_as}: give a sequence classifier.")

    def load(self, dtype: str) -> PreTrainedModel:
        source, device = self.source, self._device
        if device.type == "meta":
            return source.skeleton(self._class(), dtype if dtype == "auto" else getattr(torch, dtype), self.config)
        if dtype == "auto":  # which, to transformers, means the checkpoint's own
            has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            dtype = "auto" if has_bf16 else "float32"
        options = {"config": self.config, "dtype": dtype, "ignore_mismatched_sizes": True}
        # Building a head draws random numbers, even one that is then overwritten.
        with source.explaining_errors(), torch.random.fork_rng([]):
            model, loading = self._class().from_pretrained(
                source.base.path, output_loading_info=True, **options, **source.options(source.base)
            )
            self._check_trained({*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])})
            if source.adapter:
                model = merged(with_adapter(dequantized(model), source.adapter, source.setting))
        return model.to(device).eval()

    def _name_labels(self, saved: Path | None, count: int) -> None:
        """The base's names are those of another head."""
        names = json.loads(saved.read_bytes()).get("id2label", {}) if saved else {}
        self.config.id2label = {index: names.get(str(index), f"LABEL_{index}") for index in range(count)}
        self.config.label2id = {name: index for index, name in self.config.id2label.items()}

    def _class(self) -> Any:
        setting = f"{self.source.setting}.model_class"
        return import_object(self._class_path, setting) if self._class_path else classifier_class(self.config)

    def _check_trained(self, not_in_base: set[str]) -> None:
        if missing := sorted(not_in_base - self._adapter_shapes.keys()):
            source = self.source
            advice = "Train the adapter with that layer in modules_to_save." if source.adapter else None
            advice = advice or f"Give a trained classifier, or its own class as {source.setting}.model_class."
            raise UserError(
                f"{source.setting}.path={(source.adapter or source.base).path} has no weights for {missing[0]}, so its "
                f"scores would be random. {advice}"
            )


def classifier_class(config: PreTrainedConfig) -> Any:
    """transformers has none for some decoders, such as Gemma 4 and Mistral 3. They get its head for decoders."""
    has_own = type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or hasattr(config, "auto_map")
    if has_own or type(config) not in MODEL_MAPPING or not is_language_model(config):
        return AutoModelForSequenceClassification
    family = next(base for base in MODEL_MAPPING[type(config)].__mro__ if base.__name__.endswith("PreTrainedModel"))
    # transformers reads a class's module to learn which attention kernels it takes.
    fields = {"config_class": type(config), "__module__": family.__module__}
    name = family.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    return type(name, (GenericForSequenceClassification, family), fields)


def length_limit(config: PreTrainedConfig, tokenizer_limit: int) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or tokenizer_limit
    if "roberta" in config.model_type or config.model_type in ("camembert", "longformer", "mpnet"):
        positions -= 2  # they count from after their padding token
    return min(positions, tokenizer_limit)
