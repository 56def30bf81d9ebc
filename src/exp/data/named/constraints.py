"""The kinds of constraint that `dataset=instructions` adds: IFEval's, with their arguments and their conflicts."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from exp.config.suggest import did_you_mean
from exp.data.named.wording import LANGUAGES, worded
from exp.verifiers.ifeval import listed_as_conflicting

Arguments = dict[str, Any]

_WORDS = (
    "balance careful simple morning journey useful moment quickly problem example garden window practice honest "
    "pattern reason future bridge gentle result memory choice signal weather effort curious measure detail river "
    "promise method bright purpose common steady change value option habit focus"
).split()
_TOO_COMMON = frozenset(
    "about after again being could every first given other should their there these those using where which while "
    "would write following please section chapter answer".split()
)
_ENDINGS = (
    *("That is all for now.", "I hope this helps.", "Thanks for reading.", "Over to you.", "Good luck!"),
    *("Does that make sense?", "See you next time.", "And that is that.", "What do you think?", "The end."),
)
_TRIES = 200  # at finding enough kinds that go together


class _Chance(random.Random):
    """Draws the arguments of one prompt's constraints, so that one reply can meet them all."""

    def prepare(self, request: str, reply: str, max_words: int, constraints: int) -> None:
        self.request, self._max_words, self._others = request, max_words, constraints - 1
        self._most_parts = min(max(max_words // 15, 2), 8)
        asked = sorted(set(re.findall(r"\b[a-z]{5,12}\b", f"{request} {reply}".lower())) - _TOO_COMMON)
        pool = dict.fromkeys([*self.sample(asked, min(len(asked), 32 if reply else 8)), *self.sample(_WORDS, 16)])
        # Some checkers find a word inside another, so none may be part of another, or of a closing phrase.
        self._words = [w for w in pool if not any(w in text.lower() and w != text for text in (*pool, *_ENDINGS))]
        self.shuffle(self._words)

    def words(self, most: int = 1) -> list[str]:
        """Never one that another constraint has."""
        return [self._words.pop() for _ in range(self.randint(1, most))]

    def parts(self) -> int:
        return self.randint(2, self._most_parts)

    def count(self, name: str, relation: str, at_least: tuple[int, int], less_than: tuple[int, int]) -> Arguments:
        chosen, (low, high) = self.choice([("at least", at_least), ("less than", less_than)])
        return {name: self.randint(low, high), relation: chosen}

    def word_count(self) -> Arguments:
        """A limit leaves room for what the other constraints ask for."""
        most, room = self._max_words // 5, 2 + self._others * self._most_parts * 3 // 5
        fives = self.count("num_words", "relation", (most // 4, most), (max(room, most // 4), max(room, most)))
        return fives | {"num_words": 5 * fives["num_words"]}

    def sentence_count(self) -> Arguments:
        most = max(3, self._max_words // 12)
        return self.count("num_sentences", "relation", (2, most), (3, most + 1))

    def letter_count(self) -> Arguments:
        drawn = self.count("let_frequency", "let_relation", (2, max(3, self._max_words // 6)), (2, 6))
        return drawn | {"letter": self.choice("bcdfghklmpuvwy")}

    def first_word(self) -> Arguments:
        count = self.parts()
        return {"num_paragraphs": count, "nth_paragraph": self.randint(1, count), "first_word": self.words()[0]}


def _nothing(_: _Chance) -> Arguments:
    return {}


_DRAWS: dict[str, Callable[[_Chance], Arguments]] = {
    "keywords:existence": lambda chance: {"keywords": chance.words(3)},
    "keywords:frequency": lambda chance: {
        "keyword": chance.words()[0],
        **chance.count("frequency", "relation", (2, 3), (2, 3)),
    },
    "keywords:forbidden_words": lambda chance: {"forbidden_words": chance.words(3)},
    "keywords:letter_frequency": _Chance.letter_count,
    "language:response_language": lambda chance: {"language": chance.choice(list(LANGUAGES))},
    "length_constraints:number_sentences": _Chance.sentence_count,
    "length_constraints:number_paragraphs": lambda chance: {"num_paragraphs": chance.parts()},
    "length_constraints:number_words": _Chance.word_count,
    "length_constraints:nth_paragraph_first_word": _Chance.first_word,
    "detectable_content:number_placeholders": lambda chance: {"num_placeholders": chance.parts()},
    "detectable_content:postscript": lambda chance: {"postscript_marker": chance.choice(["P.S.", "P.P.S"])},
    "detectable_format:number_bullet_lists": lambda chance: {"num_bullets": chance.parts()},
    "detectable_format:constrained_response": _nothing,
    "detectable_format:number_highlighted_sections": lambda chance: {"num_highlights": chance.parts()},
    "detectable_format:multiple_sections": lambda chance: {
        "section_spliter": chance.choice(["Section", "SECTION", "Part", "Step", "Chapter"]),
        "num_sections": chance.parts(),
    },
    "detectable_format:json_format": _nothing,
    "detectable_format:title": _nothing,
    "combination:two_responses": _nothing,
    "combination:repeat_prompt": lambda chance: {"prompt_to_repeat": chance.request},
    "startend:end_checker": lambda chance: {"end_phrase": chance.choice(_ENDINGS)},
    "startend:quotation": _nothing,
    "change_case:capital_word_frequency": lambda chance: chance.count(
        "capital_frequency", "capital_relation", (2, 5), (2, 5)
    ),
    "change_case:english_capital": _nothing,
    "change_case:english_lowercase": _nothing,
    "punctuation:no_comma": _nothing,
}
KINDS = tuple(_DRAWS)

# Beyond lm-eval's own list: pairs that contradict each other, for some arguments or as they are worded.
_FIXED_TEXT = "multiple_sections postscript end_checker nth_paragraph_first_word"
_MORE_CONFLICTS = {
    "english_capital": _FIXED_TEXT,
    "english_lowercase": _FIXED_TEXT,
    "capital_word_frequency": "multiple_sections postscript",
    "letter_frequency": f"{_FIXED_TEXT} existence frequency number_words",
    "response_language": "letter_frequency nth_paragraph_first_word capital_word_frequency",
    "number_sentences": "number_bullet_lists multiple_sections nth_paragraph_first_word postscript",
    "postscript": "end_checker",
    "repeat_prompt": "no_comma",
}


def short_name(kind: str) -> str:
    return kind.partition(":")[2]


def _named(names: list[str]) -> list[str]:
    spellings = {kind: (kind, *kind.split(":")) for kind in KINDS}
    known = dict.fromkeys(name for names in spellings.values() for name in names)
    for name in (name for name in names if name not in known):
        hint = did_you_mean(name, known).rstrip("?") or f" Choose from: {', '.join(map(short_name, KINDS))}"
        raise ValueError(f"{name} is no kind of instruction.{hint}")
    return [kind for kind in KINDS if not set(names).isdisjoint(spellings[kind])]


# Each by IFEval's id, or by either half of it: punctuation:no_comma, no_comma, or the whole family, punctuation.
Kinds = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v), AfterValidator(_named)]


def conflict(kind: str, other: str) -> bool:
    pairs = ((short_name(kind), short_name(other)), (short_name(other), short_name(kind)))
    is_ours = any(second in _MORE_CONFLICTS.get(first, "").split() for first, second in pairs)
    return kind == other or is_ours or listed_as_conflicting(kind, other)


@dataclass(frozen=True)
class Constrained:
    request: str  # with the constraints in words
    kinds: list[str]
    arguments: list[Arguments]


@dataclass(frozen=True)
class Constraints:
    kinds: Sequence[str]
    fewest: int
    most: int
    max_words: int
    is_varied: bool = True  # in wording
    held_out: Sequence[str] = ()

    def add_to(self, request: str, seed: str, reply: str = "") -> Constrained | None:
        """None if too few kinds suit this request and each other. Most keywords come from the reply, if it is given."""
        chance, request = _Chance(f"{seed} {request}"), request.strip()
        if not (kinds := self._draw_kinds(chance, request)):
            return None
        chance.prepare(request, reply, self.max_words, len(kinds))
        arguments = [_DRAWS[kind](chance) for kind in kinds]
        pairs = zip(map(short_name, kinds), arguments, strict=True)
        said = " ".join(worded(name, values, chance, self.is_varied) for name, values in pairs)
        if not reply and "english" not in said.lower() and any(":english_" in kind for kind in kinds):
            said += " Use English."  # which their checks require, and a given reply has passed
        if "combination:repeat_prompt" in kinds:
            return Constrained(f"{request}\n\n{said}", kinds, arguments)
        gap = chance.choice([" ", "\n", "\n\n"]) if request.endswith(tuple(".?!")) and "\n" not in request else "\n\n"
        return Constrained(f"{said}\n\n{request}" if chance.random() < 0.2 else request + gap + said, kinds, arguments)

    def _draw_kinds(self, chance: random.Random, request: str) -> list[str]:
        is_long = len(request.split()) > self.max_words // 2
        kinds = [kind for kind in self.kinds if not (is_long and kind == "combination:repeat_prompt")]
        for _ in range(_TRIES):
            wanted, chosen = chance.randint(self.fewest, self.most), list[str]()
            for kind in chance.sample(kinds, len(kinds)):
                if len(chosen) < wanted and not any(conflict(kind, other) for other in chosen):
                    chosen.append(kind)
            if len(chosen) >= self.fewest:
                return chosen
        return []
