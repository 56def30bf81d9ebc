"""Whether the fast paths give a model's own results. Each check returns why not, or None."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from exp.errors import first_line
from exp.rollout.cache_size import AttentionProbe
from exp.rollout.packing import Pack, Tokens, left_padded
from exp.rollout.record import Request, Rollout
from exp.rollout.scorer import packed, score_packed
from exp.rollout.settings import Sampling

Decoder = Callable[[Sequence[Request], Sampling], list[Rollout]]

_STEPS = 3
_TEMPERATURE = 2.0  # an error shows more in an unlikely token's log-probability
_FILTERS: dict[str, Any] = {"top_k": 50, "top_p": 0.99, "min_p": 0.001, "repetition_penalty": 1.1}


def check_architecture(
    config: PreTrainedConfig, longest_sequence: int, windows: Sequence[int | None] = ()
) -> str | None:
    """What a short numerical check can't show, because short sequences never reach it.

    `windows` are those that the layers ask attention for. Some models put theirs only into a mask, which we don't use.
    """
    config = config.get_text_config()
    kinds = list(getattr(config, "layer_types", None) or [])
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        return f"the model has {min(others)} layers"
    window = getattr(config, "sliding_window", None)
    if not window or window >= longest_sequence:
        return None
    sliding = kinds.count("sliding_attention") if kinds else config.num_hidden_layers
    if list(windows).count(window) != sliding:
        return f"sequences of up to {longest_sequence} tokens exceed a sliding window of {window} that only a mask has"
    return None


def check_layers(model: PreTrainedModel, longest_sequence: int) -> str | None:
    """Whether each layer is attention that a layout can stand in for."""
    if problem := check_architecture(model.config, 0):
        return problem
    try:
        windows = AttentionProbe.of(model).windows
    except Exception as error:
        return _describe_failure(error)
    if len(windows) < model.config.get_text_config().num_hidden_layers:
        return "not all of the model's layers use transformers' attention interface"
    return check_architecture(model.config, longest_sequence, windows)


def check_decoding(model: PreTrainedModel, sample: Decoder, burst: int = 1) -> str | None:
    """`sample` draws a few tokens, and the log-probabilities that it reports must be the model's own.

    One that takes `burst` steps at a time goes through two bursts, with every filter, since it may record them too.
    """
    sampling = Sampling(1 + 2 * burst, frozenset(), _TEMPERATURE, **(_FILTERS if burst > 1 else {}))
    prompts = [example.prompt_ids for example in _examples(model.config.get_text_config().vocab_size)]
    try:
        requests = [Request(prompt, 0, seed) for seed, prompt in enumerate(prompts)]
        rollouts = sample(requests, sampling)
    except Exception as error:
        return _describe_failure(error)
    reported = torch.tensor([(r.log_probs or ())[-_STEPS:] for r in rollouts], device=model.device)
    examples = [Tokens(r.prompt_ids + r.completion_ids[:-_STEPS], r.completion_ids[-_STEPS:]) for r in rollouts]
    return _compare_log_probs(model, lambda _: reported, _TEMPERATURE, examples)


def check_left_padding(model: PreTrainedModel) -> str | None:
    def padded(examples: list[Tokens]) -> Tensor:
        ids, mask = left_padded([each.prompt_ids + each.completion_ids[:-1] for each in examples], model.device)
        output = model.generate(
            input_ids=ids, attention_mask=mask, max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        )
        return _completion_log_probs(output.logits[0][:, None].expand(-1, _STEPS, -1), examples)[:, -1:]

    return _compare_log_probs(model, padded)


def check_packed_scores(model: PreTrainedModel, temperature: float) -> str | None:
    def scored(examples: list[Tokens]) -> Tensor:
        with packed(model):
            return torch.stack([scores.log_probs for scores in score_packed(model.forward, examples, model.device)])

    return _compare_log_probs(model, scored, temperature)


def check_fused_head(model: PreTrainedModel, temperature: float) -> str | None:
    """TRL's head goes straight from the backbone to the output matrix, past whatever else `forward` does."""

    def fused(examples: list[Tokens]) -> Tensor:
        rows = [torch.tensor([e.prompt_ids + e.completion_ids], device=model.device) for e in examples]
        return torch.cat(
            [model.forward(input_ids=r, labels=r, fused_lm_head=True).log_probs[:, -_STEPS:] for r in rows]
        )

    return _compare_log_probs(model, fused, temperature)


@torch.no_grad()
def check_output_layer(model: PreTrainedModel, layer: Callable[[Tensor], Tensor]) -> str | None:
    """Whether `layer` turns the backbone's hidden states into the model's own logits."""

    def direct(examples: list[Tokens]) -> Tensor:
        outputs = (model.base_model(input_ids=ids, use_cache=False) for ids in _unpadded(examples, model))
        return _completion_log_probs(
            layer(torch.cat([output.last_hidden_state[:, -_STEPS:] for output in outputs])), examples
        )

    return _compare_log_probs(model, direct)


@torch.no_grad()
def check_packed_states(trunk: PreTrainedModel) -> str | None:
    """For a critic's or a teacher's trunk, which has hidden states but no logits."""
    examples = _examples(trunk.config.get_text_config().vocab_size)
    pack = Pack(examples, trunk.device)

    def own() -> Tensor:
        return torch.cat([trunk(input_ids=ids).last_hidden_state[0, -_STEPS:] for ids in _unpadded(examples, trunk)])

    def fast() -> Tensor:
        with packed(trunk):
            inputs = {"input_ids": pack.input_ids, "position_ids": pack.position_ids, "layout": pack.layout}
            return trunk(**inputs, use_cache=False).last_hidden_state[0]

    return _compare_outputs(trunk, own, fast, "hidden states")


def _compare_log_probs(
    model: PreTrainedModel,
    fast: Callable[[list[Tokens]], Tensor],
    temperature: float = 1.0,
    given: list[Tokens] | None = None,
) -> str | None:
    """`fast` gives the last log-probabilities of each example. Compare with one unpadded pass for each."""
    examples = given or _examples(model.config.get_text_config().vocab_size)

    def own() -> Tensor:
        outputs = (model.forward(input_ids=ids, use_cache=False) for ids in _unpadded(examples, model))
        return _completion_log_probs(
            torch.cat([output.logits[:, -_STEPS:] for output in outputs]).float() / temperature, examples
        )

    return _compare_outputs(model, own, lambda: fast(examples), "log-probabilities")


def _compare_outputs(
    model: PreTrainedModel, own: Callable[[], Tensor], fast: Callable[[], Tensor], what: str
) -> str | None:
    """A difference counts if it is well above what rounding alone does to this model."""
    expected = own().float()
    with model.get_input_embeddings().register_forward_hook(partial(_jitter, _rounding_error(model))):
        noise = (own() - expected).abs().mean()
    try:
        actual = fast()
        difference = (actual - expected[:, -actual.shape[1] :]).abs().mean()
    except Exception as error:
        return _describe_failure(error)
    if difference <= 4 * noise + 5e-4:
        return None
    return f"in the self-check, {what} differed from the model's own by {difference:.2g}"


def _describe_failure(error: Exception) -> str:
    if isinstance(error, NotImplementedError):
        return str(error)
    return f"the self-check raised {type(error).__name__}: {first_line(error)}"


def _jitter(size: float, _: nn.Module, __: Any, embeddings: Tensor) -> Tensor:
    draws = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0)).to(embeddings.device)
    return (embeddings * (1 + size * draws)).to(embeddings.dtype)


def _unpadded(examples: list[Tokens], model: PreTrainedModel) -> list[Tensor]:
    return [torch.tensor([e.prompt_ids + e.completion_ids[:-1]], device=model.device) for e in examples]


def _examples(vocabulary: int) -> list[Tokens]:
    """Two prompts that begin alike and differ in length, with two completions each."""
    draw = random.Random(0)

    def ids(count: int) -> tuple[int, ...]:
        return tuple(draw.choices(range(min(vocabulary, 1000)), k=count))

    opening = ids(2)
    return [Tokens(prompt, ids(_STEPS)) for prompt in (opening + ids(2), opening + ids(7)) for _ in range(2)]


def _completion_log_probs(logits: Tensor, examples: list[Tokens]) -> Tensor:
    labels = torch.tensor([example.completion_ids for example in examples], device=logits.device)
    return logits.float().log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def _rounding_error(model: PreTrainedModel) -> float:
    rounded = (
        model.dtype != torch.float32
        or torch.is_autocast_enabled(model.device.type)
        or getattr(model, "is_quantized", False)
        or (model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32")
    )
    return torch.finfo(torch.bfloat16 if rounded else torch.float32).eps
