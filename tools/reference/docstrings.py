"""Read descriptions from the source, which spares the product from parsing any when it starts."""

import ast
import inspect
import re
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

_SECTION = re.compile(r"^(\S+):\n((?: {4}.*\n?)+)", re.MULTILINE)  # such as `Args:`, and its indented entries


def one_line(text: str) -> str:
    return " ".join(text.split())


def body_of(owner: Any) -> str:
    """Its docstring, without the sections."""
    return _SECTION.sub("", ast.get_docstring(_definition(owner)) or "").strip()


def sections_of(owner: Any) -> dict[str, dict[str, str]]:
    """The entries of each section in its docstring, by their names."""
    sections = {}
    for title, block in _SECTION.findall(ast.get_docstring(_definition(owner)) or ""):
        entries = (one_line(entry).partition(": ") for entry in re.split(r"\n(?= {4}\S)", block))
        sections[title] = {name: text for name, _, text in entries}
    return sections


def own_descriptions(owner: Any) -> dict[str, str]:
    """Of its parameters, from `Args:`, and of its fields, from the string below each."""
    found = sections_of(owner).get("Args", {})
    for field, below in pairwise(_definition(owner).body):
        match field, below:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = one_line(text)
    return found


def descriptions(owner: Any) -> dict[str, str]:
    """With those that it inherits. A library's docstrings are not copied."""
    ours = filter(is_ours, reversed(getattr(owner, "__mro__", [owner])))
    return {name: text for base in ours for name, text in own_descriptions(base).items()}


def is_ours(owner: Any) -> bool:
    return bool(owner.__module__.startswith("exp."))


def _definition(owner: Any) -> Any:
    module = _parsed(inspect.getfile(owner))
    if inspect.ismodule(owner):
        return module
    return next(node for node in module.body if getattr(node, "name", None) == owner.__name__)


@cache
def _parsed(file: str) -> ast.Module:
    return ast.parse(Path(file).read_text(encoding="utf-8"))
