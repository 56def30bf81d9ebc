"""Load the policy: first what is cheap to read and check, and its weights only when asked."""

import importlib.util
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from exp.config.components import import_object
from exp.config.schema import HardwareConfig, ModelConfig
from exp.errors import UserError
from exp.models import dry_load
from exp.models.adapter import adapter_shapes, dequantized, merge_adapter, with_adapter
from exp.models.lora import add_lora, lora_config, token_ids
from exp.models.precision import (
    check_attention,
    check_dtype,
    check_flash_attention,
    choose_attention,
    choose_precision,
    takes_flash_attention,
)
from exp.models.rounding import Rounding
from exp.models.sharding import shard, unsharded, whole_shape
from exp.models.source import find_source
from exp.models.tokenizer import load_tokenizer
from exp.models.trunk import language_model_class, subtree_pattern, tower_names
from exp.private import set_attention_kernel

# Formats that models are released in, and whose kernels have no backward pass.
_FOR_INFERENCE_ONLY = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def check_model(config: ModelConfig, hardware: HardwareConfig) -> None:
    """Refuse settings that can't work together. Reads no file."""
    check_dtype(config, hardware)
    if config.model_class:
        import_object(config.model_class, "model.model_class")
    check_attention(config.attention, hardware)
    if not config.quantization:
        return
    if config.lora is None:
        raise UserError("model.quantization freezes the weights, so it needs LoRA. Remove model.lora=null.")
    if hardware.deepspeed.shards("weights"):
        raise UserError("ZeRO-3 can't shard model.quantization's weights. Use hardware/deepspeed=zero2.")
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError("model.quantization needs the quantization extra: pip install bitsandbytes")


class PolicyLoader:
    """Reads the config and the tokenizer at once. Each `load_*` method reads the weights anew, for one purpose.

    On the `meta` device they give a skeleton, which has the weights' shapes and takes no memory.
    """

    auto_class: Any = AutoModelForCausalLM
    saves_adapters = True  # or else the final model has its adapter merged in
    writes_text = True  # so the final model gets a chat template and a generation config
    merges = True  # `model.path`'s adapter into its base, which only `load_for_sampling` never does in 16 bits
    freezes_towers = True
    may_lack_head = False  # in its checkpoint

    def __init__(self, config: ModelConfig, hardware: HardwareConfig, device: torch.device) -> None:
        self.config = config
        self.source = find_source("model", config.path, config.revision, config.trust_remote_code)
        self._whole_config = self.source.read_config()
        self.architecture = self._whole_config.get_text_config()
        self.tokenizer = self._read_tokenizer()
        released_in = self.architecture.dtype or self._whole_config.dtype
        self.precision = choose_precision(config, hardware, released_in, self.merges and bool(self.source.adapter))
        self.rounding = Rounding()  # of the latest merge of `model.path`'s adapter
        self._hardware = hardware
        self._device = device
        self._is_trained = self._is_checked = False
        with self.source.explaining_errors():
            self._adapter_shapes = adapter_shapes(self.source.adapter) if self.source.adapter else {}
        self._choose_class()
        if self.source.adapter and len(self.tokenizer) > self.architecture.vocab_size:
            self.architecture.vocab_size = self._skeleton().get_input_embeddings().weight.shape[0]  # it may add some
        self._check_tokenizer_and_config()
        self.tokenizer.unembedded = self._unembedded_tokens()  # which the encoder refuses

    @property
    def context_length(self) -> int | None:
        return getattr(self.architecture, "max_position_embeddings", None)

    @property
    def is_multimodal(self) -> bool:
        return self.architecture is not self._whole_config

    @property
    def is_sharded(self) -> bool:
        return self._hardware.deepspeed.shards("weights")

    @property
    def has_own_code(self) -> bool:
        is_remote = self.config.trust_remote_code and hasattr(self._whole_config, "auto_map")
        return bool(self.config.model_class or is_remote)

    def config_as_trained(self) -> PreTrainedConfig:
        """A config from which transformers builds the base as this loader does."""
        model = self._bare_skeleton()
        model.config.architectures, model.config.dtype = [type(model).__name__], self.precision.weights
        if self._dequantize_options():
            model.config.quantization_config = {**self._whole_config.quantization_config, "dequantize": True}
        return model.config

    def train_tokens_too(self, tokens: list[str]) -> None:
        """Add these to `model.lora.tokens`. Call this before the adapter is made."""
        assert self.config.lora
        lora = self.config.lora.model_copy(update={"tokens": list(dict.fromkeys([*self.config.lora.tokens, *tokens]))})
        self.config = self.config.model_copy(update={"lora": lora})

    def load_start(self) -> PreTrainedModel:
        """The model that training starts from: the base, with `model.path`'s adapter merged in if it is one."""
        model = self._load_weights(merge=True)
        if self.source.adapter and self._device.type != "meta":
            shard(model)
        return model

    def load_for_sampling(self) -> PreTrainedModel | PeftModel:
        """In 16 bits an adapter stays beside its base, where it computes what it did in training."""
        stays_apart = self.source.adapter and self.precision.compute != torch.float32
        return self._load_weights(merge=False) if stays_apart else self.load_start()

    def load_for_merging(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """The model that training starts from, whole and unquantized on the CPU."""
        with unsharded():
            return dequantized(self._load({"dtype": dtype, **self._dequantize_options()}))

    def _load_weights(self, merge: bool) -> PreTrainedModel:
        if self._device.type == "meta":
            self._check_files()
            return self._skeleton()
        options: dict[str, Any] = {"dtype": self.precision.weights}
        if attention := self._attention():
            options["attn_implementation"] = attention
        self._check_files()
        if self.config.quantization:
            options |= {"quantization_config": self._quantization(), "device_map": {"": self._device}}
            # Quantizing the sum would round the adapter's small update away.
            return _without_cpu_repacking(self._load(options, merge=False))
        return self._load(
            options | (self._dequantize_options() if self._is_trained or self.source.adapter else {}), merge
        )

    def load_trainable(self) -> PreTrainedModel | PeftModel:
        if self.source.adapter and self.config.quantization:
            raise UserError(
                "model.path is an adapter, which model.quantization would erase. Set model.quantization=null."
            )
        self._is_trained = True
        return self.make_trainable(self.load_start())

    def make_trainable(
        self, model: PreTrainedModel, task_type: str | None = "CAUSAL_LM", trained_whole: list[str] | None = None
    ) -> PreTrainedModel | PeftModel:
        """With `model.lora`'s adapter, or else with all weights unfrozen. Either way, only where text goes."""
        towers = tower_names(model) if self.freezes_towers else []
        if (lora := self.config.lora) is None:
            model.requires_grad_(True)
            for name, weight in model.named_parameters() if towers else ():
                weight.requires_grad_(not re.fullmatch(subtree_pattern(towers), name))
            return model
        tokens = token_ids(lora, self.tokenizer, self.architecture.vocab_size) if task_type else []  # not a critic's
        settings = lora_config(lora, model, towers, tokens)
        settings.task_type, settings.modules_to_save = task_type, trained_whole
        # ZeRO-3 gathers parameters into one buffer, so adapters must share the base's dtype there.
        upcast = not self.is_sharded
        return add_lora(model, settings, lora, revision=self.source.base.revision, autocast_adapter_dtype=upcast)

    def _read_tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.config, self.source)

    def _choose_class(self) -> None:
        if self.auto_class is AutoModelForCausalLM:
            self.auto_class = language_model_class(self._whole_config, self._adapter_has_towers())

    def _adapter_has_towers(self) -> bool:
        return any("language_model." in name for name in self._adapter_shapes)

    def _model_class(self) -> Any:
        named = self.config.model_class
        return import_object(named, "model.model_class") if named else self.auto_class

    def _config_and_arguments(self) -> tuple[Any, dict[str, Any]]:
        return dry_load.config_and_arguments(self.source, self.config.kwargs)

    def _bare_skeleton(self) -> PreTrainedModel:
        config, _ = self._config_and_arguments()
        if self.config.attention in ("eager", "sdpa", "flex_attention"):  # the others can't be built without a GPU
            set_attention_kernel(config, self.config.attention)
        with unsharded():
            return self.source.skeleton(self._model_class(), self.precision.weights, config)

    def _skeleton(self) -> PreTrainedModel:
        with unsharded(), torch.random.fork_rng([]):
            return self._with_saved_adapter(self._bare_skeleton())

    def _check_files(self) -> None:
        """Before any weights are read. A class of the user's may read them in its own way."""
        source, kwargs = self.source, self.config.kwargs
        if self._is_checked or self.has_own_code:
            return
        self._is_checked, model = True, self._bare_skeleton()
        dry_load.check_arguments(model, self._config_and_arguments()[1].keys() & kwargs.keys())
        check_flash_attention(self.config.attention, model, self.precision)
        if kwargs.keys() & dry_load.OTHER_FILES or hasattr(self._whole_config, "transformers_weights"):
            return
        with source.explaining_errors():
            files = source.base.weight_files(download=self._device.type != "meta")
        if not files and Path(source.base.path).is_dir() and not source.base.is_folder_without_weights:
            raise UserError(
                f"model.path: the weights of {source.base.path} are incomplete. It needs model.safetensors, or "
                "model.safetensors.index.json with every shard that it lists."
            )
        if files and not self._released_format() and not kwargs.get("ignore_mismatched_sizes"):
            dry_load.check_weights(source, model, files, self.may_lack_head, key_mapping=kwargs.get("key_mapping"))

    def _attention(self) -> str | None:
        attention = choose_attention(self.config, self._hardware, self.precision)
        if attention and self.config.attention == "auto":  # a class of the user's can't be asked before it is loaded
            return attention if not self.has_own_code and takes_flash_attention(self._bare_skeleton()) else None
        return attention

    def _load(self, options: dict[str, Any], merge: bool = True) -> PreTrainedModel:
        source = self.source
        with source.explaining_errors(), unsharded() if source.adapter else nullcontext():
            model = self._model_class().from_pretrained(
                source.base.path, **{**options, **source.options(source.base), **self.config.kwargs}
            )
            return self._with_saved_adapter(model, merge)

    def _with_saved_adapter(self, model: PreTrainedModel, merge: bool = True) -> PreTrainedModel:
        if not self.source.adapter:
            return model
        with self.source.explaining_errors():
            if not merge:
                return with_adapter(model, self.source.adapter, "model")
            self.rounding = Rounding()
            return merge_adapter(with_adapter(dequantized(model), self.source.adapter, "model"), self.rounding)

    def _released_format(self) -> str | None:
        """The quantization that the checkpoint itself is in."""
        settings = getattr(self._whole_config, "quantization_config", None) or {}
        return settings.get("quant_method", "bitsandbytes") if settings else None

    def _dequantize_options(self) -> dict[str, Any]:
        settings_class = _FOR_INFERENCE_ONLY.get(self._released_format() or "")
        return {"quantization_config": settings_class(dequantize=True)} if settings_class else {}

    def _quantization(self) -> BitsAndBytesConfig:
        if self.config.quantization == "8bit":
            return BitsAndBytesConfig(load_in_8bit=True)
        return BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.precision.compute
        )

    def _check_tokenizer_and_config(self) -> None:
        if len(self.tokenizer) > self.architecture.vocab_size and self.config.tokenizer:
            raise UserError(
                f"model.tokenizer has {len(self.tokenizer)} tokens, but the model embeds only "
                f"{self.architecture.vocab_size}. Use a tokenizer made for this model."
            )
        self._check_special_tokens()
        if self.config.quantization and (released := self._released_format()) not in (None, "bitsandbytes"):
            raise UserError(f"model.path is in {released}, and can't be quantized again. Set model.quantization=null.")
        saved_as = (self.architecture.architectures or [""])[0]
        if saved_as.endswith(("Classification", "MaskedLM")) and not self.config.model_class:
            raise UserError(
                f"model.path={self.config.path} is a {saved_as}. The policy must be a causal language model."
            )

    def _unembedded_tokens(self) -> list[str]:
        """Some released tokenizers have a token or two more than their model, which no plain text holds."""
        embedded = getattr(self.architecture, "vocab_size", len(self.tokenizer))
        return list(filter(None, self.tokenizer.convert_ids_to_tokens(list(range(embedded, len(self.tokenizer))))))

    def _check_special_tokens(self) -> None:
        for role in ("pad_token", "eos_token"):
            if (getattr(self.tokenizer, f"{role}_id") or 0) >= getattr(self.architecture, "vocab_size", 2**31):
                raise UserError(
                    f"model.path has no embedding for its tokenizer's {role}, {getattr(self.tokenizer, role)}. "
                    f"Name another with model.special_tokens.{role}=..."
                )


def _without_cpu_repacking(model: PreTrainedModel) -> PreTrainedModel:
    """On a CPU with AVX512-BF16, an evaluation has bitsandbytes repack 4-bit layers for a kernel with no backward."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            setattr(layer, "support_avx512bf16_for_cpu", False)  # noqa: B010
    return model


def describe_parameters(model: nn.Module) -> str:
    sizes = [(whole_shape(p).numel(), p.requires_grad) for p in model.parameters()]
    trainable, total = sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)
    return f"{_short(trainable)} of {_short(total)} parameters trainable"


def _short(count: int) -> str:
    return next((f"{count / unit:.1f}{name}" for unit, name in ((1e9, "B"), (1e6, "M")) if count >= unit), f"{count:,}")


def disable_dropout(model: nn.Module) -> bool:
    """Turn off every kind, and return whether any was on. On-policy training compares the model with itself."""
    was_on = False
    for module in model.modules():
        # Attention layers keep their rate as a plain number, which a search for nn.Dropout misses.
        rates = [name for name, value in vars(module).items() if _is_rate(name, value)]
        for name in ["p"] if isinstance(module, nn.Dropout) else rates:
            was_on = was_on or getattr(module, name) > 0
            setattr(module, name, 0.0)
    return was_on


def _is_rate(name: str, value: object) -> bool:
    return isinstance(value, float) and any(word in name for word in ("dropout", "pdrop", "layerdrop", "jitter_noise"))
