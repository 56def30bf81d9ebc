"""The text that a reward model reads, as its own tokens."""

from dataclasses import dataclass
from typing import Literal

from transformers import PreTrainedTokenizerBase

from exp.data.encoding import starts_with_bos
from exp.data.records import Text, as_messages, as_plain

Form = Literal["chat", "text", "pair", "reply"]
Encoding = dict[str, list[int]]

FORM_DESCRIPTIONS: dict[Form, str] = {
    "chat": "prompt and reply through its own chat template",
    "text": "prompt and reply as one text",
    "pair": "prompt and reply as a sentence pair",
    "reply": "the reply alone",
}


def usual_form(tokenizer: PreTrainedTokenizerBase) -> Form:
    """The form that a model with this tokenizer was most likely trained on. It always includes the prompt."""
    if tokenizer.chat_template:
        return "chat"
    return "pair" if tokenizer.sep_token else "text"


@dataclass(frozen=True)
class InputEncoder:
    tokenizer: PreTrainedTokenizerBase
    form: Form
    max_length: int | None

    def encode(self, prompt: Text, completion: Text) -> tuple[Encoding, bool]:
        """The model's input, and whether it was cut to fit. A cut takes the prompt's start first."""
        if self.form == "chat":
            conversation = as_messages(prompt) + as_messages(completion, "assistant")
            texts = [self.tokenizer.apply_chat_template(conversation, tokenize=False)]
        elif self.form == "text":
            texts = [_joined(as_plain(prompt), as_plain(completion))]
        else:
            texts = [as_plain(prompt), as_plain(completion)] if self.form == "pair" else [as_plain(completion)]
        # Passed as a batch of one, because alone an empty reply would not count as the second of a pair.
        batch = self.tokenizer(
            *([text] for text in texts),
            add_special_tokens=self.form != "chat" and not starts_with_bos(self.tokenizer, texts[0]),
            return_special_tokens_mask=True,
            return_attention_mask=False,
        )
        encoding = {name: rows[0] for name, rows in batch.items()}
        return self._fit(encoding, structural=encoding.pop("special_tokens_mask"))

    def _fit(self, encoding: Encoding, structural: list[int]) -> tuple[Encoding, bool]:
        ids = encoding["input_ids"]
        if not ids:
            return {"input_ids": [self.tokenizer.eos_token_id or 0]}, False  # a model can't score zero tokens
        excess = len(ids) - (self.max_length or len(ids))
        if excess <= 0:
            return encoding, False
        has_bos = ids[0] == self.tokenizer.bos_token_id
        removable = [i for i in range(has_bos, len(ids)) if not structural[i]]
        cut = set(removable[-excess:] if self.form == "reply" else removable[:excess])
        return {name: [v for i, v in enumerate(values) if i not in cut] for name, values in encoding.items()}, True


def _joined(prompt: str, reply: str) -> str:
    """A continuation brings its own space. A chat model's reply doesn't, and must not fuse with the last word."""
    apart = not reply or prompt[-1:].isspace() or not reply[0].isalnum()
    return prompt + reply if apart else f"{prompt} {reply}"
