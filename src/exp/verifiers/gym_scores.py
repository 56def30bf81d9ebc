"""A task's own scorer, kept from running the model's text and from paying for wrong answers."""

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

Entry = dict[str, Any]

_CONSOLATION = 0.05  # what many scorers give for any attempt
_NONSENSE = "\u00a7\u00a7"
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
    if not answer:  # which every scorer takes for no answer, though string_manipulation can end in it
        return float(entry["answer"] == "")
    if task in _EVALUATE_LISTS:
        vars(sys.modules[type(dataset).__module__])["eval"] = ast.literal_eval
    # A few right answers hold an `Integral`. Allowed in general, that would answer every such question.
    if task in _PARSE_WITH_SYMPY and not (is_formula(answer) or answer == entry["answer"]):
        return 0.0
    if not _CHECKS.get(task, lambda *_: True)(answer, entry):
        return 0.0
    value = float(dataset.score_answer(answer, entry))
    if math.isclose(value, 1, abs_tol=1e-9):
        return 1.0
    if _is_number(entry["answer"]):
        return 0.0  # or 12 would get half marks for containing 1
    return value if max(_CONSOLATION, _for_nonsense(dataset, entry)) < value < 1 else 0.0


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


def _is_number(text: Any) -> bool:
    return isinstance(text, str) and bool(re.fullmatch(r"\s*[-+]?[\d,]*\.?\d+([eE][-+]?\d+)?\s*", text))


def _for_nonsense(dataset: Any, entry: Entry) -> float:
    try:
        return float(dataset.score_answer(_NONSENSE, entry))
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
    "coin_flip": _is_close_fraction,
    "number_sorting": _has_the_same_numbers,
    "countdown": _only_arithmetic_on_its_numbers,
    "puzzle24": lambda answer, entry: _only_arithmetic_on_its_numbers(answer, entry) and sympy.parse_expr(answer) == 24,
}
