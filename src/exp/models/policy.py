"""Load the policy: first what is cheap to read and check, and its weights only when asked."""

import importlib.util
from contextlib import nullcontext
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from exp.config.components import import_object
from exp.config.schema import HardwareConfig, ModelConfig
from exp.config.suggest import did_you_mean
from exp.errors import UserError, first_line
from exp.models.precision import check_dtype, choose_attention, choose_precision
from exp.models.sharding import unsharded
from exp.models.source import find_source
from exp.models.tokenizer import load_tokenizer


def check_model(config: ModelConfig, hardware: HardwareConfig) -> None:
    """Refuse settings that can't work together. Reads no file."""
    check_dtype(config, hardware)
    if config.model_class:
        import_object(config.model_class, "model.model_class")
    _check_attention(config.attention, hardware)
    if not config.quantization:
        return
    if config.lora is None:
        raise UserError("model.quantization freezes the weights, so it needs LoRA. Remove model.lora=null.")
    if hardware.deepspeed.stage == 3:
        raise UserError("ZeRO-3 can't shard model.quantization's weights. Use hardware/deepspeed=zero2.")
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("model.quantization needs the quantization extra: pip install bitsandbytes")


def _check_attention(name: str, hardware: HardwareConfig) -> None:
    known = ["auto", "eager", *AttentionInterface().valid_keys()]
    if name not in known and "/" not in name:  # with a slash, it is a kernel on the hub
        raise UserError(f"model.attention={name} is not one of transformers' kernels.{did_you_mean(name, known)}")
    if name.startswith("flash") and hardware.device == "cpu":
        raise UserError(f"model.attention={name} needs a GPU. Use model.attention=auto.")


class PolicyLoader:
    auto_class: Any = AutoModelForCausalLM
    saves_adapters = True

    def __init__(self, config: ModelConfig, hardware: HardwareConfig, device: torch.device) -> None:
        self.config = config
        self.source = find_source("model", config.path, config.revision, config.trust_remote_code)
        self.architecture = self.source.read_config().get_text_config()
        self.tokenizer = self._read_tokenizer()
        self.precision = choose_precision(config, hardware, self.architecture.dtype)
        self._hardware = hardware
        self._device = device
        self._check_fit()

    @property
    def context_length(self) -> int | None:
        return getattr(self.architecture, "max_position_embeddings", None)

    def load_start(self) -> PreTrainedModel:
        """The model that training starts from: the base, with `model.path`'s adapter merged in if it is one."""
        if self._device.type == "meta":
            return self.source.skeleton(self._model_class(), self.precision.weights)
        options: dict[str, Any] = {"dtype": self.precision.weights}
        if attention := choose_attention(self.config, self._hardware, self.precision):
            options["attn_implementation"] = attention
        if self.config.quantization:
            options |= {"quantization_config": self._quantization(), "device_map": {"": self._device}}
            return _kept_differentiable(self._load(options))
        return self._load(options)

    def load_for_merging(self) -> PreTrainedModel:
        """The same model, whole and unquantized on the CPU, in float32 so that a small update survives."""
        with unsharded():
            return self._load({"dtype": torch.float32})

    def load_trainable(self) -> PreTrainedModel | PeftModel:
        if self.source.adapter and self.config.quantization:
            raise UserError(
                "model.path is an adapter, which model.quantization would erase. Set model.quantization=null."
            )
        return self.make_trainable(self.load_start())

    def make_trainable(
        self, model: PreTrainedModel, task_type: str | None = "CAUSAL_LM", trained_whole: list[str] | None = None
    ) -> PreTrainedModel | PeftModel:
        """With `model.lora`'s adapter, or else with all weights unfrozen."""
        if (lora := self.config.lora) is None:
            return model.requires_grad_(True)
        single_name = isinstance(lora.targets, str) and lora.targets.isidentifier()
        targets = [lora.targets] if single_name else lora.targets  # peft reads a string as a regex of full names
        _check_targets(model, targets)
        settings = LoraConfig(
            task_type=task_type,
            r=lora.r,
            lora_alpha=lora.alpha,
            target_modules=targets,
            lora_dropout=lora.dropout,
            modules_to_save=trained_whole,
        )
        # ZeRO-3 gathers parameters into one buffer, so adapters must share the base's dtype there.
        upcast = self._hardware.deepspeed.stage != 3
        try:
            return get_peft_model(model, settings, revision=self.source.base.revision, autocast_adapter_dtype=upcast)
        except ValueError as error:
            raise UserError(f"model.lora.targets={lora.targets}: {first_line(error)}") from error

    def _read_tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.config, self.source)

    def _model_class(self) -> Any:
        named = self.config.model_class
        return import_object(named, "model.model_class") if named else self.auto_class

    def _load(self, options: dict[str, Any]) -> PreTrainedModel:
        source = self.source
        with source.explaining_errors(), unsharded() if source.adapter else nullcontext():
            model = self._model_class().from_pretrained(
                source.base.path, **{**options, **source.options(source.base), **self.config.kwargs}
            )
            if source.adapter:
                adapted = PeftModel.from_pretrained(model, source.adapter.path, revision=source.adapter.revision)
                # Quantizing the sum would round the adapter's small update away.
                model = adapted if "quantization_config" in options else adapted.merge_and_unload()
        return model

    def _quantization(self) -> BitsAndBytesConfig:
        if self.config.quantization == "8bit":
            return BitsAndBytesConfig(load_in_8bit=True)
        return BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.precision.compute
        )

    def _check_fit(self) -> None:
        if len(self.tokenizer) > self.architecture.vocab_size and self.config.tokenizer:
            raise UserError(
                f"model.tokenizer has {len(self.tokenizer)} tokens, but the model embeds only "
                f"{self.architecture.vocab_size}. Use a tokenizer made for this model."
            )
        saved_as = (self.architecture.architectures or [""])[0]
        if saved_as.endswith(("Classification", "MaskedLM")) and not self.config.model_class:
            raise UserError(
                f"model.path={self.config.path} is a {saved_as}. The policy must be a causal language model."
            )


def _kept_differentiable(model: PreTrainedModel) -> PreTrainedModel:
    """On a CPU with AVX512-BF16, an evaluation has bitsandbytes repack 4-bit layers for a kernel with no backward."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            setattr(layer, "support_avx512bf16_for_cpu", False)  # noqa: B010
    return model


def _check_targets(model: PreTrainedModel, targets: str | list[Any]) -> None:
    """peft is content if one name of a list matches."""
    names = [name for name, _ in model.named_modules()]
    for target in [] if isinstance(targets, str) else targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            hint = did_you_mean(target, {name.rpartition(".")[2] for name in names})
            raise UserError(f"model.lora.targets: the model has no layer named {target}.{hint}")


def describe_parameters(model: torch.nn.Module) -> str:
    sizes = [(getattr(p, "ds_numel", p.numel()), p.requires_grad) for p in model.parameters()]
    trainable, total = sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)
    return f"{_short(trainable)} of {_short(total)} parameters trainable"


def _short(count: int) -> str:
    return next((f"{count / unit:.1f}{name}" for unit, name in ((1e9, "B"), (1e6, "M")) if count >= unit), f"{count:,}")
