"""Whether the model reads the scores in its prompt: held-out loss with the true ones, and with one shuffled."""

import random
from collections.abc import Callable, Mapping, Sequence

from exp.evaluation.intervals import Summary, summarise
from exp.runs.files import Row


def shuffled(rows: Sequence[Row], name: str, chance: random.Random) -> list[Row]:
    """Each reply with another reply's score on this objective, and its own on the others."""
    order = chance.sample(range(len(rows)), len(rows))
    donors = dict(zip(order, order[1:] + order[:1], strict=True))
    return [
        {**row, "rewards": {**row["rewards"], name: rows[donors[place]]["rewards"][name]}}
        for place, row in enumerate(rows)
    ]


def shuffle_test(
    rows: Sequence[Row], names: Sequence[str], losses: Callable[[Sequence[Row]], list[float]], seed: int
) -> dict[str, Summary]:
    """`loss` is with the true scores. `loss_rise/NAME` is what shuffling that objective's adds, reply by reply."""
    true = losses(rows)
    summaries = {"loss": _over_prompts(rows, true)}
    for name in names:
        false = losses(shuffled(rows, name, random.Random(seed)))
        summaries[f"loss_rise/{name}"] = _over_prompts(rows, [f - t for f, t in zip(false, true, strict=True)])
    return summaries


def unread(summaries: Mapping[str, Summary], names: Sequence[str]) -> list[str]:
    """The objectives whose true scores are not clearly more use to the model than shuffled ones."""
    return [name for name in names if (summaries[f"loss_rise/{name}"]["low"] or 0) <= 0]


def _over_prompts(rows: Sequence[Row], values: Sequence[float]) -> Summary:
    by_prompt: dict[str, list[float]] = {}
    for row, value in zip(rows, values, strict=True):
        by_prompt.setdefault(str(row["prompt"]), []).append(value)
    return summarise(by_prompt.values())
