"""How a context-pruning episode is put to the model. The worked examples are model-written."""

from collections.abc import Sequence

_EXAMPLES = [
    ("Who built the mill?", "Ada Holt built the mill."),
    ("When do owls hunt?", "Owls hunt at night."),
    ("What is the bridge made of?", "The bridge is made of oak."),
]
_FILLERS = ["Tea grows on hills.", "The train was red.", "Salt melts ice.", "Prices fell in May.", "Bees make wax."]
MOST_EXAMPLES = len(_EXAMPLES)


def pruning_prompt(question: str, chunks: Sequence[str], examples: int) -> str:
    rule = "Keep (1) the chunk with the answer, drop (0) the rest."
    worked = [_worked(number, len(chunks)) for number in range(examples)]
    return "\n\n".join([rule, *worked, _asked(question, chunks)])


def _asked(question: str, chunks: Sequence[str]) -> str:
    return "\n".join([f"Question: {question}", *(f"- {chunk}" for chunk in chunks), "Mask:"])


def _worked(number: int, count: int) -> str:
    (question, answering), place = _EXAMPLES[number], (1 - number) % count
    chunks = [answering if n == place else _FILLERS[(n + 2 * number) % len(_FILLERS)] for n in range(count)]
    return f"{_asked(question, chunks)} {[int(n == place) for n in range(count)]}"
