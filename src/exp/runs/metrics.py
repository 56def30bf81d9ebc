"""The names in `metrics.jsonl`: those that the trainer keeps for itself, and those of an evaluation's figures."""

import re
from collections.abc import Collection

from exp.runs.files import Row

PARTS = ("sources", "sets")
ROUNDING = 1e-12  # a figure below this is what arithmetic has left of 0
Scalars = dict[str, float | None]

_TRAINER_METRICS = re.compile(
    r"step|epoch|loss|grad_norm|learning_rate|num_tokens|num_input_tokens_seen|tokens_per_second|step_time"
    r"|train_(runtime|tokens_per_second)|reward(_std|_low|_high)?|frac_reward_zero_std|entropy(_coef)?"
    r"|kl(_coef|_per_reply)?|approx_kl|(policy|value|aux)_loss|(value|return)_mean|explained_variance"
    r"|teacher/divergence|optimizer_steps|untrained_ratio|cispo_clip_ratio"
    r"|time/(step|sampling|tools|reward|update|idle(/.*)?)"
    r"|completions/(clipped_ratio|(mean|min|max)(_terminated)?_length)|(eval|sources|clip_ratio|sampling|vespo)/.*"
)
_OF_EVERY_EVALUATION = re.compile(
    r"reward(_low|_high)?|similarity|rewards/[^/]+|(answers|replies|sources|sets)/.*", re.S
)


def is_trainer_metric(name: str, rewards: Collection[str]) -> bool:
    of_a_reward = (f"rewards/{reward}{end}" for reward in rewards for end in ("", "/mean", "/std"))
    return bool(_TRAINER_METRICS.fullmatch(name)) or name in of_a_reward


def scalars_of(summary: Row, prefix: str = "") -> Scalars:
    """The figures of an evaluation as `eval.json` has it, by name."""
    total, replies = summary["reward"], summary.get("replies", {})
    own = {
        "reward": total["mean"],
        "reward_low": total.get("low"),
        "reward_high": total.get("high"),
        **{f"rewards/{name}": each["mean"] for name, each in summary.get("rewards", {}).items()},
        **{name: each["mean"] for name, each in summary.get("metrics", {}).items()},
        **{f"answers/{answer}": each["mean"] for answer, each in summary.get("answers", {}).items()},
        **{f"replies/{kind}": replies[kind] / replies["n"] for kind in ("cut", "looping") if replies},
        **({} if summary.get("similarity") is None else {"similarity": summary["similarity"]}),
    }
    scalars = {prefix + name: value for name, value in own.items()}
    for kind in PARTS:
        for name, part in summary.get(kind, {}).items():
            scalars |= scalars_of(part, f"{prefix}{kind}/{name}/")
    return scalars


def is_own_metric(name: str) -> bool:
    """Whether a name from `scalars_of` is that of a metric which a reward or an environment logged."""
    return not _OF_EVERY_EVALUATION.fullmatch(name)


def headline_of(scored: Row) -> str:
    """What `reward` stands for in an evaluation, or in one of its rows."""
    if scored.get("rewards") or not scored.get("metrics"):
        return "reward"
    return "accuracy" if "accuracy" in scored["metrics"] else "minus the loss"
