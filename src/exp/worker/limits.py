"""How long a run may be silent, and how long one rank waits for another."""

import math
from dataclasses import dataclass
from datetime import timedelta

from exp.config.schema import RunConfig
from exp.config.trainer import timeout_of

_USUAL_STALL = 7200
_SLOWEST_TICK = 5.0
_AS_LONG_AS_IT_TAKES = timedelta(days=7)  # torch has no way to say so


@dataclass(frozen=True)
class Limits:
    """In seconds without progress on any rank."""

    warn: float
    stall: float

    @classmethod
    def of(cls, config: RunConfig) -> "Limits":
        return cls(config.timeout.warn or math.inf, _stall_seconds(config) or math.inf)

    @property
    def first(self) -> float:
        return min(self.warn, self.stall)

    @property
    def tick(self) -> float:
        """Seconds between two looks."""
        return min(_SLOWEST_TICK, self.first / 8)


def _stall_seconds(config: RunConfig) -> float | None:
    """Whoever allows one call a long time expects it to be silent for that long."""
    timeout = config.timeout
    if timeout.stall != "auto":
        return timeout.stall
    allowed = [timeout.warn, timeout.reward, timeout.tool, timeout.env, config.trainer.get("ddp_timeout")]
    return float(max([_USUAL_STALL, *(2 * seconds for seconds in allowed if seconds)]))


def collective_timeout(config: RunConfig) -> timedelta:
    """A collective can't tell a slow rank from a hung one, so it leaves that to the watchdog where there is one."""
    if "ddp_timeout" in config.trainer or config.timeout.stall is None:
        return timeout_of(config.trainer)
    return _AS_LONG_AS_IT_TAKES
