"""`reward=accuracy` and `reward=format`."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from types import NoneType
from typing import Any, Literal

from pydantic import PositiveFloat

from exp.config.rules import Rules
from exp.data.named.gym import SECONDS_TO_GENERATE
from exp.data.parsing.cells import fields_of, value_at, values_at
from exp.data.records import Text, final_reply
from exp.data.rows import Record
from exp.data.thoughts import without_thoughts
from exp.errors import UserError
from exp.rewards.answers import (
    ASKS_FOR_A_MARK,
    Extraction,
    after_retractions,
    answer_in,
    concluding_choice,
    concluding_number,
    concluding_text,
    extract,
    is_prose,
    options_in,
    with_thought_ended,
)
from exp.rewards.protocol import RewardFunction, last_question, with_prefill_moved
from exp.rollout.record import Rollout
from exp.verifiers.markup import bare, without_fonts
from exp.verifiers.numbers import NUMBER
from exp.verifiers.process import VerifierError, verifier

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_SHAPE = re.compile(r"\s*<think>.*</think>\s*<answer>.*</answer>\s*", re.DOTALL)
_OPENED = re.compile(r"<think>\s*(</think>\s*)?$")
_NO_ANSWER = re.compile(r"""nan|NaN|\{\s*("[^"]*"|'[^']*')\s*:.*\}""", re.DOTALL)  # as a CSV holds NaN or an object
_PLACES = {
    "auto": "the last <answer> tag or \\boxed{}, or else the reply's conclusion",
    "tag": "the last <answer> tag",
    "boxed": "the last \\boxed{}",
    "last_number": "the last number",
    "regex": "the last match of the pattern",
    "whole": "the whole reply",
}


@dataclass(frozen=True)
class _GradedQuestion:
    text: str
    golds: list[str]  # any of which is right
    options: dict[str, str]  # by letter, if the right answers are such letters
    address: Any  # in reasoning-gym


class Accuracy(RewardFunction):
    r"""It finds the answer in the reply, outside any reasoning, and gives 1 if it is right.

    For multiple choice, an option's letter or its text will do. Where several options are right, all must be named, and
    no other. For maths, boxes, fonts, thousands separators and units are taken off, and math-verify compares the
    values. The check is stricter than math-verify's own:

    - A number must be worked out, so `6*3` is not 18. Scientific notation and fractions that aren't whole are accepted.
    - The tolerance is relative, so `5e-19` is not `1.6e-19`. A decimal of six places or more may be rounded.
    - Words that change the claim make it wrong, as in `18 or 19` or `18 million`.
    - Where both sides name a unit or a base, it must be the same. Units are not converted, and case counts in units and
      variables.
    - A set is not a point or an interval. A solved inequality equals its interval.
    - Words, dates, times and scores are compared as text.

    A check that raises or hangs gives 0. If it were left unscored, such a reply would beat one that is merely wrong.

    Args:
        extract: Where the answer is: in the last `<answer>` `tag`, in the last box (`boxed`), the `last_number`, the
            `whole` reply, or a `regex` match. `auto` takes the tag, or else the box, or else what follows the last
            "Answer:", "the answer is" or "####", or else the result of the last sentence with a number. A reply that
            was cut off needs the tag or box that its prompt asked for.
        pattern: For `extract=regex`. The last match counts, or its first group if it has any.
        column: The column with the right answer, or with a list of them. A dotted path reaches inside it, as in
            `reward_model.ground_truth` or `answers.text.0`. Of a worked solution, what follows `####` or stands in the
            last `\boxed{}` counts.
        compare: As `maths`, or as `text`, which ignores only case, spacing and a final full stop.
        partial_credit: Whether a reasoning-gym answer that is partly right earns a part.
        timeout: Seconds for one check.
        leading_zeros: `ignore` reads 025 as 25, as AIME means it, and `keep` tells the code 007 from 7. `null` ignores
            them for `maths`, and keeps them for `text`.
    """

    range, checks_answers = (0, 1), True
    takes_any_answer = False  # even NaN or an object, which no reply can match

    def __init__(
        self,
        extract: Extraction = "auto",
        pattern: re.Pattern[str] | None = None,
        column: str = "answer",
        compare: Literal["maths", "text"] = "maths",
        partial_credit: bool = True,
        timeout: PositiveFloat = 5,
        leading_zeros: Literal["keep", "ignore"] | None = None,
        *,
        setting: str = "reward.accuracy",
    ) -> None:
        if (extract == "regex") != (pattern is not None):
            raise UserError(f"{setting}.extract=regex and {setting}.pattern go together. Set both, or neither.")
        self._how, self._pattern, self._partial_credit, self._timeout = extract, pattern, partial_credit, timeout
        self.columns, self._name = (column,), setting.removeprefix("reward.")
        self._as_text, self._leading_zeros = (
            compare == "text",
            leading_zeros or ("keep" if compare == "text" else "ignore"),
        )
        self.column_setting, self.shares = f"{setting}.column", [f"{self._name}/*"]
        self.description = f"checks {_PLACES[extract]}"

    def __call__(
        self, prompts: list[Text], completions: list[Text], log_extra: Callable[[str, list[Any]], None], **columns: Any
    ) -> list[float]:
        replies = _replies(prompts, completions, columns.get("rendered_prompts") or [""] * len(completions))
        nothing = [None] * len(replies)
        addresses = columns.get("gym_address") or nothing
        golds = values_at(columns, self.columns[0])
        questions = list(map(self._question, prompts, golds, columns.get("choices") or nothing, addresses))
        answers = list(map(self._answer, replies, questions, columns.get("are_cut") or nothing))
        outcomes = list(map(self._score, answers, questions))
        log_extra(f"{self._name}/extracted", answers)
        log_extra(f"{self._name}/expected", [None if gold is None else " or ".join(_as_texts(gold)) for gold in golds])
        scores = [outcome or 0.0 for outcome in outcomes]
        exact = [float(score == 1) for score in scores]
        log_extra(f"{self._name}/exact", exact)
        tasks = [address and address["task"] for address in addresses]
        for task in sorted(set(filter(None, tasks))):
            log_extra(
                f"{self._name}/exact/{task}", [e if t == task else None for e, t in zip(exact, tasks, strict=True)]
            )
        log_extra(f"{self._name}/no_answer", [answer is None for answer in answers])
        log_extra(f"{self._name}/scorer_failed", [outcome is None for outcome in outcomes])
        return scores if self._partial_credit else exact

    def own_arguments(self, rollouts: Sequence[Rollout], in_groups: bool) -> dict[str, Any]:
        return {"are_cut": [rollout.stop == "length" for rollout in rollouts]}

    def follow(self, rules: Rules) -> None:
        self.takes_any_answer = rules.takes_any_answer

    def check_row(self, record: Record) -> None:
        """Refuses an answer that no reply could match."""
        if not record.get("gym_address"):
            self._golds(record["prompt"], value_at(record, self.columns[0]))

    def _question(self, prompt: Text, gold: Any, choices: Any, address: Any) -> _GradedQuestion:
        text, golds = last_question(prompt), _as_texts(gold) if address else self._golds(prompt, gold)
        if address or self._as_text:
            return _GradedQuestion(text, golds, {}, address)
        is_listed = isinstance(choices, list) and all(isinstance(choice, str) for choice in choices)
        options = dict(zip(ascii_uppercase, choices, strict=False)) if is_listed else options_in(text)
        letters = [_as_letters(one, options) for one in golds]
        return _GradedQuestion(text, letters, options, None) if all(letters) else _GradedQuestion(text, golds, {}, None)

    def _answer(self, reply: tuple[str, str], question: _GradedQuestion, is_cut: bool | None) -> str | None:
        text, rendered_prompt = reply
        is_asked = ASKS_FOR_A_MARK.search(rendered_prompt)
        if self._how != "auto" or (is_cut and is_asked):
            return answer_in(without_thoughts(text, rendered_prompt), self._how, self._pattern)
        text = after_retractions(without_thoughts(text if is_cut else with_thought_ended(text), rendered_prompt))
        marked = answer_in(text, "auto")
        if not self._as_text and is_number(question.golds) and (marked is None or is_prose(marked)):
            return concluding_number(marked or text, question.text)
        if marked is not None or (question.address and is_asked):  # some tasks' scorers find an answer in any text
            return marked
        return (concluding_choice if question.options else concluding_text)(text) or None

    def _golds(self, prompt: Text, gold: Any) -> list[str]:
        given = gold if isinstance(gold, list) else [gold]
        usable = [one is not None if self.takes_any_answer else self._is_answer(one) for one in given]
        golds = _as_texts(gold) if all(usable) else []
        if not (golds and all(golds)):
            raise UserError(f"reward.{self._name}: the row {last_question(prompt)!r:.60} {self._problem(gold)}")
        return golds

    def _is_answer(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._as_text or not _NO_ANSWER.fullmatch(value.strip())
        return math.isfinite(value) if isinstance(value, float) else not isinstance(value, dict | list | NoneType)

    def _problem(self, gold: Any) -> str:
        column = self.columns[0]
        if gold is None or gold == [] or (isinstance(gold, str) and self._is_answer(gold)):
            return f"has no {column}. Fill it in, or set {self.column_setting}."
        if not isinstance(gold, list) and (fields := fields_of(gold)):
            paths = ", ".join(f"{column}.{field}" for field in fields)
            return f"has an object as its {column}. Set {self.column_setting} to one of: {paths:.200}."
        if isinstance(gold, str):
            return (
                f"has {gold!r:.60} as its {column}. Put the answer itself there, or remove the row. "
                f"If that text is the answer, set reward.{self._name}.compare=text."
            )
        return f"has {gold!r:.60} as its {column}. Make it text, a finite number or a list of those, or remove the row."

    def _score(self, answer: str | None, question: _GradedQuestion) -> float | None:
        if answer is None:
            return 0.0
        check, rules = "is_same", dict[str, Any](as_text=self._as_text, leading_zeros=self._leading_zeros)
        if question.options:
            check, rules = "is_right_choice", {"options": question.options, "question": question.text}
        try:
            if (address := question.address) is None:
                verdicts = (
                    verifier().call(check, self._timeout, answer=answer, gold=g, **rules) for g in question.golds
                )
                return float(any(verdicts))
            verifier().call("gym_question", SECONDS_TO_GENERATE, address=address)  # not on the scorer's clock
            return float(verifier().call("gym_score", self._timeout, address=address, answer=answer))
        except VerifierError:
            return None


class Format(RewardFunction):
    """The answer may not be empty, and nothing may stand outside the tags. A `<think>` from the chat
    template counts.
    """

    range, shapes = (0, 1), True
    description = "1 for one <think> block and then one <answer> block"

    def __call__(
        self, completions: list[Text], rendered_prompts: list[str], prompts: list[Text] | None = None, **_: Any
    ) -> list[float]:
        replies = _replies(prompts or [""] * len(completions), completions, rendered_prompts)
        return [_is_in_shape(prompt, reply) for reply, prompt in replies]


def _replies(prompts: list[Text], completions: list[Text], rendered_prompts: list[str]) -> list[tuple[str, str]]:
    """Each last reply from its very start, and the rendered prompt before that."""
    moved = map(with_prefill_moved, prompts, completions, rendered_prompts)
    return [(final_reply(completion), rendered) for _, completion, rendered in moved]


def _as_texts(gold: Any) -> list[str]:
    return [str(one).rpartition("####")[2].strip() for one in (gold if isinstance(gold, list) else [gold])]


def _as_letters(gold: str, options: dict[str, str]) -> str:
    """Those of the options that it names, or whose text it is."""
    letters = re.sub(r"[\s,()]", "", without_fonts(bare(gold))) if options else ""
    letters = letters.upper() if len(letters) == 1 else letters
    if len(set(letters)) == len(letters) and set(letters) <= options.keys() and letters:
        return letters
    written = [letter for letter, text in options.items() if text == gold]
    return written[0] if len(written) == 1 else ""


def is_number(gold: Any) -> bool:
    return all(NUMBER.fullmatch(text) for text in _as_texts(gold))


def _is_in_shape(prompt: str, reply: str) -> float:
    opened = _OPENED.search(prompt)  # some chat templates begin the thought themselves
    text = (opened[0] if opened else "") + reply
    return float(all(text.count(tag) == 1 for tag in _TAGS) and bool(_SHAPE.fullmatch(text) and extract(text, "tag")))
