"""Say a constraint in words. A model that meets only a few wordings of each learns to obey those alone."""

import random
import re
from functools import cache
from importlib import resources
from string import Template
from typing import Any

import yaml

LANGUAGES = {
    **{"es": "Spanish", "fr": "French", "de": "German", "it": "Italian", "pt": "Portuguese"},
    **{"pl": "Polish", "fi": "Finnish", "ru": "Russian", "vi": "Vietnamese", "sw": "Swahili"},
}
_RELATIONS = {"at least": ("at least", "no fewer than", "a minimum of"), "less than": ("less than", "fewer than")}
_CHOICE = re.compile(r"\[([^][]*\|[^][]*)\]")  # with no other inside it


@cache
def _wordings() -> dict[str, list[str]]:
    listed = yaml.safe_load(resources.files("exp.data.named").joinpath("wordings.yaml").read_text(encoding="utf-8"))
    return {
        name: [Template(wording).substitute(listed["phrases"]) for wording in wordings]
        for name, wordings in listed["wordings"].items()
    }


def worded(name: str, arguments: dict[str, Any], chance: random.Random, is_varied: bool) -> str:
    def shown(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return (" or " if name == "forbidden_words" else " and ").join(f'"{word}"' for word in value)
        if name.endswith("relation"):
            return chance.choice(_RELATIONS[value])
        return LANGUAGES[value] if name == "language" else value

    wordings = [wording for wording in _wordings()[name] if is_varied or "|" not in wording]
    wording = chance.choice([each for each in wordings for _ in range(1 + each.count("|") // 2)])  # by its variety
    while _CHOICE.search(wording):
        wording = _CHOICE.sub(lambda choice: chance.choice(choice[1].split("|")), wording)
    return wording.format(**{name: shown(name, value) for name, value in arguments.items()})
