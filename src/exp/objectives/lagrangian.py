"""The Lagrange multiplier of a bound on a reward's mean, as a PI controller (Stooke et al., 2020).

Plain dual ascent only sums the violations. It keeps pushing after the policy has turned, so both swing around the
bound. A term in proportion to the present violation damps that.
"""

from dataclasses import dataclass

_SMOOTHING = 0.3  # the newest batch's share in the present violation


@dataclass
class Multiplier:
    rate: float
    damping: float
    most: float
    summed: float = 0.0
    present: float | None = None

    @property
    def value(self) -> float:
        return _clipped(self.summed + self.damping * (self.present or 0.0), 0, self.most)

    def observe(self, violation: float) -> None:
        """Of one batch, in standard deviations of the reward. It is negative where the bound holds."""
        violation = _clipped(violation, -1, 1)
        self.present = violation if self.present is None else self.present + _SMOOTHING * (violation - self.present)
        # Nothing is summed past the limit, or it would have to be worked off once the bound is reached.
        room = max(self.summed, self.most - self.damping * max(self.present, 0))
        self.summed = _clipped(self.summed + self.rate * violation, 0, room)


def _clipped(value: float, low: float, high: float) -> float:
    return max(low, min(value, high))
