"""Rules about the source itself, checked by reading it."""

import ast
import graphlib
import importlib
import inspect
import re
import sys
from functools import cache
from pathlib import Path

import grimp
import pytest

import exp

pytestmark = pytest.mark.xdist_group("source")  # so that one worker reads it

SOURCE = Path(exp.__file__).parent
PRIVATE = SOURCE / "private.py"
# The standard library's, despite the underscore.
DOCUMENTED = {"_exit", "_asdict", "_replace", "_fields", "_getframe", "_current_frames"}
ONLY_SHOWN = {(PRIVATE, "_submit")}  # a word in the preview of a script, which nothing imports or runs


@cache
def trees():
    return {file: ast.parse(file.read_text(encoding="utf-8")) for file in sorted(SOURCE.rglob("*.py"))}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and not name.endswith("_") and name not in DOCUMENTED


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_self(node):
    return isinstance(node, ast.Name | ast.Call) and ast.unparse(node) in ("self", "cls", "super()")


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr


def in_strings(tree):
    """A whole string, or the end of a dotted path. A piece of an f-string is likelier a suffix."""
    pieces = {piece for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for piece in node.values}
    suffixes = {
        argument
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("endswith", "removesuffix")
        for argument in ast.walk(node)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"(?<=\w\.)_\w+", node.value)
            if node not in pieces | suffixes:
                yield node.value


def reached_for(tree):
    """Private names that a file imports from a library, or uses without defining them."""
    nodes = list(ast.walk(tree))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and not is_self(node.value)}
    names |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg}
    names |= set(in_strings(tree))
    names -= set(defined(tree))
    names |= {part for name in imported(tree) if not name.startswith("exp.") for part in name.split(".")}
    return set(filter(is_private, names))


@cache
def source_of(owner):
    return inspect.getsource(owner)  # which parses the class's whole module


@cache
def members(owner):
    """The private names that a class's body defines, or uses on `self`."""
    try:
        nodes = ast.walk(ast.parse(f"if True:\n{source_of(owner)}".replace("\n", "\n ")))
    except (OSError, TypeError):  # built in, or made at run time
        nodes = ()
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_self(node.value)}
    return set(filter(is_private, {*used, *vars(owner)})) - {"_abc_impl", "_is_protocol", "_is_runtime_protocol"}


def is_ours(owner):
    return owner.__module__.startswith("exp.")


def shared_with_libraries(owner):
    """What the class or one of its mixins overrides or inherits, as (file, name)."""
    theirs = {name for base in owner.__mro__ if not is_ours(base) for name in members(base)}
    for base in filter(is_ours, owner.__mro__):
        written = set(re.findall(r"\w+", source_of(base)))  # a metaclass adds others
        yield from ((Path(inspect.getfile(base)), name) for name in members(base) & theirs & written)


def classes():
    for file, tree in trees().items():
        names = [node.name for node in tree.body if isinstance(node, ast.ClassDef) and node.bases]
        module = ".".join(file.relative_to(SOURCE.parent).with_suffix("").parts)
        yield from (getattr(importlib.import_module(module), name) for name in names)


@cache
def private_names():
    found = {pair for owner in classes() for pair in shared_with_libraries(owner)}
    for file, tree in trees().items():
        found |= {(file, name) for name in reached_for(tree)}
    return found - ONLY_SHOWN


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions and for type checking count too."""
    graph = grimp.build_graph("exp", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_mock_is_imported():
    mocks = {file.name for file, tree in trees().items() for name in imported(tree) if "mock" in name.split(".")}
    assert not mocks


def test_messages_about_data_name_their_settings_by_data_key():
    """A dataset's settings may be under `dataset.sources.NAME` or `eval.sets.NAME`."""
    for file in (file for file in trees() if SOURCE / "data" in file.parents):
        nodes = list(ast.walk(trees()[file]))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        assert not [text for text in texts if re.search(r"(?<![\w.])dataset\.[a-z]", text)], file


def test_private_names_of_libraries_are_in_one_file():
    assert not sorted(f"{file.relative_to(SOURCE)}: {name}" for file, name in private_names() if file != PRIVATE)


def test_there_are_at_most_ten_and_each_has_its_reason():
    names = {name for _, name in private_names()}
    assert 0 < len(names) <= 10, sorted(names)
    functions = [node for node in ast.walk(trees()[PRIVATE]) if isinstance(node, ast.FunctionDef)]
    assert not [function.name for function in functions if not ast.get_docstring(function)]


def test_that_file_imports_libraries_only_when_asked():
    at_the_top = [node for node in trees()[PRIVATE].body if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {name.partition(".")[0] for node in at_the_top for name in imported(node)} <= {
        *sys.stdlib_module_names,
        "exp",
    }


@pytest.mark.parametrize(
    "code",
    ["model._x", "from a._x import b", "from a import _x", "import a._x", "f(_x=1)", "getattr(a, '_x')", "f('a.b._x')"],
)
def test_each_way_to_a_private_name_is_seen(code):
    assert reached_for(ast.parse(code)) == {"_x"}


class Saving:
    def _save(self): ...


class Overriding(Saving):
    def _save(self): ...


def test_overrides_and_inherited_attributes_are_seen(monkeypatch):
    assert (PRIVATE, "_metrics") in private_names()
    monkeypatch.setitem(globals(), "is_ours", lambda owner: owner is Overriding)
    assert [name for _, name in shared_with_libraries(Overriding)] == ["_save"]
