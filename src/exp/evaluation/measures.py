"""An evaluation as scores by prompt, turned so that more is better, to be paired with another evaluation's."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from exp.config.bounds import bound_of
from exp.config.peak import TRAINED
from exp.config.schema import RunConfig
from exp.evaluation.evaluator import Evaluation
from exp.evaluation.intervals import Summary, summarise
from exp.runs.files import Row

ByPrompt = dict[tuple[str, int], float]  # by source and id


def measures_of(evaluation: Evaluation, config: RunConfig) -> dict[str, ByPrompt]:
    measures = {TRAINED: _by_prompt(evaluation.rows, lambda row: row["reward"], 1)}
    for name in config.reward:
        measure = f"rewards/{name}"
        measures[measure] = _by_prompt(evaluation.rows, _score_of(name), sign_of(measure, config))
    for name, part in evaluation.sets.items():
        measures[f"sets/{name}"] = _by_prompt(part.rows, lambda row: row["reward"], 1)
    return {name: scores for name, scores in measures.items() if scores}


def sign_of(measure: str, config: RunConfig) -> int:
    if not measure.startswith("rewards/"):
        return 1
    reward = config.reward[measure.removeprefix("rewards/")]
    return bound.sides[0][0] if (bound := bound_of(reward)) else -1 if reward.weight < 0 else 1


def mean_of(scores: ByPrompt) -> float:
    return statistics.fmean(scores.values())


def is_clearly_below(scores: ByPrompt, others: ByPrompt, level: float = 0.95) -> bool:
    high = _paired(scores, others, level)["high"]
    return high is not None and high < 0


def _paired(scores: Mapping[tuple[str, int], float], others: ByPrompt, level: float) -> Summary:
    return summarise(([score - others[prompt]] for prompt, score in scores.items() if prompt in others), level)


def _score_of(name: str) -> Callable[[Row], float | None]:
    return lambda row: row["rewards"][name]


def _by_prompt(rows: Sequence[Row], score_of: Callable[[Row], float | None], sign: int) -> ByPrompt:
    scores = defaultdict(list)
    for row in rows:
        if (score := score_of(row)) is not None:
            scores[row.get("source", ""), row["prompt_id"]].append(sign * score)
    return {prompt: statistics.fmean(each) for prompt, each in scores.items()}
