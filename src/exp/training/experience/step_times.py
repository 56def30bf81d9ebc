"""Where each step's time went, and for how much of it each device had nothing to do."""

from accelerate.utils import gather_object

from exp.runs.compute import clock
from exp.training.experience.source import BatchSource

_METRICS = {"sampling": "time/sampling", "tools": "time/tools", "rewards": "time/reward"}  # by phase


class StepTimes:
    """Every rank makes each call."""

    def __init__(self, source: BatchSource) -> None:
        self._source = source
        self.begin()

    def begin(self) -> None:
        self._seconds, self._idled, self._sampled = clock.seconds(), clock.idled, self._source.sampled_seconds

    def end(self) -> None:
        spent, is_remote = clock.seconds() - self._seconds, self._source.engine.is_remote
        parts, whole = {name: spent[phase] for phase, name in _METRICS.items()}, sum(spent.values())
        waited = clock.idled - self._idled + spent["tools"] + is_remote * spent["sampling"]
        ranks = gather_object([(waited / whole, (self._source.sampled_seconds - self._sampled) / whole)])
        idle = {f"rank{rank}": share for rank, (share, _) in enumerate(ranks)}
        mean = sum(idle.values()) / len(idle)
        if is_remote:
            idle["samplers"] = max(0.0, 1 - max(share for _, share in ranks))
        each = {f"time/idle/{device}": share for device, share in idle.items()} if len(idle) > 1 else {}
        self._source.metrics.record(**parts, **{"time/update": whole - sum(parts.values()), "time/idle": mean}, **each)
        clock.in_steps.update({"all": whole, **{device: share * whole for device, share in idle.items()}})
