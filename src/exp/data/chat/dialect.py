"""How a template writes a conversation and the assistant's turn in it, found out by rendering small ones.

The model learns what its own template writes for a reply, through the token that ends the turn. If the template prompts
with an open <think> but writes finished turns without one, as DeepSeek-R1-Distill's does, the model learns to close it,
since that is what it must write when it is sampled. A reply of which the template would lose a part is refused.
"""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from exp.config.parts import data_key
from exp.data.chat.templates import Template
from exp.data.chat.tool_calls import with_numbered_calls, with_text_arguments
from exp.data.records import THOUGHT_FIELDS, Message, Text, as_messages, as_reply, is_prefilled, thought_of
from exp.data.rows import BadRow

QUESTION, ANSWER = "Which day is it", "Tuesday"
THINK, THOUGHT_END = "<think>", "</think>"
OPENED_THOUGHT = re.compile(rf"{THINK}\s*$")

_THOUGHT = "Yesterday was Monday"
_TOOL = {"name": "calendar", "description": "Days", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "calendar", "arguments": {"city": "Oslo"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "calendar", "tool_call_id": _CALL["id"], "content": ANSWER}
_THINKING = {"role": "assistant", "content": ANSWER, "reasoning_content": _THOUGHT}
_THINKING_SWITCHES = (("enable_thinking", False, True), ("reasoning_effort", "none", "high"))
_WRAPPED_RESULT = re.compile(r"\s*<tool_response>(.*)</tool_response>\s*", re.DOTALL)  # as Hermes writes it
_INSIDE_A_TURN = re.compile(r"</?(think|answer|tool_call|tool_response|tools)>|\[/?THINK\]|\w*|\s*")


class Dialect:
    def __init__(self, template: Template, tokenizer: PreTrainedTokenizerBase) -> None:
        self._template, self._tokenizer = copy.copy(template), tokenizer
        self._template.system = None
        self.has_think_tags = THINK in template.text or THOUGHT_END in template.text
        self._variants: dict[str, Dialect] = {}

    @cached_property
    def exchange(self) -> str:
        """A plain prompt as it is asked, and then with its reply."""
        return self._probe(QUESTION) + self._probe(QUESTION, ANSWER)

    @cached_property
    def tokens_after_reply(self) -> list[str]:
        """The special ones."""
        _, found, after = self._probe(QUESTION, ANSWER).rpartition(ANSWER)
        return self._added_tokens(after, only_special=True) if found else []

    @cached_property
    def end_of_turn(self) -> str | None:
        """The first special token after a reply, unless it closes a thought too."""
        thinking = self._probe(QUESTION, [_THINKING])
        after_thought = thinking.partition(_THOUGHT)[2].rpartition(ANSWER)[0]
        return next((token for token in self.tokens_after_reply if token not in after_thought), None)

    @cached_property
    def end_of_call(self) -> str | None:
        """The special token with which a turn that calls a tool ends, in a template where that is another one."""
        written = self._probe(QUESTION, [self.adapted(_CALLING)], with_tools=True).partition("Oslo")[2].rstrip()
        if not self.end_of_turn or self.end_of_turn in written:
            return None
        return next(filter(written.endswith, self._added_tokens(written, only_special=True)), None)

    @cached_property
    def turn_markers(self) -> re.Pattern[str]:
        """Finds the tokens that begin and end turns and texts."""
        asked, tokenizer = as_messages(QUESTION), self._tokenizer
        texts = [
            self._probe(QUESTION, ANSWER),
            self._probe([*as_messages(QUESTION, "system"), *asked]),
            self._probe([*asked, *as_messages(ANSWER, "assistant"), *asked]),
            self._probe([*asked, self.adapted(_CALLING), _RESULT], with_tools=True),
        ]
        written = [token for token in self._added_tokens(" ".join(texts)) if not is_inside_a_turn(token)]
        markers = filter(None, [*written, tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token])
        return re.compile("|".join(map(re.escape, dict.fromkeys(markers))) or "(?!)")

    @cached_property
    def leaves_prompts_out(self) -> bool:
        """As those of some models for images do, which read only a list of parts."""
        return QUESTION not in (self._probe(QUESTION) or QUESTION)

    def adapted(self, message: Message, options: Mapping[str, Any] | None = None) -> Message:
        """With its thought, its calls' arguments or its tool's result in the form that this template reads."""
        if message.get("tool_calls") and self._takes_text_arguments:
            message = with_text_arguments(message)
        if message["role"] == "assistant" and THOUGHT_END in message["content"] and not thought_of(message):
            return self._with_variables(options or {})._with_tags_read(message)
        wrapped = message["role"] == "tool" and _WRAPPED_RESULT.fullmatch(message["content"])
        return {**message, "content": wrapped[1].strip()} if wrapped and self._wraps_results else message

    def _with_variables(self, options: Mapping[str, Any]) -> "Dialect":
        """A row's own variables may turn thinking on or off."""
        variables = {name: value for name, value in options.items() if name != "tools"}
        if (key := repr(variables)) not in self._variants:
            self._variants[key] = Dialect(self._template.with_options(variables), self._tokenizer)
        return self._variants[key]

    def _with_tags_read(self, message: Message) -> Message:
        if not (self._ignores_tags if self.has_think_tags else self._thinks_in_own_markup):
            return message
        thought, content = split_thought(message, self._opens_thought)
        return (
            message if content == message["content"] else {**message, "reasoning_content": thought, "content": content}
        )

    @cached_property
    def _opens_thought(self) -> bool:
        return bool(OPENED_THOUGHT.search(self._probe(QUESTION)))

    @cached_property
    def _thinks_in_own_markup(self) -> bool:
        """Whether its thinking is on, and it writes a thought from the field after the prompt as it stands."""
        opening, whole = self._probe(QUESTION), self._probe(QUESTION, [_THINKING])
        is_off = any(
            self._with_variables({name: off})._probe(QUESTION)
            == opening
            != self._with_variables({name: on})._probe(QUESTION)
            for name, off, on in _THINKING_SWITCHES
        )
        return not is_off and whole.startswith(opening) and _THOUGHT in whole

    @cached_property
    def _wraps_results(self) -> bool:
        written = self._probe([*as_messages(QUESTION), self.adapted(_CALLING), _RESULT], with_tools=True)
        return "</tool_response>" in written.rpartition(ANSWER)[2]

    @cached_property
    def _takes_text_arguments(self) -> bool:
        as_object, as_text = (self._probe(QUESTION, [m], True) for m in (_CALLING, with_text_arguments(_CALLING)))
        return "Oslo" in as_text and "Oslo" not in as_object

    @cached_property
    def _ignores_tags(self) -> bool:
        """Whether it writes a thought of its own before one that stands in the content."""
        written = self._probe(QUESTION, f"{THINK}{_THOUGHT}{THOUGHT_END}{ANSWER}").rpartition(QUESTION)[2]
        return written.count(THOUGHT_END) > 1

    def _probe(self, prompt: Text, reply: Text | None = None, with_tools: bool = False) -> str:
        """Empty where the template refuses."""
        options: dict[str, Any] = {"tools": [{"type": "function", "function": _TOOL}]} if with_tools else {}
        try:
            return self._template.with_options(options).render(prompt, reply)
        except Exception:  # a template is a program, and may raise anything
            return ""

    def _added_tokens(self, text: str, only_special: bool = False) -> list[str]:
        added, ids = self._tokenizer.added_tokens_decoder, self._tokenizer.encode(text, add_special_tokens=False)
        tokens = [added[token] for token in ids if token in added and added[token].content in text]  # unlike <unk>
        return [token.content for token in tokens if token.special or not only_special]


def is_inside_a_turn(token: str) -> bool:
    """Whether this added token is markup or plain text, which a message may well hold."""
    return bool(_INSIDE_A_TURN.fullmatch(token))


def split_thought(message: Message, is_opened: bool = False) -> tuple[str, str]:
    """The thought, from its own field or from between tags at the start of the content, and the rest of the content.

    The opening tag may be missing where the prompt has it.
    """
    if thought := thought_of(message):
        return thought.strip(), message["content"]
    before, closed, after = message["content"].lstrip().partition(THOUGHT_END)
    if closed and (before.startswith(THINK) or (is_opened and THINK not in before)):
        return before.removeprefix(THINK).strip(), after.lstrip()
    return "", message["content"]


@dataclass(frozen=True)
class Turn:
    render: Callable[[Text, Text | None], str]
    dialect: Dialect
    prompt: Text
    opening: str  # the prompt as the model reads it

    def written(self, reply: Message) -> str:
        """It may run on past the token that ends the turn."""
        thought, content = thought_of(reply), reply["content"]
        if self.dialect.has_think_tags:
            thought, content = split_thought(reply, bool(self._opened))
        if thought and self.opening.rstrip().endswith(THOUGHT_END):
            raise _thinking_is_off()
        whole = self.render(self.prompt, as_reply(reply))
        text = whole[len(self.opening) :] if whole.startswith(self.opening) else self._after_other_opening(whole, reply)
        if self.dialect.has_think_tags and not is_prefilled(self.prompt):
            self._check_has_one_thought(text, content)
            if THOUGHT_END not in text and (thought or self._opened):
                text, reply = self._with_thought(text, thought), _without(reply, *THOUGHT_FIELDS)
        self._check_is_whole(text, reply, thought, content)
        return text

    @property
    def _opened(self) -> re.Match[str] | None:
        return OPENED_THOUGHT.search(self.opening)

    def _after_other_opening(self, whole: str, reply: Message) -> str:
        """Some templates prompt for a turn with a thought, open or empty, that they leave out of a finished one."""
        opened = self._opened
        header = self.opening[: opened.start()] if opened else self.render(self.prompt, ANSWER).rpartition(ANSWER)[0]
        if self.opening.startswith(header) and not is_prefilled(self.prompt):
            if thought_of(reply) and not opened:
                raise _thinking_is_off()
            if whole.startswith(header):
                return whole[len(header) :].removeprefix(THINK if opened else "")
        if all(map(_is_only_text, [*as_messages(self.prompt), reply])):
            return str(reply["content"])  # as the model would go on, whatever the template makes of it afterwards
        raise BadRow(
            "the chat template rewrites the earlier turns once this reply follows them, so the model would learn from "
            f"another text than it is prompted with. Give a {data_key()}.template that keeps them as they are."
        )

    def _check_has_one_thought(self, text: str, content: str) -> None:
        if THINK in content or THOUGHT_END in content or bool(self._opened) + text.count(THINK) > 1:
            raise BadRow(
                f"the reply would not have one opened and one closed thought. Write it as {THINK}...{THOUGHT_END} "
                "and then the answer, or put the thought into reasoning_content. The tags may stand nowhere else."
            )

    def _with_thought(self, text: str, thought: str) -> str:
        """A template that drops thoughts means those of earlier turns. The turn that is learnt gets its own back."""
        start = "" if self._opened else f"{THINK}\n"
        return f"{start}{thought}\n{THOUGHT_END}\n\n{text.lstrip()}"

    def _check_is_whole(self, text: str, reply: Message, thought: str, content: str) -> None:
        if reply.get("tool_calls"):
            self._check_calls(reply)
        is_dropped = thought_of(reply).strip() and self._is_same(reply, _without(reply, *THOUGHT_FIELDS))
        if is_dropped or thought.strip() not in text:
            raise BadRow(
                f"the chat template leaves the reply's thought out. {_advice()} it, or move it into the content."
            )
        is_doubtful = reply.get("tool_calls") or content.strip() not in text  # a template may also quote it
        if content.strip() and is_doubtful and self._is_same(reply, {**reply, "content": ""}):
            raise BadRow(f"the chat template leaves the reply's content out. {_advice()} it, or remove it.")

    def _check_calls(self, reply: Message) -> None:
        numbered, names = with_numbered_calls([reply])
        try:
            text = self.render(self.prompt, numbered)
        except BadRow:  # so the template does read them
            return
        check_all_written(names, text, "the reply's tool calls")

    def _is_same(self, reply: Message, other: Message) -> bool:
        try:
            return self.render(self.prompt, [reply]) == self.render(self.prompt, [other])
        except BadRow:  # some templates refuse an empty reply
            return False


def check_all_written(names: list[str], text: str, part: str) -> None:
    if missing := sum(name not in text for name in names):
        share = f"{missing} of " if missing < len(names) else ""
        raise BadRow(f"the chat template leaves {share}{part} out. {_advice()} them.")


def without_thoughts(prompt: list[Message]) -> list[list[Message]]:
    """The ways in which templates forget. To some, the words beside a call are a thought too."""
    bare = [_without(message, *THOUGHT_FIELDS) for message in prompt]
    return [bare, [{**m, "content": ""} if m.get("tool_calls") else m for m in bare]]


def _without(message: Message, *fields: str) -> Message:
    return {name: value for name, value in message.items() if name not in fields}


def _is_only_text(message: Message) -> bool:
    return not (message.get("tool_calls") or thought_of(message))


def _thinking_is_off() -> BadRow:
    return BadRow(
        "the reply has a thought, but the chat template prompts for a reply without one. Turn its thinking on, "
        "usually by trainer.chat_template_kwargs.enable_thinking=true, or remove the thought."
    )


def _advice() -> str:
    return f"Use a model or a {data_key()}.template that writes"
