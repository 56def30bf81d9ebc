"""A task's own scorer, kept from running the model's text and from paying for wrong answers.

Where a scorer would `eval` a list, it is read as a literal. A formula reaches SymPy only once it has proved to be plain
arithmetic. No partial credit is given for containing the right answer, or for what nonsense would earn.
"""

import ast
import json
import math
import re
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import sympy

from exp.verifiers.gym import entry_at
from exp.verifiers.numbers import NUMBER, lone_number

Entry = dict[str, Any]

_CONSOLATION = 0.05  # what many scorers give for any attempt
_NONSENSE = "\u00a7\u00a7"
_ALL_OR_NOTHING = ("game_of_life", "polynomial_equations", "time_intervals")  # where a constant comes close
_EVALUATE_LISTS = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
_PARSE_WITH_SYMPY = (
    *("countdown", "puzzle24"),
    *("simple_integration", "intermediate_integration", "polynomial_multiplication"),
)
_FUNCTIONS = {"exp", "log", "ln", "sqrt", "Abs"} | {
    f"{a}{name}{h}" for a in ("", "a") for name in ("sin", "cos", "tan", "cot", "sec", "csc") for h in ("", "h")
}
_OPERATIONS = (ast.BinOp, ast.UnaryOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.UAdd, ast.USub, ast.Load)


def score(address: dict[str, Any], answer: str) -> float:
    """1 for a right answer, and less for one that is partly right."""
    task, (dataset, entry) = address["task"], entry_at(address)
    gold = (entry["answer"] or "").strip()
    if not answer:  # which every scorer takes for no answer, though string_manipulation can end in it
        return float(entry["answer"] == "")
    if task in _EVALUATE_LISTS:
        vars(sys.modules[type(dataset).__module__])["eval"] = ast.literal_eval
    # A few right answers hold an `Integral`. Allowed in general, that would answer every such question.
    if task in _PARSE_WITH_SYMPY and not (is_formula(answer) or answer == entry["answer"]):
        return 0.0
    if not _CHECKS.get(task, lambda *_: True)(answer, entry):
        return 0.0
    if NUMBER.fullmatch(gold) and "/" not in gold and task != "complex_arithmetic":
        return float(_is_full(_as_number(dataset, answer, entry)))  # or 12 would get half marks for containing 1
    value = float(dataset.score_answer(answer, entry))
    if _is_full(value):
        return 1.0
    if task in _ALL_OR_NOTHING or (gold and gold.lower() in answer.lower()):  # as "True False" does
        return 0.0
    return (
        value
        if max(_CONSOLATION, *(_for_free(dataset, text, entry) for text in (_NONSENSE, entry["question"]))) < value < 1
        else 0.0
    )


def _is_full(value: float) -> bool:
    return math.isclose(value, 1, abs_tol=1e-9)


def _as_number(dataset: Any, answer: str, entry: Entry) -> float:
    """Scorers differ on whether 1,248 and 1248.0 are 1248, and one reads the first of several numbers."""
    if (number := lone_number(answer)) is None:
        return 0.0
    is_gold = re.sub(r"\.0+$", "", number) == entry["answer"].strip()
    return float(dataset.score_answer(entry["answer"] if is_gold else number, entry))


def is_formula(text: str) -> bool:
    """Numbers, one-letter variables, arithmetic and elementary functions: nothing that could do more than compute."""
    if not re.fullmatch(r"[a-zA-Z0-9 +\-*/().]+", text):
        return False
    try:
        return all(map(_is_harmless, ast.walk(ast.parse(text.strip(), mode="eval").body)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in _FUNCTIONS
    if isinstance(node, ast.Name):
        return len(node.id) == 1 or node.id in (*_FUNCTIONS, "pi")
    return type(node.value) in (int, float) if isinstance(node, ast.Constant) else isinstance(node, _OPERATIONS)


def _for_free(dataset: Any, text: str, entry: Entry) -> float:
    try:
        return float(dataset.score_answer(text, entry))
    except Exception:
        return 0.0


def _only_arithmetic_on_its_numbers(answer: str, entry: Entry) -> bool:
    numbers = sorted(map(int, re.findall(r"\d+", answer)))
    return not re.search(r"[a-zA-Z.]|\*\*", answer) and numbers == sorted(entry["metadata"]["numbers"])


def _is_close_fraction(answer: str, entry: Entry) -> bool:
    is_fraction = re.fullmatch(r"\d*\.?\d+([eE]-\d\d?)?|\d+/0*[1-9]\d*", answer)
    return bool(is_fraction) and math.isclose(Fraction(answer), Fraction(entry["answer"]), rel_tol=5e-3)


def _has_the_same_numbers(answer: str, entry: Entry) -> bool:
    mine, right = (json.loads(text.replace("'", '"')) for text in (answer, entry["answer"]))
    return list(map(float, mine)) == list(map(float, right))


# What these tasks' scorers fail to ask of an answer.
_CHECKS: dict[str, Callable[[str, Entry], bool]] = {
    "game_of_life_halting": lambda answer, entry: answer.lower() == entry["answer"].lower(),
    "complex_arithmetic": lambda answer, _: not re.search("nan|inf", answer.lower()),
    "spell_backward": lambda answer, entry: len(answer) == len(entry["answer"]),
    "letter_jumble": lambda answer, entry: len(answer.split()) == len(entry["answer"].split()),
    "polynomial_equations": lambda answer, entry: len(NUMBER.findall(answer)) == len(NUMBER.findall(entry["answer"])),
    "fraction_simplification": lambda answer, _: len(re.findall(r"\d+", answer)) <= 2,
    "coin_flip": _is_close_fraction,
    "number_sorting": _has_the_same_numbers,
    "countdown": _only_arithmetic_on_its_numbers,
    "puzzle24": lambda answer, entry: _only_arithmetic_on_its_numbers(answer, entry) and sympy.parse_expr(answer) == 24,
}
