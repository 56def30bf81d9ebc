"""Agents as users write them. Run as a program, this is one on smolagents."""

import asyncio
import json
import sys
import time
from functools import cache

import openai

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}},
    },
}


def said(text, role="user"):
    return {"role": role, "content": text}


@cache
def shared_client():
    return openai.AsyncOpenAI(api_key="unused", base_url="http://127.0.0.1:1")


def loop(example, base_url, model):
    client, messages = openai.OpenAI(base_url=base_url, api_key="its own"), [said(example["prompt"])]
    while True:
        reply = client.chat.completions.create(model=model, messages=messages, tools=[ADD], temperature=0.3)
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})


async def trims_and_delegates(example, base_url, api_key, model):
    """Two turns, two sub-agents side by side, and a last turn that has forgotten the second."""
    client = shared_client().with_options(base_url=base_url, api_key=api_key)

    async def ask(*messages):
        reply = await client.chat.completions.create(model=model, messages=messages)
        return said(" ".join(w for w in reply.choices[0].message.content.split() if "<" not in w), "assistant")

    opening = [said("we like cats and you like the day " * 4, "system"), said(example["prompt"])]
    first = await ask(*opening)
    second = await ask(*opening, first, said("so"))
    reports = await asyncio.gather(*(ask(said("it is not bad", "system"), said(task)) for task in ("good", "very")))
    last = await ask(*opening, first, said(" ".join(report["content"] for report in reports) + " so"))
    return last["content"], len(second["content"] + last["content"]) / 10


async def echoes(example, base_url, api_key, model):
    """Waits until all its episodes are open."""
    client = shared_client().with_options(base_url=base_url, api_key=api_key)
    await echoes.barrier.wait()
    text = example["prompt"]
    for _ in range(2):
        text = (await client.chat.completions.create(model=model, messages=[said(text)])).choices[0].message.content
    return text


def does(example, base_url, api_key):
    """Whatever its test puts here."""
    return does.what(openai.OpenAI(base_url=base_url, api_key=api_key), example)


async def awaits(example, base_url, api_key):
    """Likewise, with an async client."""
    return await awaits.what(shared_client().with_options(base_url=base_url, api_key=api_key), example)


def hangs(*_):
    while True:
        time.sleep(0.05)


async def hands_off(example, base_url, api_key, model):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    policy = agents.OpenAIChatCompletionsModel(model, openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
    adder = agents.Agent(name="adder", instructions="You add.", tools=[add], model=policy)
    triage = agents.Agent(name="triage", instructions="You pass it on.", handoffs=[adder], model=policy)
    return (await agents.Runner.run(triage, example["prompt"])).final_output


if __name__ == "__main__":
    import os

    import smolagents

    @smolagents.tool
    def add(a: int, b: int) -> int:
        """Add two numbers.

        Args:
            a: The first.
            b: The second.
        """
        return a + b

    policy = smolagents.OpenAIServerModel(os.environ["OPENAI_MODEL"])
    print(smolagents.ToolCallingAgent([add], policy, verbosity_level=-1).run(json.load(sys.stdin)["prompt"]))
