"""A record's `prompt` is plain text or chat messages.

A demonstration adds a `completion`, and a preference pair `chosen` and `rejected`: each the text of one reply.
"""

from typing import Any

Message = dict[str, Any]
Text = str | list[Message]


def as_messages(text: Text, role: str = "user") -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def as_plain(text: Text) -> str:
    return text if isinstance(text, str) else "\n\n".join(message.get("content") or "" for message in text)


def reply_to(prompt: Text, reply: str) -> Text:
    """The reply in its prompt's form, which is how TRL hands it to a reward."""
    return reply if isinstance(prompt, str) else as_messages(reply, "assistant")


def final_reply(completion: Text) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"])
