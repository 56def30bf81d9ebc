"""A row's tests, in the forms that datasets of code give them."""

import ast
import builtins
import symtable
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from exp.data.cells import written_out
from exp.data.columns import value_at
from exp.data.rows import BadRow, Record
from exp.rewards.code_text import DEFINITIONS, IMPORTS, blocks_in, parsed, statements, used_by
from exp.sandbox.verdicts import Asserts, Case, Tests

TEST_COLUMNS = ("test", "test_list", "tests", "test_cases", "input_output")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_FORMS = 'Python with asserts, a list of asserts, or a list of {"input": ..., "output": ...}'
_CALLS = """
import json
for arguments, accepted in {cases!r}:
    assert json.loads(json.dumps({name}(*arguments))) in accepted
"""


def tests_of(row: Record, prompt: str, column: str | None) -> Tests:
    """`prompt` is the text that was asked. Without a `column`, the first of the usual ones that is filled is read."""
    cells = (value_at(row, name) for name in ([column] if column else TEST_COLUMNS))
    cell = next((cell for cell in map(_unpacked, cells) if cell), None)
    if not (cell or column) and row.get("inputs") and row.get("outputs"):
        cell = {name: _unpacked(row.get(name)) for name in ("inputs", "outputs", "fn_name")}
    if not cell:
        raise BadRow(f"has no tests in {column or ', '.join(TEST_COLUMNS)}. Fill them in")
    if isinstance(cell, str) or (isinstance(cell, list) and all(isinstance(line, str) for line in cell)):
        setup = [_code(_unpacked(row.get(name)) or "") for name in _SETUP_COLUMNS]
        entry_point = str(row.get("entry_point") or "").rpartition(".")[2]  # some write Solution().name
        return _asserts("\n".join([*setup, _code(cell)]), entry_point, prompt)
    inputs, outputs = _pairs(cell)
    if isinstance(cell, Mapping) and cell.get("fn_name"):
        return _calls(str(cell["fn_name"]), inputs, outputs)
    cases = tuple(Case(_stream(given), _stream(wanted)) for given, wanted in zip(inputs, outputs, strict=True))
    if not any(case.output.strip() for case in cases):
        raise BadRow("expects no output, so any program would pass. Fill in the outputs")
    return cases


def imported_by(asserts: Asserts) -> set[str]:
    nodes = [node for one in statements(asserts.starter) + statements(asserts.source) for node in ast.walk(one)]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return {module.partition(".")[0] for module in modules}


def _unpacked(cell: Any) -> Any:
    """A CSV holds lists and objects as text, and so does APPS."""
    if not isinstance(cell, str):
        return cell
    value = written_out(cell) if cell.lstrip().startswith(("[", "{")) else None
    return cell if value is None else value


def _code(cell: Any) -> str:
    text = "\n".join(map(str, cell)) if isinstance(cell, list) else str(cell)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _pairs(cell: Any) -> tuple[list[Any], list[Any]]:
    if isinstance(cell, list) and all(isinstance(case, Mapping) and {"input", "output"} <= set(case) for case in cell):
        if any(case.get("testtype") == "functional" or case.get("fn_name") for case in cell):
            raise BadRow('has calls among its pairs. Write them as {"fn_name": ..., "inputs": ..., "outputs": ...}')
        return [case["input"] for case in cell], [case["output"] for case in cell]
    fields = cell if isinstance(cell, Mapping) else {}
    inputs, outputs = (fields.get(f"{name}s", fields.get(name)) for name in ("input", "output"))
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise BadRow(f"has {cell!r:.60} as its tests. Make them {_FORMS}")
    if not inputs or len(inputs) != len(outputs):
        raise BadRow(f"has {len(inputs)} inputs and {len(outputs)} outputs. Give one or more pairs")
    return inputs, outputs


def _stream(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if any(isinstance(line, list | dict | None) for line in lines):
        raise BadRow(f"has {value!r:.60} as a program's input or output. Make it text, or name a function in fn_name")
    return _code(lines)


def _calls(name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> Asserts:
    if not (name.isidentifier() and all(isinstance(arguments, list) for arguments in inputs)):
        raise BadRow(f"has fn_name={name!r:.60}. Make it a function's name, and each input a list of its arguments")
    is_wrapped = all(isinstance(output, list) and len(output) == 1 for output in outputs)  # as in part of APPS
    accepted = [[output, output[0]] if is_wrapped else [output] for output in outputs]
    source = _CALLS.format(name=name, cases=list(zip(inputs, accepted, strict=True)))
    return Asserts(f"from math import inf, nan{source}", (name,), (name,), "from typing import *")


@lru_cache(maxsize=16)  # a group shares its row
def _asserts(source: str, entry_point: str, prompt: str) -> Asserts:
    if isinstance(error := parsed(source), SyntaxError):
        raise BadRow(f"has tests that are not Python ({error.msg}: {(error.text or '').strip()!r:.60}). Correct them")
    if entry_point and not entry_point.isidentifier():
        raise BadRow(f"has {entry_point!r:.60} as its entry_point. Make it a function's name")
    source = "\n".join([source, *_missing_calls(statements(source), entry_point)])
    body, starter, used = statements(source), _starter(_code(prompt), entry_point), _free_names(source)
    free = used - _bound_names(starter)
    modules = free & _attribute_owners(body) & sys.stdlib_module_names  # MBPP leaves some imports to the solution
    names = (free - modules - set(dir(builtins))) | set(filter(None, [entry_point])) or _shadowed_builtin(body)
    run = [node for one in body if not isinstance(one, DEFINITIONS + IMPORTS) for node in ast.walk(one)]
    if not (names & used and any(isinstance(node, ast.Assert | ast.Call) for node in run)):
        raise BadRow(f"has tests that never call the reply's code. Make them {_FORMS}")
    may_be_imported = "import *" in starter + source
    required = set(filter(None, [entry_point])) if may_be_imported else names
    imports = "".join(f"import {module}\n" for module in sorted(modules))
    return Asserts(imports + source, tuple(sorted(names)), tuple(sorted(required)), starter)


def _missing_calls(body: Sequence[ast.stmt], entry_point: str) -> Iterator[str]:
    """HumanEval only defines `check`, and tests in pytest's style are only defined too."""
    used = {name for statement in body for name in used_by(statement)}
    for function in (one for one in body if isinstance(one, ast.FunctionDef) and one.name not in used):
        if function.name == "check" and function.args.args:
            if not entry_point:
                raise BadRow("has no entry_point, the name of the function that its tests check. Fill it in")
            yield f"check({entry_point})"
        elif function.name.startswith("test"):
            if function.args.args:
                raise BadRow(f"has the test {function.name}, which takes arguments. Call it in the tests")
            yield f"{function.name}()"


def _starter(prompt: str, entry_point: str) -> str:
    """The code in the prompt that begins the function, with its imports and helpers."""
    for block in (prompt, *blocks_in(prompt)) if entry_point else ():
        for source in (block.rstrip(), f"{block.rstrip()}\n    pass"):
            definitions = [one for one in statements(source) if isinstance(one, DEFINITIONS)]
            if any(one.name == entry_point for one in definitions):
                return "\n".join(source.split("\n")[: definitions[-1].end_lineno])
    return ""


def _scopes(source: str) -> list[symtable.SymbolTable]:
    with warnings.catch_warnings(action="ignore"):
        scopes = [symtable.symtable(source, "tests", "exec")]
    for scope in scopes:
        scopes.extend(scope.get_children())
    return scopes


def _bound_names(source: str) -> set[str]:
    module, *inner = _scopes(source)
    symbols = [*module.get_symbols(), *(s for scope in inner for s in scope.get_symbols() if s.is_declared_global())]
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}


def _free_names(source: str) -> set[str]:
    symbols = (symbol for scope in _scopes(source) for symbol in scope.get_symbols())
    used = {symbol.get_name() for symbol in symbols if symbol.is_global() and symbol.is_referenced()}
    return {name for name in used if not name.startswith("__")} - _bound_names(source)


def _attribute_owners(body: Sequence[ast.stmt]) -> set[str]:
    owners = (node.value for statement in body for node in ast.walk(statement) if isinstance(node, ast.Attribute))
    return {owner.id for owner in owners if isinstance(owner, ast.Name)}


def _shadowed_builtin(body: Sequence[ast.stmt]) -> set[str]:
    """One of MBPP's functions is called `sum`. Otherwise a reply may not replace what tests compare with."""
    compared = [one.test.left for one in body if isinstance(one, ast.Assert) and isinstance(one.test, ast.Compare)]
    called = {call.func.id for call in compared if isinstance(call, ast.Call) and isinstance(call.func, ast.Name)}
    return called if len(called) == 1 else set()
