"""What an environment must provide."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from exp.data.records import Text
from exp.data.rows import Record


class Step(NamedTuple):
    observation: Text | None  # what the model reads next; text is the user's turn
    reward: float | None  # an episode earns the sum of its steps'
    done: bool
    metrics: Mapping[str, float | None] = {}  # the latest of each name is logged and evaluated


class Environment(Protocol):
    """Every completion gets a new instance. If it has `close()`, that is called when its episode ends."""

    def reset(self, example: Record) -> Text | None:
        """Begin the episode of this row of the dataset. Returns the prompt, or None to use the row's own."""

    def step(self, text: str) -> Step:
        """Answer one reply. A plain (observation, reward, done) does too.

        With a further parameter `tool_calls`, it gets the reply's calls of the instance's `tools`, in OpenAI's form.
        """


class EpisodeFailed(Exception):
    """Raised by an environment to leave this episode unscored, and counted. Any other error stops the run."""
