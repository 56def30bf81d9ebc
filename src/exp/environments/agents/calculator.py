"""An agent with a calculator, as anyone would write it for the `openai` client. It uses nothing of exp's."""

import json
import math
import re
from functools import cache
from typing import Any

from openai import AsyncOpenAI

CALCULATOR: Any = {
    "type": "function",
    "function": {
        "name": "calculator",
        "parameters": {"type": "object", "properties": {"expression": {"type": "string"}}},
    },
}
_MOST_CALLS = 3


async def solve(example: dict[str, Any], base_url: str, api_key: str, model: str) -> str:
    client = _client().with_options(base_url=base_url, api_key=api_key)
    messages: list[Any] = [{"role": "user", "content": example["prompt"]}]
    for _ in range(_MOST_CALLS):
        response = await client.chat.completions.create(
            model=model, messages=messages, tools=[CALCULATOR], temperature=0
        )
        messages.append(reply := response.choices[0].message)
        if not reply.tool_calls:
            return reply.content or ""
        for call in (call for call in reply.tool_calls if call.type == "function"):
            result = calculate(str(json.loads(call.function.arguments).get("expression")))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def calculate(expression: str) -> str:
    """Sums of products of whole numbers."""
    if not re.fullmatch(r"\s*\d{1,12}(\s*[*+]\s*\d{1,12}){0,8}\s*", expression):
        return "Error: write whole numbers, * and +."
    return str(sum(math.prod(map(int, term.split("*"))) for term in expression.split("+")))


@cache
def _client() -> AsyncOpenAI:
    """One for all episodes, since making a client takes longer than a call."""
    return AsyncOpenAI(api_key="unused")
