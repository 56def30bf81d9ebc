"""How a template writes a conversation, found out by rendering small ones."""

import copy
import re
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from exp.data.calls import with_text_arguments
from exp.data.records import Message, Text, as_messages, thought_of
from exp.data.templates import Template

QUESTION, ANSWER = "Which day is it", "Tuesday"
THINK, THOUGHT_END = "<think>", "</think>"

_THOUGHT = "Yesterday was Monday"
_TOOL = {"name": "calendar", "description": "Days", "parameters": {"type": "object", "properties": {}}}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "calendar", "arguments": {"city": "Oslo"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "calendar", "tool_call_id": _CALL["id"], "content": ANSWER}
_INSIDE_A_TURN = re.compile(r"</?(think|answer|tool_call|tool_response|tools)>|\[/?THINK\]|\w*|\s*")


class Dialect:
    def __init__(self, template: Template, tokenizer: PreTrainedTokenizerBase) -> None:
        self._template, self._tokenizer = copy.copy(template), tokenizer
        self._template.system = None
        self.has_think_tags = THINK in template.text or THOUGHT_END in template.text

    @cached_property
    def tokens_after_reply(self) -> list[str]:
        """The special ones."""
        _, found, after = self._probe(QUESTION, ANSWER).rpartition(ANSWER)
        return self._added_tokens(after, only_special=True) if found else []

    @cached_property
    def end_of_turn(self) -> str | None:
        """The first special token after a reply, unless it closes a thought too."""
        thinking = self._probe(QUESTION, [{"role": "assistant", "content": ANSWER, "reasoning_content": _THOUGHT}])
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

    def adapted(self, message: Message) -> Message:
        """With its thought and its calls' arguments in the form that this template reads."""
        if message.get("tool_calls") and self._takes_text_arguments:
            message = with_text_arguments(message)
        has_tags = message["role"] == "assistant" and THOUGHT_END in message["content"] and not thought_of(message)
        if has_tags and self._ignores_tags:
            thought, content = split_thought(message)
            return {**message, "reasoning_content": thought, "content": content}
        return message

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


def split_thought(message: Message) -> tuple[str, str]:
    """The thought, from its own field or from between tags at the start of the content, and the rest of the content."""
    if thought := thought_of(message):
        return thought.strip(), message["content"]
    before, closed, after = message["content"].partition(THOUGHT_END)
    return (before.strip().removeprefix(THINK).strip(), after.lstrip()) if closed else ("", before)
