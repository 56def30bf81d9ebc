"""Put a reply into the form that a constraint asks for, where a rule can do that without knowing the subject."""

import json
import re
from collections.abc import Callable
from itertools import count, pairwise

from exp.data.named.constraints import Constrained, short_name
from exp.verifiers.ifeval import Instruction
from exp.verifiers.instruction_checks import follows

_NOT_PROSE = re.compile(r"[`{}=|]|://|\d,(?!\d{3}\b)\d")  # code, tables, addresses and decimal commas
_SENTENCE = re.compile(r"\S.*?(?:(?<=[a-z]{3}[.!?])(?<!Prof\.|Capt\.)(?= +[A-Z])|$)", re.M)  # "Dr." ends none
_LIST_MARK = re.compile(r"^[ \t]*(?:[-*+]|\d+\.) ", re.MULTILINE)
_WORD = re.compile(r"\w+")
_LONG_WORD = re.compile(r"(?<!\S)[A-Za-z]{6,}(?![\w'-])")
_SIGNATURE = ("[name]", "[address]", "[date]", "[city]", "[phone]", "[email]", "[company]", "[website]")
_TITLE_WORDS = 4


def _parts(reply: str, number: int) -> list[str]:
    """Runs of whole sentences, of about equal length. There are fewer if the reply has too few."""
    starts = [sentence.start() for sentence in _SENTENCE.finditer(reply)]
    cuts = sorted({starts[len(starts) * part // number] for part in range(number) if starts})
    return [reply[start:end].strip() for start, end in pairwise([*cuts, None])]


def _within(reply: str, relation: str, limit: int, unit: re.Pattern[str]) -> str:
    """Its first sentences, if it has to be shorter. A list or a quotation is never cut."""
    starts = (reply[: sentence.end()] for sentence in _SENTENCE.finditer(reply) if sentence[0][-1] in ".!?")
    fitting = [start for start in starts if len(unit.findall(start)) < limit and start.count('"') % 2 == 0]
    is_too_long = relation == "less than" and len(unit.findall(reply)) >= limit
    return fitting[-1] if is_too_long and fitting and not _LIST_MARK.search(reply) else reply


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
        "number_sentences": lambda reply, relation, num_sentences: _within(reply, relation, num_sentences, _SENTENCE),
        "number_words": lambda reply, relation, num_words: _within(reply, relation, num_words, _WORD),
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


def rewritten(reply: str, request: str, constrained: Constrained) -> str | None:
    """None unless it then follows every constraint, even those that have no rule. Only prose is changed."""
    asked = list(map(Instruction.read, constrained.kinds, constrained.arguments))
    by_name, reply = {short_name(each.kind): each.arguments for each in asked}, reply.strip()
    rules = {} if _NOT_PROSE.search(reply) else _rules(request)
    for name, rule in rules.items():
        if name in by_name:
            reply = rule(reply, **by_name[name])
    return reply if all(follows(each.kind, reply, each.arguments) for each in asked) else None
