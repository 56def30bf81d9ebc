"""The demonstration's prompts: everyday things to review, listed by a language model for this project."""

from importlib import resources


def load_reviews() -> list[dict[str, str]]:
    text = resources.files("exp.data.named").joinpath("reviews.txt").read_text(encoding="utf-8")
    return [{"prompt": f"Write a one-star review of {thing}, in one sentence."} for thing in text.splitlines()]
