"""The time that the agents' server adds to a call, with a sampler that answers at once.

    python -m benchmarks.agent_server

It includes the `openai` client's own time, the chat template, tokenizing and parsing.
"""

import statistics
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from openai import AsyncOpenAI
from transformers import AutoTokenizer

from exp.config.compose import CONF_DIR
from exp.config.schema import AGENT, DatasetConfig, EnvConfig
from exp.data.reading import load_encoder
from exp.environments.agents.calculator import CALCULATOR
from exp.environments.agents.episode import AgentSetup
from exp.environments.agents.program import Agent
from exp.environments.collector import Draw, RolloutCollector
from exp.rollout.record import Request, Rollout
from exp.rollout.settings import Sampling, Stopper

_CALLS = 8
_REPLY = '<tool_call>{"name": "calculator", "arguments": {"expression": "123 * 456"}}</tool_call><|im_end|>'


async def agent(example: dict[str, Any], base_url: str, api_key: str, model: str) -> float:
    """Returns the median seconds of its calls."""
    client, seconds = _client().with_options(base_url=base_url, api_key=api_key), []
    messages: Any = [{"role": "user", "content": example["prompt"]}]
    for _ in range(_CALLS):
        began = time.perf_counter()
        reply = await client.chat.completions.create(model=model, messages=messages, tools=[CALCULATOR])
        seconds.append(time.perf_counter() - began)
        assert reply.choices[0].message.tool_calls
    return statistics.median(seconds)


@cache
def _client() -> AsyncOpenAI:
    return AsyncOpenAI(api_key="unused", max_retries=0)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    dataset = DatasetConfig.model_validate({"_target_": "unused.rows", "template": CONF_DIR / "templates/tools.jinja"})
    encoder, ids = load_encoder(tokenizer, dataset), tokenizer.encode(_REPLY)
    stopper = Stopper(tokenizer, Sampling(len(ids), frozenset(encoder.end_ids)))
    setup = AgentSetup(Agent(f"{__name__}.agent"), _CALLS, None, True, print)
    collector = RolloutCollector(encoder, None, EnvConfig.model_validate({"_target_": AGENT}), agent=setup)

    def sample(requests: Sequence[Request], _: object = None) -> list[Rollout]:
        return [stopper.finish(request, ids) for request in requests]

    def measure(episodes: int, words: int) -> str:
        draws, began = [Draw({"prompt": "word " * words}, n, n) for n in range(episodes)], time.process_time()
        played = [rollout.episode for rollout in collector.collect(draws, sample)[1] if rollout.episode]
        work, calls = time.process_time() - began, sum(len(episode.calls) for episode in played)
        wait = statistics.median(episode.reward or 0 for episode in played)
        return (
            f"| {episodes} | {words} | {calls} of {episodes * _CALLS} | {wait * 1e3:.1f} | {work / calls * 1e3:.1f} |"
        )

    measure(1, 100)
    print("| Episodes at once | Words in a prompt | Calls answered | Wait for a call, ms | CPU time of a call, ms |")
    print("|---|---|---|---|---|")
    for episodes, words in ((1, 100), (1, 4000), (256, 100)):
        print(measure(episodes, words))


if __name__ == "__main__":
    main()
