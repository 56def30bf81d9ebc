"""What a dry run counts tokens with, where it has only a model's config."""

import re
from typing import Any

from transformers import PreTrainedTokenizer

_PIECE = re.compile(r" ?[A-Za-z]{1,6}|\d{1,3}| ?\S|\s", re.DOTALL)  # at most 7 bytes, so that an id fits in 64 bits


class StandInTokenizer(PreTrainedTokenizer):
    """It cuts English into about as many tokens as a real one. A token's id is its bytes, so it needs no vocabulary."""

    def __init__(self) -> None:
        from trl.chat_template_utils import qwen3_instruct_2507_chat_template as with_tools

        super().__init__(eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>"], chat_template=with_tools)

    @property
    def vocab_size(self) -> int:
        return 0

    def get_vocab(self) -> dict[str, int]:
        return dict(self.added_tokens_encoder)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return "".join(tokens)

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        return _PIECE.findall(text)

    def _convert_token_to_id(self, token: str) -> int:
        return int.from_bytes(b"\1" + token.encode(errors="replace"))

    def _convert_id_to_token(self, index: int) -> str:
        return index.to_bytes(8).lstrip(b"\0")[1:].decode(errors="replace")


def is_stand_in(*tokenizers: object) -> bool:
    """Whether any of them is."""
    return any(isinstance(tokenizer, StandInTokenizer) for tokenizer in tokenizers)
