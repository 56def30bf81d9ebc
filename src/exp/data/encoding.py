"""The one way that a prompt becomes tokens, for sampling, training and evaluation alike."""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from exp.data.records import Text, as_messages
from exp.errors import UserError


def starts_with_bos(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    """Whether the tokenizer, left to itself, would give this text a second BOS."""
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


class PromptEncoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, form: str = "auto", template_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        if form == "chat" and not tokenizer.chat_template:
            raise UserError("dataset.format=chat, but the model has no chat template. Use dataset.format=text.")
        self.tokenizer = tokenizer
        self.chat = form != "text" and bool(tokenizer.chat_template)
        self._template_kwargs = dict(template_kwargs or {})

    def describe(self) -> str:
        return "through the model's chat template" if self.chat else "as plain text"

    def render(self, prompt: Text) -> str:
        if self.chat:
            messages = as_messages(prompt)
            # A prompt that ends in the assistant's words asks the model to go on from them.
            prefilled = messages[-1]["role"] == "assistant"
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
                **self._template_kwargs,
            )
        if isinstance(prompt, str):
            return prompt
        raise UserError(
            "The dataset's prompts are chat messages, which need a model with a chat template and "
            "dataset.format=auto or chat. Otherwise write the prompts as text."
        )

    def encode(self, prompt: Text) -> list[int]:
        text = self.render(prompt)
        # A chat template writes its own special tokens. Plain text gets the tokenizer's BOS, but never
        # its EOS, after which the model would start a new document.
        ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
        if self.chat or starts_with_bos(self.tokenizer, text):
            return ids
        marked = self.tokenizer(text, return_special_tokens_mask=True)
        added_in_front = [*marked["special_tokens_mask"], 0].index(0)
        return marked["input_ids"][:added_in_front] + ids
