"""What a dry run counts tokens with, where it has only a model's config."""

import re
from typing import Any

from transformers import PreTrainedTokenizer

_PIECE = re.compile(r" ?[A-Za-z]{1,6}|\d{1,3}| ?\S|[ \n]{1,7}|\s")  # at most 7 bytes, so that an id fits in 64 bits


class StandInTokenizer(PreTrainedTokenizer):
    """Its counts are somewhat above a real one's. A token's id is its bytes, so it needs no vocabulary."""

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

    def tokenize(self, text: str, **_: Any) -> list[str]:
        added = self.get_added_vocab()
        parts = re.split(f"({'|'.join(map(re.escape, added))})", text)
        return [token for part in parts for token in ([part] if part in added else _PIECE.findall(part))]

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        if not isinstance(tokens, str):
            return tokens and [self.convert_tokens_to_ids(token) for token in tokens]
        return self.get_added_vocab().get(tokens, int.from_bytes(b"\1" + tokens.encode(errors="replace")))

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        added = {index: token for token, index in self.get_added_vocab().items()}

        def token(index: int) -> str:
            return added.get(index) or index.to_bytes(8).lstrip(b"\0")[1:].decode(errors="replace")

        if isinstance(ids, int):
            return token(ids)
        return [token(index) for index in map(int, ids) if not (skip_special_tokens and index in added)]


def is_stand_in(*tokenizers: object) -> bool:
    """Whether any of them is."""
    return any(isinstance(tokenizer, StandInTokenizer) for tokenizer in tokenizers)
