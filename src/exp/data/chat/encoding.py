"""The one way that prompts and replies become tokens, for sampling, training and evaluation alike."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from exp.config.parts import data_key
from exp.config.schema import DatasetConfig
from exp.data.chat.dialect import ANSWER, OPENED_THOUGHT, QUESTION, THINK, THOUGHT_END, Dialect, Turn, without_thoughts
from exp.data.chat.templates import choose_template, date_in
from exp.data.digests import digest
from exp.data.records import (
    TEMPLATE_OPTIONS,
    Text,
    as_messages,
    as_plain,
    as_reply,
    final_message,
    is_prefilled,
    sampled_stop,
    thought_of,
)
from exp.data.rows import BadRow, Record
from exp.errors import UserError, first_line

_TEXTS_KEPT = 16


def starts_with_bos(tokenizer: PreTrainedTokenizerBase, text: str) -> bool:
    """Whether the tokenizer, left to itself, would give this text a second BOS."""
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


def tokenizer_identity(tokenizer: PreTrainedTokenizerBase) -> str:
    core = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    return digest([core, tokenizer.special_tokens_map, tokenizer.chat_template, date_in(tokenizer.chat_template)])


class PromptEncoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, config: DatasetConfig, options: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer, self.rules = tokenizer, config.rules
        self.template = choose_template(config, tokenizer, options or {})
        self.chat = self.template.takes_messages
        self.is_raw = config.format == "text"  # the user then writes any special tokens
        self.dialect = Dialect(self.template, tokenizer)
        self._recent: dict[str, tuple[int, ...]] = {}
        self._last_rendered: tuple[Any, str] = None, ""
        # A chat template writes its own special tokens. Other text gets the tokenizer's BOS, but never
        # its EOS, after which the model would start a new document.
        marked = tokenizer(QUESTION, return_special_tokens_mask=True)
        self._front = [] if self.chat else marked["input_ids"][: [*marked["special_tokens_mask"], 0].index(0)]
        self._ends = tuple(dict.fromkeys(filter(None, self._end_tokens())))
        self.end_ids: list[int] = tokenizer.convert_tokens_to_ids(list(self._ends))  # the turn's first
        if written := [token for token in getattr(tokenizer, "unembedded", ()) if token in self.dialect.exchange]:
            raise UserError(
                f"The template writes {written[0]}, which model.path has no embedding for. "
                f"Give a model that was saved with its added tokens, or another {data_key()}.template."
            )
        if config.template or config.system_prompt or self.dialect.leaves_prompts_out:
            self._try_template(config)

    def for_record(self, record: Record) -> Self:
        """The encoder that also gives the template this record's tools and arguments."""
        return self.with_options(record[TEMPLATE_OPTIONS]) if record.get(TEMPLATE_OPTIONS) else self

    def with_options(self, options: Mapping[str, Any]) -> Self:
        encoder = copy.copy(self)
        encoder.template = self.template.with_options(options)
        return encoder

    def describe(self) -> str:
        return self.template.description + (", after a system prompt" if self.template.system else "")

    def identity(self) -> Any:
        template = self.template
        system = template.system, template.system_role
        return [tokenizer_identity(self.tokenizer), template.description, template.text, system, template.options]

    def render(self, prompt: Text) -> str:
        key, (last, text) = (self.template, self.tokenizer.chat_template, repr(prompt)), self._last_rendered
        if key != last:  # each of a prompt's replies asks for it again
            text = self._opening(prompt)
            self._last_rendered = key, text
        if end := next((end for end in self._ends if text.rstrip().endswith(end)), None):
            if self.chat and not isinstance(prompt, str) and prompt[-1]["role"] == "tool":
                raise BadRow(
                    f"the chat template ends the turn after the tool's result, with {end}, and opens no other. "
                    f"Remove the content beside the call, or give another {data_key()}.template."
                )
            raise BadRow(f"the prompt ends in {end}, after which the model would start a new text. Remove that.")
        return text

    def check(self, prompt: Text, rendered: str) -> None:
        """What may be wrong with a row's prompt, beyond what `render` refuses."""
        if self.template.text and (marker := self.marker_in(prompt)):
            advice = f"If it has been through a template, set {data_key()}.format=text; else remove that."
            raise holds_marker("prompt", marker, advice) if isinstance(prompt, str) else holds_marker("prompt", marker)
        if self.chat:
            check_system_message(prompt, rendered)

    def check_reply(self, reply: Text, was_sampled: bool = False) -> None:
        message = final_message(reply)
        if self.template.text and (marker := self.end_in(reply) if was_sampled else self.marker_in(reply)):
            raise holds_marker("reply", marker)
        if not self.chat and (message.get("tool_calls") or thought_of(message)):
            raise BadRow("the reply has tool calls or a thought, which need a chat template. Use a chat model.")

    def marker_in(self, text: Text) -> str | None:
        """The string of a token that begins or ends a turn, which the tokenizer would take for that token."""
        found = self.dialect.turn_markers.search(str(text))
        return found[0] if found else None

    def end_in(self, text: Text) -> str | None:
        return next((end for end in self._ends if end in str(text)), None)

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        rows = self.tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False)["input_ids"]
        return [
            ids if starts_with_bos(self.tokenizer, t) else self._front + ids for t, ids in zip(texts, rows, strict=True)
        ]

    def encode(self, prompt: Text) -> list[int]:
        return self.encode_rendered(self.render(prompt))

    def encode_rendered(self, text: str) -> list[int]:
        """The last few texts' tokens are kept."""
        if (ids := self._recent.get(text)) is None:
            if len(self._recent) >= _TEXTS_KEPT:
                self._recent.clear()
            ids = self._recent[text] = tuple(self.tokenize([text])[0])
        return list(ids)

    def counted(self, text: str) -> int | None:
        """Its number of tokens, if it was encoded just now."""
        return None if (ids := self._recent.get(text)) is None else len(ids)

    def prompt_before(self, prompt: Text, reply: Text) -> Text:
        """The prompt without those of its thoughts that the template drops once this reply follows."""
        adapted = self._adapted(prompt, None)[0]
        shorter = [] if isinstance(adapted, str) else [one for one in without_thoughts(adapted) if one != adapted]
        if not shorter or (whole := self._rendered(prompt, reply)).startswith(self.render(prompt)):
            return prompt
        same = (one for one in shorter if self._rendered(one, reply) == whole)
        return next((one for one in same if whole.startswith(self.render(one))), prompt)

    def encode_reply(self, prompt: Text, reply: Text) -> list[int]:
        """The tokens that the model should write after `encode(prompt)`, through the one that ends its turn."""
        opening, message = self.render(prompt), final_message(reply)
        self.check_reply(reply)
        if self.chat and not (is_prefilled(prompt) and isinstance(reply, str)):
            adapted = self.dialect.adapted(message, self.template.options)
            written = Turn(self._rendered, self.dialect, prompt, opening).written(adapted)
        else:
            written = self._continuation(prompt, opening, message["content"])
        is_call = bool(message.get("tool_calls")) and self._ends[0] not in written
        end = (is_call and self.dialect.end_of_call) or self._ends[0]
        before, found, after = written.rpartition(end)
        # In plain text an end token may also stand inside the reply.
        is_closed = found and (self.template.text or not after.strip())
        ids = self._tokens_after(opening, before if is_closed else written)
        return [*ids, self.tokenizer.convert_tokens_to_ids(end)]

    def encode_column(self, record: Record, column: str) -> list[int]:
        """Of the record's reply in this column."""
        if stop := sampled_stop(record, column):
            return self.encode_sampled_reply(record["prompt"], record[column], was_cut=stop == "length")
        return self.encode_reply(record["prompt"], record[column])

    def encode_sampled_reply(self, prompt: Text, reply: Text, was_cut: bool) -> list[int]:
        """Of a reply that a model wrote, perhaps with special tokens of its own. One that was cut gets no end token."""
        opening = self.render(prompt)
        if isinstance(reply, str):
            is_thinking = THOUGHT_END not in reply and (THINK in reply or OPENED_THOUGHT.search(opening))
            has_stray_tag = self.dialect.has_think_tags and THINK in reply.lstrip().removeprefix(THINK)
            if is_thinking or has_stray_tag or (self.template.text and self.marker_in(reply)):  # as no template writes
                return self._tokens_after(opening, reply) + ([] if was_cut else self.end_ids[:1])
            if self.dialect.has_think_tags and THOUGHT_END in reply and THINK not in reply and not is_prefilled(prompt):
                reply = THINK + reply  # which the prompt of the model that wrote it had
        ids = self.encode_reply(prompt, reply)
        return ids[:-1] if was_cut and len(ids) > 1 else ids

    def encode_observation(self, observation: Text, turn_is_closed: bool) -> list[int]:
        """The tokens between one of the model's replies and its next."""
        if not self.chat:
            return self.tokenizer.encode(f"\n\n{as_plain(observation)}\n\n", add_special_tokens=False)
        conversation = as_messages(QUESTION) + as_messages(ANSWER, "assistant") + as_messages(observation)
        try:
            between = self._rendered(conversation).partition(ANSWER)[2]
        except BadRow as problem:
            raise UserError(f"env: the observation {as_plain(observation)!r:.60} can't be used: {problem}") from None
        ids: list[int] = self.tokenizer.encode(between, add_special_tokens=False)
        return ids[ids.index(self.end_ids[0]) + 1 :] if turn_is_closed and self.end_ids[0] in ids[:2] else ids

    def _end_tokens(self) -> list[str | None]:
        return [self.dialect.end_of_turn, self.tokenizer.eos_token, self.dialect.end_of_call]

    def _opening(self, prompt: Text) -> str:
        prefill = final_message(prompt)["content"].lstrip() if is_prefilled(prompt) and len(prompt) > 1 else ""
        if self.dialect.has_think_tags and prefill.startswith(THINK) and THOUGHT_END not in prefill:
            # The template would take it for an answer, and put an empty thought before it.
            return OPENED_THOUGHT.sub("", self._rendered(prompt[:-1])) + prefill
        return self._rendered(prompt)

    def _continuation(self, prompt: Text, opening: str, reply: str) -> str:
        """Of a prefill, or without a chat template. One in EasyDistill's form need not write replies at all."""
        whole = self._rendered(prompt, reply)
        return whole[len(opening) :] if whole.startswith(opening) and reply.strip() in whole[len(opening) :] else reply

    def _tokens_after(self, opening: str, text: str) -> list[int]:
        opening = self._last_turn(opening)
        start, (ids,) = self.encode_rendered(opening), self.tokenize([opening + text])
        if ids[: len(start)] != start:  # the reply's first token would swallow the prompt's last
            return list(self.tokenizer.encode(text, add_special_tokens=False))
        return ids[len(start) :]

    def _last_turn(self, opening: str) -> str:
        """A tokenizer splits a text at its markers first, so what precedes the last can't change a reply's tokens."""
        if not (markers := list(self.dialect.turn_markers.finditer(opening))):
            return opening
        turn = opening[markers[-1].start() :]
        ids = self.encode_rendered(turn)
        is_split = ids[:1] == [self.tokenizer.convert_tokens_to_ids(markers[-1][0])]
        return turn if is_split and self.encode_rendered(opening)[-len(ids) :] == ids else opening

    def _adapted(self, prompt: Text, reply: Text | None) -> tuple[Text, Text | None]:
        adapted = partial(self.dialect.adapted, options=self.template.options)
        prompt = prompt if isinstance(prompt, str) else list(map(adapted, prompt))
        return prompt, None if reply is None else as_reply(adapted(final_message(reply)))

    def _rendered(self, prompt: Text, reply: Text | None = None) -> str:
        try:
            text = self.template.render(*self._adapted(prompt, reply))
        except (UserError, BadRow):
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the template refuses it ({first_line(error)}).") from None
        if token := next((token for token in getattr(self.tokenizer, "unembedded", ()) if token in text), None):
            raise BadRow(f"it holds {token}, which model.path has no embedding for. Remove that.")
        return text

    def _try_template(self, config: DatasetConfig) -> None:
        name = f"{data_key()}.template={config.template}" if config.template else "The model's chat template"
        advice = f" Try {data_key()}.system_role=user." if config.system_prompt and self.chat else ""
        try:
            text = self.render(QUESTION)
        except BadRow as problem:
            raise UserError(f"{name} fails on a plain prompt: {problem}{advice}") from None
        if QUESTION not in text:
            fix = "It must write" if config.template else f"Give a {data_key()}.template that writes"
            raise UserError(f"{name} leaves the prompt out. {fix} `message.content`, or loop over `messages`.")
        if self.template.system and self.template.system.strip() not in text:
            raise UserError(
                f"{name} leaves {data_key()}.system_prompt out.{advice or ' It must write `system_prompt`.'}"
            )


def holds_marker(part: str, marker: str, advice: str = "Remove that.") -> BadRow:
    return BadRow(f"the {part} holds {marker}, which the model would take for the start or end of a turn. {advice}")


def check_system_message(prompt: Text, rendered: str) -> None:
    first = as_messages(prompt)[0]
    if first["role"] == "system" and first["content"].strip()[:20] not in rendered:
        raise BadRow("the chat template leaves its system message out. Move that into the user's message.")
