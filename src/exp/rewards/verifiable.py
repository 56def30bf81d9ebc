"""`reward=accuracy` and `reward=format`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from pydantic import PositiveFloat

from exp.data.gym import SECONDS_TO_GENERATE
from exp.data.records import Text, as_plain, final_reply
from exp.data.rows import Record
from exp.errors import UserError
from exp.rewards.answers import Extraction, extract
from exp.verifiers.process import VerifierError, verifier

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_SHAPE = re.compile(r"\s*<think>.*</think>\s*<answer>.*</answer>\s*", re.DOTALL)
_OPENED = re.compile(r"<think>\s*(</think>\s*)?$")
_PLACES = {
    "tag": "the last <answer> tag",
    "boxed": "the last \\boxed{}",
    "last_number": "the last number",
    "regex": "the last match of the pattern",
    "whole": "the whole reply",
}


class Accuracy:
    """A scorer that raises or hangs gives 0. Left unscored, such a reply would beat one that is merely wrong."""

    def __init__(
        self,
        extract: Extraction = "tag",
        pattern: re.Pattern[str] | None = None,
        column: str = "answer",
        compare: Literal["maths", "text"] = "maths",
        partial_credit: bool = True,
        timeout: PositiveFloat = 5,
        *,
        setting: str = "reward.accuracy",
    ) -> None:
        if (extract == "regex") != (pattern is not None):
            raise UserError(f"{setting}.extract=regex and {setting}.pattern go together. Set both, or neither.")
        self._how, self._pattern, self._partial_credit, self._timeout = extract, pattern, partial_credit, timeout
        self.columns, self._name = (column,), setting.removeprefix("reward.")
        self._as_text = compare == "text"
        self.description = f"checks {_PLACES[extract]}"

    def __call__(
        self, prompts: list[Text], completions: list[Text], log_extra: Callable[[str, list[Any]], None], **columns: Any
    ) -> list[float]:
        answers = [extract(final_reply(completion), self._how, self._pattern) for completion in completions]
        addresses = columns.get("gym_address") or [None] * len(answers)
        outcomes = list(map(self._score, prompts, answers, columns[self.columns[0]], addresses))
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

    def check_row(self, record: Record) -> None:
        if not record.get("gym_address"):
            self._golds(record["prompt"], record[self.columns[0]])

    def _golds(self, prompt: Text, gold: Any) -> list[str]:
        given = gold if isinstance(gold, list) else [gold]
        golds = ["" if one is None else str(one).rpartition("####")[2].strip() for one in given]
        if not (golds and all(golds)):
            raise UserError(
                f"reward.{self._name}: the row {as_plain(prompt)!r:.60} has no {self.columns[0]}. Fill it in."
            )
        return golds

    def _score(self, prompt: Text, answer: str | None, gold: Any, address: Any) -> float | None:
        golds = [] if address else self._golds(prompt, gold)
        if answer is None:
            return 0.0
        try:
            if address is None:
                check = partial(verifier().call, "is_same", self._timeout, answer=answer, as_text=self._as_text)
                return float(any(check(gold=one) for one in golds))
            verifier().call("gym_question", SECONDS_TO_GENERATE, address=address)  # not on the scorer's clock
            return float(verifier().call("gym_score", self._timeout, address=address, answer=answer))
        except VerifierError:
            return None


class Format:
    description = "1 for one <think> block and then one <answer> block"

    def __call__(self, completions: list[Text], rendered_prompts: list[str], **_: Any) -> list[float]:
        return list(map(_is_in_shape, rendered_prompts, map(final_reply, completions)))


def _is_in_shape(prompt: str, reply: str) -> float:
    opened = _OPENED.search(prompt)  # some chat templates begin the thought themselves
    text = (opened[0] if opened else "") + reply
    return float(all(text.count(tag) == 1 for tag in _TAGS) and bool(_SHAPE.fullmatch(text) and extract(text, "tag")))
