"""The `algo.*` settings of Rewards-in-Context."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from exp.data.steering import TargetMapping


@dataclass
class Settings:
    replies: Literal["pair", "demonstration"] = "pair"
    offline_steps: PositiveInt = 1000
    rounds: NonNegativeInt = 2
    round_samples: PositiveInt = 2000
    round_steps: PositiveInt = 200
    quantile: Annotated[float, Field(ge=0, le=1)] = 0.7
    offline_ratio: Annotated[FiniteFloat, Field(ge=0)] = 0.5  # offline rows for each row that a round keeps
    low: Annotated[FiniteFloat, Field(le=0)] | None = None
    high: Annotated[FiniteFloat, Field(gt=0)] | None = None
    mapping: TargetMapping = "l2"
    fast: bool = True
    max_rows: PositiveInt | None = None
    token_budget: PositiveInt | None = None

    @property
    def steps(self) -> int:
        return self.offline_steps + self.rounds * self.round_steps

    def round_at(self, steps_done: int) -> tuple[int, int]:
        """The round that the next step is in, with 0 for the offline stage, and the steps done in that."""
        if steps_done < self.offline_steps:
            return 0, steps_done
        rounds_done, within = divmod(steps_done - self.offline_steps, self.round_steps)
        return rounds_done + 1, within
