"""The tests' side, which decides the verdict. None of the reply's code runs here: it is called through a pipe.

Expected outputs never enter the reply's sandbox. Plain values cross the pipe as copies, and other objects stay with the
reply. A function or object that the tests define can't cross, so such a reply is left unscored.
"""

from __future__ import annotations

import builtins
import json
import os
from contextlib import suppress
from typing import Any

from .nodes import LINKS
from .report import Report, described
from .values import decode, encode

_FILE = "tests"


class Remote:
    """An object in the reply's sandbox. It equals only itself, and has neither order nor arithmetic."""

    def __init__(self, reply: ReplyConnection) -> None:
        vars(self)["ask the reply"] = reply.ask  # a name that no attribute of the object can have

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _ask(self, "getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        _ask(self, "setattr", name, value)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _ask(self, "call", arguments, keywords)

    def __getitem__(self, key: Any) -> Any:
        return _ask(self, "getitem", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _ask(self, "setitem", key, value)

    def __iter__(self) -> Any:
        return _ask(self, "iter")

    def __next__(self) -> Any:
        return _ask(self, "next")

    def __len__(self) -> Any:
        return _ask(self, "len")

    def __bool__(self) -> Any:
        return _ask(self, "bool")

    def __str__(self) -> Any:
        return _ask(self, "str")


def _ask(remote: Remote, operation: str, *operands: Any) -> Any:
    return vars(remote)["ask the reply"](operation, remote, *operands)


class ReplyConnection:
    def __init__(self, answers: int, requests: int, longest_answer: int, report: Report) -> None:
        self._answers, self._requests = os.fdopen(answers, "rb"), os.fdopen(requests, "w")
        self._longest_answer, self._report = longest_answer, report
        self._remotes: dict[int, Remote] = {}
        self._numbers: dict[int, int] = {}
        self.raised: Exception | None = None

    def ask(self, operation: str, *operands: Any) -> Any:
        line = self._exchange(json.dumps(encode([operation, operands], self._refer)))
        try:
            how, result, more = decode(json.loads(line), self._find)
            if how == "returned":
                for argument, changed in zip(operands[1] if operation == "call" else (), more):  # noqa: B905
                    _update(argument, changed)
                return result
            self.raised = _exception(result, str(more), may_stop=operation == "next")
        except MemoryError:
            self._report.end("memory")
        except Exception:
            self._report.end("error", "its answer to the tests can't be read")
        raise self.raised

    def _exchange(self, request: str) -> bytes:
        with suppress(BrokenPipeError):
            print(request, file=self._requests, flush=True)
        line = self._answers.readline(self._longest_answer + 1)
        if len(line) > self._longest_answer:
            self._report.end("output", "it returned too large a value")
        if not line.endswith(b"\n"):
            self._report.end("exited")
        return line

    def _find(self, number: int) -> Remote:
        if number not in self._remotes:
            self._remotes[number] = Remote(self)
            self._numbers[id(self._remotes[number])] = number
        return self._remotes[number]

    def _refer(self, value: Any) -> int:
        if not isinstance(value, Remote):
            self._report.end("untestable", f"the tests pass a {type(value).__name__}, which can't leave their sandbox")
        return self._numbers[id(value)]


def _update(argument: Any, changed: Any) -> None:
    """Some functions are to work in place."""
    if isinstance(argument, list) and argument != changed:
        argument[:] = changed
    elif isinstance(argument, (dict, set)) and argument != changed:
        argument.clear()
        argument.update(changed)
    elif type(argument) in LINKS:
        vars(argument).update(vars(changed))


def _exception(name: str, text: str, may_stop: bool) -> Exception:
    """A StopIteration from a call would quietly end a loop over test cases."""
    kind = getattr(builtins, name)
    if not issubclass(kind, Exception) or (kind is StopIteration and not may_stop):
        kind = RuntimeError
    error: Exception = (UnicodeError if issubclass(kind, UnicodeError) else kind)(text)
    return error


def run(job: dict[str, Any], report: Report) -> None:
    answers, requests = job["pipes"]
    reply, wanted = ReplyConnection(answers, requests, job["limits"]["output"], report), job["names"]
    names: dict[str, Any] = {"__name__": "__main__"}
    try:
        for given in (job["imports"], job["starter"]):
            exec(compile(given, "prompt", "exec", dont_inherit=True), names)
        found = reply.ask("find", wanted)
        names.update({name: found[name] for name in wanted if name in found})
        if missing := [name for name in job["required"] if name not in found]:
            report.end("missing_name", f"it doesn't define {missing[0]}")
        exec(compile(job["source"], _FILE, "exec", dont_inherit=True), names)
    except BaseException as error:
        report.end(*_failure(error, error is reply.raised, job["source"]))
    report.end("passed")


def _failure(error: BaseException, is_the_replys: bool, source: str) -> tuple[str, str]:
    if isinstance(error, MemoryError):
        return "memory", ""
    if is_the_replys:
        return "error", described(error)
    if isinstance(error, ImportError):
        return "untestable", f"the tests raised {described(error)}"
    line, trace = "", error.__traceback__
    while trace:
        if trace.tb_frame.f_code.co_filename == _FILE:
            line = source.split("\n")[trace.tb_lineno - 1].strip()
        trace = trace.tb_next
    return "wrong_answer", line if isinstance(error, AssertionError) else f"{described(error)}, at {line}"
