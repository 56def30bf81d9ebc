"""Models with random weights, in the shapes of real ones, and a task that they can learn."""

import shutil
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from benchmarks.gpu_check.check import Check

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_SHAPES = {  # Qwen2.5-0.5B and Qwen3-4B
    "0.5b": {"model_type": "qwen2", **dict(zip(_FIELDS, (896, 4864, 24, 14, 2), strict=True))},
    "4b": {"model_type": "qwen3", "head_dim": 128, **dict(zip(_FIELDS, (2560, 9728, 36, 32, 8), strict=True))},
}
_TINY = {
    **{"vocab_size": 512, "head_dim": 16, **dict(zip(_FIELDS, (64, 128, 2, 4, 2), strict=True))},
    "tie_word_embeddings": False,  # or, with so few layers, an even token would be followed only by even ones
}
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant:"
_LARGEST_PARITY_LOGIT = 4.5


def saved_model(check: Check, shape: str = "0.5b", mean_reply_length: int | None = None) -> str:
    """Made once for all parts. Without a mean length, hardly any reply ends before its cap."""
    folder = Path(check.scratch) / f"model-{shape}-{mean_reply_length or 'endless'}"
    if not folder.exists():
        partial = check.folder / "model"
        _random_model(check, shape, mean_reply_length).save_pretrained(partial)
        byte_tokenizer().save_pretrained(partial)
        shutil.move(partial, folder)
        if check.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    return str(folder)


def even_share(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The task's reward, which is about 0.5 before training."""
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def _random_model(check: Check, shape: str, mean_reply_length: int | None) -> PreTrainedModel:
    settings = {"vocab_size": 151_936, "tie_word_embeddings": True, **_SHAPES[shape], **(_TINY if check.tiny else {})}
    config = AutoConfig.for_model(**settings)
    torch.manual_seed(0)
    with torch.device(check.device):  # a CPU is slow to draw 4B weights
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    _separate_even_tokens(model.get_output_embeddings().weight.data)
    # The output is near uniform, so the share of end tokens in the vocabulary sets the mean length.
    ends = config.vocab_size // mean_reply_length if mean_reply_length else 0
    model.generation_config.eos_token_id = [0, *range(config.vocab_size - ends, config.vocab_size)]
    return model


def _separate_even_tokens(embeddings: torch.Tensor) -> None:
    """Random embeddings have nothing in common, so LoRA would have to learn each even token by itself."""
    width = embeddings.shape[1]
    direction = torch.randn(width).sign().to(embeddings) * _LARGEST_PARITY_LOGIT / width
    embeddings[0::2] += direction
    embeddings[1::2] -= direction


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """A token for each byte. The ids beyond those decode to nothing."""
    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<end>", unk_token=None, chat_template=_TEMPLATE
    )
