"""Models and tokenizers small enough to build and train inside a test."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<end>"]
WORDS = "user assistant system good bad cats like I the a day was is very not and so it we you".split()
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %} assistant{% endif %}"
)
PROMPTS = [
    " ".join(WORDS[3 + (i * k + k * k) % 17] for k in range(2 + i % 5)) + f" {WORDS[3 + i // 5]}" for i in range(40)
]


TOOLS_TEMPLATE = Path(__file__).parents[2] / "conf/templates/tools.jinja"


def tokenizer(chat=True, pad="<pad>", words=WORDS):
    """One token a word. Like Llama's, it puts a BOS in front of plain text, and its template writes one too."""
    vocabulary = {token: index for index, token in enumerate(SPECIAL + [f"▁{word}" for word in words])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    core.decoder = decoders.Metaspace()
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A </s> $B", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        pad_token=pad,
        extra_special_tokens=["<end>"],
        chat_template=TEMPLATE if chat else None,
    )


def byte_tokenizer(template=None):
    special = ["<|im_end|>", "<|im_start|>", "<|eot_id|>", "<s>"]
    core = Tokenizer(
        models.BPE({t: n for n, t in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=special[0],
        pad_token=special[0],
        bos_token="<s>",
        extra_special_tokens=special[1:3],
        chat_template=template or TOOLS_TEMPLATE.read_text(),
    )


def config(kind="llama", **changes):
    shared = {"vocab_size": len(SPECIAL + WORDS), "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    if kind == "gpt2":
        shape = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128}
    else:
        shape = {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "max_position_embeddings": 128,
        }
    return transformers.AutoConfig.for_model(kind, **{**shared, **shape, **changes})


def causal_lm(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config(kind, **changes)).eval()


def classifier(kind="llama", labels=("score",), **changes):
    torch.manual_seed(1)
    settings = config(kind, id2label=dict(enumerate(labels)), **changes)
    return transformers.AutoModelForSequenceClassification.from_config(settings).eval()


def save(folder, model, its_tokenizer=None):
    model.save_pretrained(folder)
    (its_tokenizer or tokenizer()).save_pretrained(folder)
    return folder


class MarkedLlama(transformers.LlamaForCausalLM):
    """A user's own policy class."""


class DoubledClassifier(transformers.LlamaForSequenceClassification):
    """A user's own reward class."""

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = 2 * output.logits
        return output


class MasklessLlama(transformers.LlamaForCausalLM):
    """Passes on neither the mask nor any other argument."""

    def forward(self, input_ids=None, cache=None, use_cache=None, **ignored):
        return super().forward(input_ids=input_ids, cache=cache, use_cache=use_cache)


class PositionlessGPT2(transformers.GPT2LMHeadModel):
    """Counts positions from the start of the row, whatever it is told."""

    def forward(self, input_ids=None, position_ids=None, **rest):
        return super().forward(input_ids=input_ids, **rest)


class SharpenedLlama(transformers.LlamaForCausalLM):
    """Changes its logits after the output layer."""

    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = 1.3 * output.logits
        return output
