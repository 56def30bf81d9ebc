"""`env=guess`: find a secret number from hints. The smallest multi-turn environment."""

import random
import re

from pydantic import PositiveInt

from exp.data.rows import Record
from exp.environments.protocol import Step


class GuessTheNumber:
    """The right number earns 1. A wrong one costs 0.1 and gets a hint, and a reply that is not one number costs 0.2.

    Args:
        highest: The secret number is between 1 and this.
    """

    def __init__(self, highest: PositiveInt = 8) -> None:
        self.highest = highest

    def reset(self, example: Record) -> str:
        self.secret = random.Random(example["prompt"]).randint(1, self.highest)
        return f"I am thinking of a number from 1 to {self.highest}. Guess it. Reply with one number."

    def step(self, text: str) -> Step:
        numbers = [int(number) for number in re.findall(r"\d{1,9}", text)]
        if len(numbers) != 1:
            return Step("Reply with one number.", -0.2, False, {"solved": False})
        if numbers[0] == self.secret:
            return Step(None, 1.0, True, {"solved": True})
        return Step("Higher." if numbers[0] < self.secret else "Lower.", -0.1, False, {"solved": False})
