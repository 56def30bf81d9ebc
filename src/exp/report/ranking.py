"""The order of the finished runs. A lead counts only if the paired difference is clear, and otherwise it is a tie."""

from collections.abc import Sequence
from dataclasses import dataclass

from exp.report.groups import SeedGroup, level_among
from exp.report.runs import TOTAL


@dataclass(frozen=True)
class Measure:
    """The total, one reward, or a named set's total."""

    name: str = TOTAL
    part: str | None = None

    @classmethod
    def of(cls, group: SeedGroup) -> "Measure":
        """As `eval.measure` names it."""
        name = str(group.scored[0].settings.get("eval.measure")).rpartition("/")
        if name[0] != "sets" and name[2] in group.scored[0].rewards:
            return cls(name[2])
        return cls(part=f"sets/{name[2]}") if f"sets/{name[2]}" in group.parts else cls()

    def within(self, group: SeedGroup) -> SeedGroup:
        return group.parts[self.part] if self.part else group

    def title(self, group: SeedGroup) -> str:
        if self.part:
            return f"the set {self.part.removeprefix('sets/')}"
        headline = group.scored[0].headline if self.name == TOTAL else self.name
        return headline if headline.startswith("minus") else f"held-out {headline}"

    def lead(self, group: SeedGroup, other: SeedGroup) -> float | None:
        """Positive where `group` is better, on the prompts that both have. None if they can't be compared."""
        difference = self.within(group).against(self.within(other), self.name).summary
        if not difference or difference["n"] < 2 or difference["mean"] is None:
            return None
        return difference["mean"] if self.within(group).more_is_better(self.name) else -difference["mean"]

    def is_clearly_ahead(self, group: SeedGroup, other: SeedGroup, level: float) -> bool:
        if other.missed_bounds and not group.missed_bounds:
            return True
        return self.within(group).against(self.within(other), self.name, level).verdict == "better"


@dataclass(frozen=True)
class Ranking:
    """Of groups whose scores mean the same."""

    measure: Measure
    places: list[list[SeedGroup]]  # best first. Those of one place are tied with its first.

    @classmethod
    def of(cls, groups: Sequence[SeedGroup], measure: Measure) -> "Ranking":
        """A run that clearly misses a bound comes last, since its reward may come from that."""
        left = sorted(groups, key=lambda group: (bool(group.missed_bounds), -(measure.lead(group, groups[0]) or 0)))
        places, level = [], level_among(len(groups) - 1)
        while left:
            first, *others = left
            left = [group for group in others if measure.is_clearly_ahead(first, group, level)]
            behind = {group.number for group in left}
            places.append([first, *(group for group in others if group.number not in behind)])
        return cls(measure, places)

    @property
    def groups(self) -> list[SeedGroup]:
        return [group for place in self.places for group in place]

    @property
    def title(self) -> str:
        return self.measure.title(self.places[0][0])

    @property
    def ranks(self) -> dict[int, tuple[int, bool]]:
        """By a group's number: its rank, and whether others share that. After two firsts comes the third."""
        ranks: dict[int, tuple[int, bool]] = {}
        for place in self.places:
            ranks |= dict.fromkeys((group.number for group in place), (len(ranks) + 1, len(place) > 1))
        return ranks

    def verdict(self) -> str:
        best = self.places[0]
        if len(best) == 1:
            result = f"#{best[0].number} ({best[0].name}) is first by {self.title}."
        elif len(self.places) == 1:
            result = f"No run is clearly ahead by {self.title}: {_listed(best)} are tied."
        else:
            result = f"{_listed(best)} are tied for first by {self.title}."
        if len(best) > 1:
            result += " More held-out prompts or more seeds may part them."
        if best[0].missed_bounds:
            result += " No run keeps to its bounds."
        if warned := [group for group in best if group.warnings]:
            result += f" Read the warnings of {_listed(warned)} before you trust that."
        return result


def _listed(groups: Sequence[SeedGroup]) -> str:
    *others, last = (f"#{group.number}" for group in groups)
    return f"{', '.join(others)} and {last}" if others else last


def rank(groups: Sequence[SeedGroup]) -> list[Ranking]:
    """One ranking for each kind of score that two or more finished groups have, the largest first."""
    finished = [group for group in groups if group.scored and group.scored[0].is_final]
    measures = {Measure.of(group) for group in finished}
    measure = measures.pop() if len(measures) == 1 else Measure()
    kinds: list[list[SeedGroup]] = []
    for group in finished:
        if kind := next((kind for kind in kinds if measure.lead(group, kind[0]) is not None), None):
            kind.append(group)
        else:
            kinds.append([group])
    return [Ranking.of(kind, measure) for kind in sorted(kinds, key=len, reverse=True) if len(kind) > 1]
