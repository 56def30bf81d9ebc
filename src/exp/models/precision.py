"""Choose number formats and the attention kernel from the hardware."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from exp.config.schema import HardwareConfig, ModelConfig
from exp.errors import UserError
from exp.private import flash_kernels, has_flash_attention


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


def choose_precision(model: ModelConfig, hardware: HardwareConfig, released_in: torch.dtype | None) -> Precision:
    """`released_in` is the dtype of the checkpoint."""
    check_dtype(model, hardware)
    # Activations of a model trained in bfloat16 can exceed float16's range, which ends at 65504.
    overflows_fp16 = released_in == torch.bfloat16
    if model.dtype == "float16" and overflows_fp16:
        raise UserError(f"model.dtype=float16 can overflow: {model.path} is a bfloat16 model. Use model.dtype=auto.")
    if model.dtype != "auto":
        compute = getattr(torch, model.dtype)
    elif hardware.device == "cpu":
        compute = torch.float32
    elif hardware.bf16:
        compute = torch.bfloat16
    else:
        compute = torch.float32 if overflows_fp16 else torch.float16
    # Small updates vanish in 16-bit weights, so trained weights need a float32 copy. DeepSpeed keeps its
    # own, and adapters stay in float32 (on a quantized base, TRL follows QLoRA and casts them to bfloat16).
    needs_master_weights = model.lora is None and hardware.deepspeed.stage == 0
    return Precision(torch.float32 if needs_master_weights else compute, compute)


def choose_attention(model: ModelConfig, hardware: HardwareConfig, precision: Precision) -> str | None:
    """None leaves it to transformers, which takes SDPA wherever the model supports it."""
    if model.attention != "auto":
        return model.attention
    recent_gpu = hardware.device == "cuda" and hardware.bf16
    if recent_gpu and precision.compute != torch.float32 and is_flash_attn_2_available():
        return "flash_attention_2"
    return None


def takes_flash_attention(model: PreTrainedModel) -> bool:
    """FlashAttention 2 has no attention sinks (gpt-oss), and no heads wider than 256 (Gemma 4)."""
    kernels = flash_kernels(model) or ["flash_attention_2"]
    widths = [width for layer in model.modules() if isinstance(width := getattr(layer, "head_dim", None), int)]
    return has_flash_attention(model) and "flash_attention_2" in kernels and max(widths, default=0) <= 256
