"""Notice early that a run can't learn, and say which setting to change."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence

from exp.config.parts import about_part
from exp.runs.files import Row
from exp.tasks.part import Part
from exp.tasks.scores import Evaluation
from exp.tasks.task import Task

_NEARLY_ALL = 0.9
_STEPS = 4  # the least evidence, and the most that is remembered
_REPLIES = 16
_HOPELESS = 20_000  # replies


class NothingLearnt(Exception):
    """No step had a gradient from the rewards."""


class RewardSignal:
    """Fails a run whose rewards never told one reply from another, since its model would be the one it began with."""

    def __init__(self, group_size: int, masks_cut_replies: bool, bounded: Collection[str]) -> None:
        self._group_size, self._masks_cut_replies, self._bounded = group_size, masks_cut_replies, bounded
        self._was_seen = False
        self._replies = self._cut = 0

    def observe(self, samples: Sequence[Row], is_last: bool) -> None:
        size = self._group_size if self._group_size > 1 else len(samples) or 1  # PPO compares all of a batch
        self._was_seen = self._was_seen or any(
            self._teaches(samples[n : n + size]) for n in range(0, len(samples), size)
        )
        self._replies += len(samples)
        self._cut += sum(row["stop"] == "length" for row in samples)
        if self._was_seen or not self._replies or not (is_last or self._replies >= _HOPELESS):
            return
        advice = (
            "Read them with `exp samples`. The task may be too hard for this model, or the reward may miss its answers."
        )
        if self._cut > self._replies / 2:
            advice = f"{self._cut / self._replies:.0%} of them were cut, so raise trainer.max_completion_length."
        raise NothingLearnt(f"In {self._replies} replies, none was rewarded above another to its prompt. {advice}")

    def _teaches(self, group: Sequence[Row]) -> bool:
        scores = {
            (row["reward"], *map(row["rewards"].get, self._bounded)) for row in group if row["reward"] is not None
        }
        is_left_out = self._group_size > 1 and not any(row["advantage"] for row in group)  # by dynamic sampling
        return (
            len(scores) > 1
            and not is_left_out
            and not (self._masks_cut_replies and all(row["stop"] == "length" for row in group))
        )

    def assume_seen(self) -> None:
        self._was_seen = True

    def state_dict(self) -> tuple[bool, int, int]:
        return self._was_seen, self._replies, self._cut

    def load_state_dict(self, state: tuple[bool, int, int]) -> None:
        self._was_seen, self._replies, self._cut = state


class Health:
    """Warns, once for each, of what keeps one part's replies from teaching anything."""

    def __init__(self, part: Part, limit_key: str, limit: int | None, group_size: int) -> None:
        """`limit_key` is the run's setting for the length of a reply. At a `group_size` of 1, groups don't matter."""
        self._part, self._group_size, rewards = part, group_size, part.rewards
        self._limit = f"{part.settings.limit_key(limit_key)}={limit}" if part.expects_an_end else None
        self._recent: deque[Sequence[Row]] = deque()
        self._values: dict[str, set[float | None]] = {reward.name: set() for reward in rewards.each}
        self._bounds = {reward.name: reward.bound for reward in rewards.each if reward.bound}
        self._warned_of: set[str] = set()

    def observe(self, samples: Sequence[Row], is_last: bool = False) -> None:
        if source := self._part.settings.name:
            samples = [row for row in samples if row["source"] == source]
        self._recent.append(samples)
        while len(self._recent) > _STEPS and sum(map(len, self._recent)) - len(self._recent[0]) >= _REPLIES:
            self._recent.popleft()
        for name, values in self._values.items():
            values.update(row["rewards"][name] for row in samples if len(values - {None}) < 2)
        rows = [row for step in self._recent for row in step]
        if len(rows) >= _REPLIES:
            for topic, warning in self._problems(rows, is_last or len(self._recent) >= _STEPS):
                if topic not in self._warned_of:
                    self._warned_of.add(topic)
                    self._part.job.warn(about_part(self._part.settings.key, warning))

    def _trained_on(self, row: Row) -> tuple[float | None, ...] | None:
        return None if row["reward"] is None else (row["reward"], *(row["rewards"][name] for name in self._bounds))

    def _problems(self, rows: Sequence[Row], has_had_time: bool) -> Iterator[tuple[str, str]]:
        if self._limit and (cut := sum(row["stop"] == "length" for row in rows) / len(rows)) >= _NEARLY_ALL:
            yield "limit", f"{cut:.0%} of replies were cut at {self._limit}. If they need to finish, raise it."
        for name in self._values:
            if sum(row.get("metrics", {}).get(f"{name}/scorer_failed", 0) for row in rows) > len(rows) / 2:
                yield (
                    f"{name} fails",
                    f"most checks of reward.{name} fail. If they are slow, raise reward.{name}.timeout.",
                )
        if not has_had_time:
            return
        totals, size = [self._trained_on(row) for row in rows], self._group_size
        flat = [len(set(totals[start : start + size]) - {None}) <= 1 for start in range(0, len(totals), size)]
        if size > 1 and (share := sum(flat) / len(flat)) >= _NEARLY_ALL:
            advice = (
                "Raise trainer.num_generations, trainer.temperature or algo.dynamic_sampling.rounds, "
                "or make the prompts easier or harder."
            )
            yield "signal", f"in {share:.0%} of groups all replies got the same reward, which teaches nothing. {advice}"
        for name, values in self._values.items():
            if len(given := values - {None}) <= 1:
                value = given.pop() if given else None
                if name in self._bounds and self._bounds[name].verdict(value, value) == "met":
                    continue
                what = "no score" if value is None else f"{value:g}"
                advice = f"See samples.jsonl, and check reward.{name}'s settings with dry_run=true."
                yield f"reward.{name}", f"reward.{name} has given every reply {what}. {advice}"


def check_replies(task: Task, evaluation: Evaluation) -> None:
    """For a run that samples nothing but its evaluations."""
    for part in task.training_parts.values():
        Health(part, "eval.max_new_tokens", part.eval_sampling.max_new_tokens, group_size=1).observe(evaluation.rows)
