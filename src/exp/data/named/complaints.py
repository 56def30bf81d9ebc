"""Short everyday complaints, written by a language model for this project."""

from importlib import resources


def load_complaints() -> list[dict[str, str]]:
    text = resources.files("exp.data.named").joinpath("complaints.txt").read_text(encoding="utf-8")
    return [{"prompt": line} for line in text.splitlines()]
