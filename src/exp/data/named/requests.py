"""Everyday requests for a short text, whose forms and subjects a language model listed for this project."""

from importlib import resources


def load_requests() -> list[dict[str, str]]:
    text = resources.files("exp.data.named").joinpath("requests.txt").read_text(encoding="utf-8")
    forms, subjects = map(str.splitlines, text.split("\n\n"))
    return [{"prompt": form.format(subject)} for subject in subjects for form in forms]
