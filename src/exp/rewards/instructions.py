"""`reward=instructions`: the share of a row's verifiable instructions that the reply follows."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from exp.config.schema import DatasetConfig
from exp.data.named.constraints import KINDS, Kinds, short_name
from exp.data.named.instructions import ARGUMENTS, IDS, read_instructions
from exp.data.records import Text, as_messages, as_plain, final_reply
from exp.data.rows import Record
from exp.data.thoughts import without_thoughts
from exp.errors import UserError
from exp.progress import made_progress
from exp.rewards.protocol import Pooled, RewardFunction
from exp.verifiers.ifeval import BadInstruction, Compliance, Instruction, require_checkers

Results = Sequence[tuple[str, Compliance]]  # of one reply, with each instruction's kind

_BENCHMARK = "exp.data.named.instructions.load_ifeval"


class Instructions(RewardFunction):
    """Each row lists its instructions in the columns `instruction_id_list` and `kwargs`. It needs the `instructions`
    extra.

    The checkers don't ask whether a reply answers the request: "Hi" has no comma and no forbidden word. So train with a
    second reward that reads the content.

    Args:
        partial_credit: Score the share of instructions followed. With `false`, the score is 1 only if all are.
        loose: Also count an instruction if the reply follows it without its first line, its last line or its asterisks.
        held_out: Kinds of instruction whose accuracy is also reported apart. By default they are those of
            `dataset.hold_out`. In a mix, set them yourself.
        published: Use IFEval's published checkers. They have flaws that a policy would learn, such as finding "art" in
            "start", or taking a quoted string for JSON. So `null` uses them only on `dataset=ifeval`, and corrected
            ones on all other data.
    """

    range = (0, 1)
    columns = (IDS, ARGUMENTS)
    column_setting = "dataset=instructions, which adds instructions to any prompts"

    def __init__(
        self,
        partial_credit: bool = True,
        loose: bool = False,
        held_out: Kinds | None = None,
        published: bool | None = None,
        *,
        setting: str = "reward.instructions",
    ) -> None:
        require_checkers()
        self._partial_credit, self._loose, self._held_out = partial_credit, loose, held_out or []
        self._name = setting.removeprefix("reward.")
        self.shares = [f"{self._name}/{metric}" for metric in ("*_acc", "*_kinds", "kinds/*")]
        self._use_checks(published)

    def _use_checks(self, published: bool | None) -> None:
        what = "the share of its instructions that a reply follows" if self._partial_credit else "1 if all are followed"
        whose, how = "IFEval's published " if published else "", "loose" if self._loose else "strict"
        self._published, self.description = published, f"{what}, by {whose}{how} checks"

    def for_dataset(self, dataset: DatasetConfig) -> "Instructions":
        if self._published is not None or dataset.target != _BENCHMARK:
            return self
        as_published = copy.copy(self)
        as_published._use_checks(published=True)
        return as_published

    def __call__(
        self,
        prompts: list[Text],
        completions: list[Text],
        rendered_prompts: list[str],
        log_extra: Callable[[str, list[Any]], None],
        **columns: Any,
    ) -> list[float]:
        instructions = map(self._instructions, prompts, columns[IDS], columns[ARGUMENTS])
        results = list(map(self._check, instructions, map(_said, completions, rendered_prompts)))
        measures = list(map(self._measures, results))
        for name in measures[0]:
            if any(row[name] is not None for row in measures):
                log_extra(f"{self._name}/{name}", [row[name] for row in measures])
        level, check = "inst" if self._partial_credit else "prompt", "loose" if self._loose else "strict"
        return [float(row[f"{level}_level_{check}_acc"]) for row in measures]

    def check_row(self, record: Record) -> None:
        self._instructions(record["prompt"], record[IDS], record[ARGUMENTS])

    def _instructions(self, prompt: Text, kinds: Any, arguments: Any) -> list[Instruction]:
        try:
            return read_instructions(kinds, arguments)
        except BadInstruction as problem:
            asked = as_plain(as_messages(prompt)[-1:])
            raise UserError(f"reward.{self._name}: the row {asked[:60]!r} {problem}") from None

    def _check(self, instructions: Sequence[Instruction], reply: str) -> Results:
        made_progress()
        check = Instruction.check_as_published if self._published else Instruction.check
        return [(instruction.kind, check(instruction, reply)) for instruction in instructions]

    def _measures(self, results: Results) -> dict[str, Any]:
        def strict_share(kinds: Iterable[str]) -> Pooled | None:
            return Pooled.of([verdict.strict for kind, verdict in results if kind in kinds])

        strict, loose = ([getattr(verdict, check) for _, verdict in results] for check in Compliance._fields)
        others = [kind for kind in KINDS if self._held_out and kind not in self._held_out]
        return {
            "prompt_level_strict_acc": all(strict),
            "inst_level_strict_acc": Pooled.of(strict),
            "prompt_level_loose_acc": all(loose),
            "inst_level_loose_acc": Pooled.of(loose),
            "held_out_kinds": strict_share(self._held_out),
            "other_kinds": strict_share(others),
            **{f"kinds/{short_name(kind)}": strict_share([kind]) for kind in KINDS},
            "missed": ", ".join(short_name(kind) for kind, verdict in results if not verdict.strict) or None,
        }


def _said(completion: Text, rendered_prompt: str) -> str:
    """A reply with no thought keeps the blank lines around it, which some checkers count."""
    reply = final_reply(completion)
    said = without_thoughts(reply, rendered_prompt)
    return reply if said == reply.strip() else said
