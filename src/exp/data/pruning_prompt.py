"""How a context-pruning episode is put to the model. The worked examples are model-written."""

from collections.abc import Sequence
from dataclasses import dataclass

_EXAMPLES = [
    ("Who built the mill?", "Ada Holt built the mill.", "Ada Holt"),
    ("When do owls hunt?", "Owls hunt at night.", "at night"),
    ("What is the bridge made of?", "The bridge is made of oak.", "oak"),
]
_FILLERS = ["Tea grows on hills.", "The train was red.", "Salt melts ice.", "Prices fell in May.", "Bees make wax."]
MOST_EXAMPLES = len(_EXAMPLES)


@dataclass(frozen=True)
class PruningPrompt:
    examples: int
    answer_first: bool

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return ("\n",) if self.answer_first else ("\nQuestion:",)

    def prompt(self, question: str, chunks: Sequence[str]) -> str:
        rule = (
            "Answer, then give the mask of the chunk with the answer."
            if self.answer_first
            else "Keep (1) the chunk with the answer, drop (0) the rest."
        )
        worked = [self._worked(number, len(chunks)) for number in range(self.examples)]
        return "\n\n".join([rule, *worked, self._asked(question, chunks)])

    def reply(self, answer: str, place: int, count: int) -> str:
        return f"{answer} " * self.answer_first + _mask(place, count)

    def _asked(self, question: str, chunks: Sequence[str]) -> str:
        if self.answer_first:
            labelled = (f"{chunk} {_mask(place, len(chunks))}" for place, chunk in enumerate(chunks))
            return "\n".join([*labelled, f"Question: {question}", "Answer:"])
        return "\n".join([f"Question: {question}", *(f"- {chunk}" for chunk in chunks), "Mask:"])

    def _worked(self, number: int, count: int) -> str:
        (question, answering, answer), place = _EXAMPLES[number], (1 - number) % count
        chunks = [answering if n == place else _FILLERS[(n + 2 * number) % len(_FILLERS)] for n in range(count)]
        return f"{self._asked(question, chunks)} {self.reply(answer, place, count)}"


def _mask(place: int, count: int) -> str:
    return str([int(n == place) for n in range(count)])
