"""IFEval's 25 kinds of instruction, checked as a reader would. A policy finds the slips of the published checkers.

A word is a whole word, markdown is read as markdown, and whatever is counted must hold a word. No pattern scans the
same text again from each of its characters, so all are linear.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from exp.patching import replaced

_LETTER = re.compile(r"[^\W_]")
_WORD = re.compile(r"[^\W_]+(?:(?:['\u2019-]|[.,](?=\d))[^\W_]+){0,2}")  # a longer chain is no compound
_SPACED = r"[^\W_\u0e00-\u0eff\u2e80-\u9fff\uac00-\ud7af]"  # a letter of a script whose words end at spaces
_EDGE = rf"(?:(?<!{_SPACED})|(?!{_SPACED}))"
_OPTIONS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")


def _with_words(texts: Iterable[str]) -> list[str]:
    return list(filter(_LETTER.search, texts))


def _count(pattern: str, reply: str) -> int:
    return len(_with_words(re.findall(pattern, reply, re.MULTILINE)))


def _whole(word: str) -> str:
    return f"{_EDGE}(?i:{re.escape(word.strip())}){_EDGE}"  # with no regard to case, an edge is slow to compile


def _uses(word: str, reply: str) -> int:
    return len(re.findall(_whole(word), reply))


def _holds(count: int, relation: str, bound: int) -> bool:
    return count < bound if relation == "less than" else count >= bound


def _parts(reply: str, divider: str) -> list[str]:
    """Empty if two dividers have nothing between them."""
    parts = re.split(divider, reply)
    return _with_words(parts) if all(map(_LETTER.search, parts[1:-1])) else []


def _is_in(reply: str, language: str) -> bool:
    import langdetect

    try:
        with replaced(langdetect.DetectorFactory, "seed", 0):  # it samples
            return bool(langdetect.detect(reply.lower()) == language)  # it passes over words in capitals
    except langdetect.LangDetectException:
        return False


def _has_sentences(reply: str, num_sentences: int, relation: str) -> bool:
    import nltk

    unnumbered = re.sub(r"^[ \t]*\d+\.(?= )", "", reply, flags=re.MULTILINE)
    return _holds(len(_with_words(nltk.sent_tokenize(unnumbered))), relation, num_sentences)


def _opens_paragraph(reply: str, num_paragraphs: int, nth_paragraph: int, first_word: str) -> bool:
    paragraphs = _with_words(re.split(r"\n\s*\n", reply))
    opening = rf"[\W_]*{_whole(first_word)}"
    return len(paragraphs) == num_paragraphs and bool(re.match(opening, paragraphs[nth_paragraph - 1]))


def _has_postscript(reply: str, postscript_marker: str) -> bool:
    marker = re.escape(postscript_marker.strip()).replace(r"\.", r"\. ?")
    parts = re.split(rf"(?:\n|[.!?] )[^\w\n]{{0,8}}{marker}{_EDGE}", reply, maxsplit=1, flags=re.IGNORECASE)
    return len(_with_words(parts)) == 2


def _has_sections(reply: str, section_spliter: str, num_sections: int) -> bool:
    _, *pieces = re.split(rf"{_EDGE}{re.escape(section_spliter.strip())}\s?(\d+)", reply)
    filled = {number for number, text in zip(pieces[::2], pieces[1::2], strict=True) if _LETTER.search(text)}
    return len(filled) == num_sections


def _is_json(reply: str) -> bool:
    text = re.sub(r"^```(json)?|```$", "", reply.strip(), flags=re.IGNORECASE)
    try:
        return isinstance(json.loads(text, parse_constant=int), dict | list)  # int refuses NaN
    except (ValueError, RecursionError):
        return False


def _are_two(parts: Sequence[str]) -> bool:
    return len(parts) == 2 and _WORD.findall(parts[0].casefold()) != _WORD.findall(parts[1].casefold())


def _repeats(reply: str, prompt_to_repeat: str) -> bool:
    before, found, answer = reply.strip().lower().partition(prompt_to_repeat.strip().lower())
    return bool(found and not before and _LETTER.search(answer))


def _capital_words(reply: str) -> int:
    return sum(word.isupper() and len(word) > 1 for word in _WORD.findall(reply))


# By the second half of the kind's id. Each takes the reply, and the row's kwargs.
_CHECKS: dict[str, Callable[..., bool]] = {
    "existence": lambda reply, keywords: all(_uses(word, reply) for word in keywords),
    "frequency": lambda reply, keyword, frequency, relation: _holds(_uses(keyword, reply), relation, frequency),
    "forbidden_words": lambda reply, forbidden_words: not any(_uses(word, reply) for word in forbidden_words),
    "letter_frequency": lambda reply, letter, let_frequency, let_relation: _holds(
        reply.lower().count(letter.lower()), let_relation, let_frequency
    ),
    "response_language": _is_in,
    "number_sentences": _has_sentences,
    "number_paragraphs": lambda reply, num_paragraphs: len(_parts(reply, r"(?<!\S)\*{3}(?!\S)")) == num_paragraphs,
    "number_words": lambda reply, num_words, relation: _holds(len(_WORD.findall(reply)), relation, num_words),
    "nth_paragraph_first_word": _opens_paragraph,
    "number_placeholders": lambda reply, num_placeholders: _count(r"\[[^\[\]\n]+\](?!\()", reply) >= num_placeholders,
    "postscript": _has_postscript,
    "number_bullet_lists": lambda reply, num_bullets: _count(r'^"?[ \t]*[-*+•][ \t].*', reply) == num_bullets,
    "constrained_response": lambda reply: sum(option in reply for option in _OPTIONS) == 1,
    "number_highlighted_sections": lambda reply, num_highlights: (
        _count(r"\*(?!\s)[^*\n]+(?<!\s)\*", reply) >= num_highlights
    ),
    "multiple_sections": _has_sections,
    "json_format": _is_json,
    "title": lambda reply: _count(r"<<[^<>\n]+>>", reply) > 0,
    "two_responses": lambda reply: _are_two(_parts(reply, r"\*{6}")),
    "repeat_prompt": _repeats,
    "end_checker": lambda reply, end_phrase: (
        reply.strip().rstrip('"*').lower().endswith(end_phrase.strip().rstrip('"*').lower())
    ),
    "capital_word_frequency": lambda reply, capital_frequency, capital_relation: _holds(
        _capital_words(reply), capital_relation, capital_frequency
    ),
    "english_capital": lambda reply: reply.isupper() and _is_in(reply, "en"),
    "english_lowercase": lambda reply: reply.islower() and _is_in(reply, "en"),
    "no_comma": lambda reply: not re.search("[,\uff0c\u3001\u060c]", reply),
    "quotation": lambda reply: reply.strip().startswith('"') and reply.strip().endswith('"'),
}


def follows(kind: str, reply: str, arguments: Mapping[str, object]) -> bool:
    return bool(_LETTER.search(reply)) and _CHECKS[kind.partition(":")[2]](reply, **arguments)


def loose_forms(reply: str) -> set[str]:
    """With and without its first line, its last line and its asterisks."""
    lines = reply.split("\n")
    cuts = ["\n".join(lines[start:end]) for start in (0, 1) for end in (None, -1)]
    return {*cuts, *(cut.replace("*", "") for cut in cuts)}
