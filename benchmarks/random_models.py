"""Models with random weights, in the shapes of real ones."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from exp.data.named.complaints import load_complaints

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "random-tiny": ("llama", (2048, 32, 64, 2, 4, 2), {}),  # for trying the benchmark itself
    "random-qwen": ("qwen2", (151_936, 896, 4864, 24, 14, 2), {}),  # Qwen2.5-0.5B
    # Gemma 3 270M, but for its window of 512, which the workloads would not fill.
    "random-gemma": ("gemma3_text", (262_144, 640, 2048, 18, 4, 1), {"head_dim": 256, "sliding_window": 128}),
    "random-lfm": ("lfm2", (65_536, 1024, 6656, 16, 16, 8), {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}),  # LFM2-350M
}
_TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}assistant"


def save_random_model(name: str, folder: Path, mean_reply_length: int | None = None) -> str:
    """Its output is near uniform, so replies get a mean length by a matching share of tokens being end tokens."""
    torch.manual_seed(0)
    family, sizes, settings = SHAPES[name]
    config = AutoConfig.for_model(family, tie_word_embeddings=True, **dict(zip(_SIZES, sizes, strict=True)), **settings)
    model = AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    ends = config.vocab_size // mean_reply_length if mean_reply_length else 1
    model.generation_config.eos_token_id = list(range(config.vocab_size - ends, config.vocab_size))
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return str(folder)


def _tokenizer() -> PreTrainedTokenizerFast:
    """Byte-level, as Qwen's is. Ids beyond its small vocabulary decode to nothing."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<end>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator((row["prompt"] for row in load_complaints()), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=_TEMPLATE)
