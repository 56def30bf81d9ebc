"""Choose number formats and the attention kernel from the hardware."""

import importlib.util
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from exp.config.schema import HardwareConfig, ModelConfig
from exp.config.suggest import did_you_mean
from exp.errors import UserError
from exp.private import flash_kernels

_FLASH_HEAD = 256


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype
    compute: torch.dtype

    def describe(self) -> str:
        weights, compute = (str(dtype).removeprefix("torch.") for dtype in (self.weights, self.compute))
        return weights if weights == compute else f"{compute} on {weights} weights"


def check_dtype(model: ModelConfig, hardware: HardwareConfig) -> None:
    if model.dtype == "bfloat16" and hardware.device == "cuda" and not hardware.bf16:
        raise UserError("model.dtype=bfloat16, but this GPU has no bfloat16. Use model.dtype=auto.")
    if model.dtype == "float16" and hardware.device == "cpu":
        raise UserError("model.dtype=float16 needs a GPU. Use model.dtype=auto.")


def choose_precision(
    model: ModelConfig, hardware: HardwareConfig, released_in: torch.dtype | None, merges_adapter: bool = False
) -> Precision:
    """`released_in` is the dtype of the checkpoint, and `merges_adapter` says that one is added to it."""
    check_dtype(model, hardware)
    # Activations of a model trained in bfloat16 can exceed float16's range, which ends at 65504.
    overflows_fp16 = released_in == torch.bfloat16
    if model.dtype == "float16" and overflows_fp16:
        raise UserError(f"model.dtype=float16 can overflow: {model.path} is a bfloat16 model. Use model.dtype=auto.")
    if model.dtype != "auto":
        compute = getattr(torch, model.dtype)
    elif hardware.device == "cpu":
        rounds_weights = merges_adapter or model.quantization  # on a quantized base, those of the new adapter
        compute = cpu_dtype(bool(hardware.bf16) and not rounds_weights, released_in)
    elif hardware.bf16:
        compute = torch.bfloat16
    else:
        compute = torch.float32 if overflows_fp16 else torch.float16
    # Small updates vanish in 16-bit weights, so trained weights need a float32 copy. DeepSpeed keeps its
    # own, and adapters stay in float32 (on a quantized base, TRL follows QLoRA and casts them to bfloat16).
    needs_master_weights = model.lora is None and not hardware.deepspeed.is_on
    return Precision(torch.float32 if needs_master_weights else compute, compute)


def cpu_dtype(has_bf16: bool, released_in: torch.dtype | None) -> torch.dtype:
    """`auto` on a CPU rounds no weight. That also spares models like GPT-2, whose logits are too large for bfloat16."""
    return torch.bfloat16 if has_bf16 and released_in == torch.bfloat16 else torch.float32


def frozen_dtype(dtype: str, device: torch.device, has_bf16: bool, config: PreTrainedConfig, is_adapter: bool) -> Any:
    """For `from_pretrained` of a reward's model, to which `auto` means the checkpoint's own."""
    if dtype != "auto":
        return dtype
    if device.type == "cuda":
        return "auto" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return cpu_dtype(has_bf16 and not is_adapter, config.get_text_config().dtype or config.dtype)


def computes_in_float32(model: PreTrainedModel) -> bool:
    """`trainer.tf32` and `trainer.torch_compile` turn TF32 on for the whole process. cuDNN has it on anyway."""
    device, backends = model.device.type, torch.backends
    settings = [(backends.cuda if device == "cuda" else backends.mkldnn).matmul]
    if device == "cuda" and any(isinstance(layer, torch.nn.Conv1d) for layer in model.modules()):
        settings.append(backends.cudnn.conv)  # type: ignore[attr-defined]
    is_reduced = any(setting.fp32_precision in ("tf32", "bf16") for setting in settings)
    is_cast = torch.is_autocast_enabled(device) or getattr(model, "is_quantized", False)
    return model.dtype == torch.float32 and not (is_reduced or is_cast)


def check_attention(name: str, hardware: HardwareConfig) -> None:
    """That the kernel exists and can run here. Reads no file."""
    known = ["auto", "eager", *AttentionInterface().valid_keys()]
    if name not in known and "/" not in name:  # with a slash, it is a kernel on the hub
        raise UserError(f"model.attention={name} is not one of transformers' kernels.{did_you_mean(name, known)}")
    if name.startswith("flash") and hardware.device == "cpu":
        raise UserError(f"model.attention={name} needs a GPU. Use model.attention=auto.")
    if ("/" in name or name.startswith("flash")) and not any(map(importlib.util.find_spec, _kernel_packages(name))):
        package = _kernel_packages(name)[0]
        raise UserError(f"model.attention={name} needs the package {package}. Install it, or use model.attention=auto.")


def _kernel_packages(name: str) -> list[str]:
    """transformers fetches a missing FlashAttention from the hub, if it has `kernels`."""
    if "/" in name:
        return ["kernels"]
    return ["flash_attn_interface" if name.endswith("3") else "flash_attn", "kernels"]


def choose_attention(model: ModelConfig, hardware: HardwareConfig, precision: Precision) -> str | None:
    """None leaves it to transformers, which takes SDPA wherever the model supports it."""
    if model.attention != "auto":
        return model.attention
    recent_gpu = hardware.device == "cuda" and hardware.bf16
    if recent_gpu and precision.compute != torch.float32 and is_flash_attn_2_available():
        return "flash_attention_2"
    return None


def has_flash_attention(model: PreTrainedModel) -> bool:
    """Whether its class has. transformers checks that before it looks for the package."""
    try:
        with suppress(ImportError):
            model.get_correct_attn_implementation("flash_attention_2", is_init_check=True)
    except ValueError:
        return False
    return True


def takes_flash_attention(model: PreTrainedModel) -> bool:
    """FlashAttention 2 has no attention sinks (gpt-oss), and no heads wider than 256 (Gemma 4)."""
    kernels = flash_kernels(model) or ["flash_attention_2"]
    return has_flash_attention(model) and "flash_attention_2" in kernels and _widest_head(model) <= _FLASH_HEAD


def check_flash_attention(attention: str, model: PreTrainedModel, precision: Precision) -> None:
    """For one that the user named. transformers would load the model, which would fail in its first pass."""
    if not attention.startswith("flash"):
        return
    if not has_flash_attention(model):
        raise UserError(f"A {type(model).__name__} has no {attention}. Use model.attention=auto.")
    if precision.compute == torch.float32:
        raise UserError(
            f"model.attention={attention} needs 16 bits, but the run is in float32. Use model.attention=auto."
        )
    if attention == "flash_attention_2" and (width := _widest_head(model)) > _FLASH_HEAD:
        raise UserError(
            f"model.attention={attention} takes heads up to {_FLASH_HEAD} wide, and this model's reach {width}. "
            "Use model.attention=auto."
        )


def _widest_head(model: PreTrainedModel) -> int:
    widths = [width for layer in model.modules() if isinstance(width := getattr(layer, "head_dim", None), int)]
    return max(widths, default=0)
