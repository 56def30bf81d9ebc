"""Get a policy or its reference ready for the on-policy step."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import GRPOConfig
from trl.trainer.utils import add_fused_lm_head

from exp.errors import UserError
from exp.rollout.scorer import language_model
from exp.rollout.settings import Sampling


def prepare_policy(
    model: PreTrainedModel, args: GRPOConfig, tokenizer: PreTrainedTokenizerBase, sampling: Sampling
) -> None:
    model.generation_config.eos_token_id = sorted(sampling.end_ids)  # the saved model reads it here
    model.generation_config.pad_token_id = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if args.activation_checkpointing and (args.activation_checkpointing_kwargs or {}).get("use_reentrant"):
        model.enable_input_require_grads()  # or frozen embeddings would leave the adapters without gradients
    if args.use_liger_kernel:  # whose fused loss would replace the forward pass that the scoring head wraps
        if (args.liger_kernel_config or {}).get("fused_linear_cross_entropy"):
            raise UserError("trainer.liger_kernel_config.fused_linear_cross_entropy can't score tokens. Remove it.")
        args.liger_kernel_config = {**(args.liger_kernel_config or {}), "fused_linear_cross_entropy": False}
    if getattr(model, "is_quantized", False) and args.bf16:  # as in QLoRA
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.data = weight.data.to(torch.bfloat16)


def add_scoring_head(model: nn.Module, args: GRPOConfig, outputs: tuple[str, ...]) -> None:
    """TRL's fused head, which scores tokens without holding the logits of the whole vocabulary."""
    inner = language_model(model)
    if args.cast_lm_head_to_fp32:
        _head_in_float32(inner)
    add_fused_lm_head(inner, args.temperature, args.cast_lm_head_to_fp32, outputs)


def balancing_coefficient(model: PreTrainedModel, args: GRPOConfig) -> float:
    """The weight of the loss that spreads tokens over a mixture's experts."""
    config = model.config.get_text_config()
    if hasattr(config, "output_router_logits"):
        given = args.router_aux_loss_coef
        return float(getattr(config, "router_aux_loss_coef", 0) if given is None else given)
    if args.router_aux_loss_coef:
        raise UserError("trainer.router_aux_loss_coef is for a mixture of experts, which this model is not. Remove it.")
    return 0.0


def _head_in_float32(model: PreTrainedModel) -> None:
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    dtype, is_tied = embeddings.weight.dtype, head.weight is embeddings.weight
    head.float()

    def in_float32(states: Tensor) -> Tensor:
        return nn.functional.linear(
            states.float(), head.weight.float(), None if head.bias is None else head.bias.float()
        )

    head.forward = in_float32
    if is_tied:
        embeddings.register_forward_hook(lambda _, __, output: output.to(dtype))
