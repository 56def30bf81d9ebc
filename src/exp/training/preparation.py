"""Load the model that a run trains, say what of it is trained, and get it ready for the on-policy step."""

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import GRPOConfig
from trl.trainer.utils import add_fused_lm_head

from exp.data.chat.encoding import PromptEncoder
from exp.errors import UserError
from exp.job import Job
from exp.models.lora import describe_reach
from exp.models.policy import PolicyLoader, describe_parameters
from exp.models.stand_in_tokenizer import is_stand_in
from exp.models.tokenizer import declared_end_ids
from exp.models.trunk import tower_names
from exp.rollout.scorer import language_model
from exp.rollout.settings import Sampling
from exp.runs.checkpoints import latest_checkpoint
from exp.tasks.part import Line


def load_trainable(job: Job, loader: PolicyLoader) -> PreTrainedModel:
    # A run that began with its towers among the trainable weights has them in its optimizer's state.
    if loader.is_multimodal and not job.folder.read_record().frozen_towers:
        loader.freezes_towers = latest_checkpoint(job.folder.checkpoints) is None
    return loader.load_trainable()


def describe_weights(loader: PolicyLoader, model: PreTrainedModel) -> str:
    lora = f"LoRA r{loader.config.lora.r}, " if loader.config.lora else ""
    return lora + describe_parameters(model)


def describe_trainable(loader: PolicyLoader, model: PreTrainedModel) -> list[Line]:
    """For the plan."""
    inner, lines = model.get_base_model() if isinstance(model, PeftModel) else model, []
    if lora := loader.config.lora:
        lines.append(("lora", describe_reach(inner)))
        if lora.tokens:
            lines.append(("", f"and trains the embeddings of {', '.join(lora.tokens)}"))
    if rounded := loader.rounding.describe():
        lines.append(("note", f"model.path is merged into its base: {rounded}"))
    if towers := [name.rpartition(".")[2] for name in tower_names(inner)]:
        lines.append(("note", f"it is trained as a text model, without {', '.join(towers)}"))
    return lines


def teach_end(loader: PolicyLoader, encoder: PromptEncoder) -> list[Line]:
    """A base model doesn't stop at its template's end of turn, and LoRA leaves that token's output row as it is."""
    lora, declared = loader.config.lora, declared_end_ids(loader.source)
    if not (lora and lora.end_token and declared) or is_stand_in(loader.tokenizer):
        return []
    ends = [loader.tokenizer.convert_ids_to_tokens(encoder.end_ids[0]), encoder.dialect.end_of_call]
    if not (new := [end for end in ends if end and loader.tokenizer.convert_tokens_to_ids(end) not in declared]):
        return []
    loader.train_tokens_too(new)
    return [
        ("note", f"replies end in {' or '.join(new)}, where the model doesn't stop yet, so its rows are trained too")
    ]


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
        head_in_float32(inner)
    add_fused_lm_head(inner, args.temperature, args.cast_lm_head_to_fp32, outputs)


def balancing_coefficient(model: PreTrainedModel, given: float | None) -> float:
    """The weight of the loss that spreads tokens over a mixture's experts."""
    config = model.config.get_text_config()
    if hasattr(config, "output_router_logits"):
        return float(getattr(config, "router_aux_loss_coef", 0) if given is None else given)
    if given:
        raise UserError("trainer.router_aux_loss_coef is for a mixture of experts, which this model is not. Remove it.")
    return 0.0


def head_in_float32(model: PreTrainedModel) -> None:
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
