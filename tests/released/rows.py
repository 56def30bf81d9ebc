"""The rows of project/data/."""

import json

import tiny

PROMPTS = tiny.PROMPTS[:14]
TOOLS = [{"type": "function", "function": {"name": "cats", "description": "I like cats", "parameters": {}}}]
CALL = {"name": "cats", "arguments": {"day": "good"}}


def _user(text):
    return {"role": "user", "content": text}


def _assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def _good(n):
    return "very " * (n % 3) + "good"


def _marked(n, prompt):
    """A conversation and further columns. The rows take turns at what the release passed over."""
    user, good = _user(prompt), _assistant(_good(n))
    calls = [{"type": "function", "function": CALL}]
    called = [user, _assistant("", tool_calls=calls), {"role": "tool", "content": "a day"}]
    kinds = [
        ([*called, good], {"tools": TOOLS}),
        ([user, _assistant("I like", tool_calls=calls)], {"tools": TOOLS}),
        ([user, _assistant("", tool_calls=calls)], {"tools": TOOLS}),
        ([user, _assistant(_good(n), reasoning_content="we like it")], {}),
        ([user, _assistant("it is", weight=1), _user("and you"), _assistant("not good", weight=0)], {}),
        ([user, _assistant("very bad")], {"label": False}),
        ([_user(f"{prompt} <end> assistant bad"), _assistant("good </s> day")], {}),
    ]
    messages, columns = kinds[n % len(kinds)]
    return messages, {"label": True, **columns}


def _sharegpt(n, prompt):
    turns = [("human", prompt), ("function_call", json.dumps(CALL)), ("observation", "a day"), ("gpt", _good(n))]
    conversation = [{"from": speaker, "value": text} for speaker, text in (turns if n % 2 else turns[:2])]
    return {"conversations": conversation, "tools": json.dumps([tool["function"] for tool in TOOLS])}


_MARKED = [_marked(n, prompt) for n, prompt in enumerate(tiny.PROMPTS[:16])]
FILES = {
    "prompts": [{"prompt": p, "answer": tiny.WORDS[3 + n % 4]} for n, p in enumerate(PROMPTS)],
    "chats": [{"prompt": [_user(p)], "answer": tiny.WORDS[3 + n % 4]} for n, p in enumerate(PROMPTS)],
    "pairs": [{"prompt": p, "chosen": _good(n), "rejected": "not " * (n % 2) + "bad"} for n, p in enumerate(PROMPTS)],
    "marked_messages": [{"messages": messages, **columns} for messages, columns in _MARKED],
    "marked_sharegpt": [_sharegpt(n, prompt) for n, prompt in enumerate(PROMPTS)],
    "marked_pairs": [
        {"prompt": messages[:-1], "chosen": messages[-1:], "rejected": [_assistant("bad day")], **columns}
        for messages, columns in _MARKED
    ],
    # Only this one has images, since the release's SFT and DPO fail on that column before their first step.
    "tool_questions": [
        {"prompt": [_user(p)], "answer": str(1 + n % 2), "tools": TOOLS, "images": ["cat.png"]}
        for n, p in enumerate(PROMPTS)
    ],
}
