"""Who may log under which name. A value whose name is taken goes under its reward's, so that none is lost or mixed."""

import logging
import re
from collections.abc import Collection, Sequence

_TRAINERS = re.compile(
    r"step|epoch|loss|grad_norm|learning_rate|num_tokens|num_input_tokens_seen|tokens_per_second|step_time"
    r"|train_(runtime|tokens_per_second)|reward(_std|_low|_high)?|frac_reward_zero_std|entropy(_coef)?"
    r"|kl(_coef|_per_reply)?|approx_kl|(policy|value|aux)_loss|(value|return)_mean|explained_variance"
    r"|teacher/divergence|optimizer_steps|untrained_ratio|cispo_clip_ratio|time/(step|sampling|reward)"
    r"|completions/(clipped_ratio|(mean|min|max)(_terminated)?_length)|(eval|sources|clip_ratio|sampling|vespo)/.*"
)


def is_the_trainers(name: str, rewards: Collection[str]) -> bool:
    of_a_reward = (f"rewards/{reward}{end}" for reward in rewards for end in ("", "/mean", "/std"))
    return bool(_TRAINERS.fullmatch(name)) or name in of_a_reward


class MetricNames:
    """A name that is no one's yet goes to the first reward that uses it."""

    def __init__(self, rewards: Sequence[str], checkers: Sequence[str]) -> None:
        self._rewards = rewards
        self._prefixes = {f"rewards/{name}/": name for name in rewards} | {f"{name}/": name for name in checkers}
        self._owners: dict[str, str] = {}
        self._renamed: set[str] = set()

    def logged_as(self, name: str, reward: str, has_environment: bool) -> str:
        if self._may_use(name, reward) and not (has_environment and name.startswith("env/")):
            return name
        renamed = f"rewards/{reward}/own/{name}"
        if renamed not in self._renamed:
            self._renamed.add(renamed)
            logging.getLogger(__name__).warning("The name %s is taken, so reward.%s's is %s.", name, reward, renamed)
        return renamed

    def _may_use(self, name: str, reward: str) -> bool:
        if is_the_trainers(name, self._rewards):
            return False
        owner = next((owner for prefix, owner in self._prefixes.items() if name.startswith(prefix)), reward)
        return self._owners.setdefault(name, owner) == reward
