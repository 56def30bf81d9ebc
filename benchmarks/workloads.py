"""What is measured: prompts of an exact length, a cap on replies, and a reward that costs nothing."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

GROUP_SIZE = 8
PPO_EPISODES, PPO_EPOCHS = 8, 4
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
_OBSERVATION_TOKENS = 18  # with the chat template's own


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    new_tokens: int
    question: str
    spread: int = 0  # prompts are up to this much shorter or longer, in even steps
    prompts: int = 2  # in a step
    group: int = GROUP_SIZE
    system_tokens: int = 0  # of a system message that all prompts share, on top of `prompt_tokens`
    turns: int = 1

    @property
    def row_tokens(self) -> int:
        """About the most that a prompt and all that follows it have."""
        observations = (self.turns - 1) * _OBSERVATION_TOKENS
        return self.system_tokens + self.prompt_tokens + self.turns * self.new_tokens + observations

    def length_of(self, number: int, count: int) -> int:
        return self.prompt_tokens + round(self.spread * (2 * number / max(count - 1, 1) - 1))


# Read as a file, since --against runs this beside another commit's modules.
_COMPLAINTS = Path(__file__).parents[1] / "src/exp/data/named/complaints.txt"
_MOST_SERIOUS = "Which of these complaints is the most serious? Answer in one short sentence."
WORKLOADS = {
    "chat": Workload(156, 96, _MOST_SERIOUS),
    "mixed": Workload(156, 96, _MOST_SERIOUS, spread=100),
    "retrieval": Workload(512, 16, "Which of these complaints are about travel?"),
    "long": Workload(48, 128, "Write a long, detailed story about this."),
    "system": Workload(40, 32, "What should we reply?", prompts=8, group=4, system_tokens=600),
    "episodes": Workload(40, 16, "What should we reply?", group=4, system_tokens=400, turns=8),
    "probe": Workload(156, 32, "Write a long, detailed story about this."),  # for finding TRL's fastest settings
    **{f"gpu-{name}": Workload(128, tokens, "Why?") for name, tokens in [("256", 256), ("2048", 2048), ("tiny", 8)]},
}


def prompts(workload: str, model: str, count: int) -> list[dict[str, Any]]:
    """Different runs of complaints, each cut so that the whole chat prompt has the workload's length."""
    shape, tokenizer = WORKLOADS[workload], AutoTokenizer.from_pretrained(model)
    lines = _COMPLAINTS.read_text(encoding="utf-8").splitlines()

    def passage(first_line: int, tokens: int) -> str:
        text = " ".join(itertools.islice(itertools.cycle(lines), first_line, first_line + 100))
        return str(tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:tokens]))

    system = [{"role": "system", "content": passage(80, shape.system_tokens)}] if shape.system_tokens else []
    bare = [{**message, "content": ""} for message in system] + _chat("", shape.question)
    empty = len(tokenizer.apply_chat_template(bare, add_generation_prompt=True)["input_ids"])
    passages = (passage(7 * number, shape.length_of(number, count) - empty) for number in range(count))
    return [{"prompt": system + _chat(text, shape.question)} for text in passages]


def _chat(passage: str, question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"{passage}\n{question}"}]


class Script:
    """An environment whose short observations are the same whatever the model writes. It never ends an episode."""

    def reset(self, example: dict[str, Any]) -> None:
        self._turns = itertools.count(2)

    def step(self, text: str) -> tuple[str, float, bool]:
        return f"Noted. Go on to step {next(self._turns)}.", 0.0, False


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that no backward pass can be skipped."""
    return [float(row % GROUP_SIZE) for row in range(len(completion_ids))]


def recording_reward(prompts: list[Any], completion_ids: list[list[int]], record: str, **_: Any) -> list[float]:
    """Also writes down each training batch, for the rivals to replay."""
    if len(prompts) >= GROUP_SIZE:
        with Path(record).open("a") as file:
            file.write(json.dumps({"prompts": prompts, "completions": completion_ids}) + "\n")
    return reward(completion_ids)
