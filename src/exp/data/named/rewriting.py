"""Put a reply into the form that a constraint asks for, where a rule can do that without knowing the subject."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import count, pairwise
from typing import NamedTuple

from exp.data.named.constraints import short_name
from exp.verifiers.ifeval import Instruction
from exp.verifiers.instruction_checks import follows

_NOT_PROSE = re.compile(r"[`{}=|]|://|\d,(?!\d{3}\b)\d")  # code, tables, addresses and decimal commas
_SENTENCE = re.compile(r"\S.*?(?:(?<=[a-z]{3}[.!?])(?<!Prof\.|Capt\.)(?= +[A-Z])|$)", re.M)  # "Dr." ends none
_OPENS_WITH_A_PARAGRAPH = re.compile(r"(?:\S+ ){9}.*(?:[.!?]\n|\Z)")  # and not with a greeting, a heading or a verse
_LIST_MARK = re.compile(r"^[ \t]*(?:[-*+]|\d+\.) ", re.MULTILINE)
_IN_QUOTES = re.compile(r'\A"([^"]*)"?\Z')  # which only one kind of constraint asks for
_LONG_WORD = re.compile(r"(?<!\S)[A-Za-z]{6,}(?![\w'-])")
_SIGNATURE = ("[name]", "[address]", "[date]", "[city]", "[phone]", "[email]", "[company]", "[website]")
_TITLE_WORDS = 4
# The start of a reply can show how to follow these. The others need its end too.
_FOLLOWED_FROM_THE_START = set(
    "existence frequency forbidden_words number_words number_sentences number_highlighted_sections title no_comma "
    "english_lowercase english_capital capital_word_frequency response_language repeat_prompt".split()
)


class Reply(NamedTuple):
    text: str
    is_finished: bool = True


def _parts(reply: str, number: int) -> list[str]:
    """Runs of whole sentences, of about equal length. There are fewer if the reply has too few."""
    starts = [sentence.start() for sentence in _SENTENCE.finditer(reply)]
    cuts = sorted({starts[len(starts) * part // number] for part in range(number) if starts})
    return [reply[start:end].strip() for start, end in pairwise([*cuts, None])]


def _shortened(reply: Reply, limit: Instruction) -> Reply | None:
    """Its first whole sentences, if it is running text. A list or a quotation is never cut."""
    text = reply.text
    if reply.is_finished and are_followed([limit], text):
        return reply
    if _LIST_MARK.search(text) or _NOT_PROSE.search(text) or not _OPENS_WITH_A_PARAGRAPH.match(text):
        return None
    *sentences, _ = _SENTENCE.finditer(text)  # the last is too much, or was cut off
    starts = (text[: sentence.end()] for sentence in reversed(sentences) if sentence[0][-1] in ".!?")
    return next((Reply(s) for s in starts if s.count('"') % 2 == 0 and are_followed([limit], s)), None)


def _highlighted(reply: str, num_highlights: int) -> str:
    seen = count()
    return _LONG_WORD.sub(lambda word: word[0] if next(seen) % 2 else f"*{word[0]}*", reply, 2 * num_highlights + 2)


def _in_sections(reply: str, section_spliter: str, num_sections: int) -> str:
    return "\n\n".join(f"{section_spliter} {n}\n{part}" for n, part in enumerate(_parts(reply, num_sections), 1))


def _title(request: str) -> str:
    """The last words of the request's first sentence, which usually name its subject."""
    words = re.findall(r"[\w']+", re.split(r"[.!?\n]", request)[0])[-_TITLE_WORDS:]
    while len(words) > 1 and (len(words[0]) < 4 or words[0] == "about"):
        del words[0]
    return " ".join(word[0].upper() + word[1:] for word in words)


def _rules(request: str) -> dict[str, Callable[..., str]]:
    """In the order in which they apply. Each takes the reply, and the constraint's arguments."""
    return {
        "number_highlighted_sections": _highlighted,
        "number_bullet_lists": lambda reply, num_bullets: "\n".join(
            f"* {' '.join(part.split())}" for part in _parts(_LIST_MARK.sub("", reply), num_bullets)
        ),
        "number_paragraphs": lambda reply, num_paragraphs: "\n\n***\n\n".join(_parts(reply, num_paragraphs)),
        "multiple_sections": _in_sections,
        "title": lambda reply: f"<<{_title(request)}>>\n\n{reply}",
        "number_placeholders": lambda reply, num_placeholders: "\n".join([reply, "", *_SIGNATURE[:num_placeholders]]),
        "postscript": lambda reply, postscript_marker: f"\n\n{postscript_marker} ".join(_parts(reply, 2)),
        "end_checker": lambda reply, end_phrase: f"{reply} {end_phrase}",
        "no_comma": lambda reply: reply.replace(",", ""),
        "json_format": lambda reply: json.dumps({"response": reply}, ensure_ascii=False, indent=2),
        "english_lowercase": str.lower,
        "english_capital": str.upper,
        "quotation": lambda reply: '"{}"'.format(reply.replace('"', "'")),
        "repeat_prompt": lambda reply, prompt_to_repeat: f"{prompt_to_repeat}\n\n{reply}",
    }


def are_followed(asked: Sequence[Instruction], text: str) -> bool:
    return all(follows(each.kind, text, each.arguments) for each in asked)


def fitted(reply: Reply, asked: Sequence[Instruction]) -> Reply | None:
    """Within the limits on its length. None if it can't be, or if it lacks an end that a constraint needs."""
    names = {short_name(each.kind) for each in asked}
    if "quotation" not in names and not _NOT_PROSE.search(reply.text):
        reply = reply._replace(text=_IN_QUOTES.sub(r"\1", reply.text))
    for each in asked:
        if each.kind.startswith("length_") and each.arguments.get("relation") == "less than":
            if not (shorter := _shortened(reply, each)):
                return None
            reply = shorter
    return reply if reply.is_finished or names <= _FOLLOWED_FROM_THE_START else None


def rewritten(reply: Reply, request: str, asked: Sequence[Instruction]) -> Reply | None:
    """None unless it then follows every constraint, even those that have no rule. Only prose is changed."""
    if not (start := fitted(reply, asked)):
        return None
    by_name, text = {short_name(each.kind): each for each in asked}, start.text
    for name, rule in ({} if _NOT_PROSE.search(text) else _rules(request)).items():
        if name in by_name and not are_followed([by_name[name]], text):
            text = rule(text, **by_name[name].arguments)
    return start._replace(text=text) if are_followed(asked, text) else None
