"""Tell what a model thinks from what it says, in the marks of each family."""

import re

# What opens a thought, and what closes it.
_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",  # Cohere
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel>thought": "<channel|>",  # Gemma 4
}
# Here a thought is a message of its own, and what closes it closes any other message too.
_MESSAGES = {
    "<|channel|>analysis": "<|end|>",  # gpt-oss
    "to=self<|message|>": "<|eom|>",  # Muse
    "<|content_thinking|>": "<|end_message|>",  # Inkling
}
_MARKS = _TAGS | _MESSAGES
_THOUGHT = re.compile("|".join(rf"{re.escape(a)}.*?(?:{re.escape(b)}|\Z)" for a, b in _MARKS.items()), re.DOTALL)
_CLOSING_TAG = re.compile("|".join(map(re.escape, _TAGS.values())))
_FRAME = re.compile(
    r"<\|start\|>assistant|(<\|channel\|>final|to=user)<\|message\|>"
    r"|<\|(message_model|content_text|end_message|START_RESPONSE|END_RESPONSE)\|>"
)


def without_thoughts(reply: str, rendered_prompt: str = "") -> str:
    """What the reply says outside its thoughts. One that is never closed runs to the end.

    The chat template may have opened one: `rendered_prompt` shows that, and so does a closing tag that comes first.
    """
    first, *others = _THOUGHT.split(_left_open(rendered_prompt) + reply)
    parts = [_CLOSING_TAG.split(first, maxsplit=1)[-1], *others]
    return "\n".join(filter(None, (_FRAME.sub("", part).strip() for part in parts)))


def end_of_open_thought(rendered_prompt: str) -> str:
    """What a reply must start with to say anything, if the chat template has opened a thought."""
    return _MARKS.get(_left_open(rendered_prompt), "")


def _left_open(rendered_prompt: str) -> str:
    """Only at its very end, since a prompt may well talk about the tags."""
    end = rendered_prompt.rstrip().removesuffix("<|message|>")
    return next((mark for mark in _MARKS if end.endswith(mark.removesuffix("<|message|>"))), "")
