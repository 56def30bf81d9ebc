"""Sequence classifiers: a trained one that gives rewards, and the model from which `algo=reward_model` trains one."""

import json
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.modeling_layers import GenericForSequenceClassification

from exp.config.components import import_object
from exp.config.schema import HardwareConfig, ModelConfig
from exp.errors import UserError
from exp.models.adapter import adapter_shapes, dequantized, merge_adapter, weight_shapes, with_adapter
from exp.models.policy import PolicyLoader
from exp.models.precision import frozen_dtype
from exp.models.sharding import local_shard, unsharded
from exp.models.source import ModelSource
from exp.models.tokenizer import load_tokenizer
from exp.models.trunk import is_language_model, loads_without_towers

_LANGUAGE_MODELS = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration")
_OUTPUT_LAYER = re.compile(r"(score|classifier|(classifier|classification_head)\.out_proj)\.weight")


class ClassifierLoader:
    """Loads a trained classifier, whole or as a LoRA adapter with its head, and never with random parts.

    It reads the config and the weights' shapes at once. For the `meta` device it downloads none of the base's weights.
    """

    def __init__(self, source: ModelSource, class_path: str | None, device: torch.device) -> None:
        self.source, self._class_path, self._device = source, class_path, device
        self.config: PreTrainedConfig = source.read_config()
        with source.explaining_errors():
            self._adapter_shapes = adapter_shapes(source.adapter) if source.adapter else {}
            shapes = weight_shapes(source.base.weight_files(download=device.type != "meta")) | self._adapter_shapes
        heads = [shape for name, shape in shapes.items() if _OUTPUT_LAYER.fullmatch(name)]
        saved_as = (self.config.architectures or [""])[0]
        if source.adapter and any(map(_OUTPUT_LAYER.fullmatch, self._adapter_shapes)):
            self._name_labels(source.adapter.file("config.json"), heads[0][0])
        elif heads:
            self.config.num_labels = heads[0][0]  # a config often has just its class's default
        elif saved_as.endswith(_LANGUAGE_MODELS) and not class_path:
            what = (
                f"{source.adapter.path} is an adapter with no head, for" if source.adapter else f"{source.base.path} is"
            )
            raise UserError(f"{source.setting}.path={what} a {saved_as}: give a sequence classifier.")

    def load(self, dtype: str, has_bf16: bool = False) -> PreTrainedModel:
        source, device = self.source, self._device
        if device.type == "meta":
            return source.skeleton(self._class(), dtype if dtype == "auto" else getattr(torch, dtype), self.config)
        chosen = frozen_dtype(dtype, device, has_bf16, self.config, bool(source.adapter))
        options = {"config": self.config, "dtype": chosen, "ignore_mismatched_sizes": True}
        # Building a head draws random numbers, even one that is then overwritten.
        with source.explaining_errors(), torch.random.fork_rng([]):
            model, loading = self._class().from_pretrained(
                source.base.path, output_loading_info=True, **options, **source.options(source.base)
            )
            self._check_trained(_not_loaded(loading))
            if source.adapter:
                model = merge_adapter(with_adapter(dequantized(model), source.adapter, source.setting))
        if dtype == "auto" and device.type == "cpu" and model.dtype != torch.float32:
            _output_in_float32(model)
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


def _output_in_float32(model: PreTrainedModel) -> None:
    """In 16 bits, close scores would tie."""
    for name, layer in model.named_modules():
        if _OUTPUT_LAYER.fullmatch(f"{name}.weight") and isinstance(layer, torch.nn.Linear):
            layer.float().register_forward_pre_hook(lambda _, inputs: inputs[0].float())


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


class RewardModelLoader(PolicyLoader):
    """Loads any trunk to train, under a head with one output."""

    auto_class: Any = AutoModelForSequenceClassification
    saves_adapters = False  # an adapter has no config, in which a classifier keeps its labels and padding token
    may_lack_head = True
    writes_text = False

    def __init__(self, config: ModelConfig, hardware: HardwareConfig, device: torch.device, head_only: bool) -> None:
        super().__init__(config, hardware, device)
        self._head_only = head_only
        self._new_layers: list[str] = []

    @property
    def context_length(self) -> int | None:
        return length_limit(self.architecture, self.tokenizer.model_max_length)

    def load_trainable(self) -> PreTrainedModel | PeftModel:
        if not self._head_only:
            return super().load_trainable()
        self._is_trained = True
        model = self.load_start().requires_grad_(True)
        for name, weight in model.base_model.named_parameters(prefix=model.base_model_prefix):
            weight.requires_grad_(name.rpartition(".")[0] in self._new_layers)
        return model

    def make_trainable(self, model: PreTrainedModel, *_: Any) -> PreTrainedModel | PeftModel:
        in_trunk = [name for name in self._new_layers if name.startswith(f"{model.base_model_prefix}.")]
        head = [name for name, part in model.named_children() if part is not model.base_model and [*part.parameters()]]
        return super().make_trainable(model, "SEQ_CLS", trained_whole=[*head, *in_trunk])

    def _read_tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.config, self.source, needs_eos=False)

    def _check_tokenizer_and_config(self) -> None:
        if self.tokenizer.pad_token is None:
            raise UserError("The tokenizer has no padding token. Name one with model.special_tokens.pad_token=...")
        self._check_special_tokens()

    def _choose_class(self) -> None:
        self.auto_class = classifier_class(self._config_and_arguments()[0])

    def _config_and_arguments(self) -> tuple[Any, dict[str, Any]]:
        config, arguments = super()._config_and_arguments()
        if self.source.adapter and loads_without_towers(config) and not self._adapter_has_towers():
            config = config.get_text_config()  # as the adapter's own base was
        config.id2label, config.label2id, config.problem_type = {0: "reward"}, {"reward": 0}, None
        config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        return config, arguments

    def _load(self, options: dict[str, Any], merge: bool = True) -> PreTrainedModel:
        source, (config, _) = self.source, self._config_and_arguments()
        kwargs = {name: value for name, value in self.config.kwargs.items() if name not in _config_fields(config)}
        options = {**options, **source.options(source.base), **kwargs, "config": config}
        with source.explaining_errors(), unsharded() if source.adapter else nullcontext():
            model, loading = self._model_class().from_pretrained(
                source.base.path, ignore_mismatched_sizes=True, output_loading_info=True, **options
            )
            new = _not_loaded(loading)
            self._new_layers = sorted({name.rpartition(".")[0] for name in new})
            for weight in (model.get_parameter(name) for name in new if _OUTPUT_LAYER.fullmatch(name)):
                local_shard(weight).zero_()  # a random head's opinions would take steps to undo
            return self._with_saved_adapter(model, merge)  # it may be a language model's, such as that of an SFT run


def _not_loaded(loading: dict[str, Any]) -> set[str]:
    """The weights that `from_pretrained` drew at random, since the checkpoint has none that fit."""
    return {*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])}


def _config_fields(config: PreTrainedConfig) -> set[str]:
    return config.to_dict().keys() - {"dtype", "quantization_config"}
