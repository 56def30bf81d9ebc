"""The one way that a prompt becomes tokens, for sampling, training and evaluation alike."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from exp.config.schema import DatasetConfig
from exp.data.records import Text, as_messages, as_plain
from exp.data.rows import BadRow
from exp.data.store import digest
from exp.data.templates import choose_template
from exp.errors import UserError, first_line

_PROBE, _PROBE_REPLY = "Which day is it", "Tuesday"


def starts_with_bos(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    """Whether the tokenizer, left to itself, would give this text a second BOS."""
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


def tokenizer_identity(tokenizer: PreTrainedTokenizerBase) -> str:
    core = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return digest([core, tokenizer.special_tokens_map, tokenizer.chat_template])


class PromptEncoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: DatasetConfig, options: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer, self._options = tokenizer, dict(options or {})
        self.template = choose_template(config, tokenizer, self._options)
        self.chat = self.template.takes_messages
        # A chat template writes its own special tokens. Other text gets the tokenizer's BOS, but never
        # its EOS, after which the model would start a new document.
        marked = tokenizer(_PROBE, return_special_tokens_mask=True)
        self._front = [] if self.chat else marked["input_ids"][: [*marked["special_tokens_mask"], 0].index(0)]
        self._ends = tuple(dict.fromkeys(filter(None, [self._end_of_turn(), tokenizer.eos_token])))
        self.end_ids: list[int] = tokenizer.convert_tokens_to_ids(list(self._ends))  # the turn's first
        if config.template or config.system_prompt:
            self._try_template(config)

    def describe(self) -> str:
        return self.template.description + ", after a system prompt" * bool(self.template.system)

    def identity(self) -> Any:
        template = self.template
        system = template.system, template.system_role
        return [tokenizer_identity(self.tokenizer), template.description, template.text, system, self._options]

    def render(self, prompt: Text) -> str:
        text = self._rendered(prompt)
        if end := next((end for end in self._ends if text.rstrip().endswith(end)), None):
            raise BadRow(f"the prompt ends in {end}, after which the model would start a new text. Remove that.")
        return text

    def check(self, prompt: Text, rendered: str) -> None:
        """What may be wrong with a row of data, beyond what `render` refuses."""
        if not self.chat:
            return
        if isinstance(prompt, str) and self._ends[0] in prompt and self._ends[0] != "</s>":  # that is HTML too
            raise BadRow(
                f"the prompt holds {self._ends[0]}, so it has been through a template. Set dataset.format=text."
            )
        first = as_messages(prompt)[0]
        if first["role"] == "system" and first["content"].strip()[:20] not in rendered:
            raise BadRow("the chat template leaves its system message out. Move that into the user's message.")

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        rows = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False)["input_ids"]
        return [
            ids if starts_with_bos(self.tokenizer, t) else self._front + ids for t, ids in zip(texts, rows, strict=True)
        ]

    def encode(self, prompt: Text) -> list[int]:
        return self.tokenize([self.render(prompt)])[0]

    def encode_reply(self, prompt: Text, reply: str) -> list[int]:
        """The tokens that the model should write after `encode(prompt)`, through the one that ends its turn."""
        opening, whole = self.render(prompt), self._rendered(prompt, reply)
        if not whole.startswith(opening) or reply.strip() not in whole[len(opening) :]:
            whole = opening + reply  # some templates open a turn otherwise than they write a finished one
        closing = max(whole.rfind(end, len(opening)) for end in self._ends[:1])
        whole = whole if closing < 0 else whole[:closing]
        start, ids = self.tokenize([opening, whole])
        if ids[: len(start)] != start:  # the reply's first token would swallow the prompt's last
            ids = start + self.tokenizer.encode(whole[len(opening) :], add_special_tokens=False)
        return ids[len(start) :] + self.end_ids[:1]

    def encode_observation(self, observation: Text, turn_is_closed: bool) -> list[int]:
        """The tokens between one of the model's replies and its next."""
        if not self.chat:
            return self.tokenizer.encode(f"\n\n{as_plain(observation)}\n\n", add_special_tokens=False)
        conversation = as_messages(_PROBE) + as_messages(_PROBE_REPLY, "assistant") + as_messages(observation)
        try:
            between = self._rendered(conversation).partition(_PROBE_REPLY)[2]
        except BadRow as problem:
            raise UserError(f"env: the observation {as_plain(observation)!r:.60} can't be used: {problem}") from None
        ids: list[int] = self.tokenizer.encode(between, add_special_tokens=False)
        return ids[ids.index(self.end_ids[0]) + 1 :] if turn_is_closed and self.end_ids[0] in ids[:2] else ids

    def _rendered(self, prompt: Text, reply: str | None = None) -> str:
        try:
            return self.template.render(prompt, reply)
        except (UserError, BadRow):
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the template refuses it ({first_line(error)}).") from None

    def _end_of_turn(self) -> str | None:
        """The special token that the template writes after a reply."""
        with suppress(BadRow):
            _, found, after = self._rendered(_PROBE, _PROBE_REPLY).rpartition(_PROBE_REPLY)
            added = self.tokenizer.added_tokens_decoder
            ids = self.tokenizer.encode(after, add_special_tokens=False) if found else []
            return next((added[token].content for token in ids if token in added and added[token].special), None)
        return None

    def _try_template(self, config: DatasetConfig) -> None:
        name = f"dataset.template={config.template}" if config.template else "The model's chat template"
        advice = " Try dataset.system_role=user." * bool(config.system_prompt and self.chat)
        try:
            text = self.render(_PROBE)
        except BadRow as problem:
            raise UserError(f"{name} fails on a plain prompt: {problem}{advice}") from None
        if _PROBE not in text:
            raise UserError(f"{name} leaves the prompt out. It must write `message.content`, or loop over `messages`.")
        if self.template.system and self.template.system.strip() not in text:
            raise UserError(f"{name} leaves dataset.system_prompt out.{advice or ' It must write `system_prompt`.'}")
