"""A record's `prompt` is plain text or chat messages.

A demonstration adds a `completion`, and a preference pair `chosen` and `rejected`. Each is one reply: its text, or a
list of its one message if that has more than text, such as a thought or tool calls.
"""

from typing import Any

Message = dict[str, Any]
Text = str | list[Message]

TEMPLATE_OPTIONS = "chat_template_options"  # the column with what a row gives the chat template, such as its tools
TURN_WEIGHTS = "prompt_turn_weights"  # the column with 0, 1 or None for each message of the prompt
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")  # transformers takes any of them
TURN_MARKS = ("weight", "train", "training", "loss")  # OpenAI's, two of Axolotl's, and ms-swift's


def as_messages(text: Text, role: str = "user") -> list[Message]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def as_plain(text: Text) -> str:
    return text if isinstance(text, str) else "\n\n".join(message.get("content") or "" for message in text)


def reply_to(prompt: Text, reply: str) -> Text:
    """The reply in its prompt's form, which is how TRL hands it to a reward."""
    return reply if isinstance(prompt, str) else as_messages(reply, "assistant")


def final_reply(completion: Text) -> str:
    return completion if isinstance(completion, str) else str(completion[-1]["content"])


def final_message(completion: Text) -> Message:
    return as_messages(completion, "assistant")[-1]


def as_reply(message: Message) -> Text:
    return message["content"] if message.keys() == {"role", "content"} else [message]


def sampled_stop(record: dict[str, Any], column: str) -> str | None:
    """Why this reply ended, if `algo=pairs` sampled it."""
    return record.get(f"{column}_stop") or record.get(f"{column.replace('completion', 'chosen')}_stop")


def thought_of(message: Message) -> str:
    """The thought that stands in a field of its own."""
    return str(next((message[name] for name in THOUGHT_FIELDS if message.get(name)), ""))


def is_prefilled(prompt: Text) -> bool:
    """Whether the prompt ends in words of the assistant's, from which the model is to go on."""
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")


def with_reply(prompt: Text, reply: Text) -> list[Message]:
    """The whole conversation."""
    messages, message = as_messages(prompt), final_message(reply)
    if not is_prefilled(messages):
        return [*messages, message]
    return [*messages[:-1], {**messages[-1], **message, "content": messages[-1]["content"] + message["content"]}]
