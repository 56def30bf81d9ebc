"""What a reader of a run's scores must know: the warnings that it gave, and those that its last evaluation shows."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from exp.config.redaction import redact_error
from exp.runs.files import Row, append_rows, decode, last_row, read_lines, read_rows
from exp.runs.folder import RunFolder, as_exported
from exp.runs.metrics import PARTS

_SHORTEST_LOOP, _LONGEST_END = 16, 80  # characters
_MANY_LOOPS, _NEARLY_ALL, _USUAL, _RARE = 0.2, 0.9, 0.5, 0.2  # shares of the replies
_FEWEST_PROMPTS = 3  # that call for an answer. With fewer, a good model may well never give it.
# Brackets, tags, fences and backslashes are left out, since formats ask for them.
_DECORATION = re.compile("\\s*[\"'*_\u00ab\u2018-\u201f\u2600-\u27bf\U0001f300-\U0001faff]")
_RECOUNTED = 256  # replies of an evaluation that saved no counts


def _file(folder: RunFolder) -> Path:
    return folder.path / "warnings.jsonl"


def keep_warnings(folder: RunFolder, texts: Sequence[str]) -> None:
    """Once each, though every attempt says them. The step is the last that was logged, and None before training."""
    with suppress(OSError):  # the warning may be of a full disk
        step, kept = last_row(folder.metrics).get("step"), {gist_of(row["text"]) for row in _kept(folder)}
        new = (text for text in map(redact_error, texts) if gist_of(text) not in kept)
        append_rows(_file(folder), ({"step": step, "text": text} for text in new))


def forget_warnings(folder: RunFolder) -> None:
    _file(folder).unlink(missing_ok=True)


def inherit_warnings(trunk: RunFolder, branch: RunFolder, step: int) -> None:
    """Of the steps that they share. Those from before training are about the settings, and are said anew."""
    if rows := [row for row in _kept(trunk) if row.get("step") in range(step)]:
        append_rows(_file(branch), rows)


def _kept(folder: RunFolder) -> Iterator[Row]:
    with suppress(OSError):
        yield from (row for row in map(decode, read_lines(_file(folder))) if row and isinstance(row.get("text"), str))


def gist_of(warning: str) -> str:
    """The same for one warning with other figures, as another attempt or another seed gives it."""
    return re.sub(r"(?<![\w.=/-])-?\d[\d.]*", "", warning)


def warnings_of(folder: RunFolder, evaluation: Row) -> list[str]:
    """`evaluation` is from `exported_evaluation`."""
    return [*evaluation_warnings(evaluation), *(row["text"] for row in _kept(folder))]


def exported_evaluation(folder: RunFolder) -> Row:
    """`eval.json` with the exported model as `after`. Where an earlier release counted no replies, they are now."""
    evaluation = as_exported(folder.read_evaluation())
    if evaluation.get("after", {}).get("rewards") and "replies" not in evaluation["after"]:
        for moment, label in {"after": folder.exported_label(), "before": "before"}.items():
            if not (moment in evaluation and (counts := _recount(folder, label))):
                break
            evaluation[moment] = evaluation[moment] | {"replies": counts}
            if counts["cut"] < _NEARLY_ALL * counts["n"]:  # so it doesn't matter how many were cut before
                break
    return evaluation


def _recount(folder: RunFolder, label: str) -> dict[str, int]:
    return count_replies(islice(read_rows(folder.evaluation_file(label)), _RECOUNTED))


def count_replies(rows: Iterable[Row]) -> dict[str, int]:
    """How many were sampled, cut at the length limit, cut in a loop, and opened with a decoration, if any were."""
    sampled = [row for row in rows if "stop" in row]
    cut = [row["completion"] for row in sampled if row["stop"] == "length"]
    counts = {"n": len(sampled), "cut": len(cut), "looping": sum(map(ends_in_a_loop, cut))} if sampled else {}
    decorated = sum(bool(_DECORATION.match(row["completion"])) for row in sampled)
    return counts | ({"decorated": decorated} if decorated else {})


def ends_in_a_loop(reply: str) -> bool:
    """Whether its end comes for the third time. Numbers count as alike, since a list that repeats itself counts on."""
    text = re.sub(r"\d+", "0", reply)
    return len(text) >= _SHORTEST_LOOP and text.count(text[-min(_LONGEST_END, len(text) // 4) :]) >= 3


def evaluation_warnings(evaluation: Row) -> Iterator[str]:
    before, after = (evaluation.get(moment, {}) for moment in ("before", "after"))
    if not any("replies" in source for source in after.get("sources", {}).values()):
        yield from _warnings_from(before, after)
    for kind in PARTS:
        for name, part in after.get(kind, {}).items():
            found = _warnings_from(before.get(kind, {}).get(name, {}), part)
            yield from (f"in the {kind.removesuffix('s')} {name}, {text}" for text in found)


def _warnings_from(before: Row, after: Row) -> Iterator[str]:
    if now := after.get("replies"):
        then = before.get("replies")
        if now["looping"] >= _MANY_LOOPS * now["n"]:
            yield (
                f"{now['looping']} of {now['n']} held-out replies were cut off in a loop: they repeat themselves up "
                "to the length limit. Read them before you trust the score."
            )
        elif then and now["cut"] >= _NEARLY_ALL * now["n"] and then["cut"] < _USUAL * then["n"]:
            yield (
                f"{now['cut']} of {now['n']} held-out replies were cut off at the length limit, up from "
                f"{then['cut']} before training. Read them before you trust the score."
            )
        decorated, at_first = now.get("decorated", 0), (then or {}).get("decorated", 0)
        if then and decorated >= _USUAL * now["n"] and at_first < _RARE * then["n"]:
            yield (
                f"{decorated} of {now['n']} held-out replies open with a quotation mark, an asterisk or an emoji, up "
                f"from {at_first} before training. If the prompts don't ask for that, see what pays with `exp audit`."
            )
    answers = after.get("answers", {})
    if missing := [answer for answer, each in answers.items() if not each["given"] and each["n"] >= _FEWEST_PROMPTS]:
        prompts, of_all = sum(answers[answer]["n"] for answer in missing), sum(each["n"] for each in answers.values())
        yield (
            f"the model never answers {' or '.join(f'{answer!r:.40}' for answer in missing)}, which {prompts} of "
            f"{of_all} held-out prompts call for. "
            "RL can't reward an answer that is never sampled, so teach it by SFT, on enough rows."
        )
