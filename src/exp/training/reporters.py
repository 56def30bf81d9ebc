"""`trainer.report_to`: transformers' own callbacks, which hear of our evaluations only if we tell them."""

from collections.abc import Mapping, Sequence

from transformers import Trainer, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks


def take_reporters(trainer: Trainer) -> list[TrainerCallback]:
    """Out of the trainer's callbacks, for the caller to put back in another place."""
    taken = map(trainer.pop_callback, get_reporting_integration_callbacks(trainer.args.report_to))
    return [reporter for reporter in taken if reporter is not None]


def report_evaluation(
    trainer: Trainer, reporters: Sequence[TrainerCallback], scores: Mapping[str, float | None]
) -> None:
    """They know an evaluation by the prefix `eval_`."""
    logs = {name.replace("eval/", "eval_", 1): score for name, score in scores.items() if score is not None}
    for reporter in reporters:
        reporter.on_log(trainer.args, trainer.state, trainer.control, logs=logs, model=trainer.model)
