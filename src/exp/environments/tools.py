"""`env=tools`: the model may call Python functions, written as for TRL: with type hints and a docstring."""

import asyncio
import json
import logging
import re
from collections.abc import Awaitable, Callable, Collection
from functools import cache, partial, wraps
from inspect import iscoroutinefunction, signature
from itertools import groupby
from typing import Annotated, Any

from pydantic import ConfigDict, Field, ValidationError, validate_call
from transformers.utils import get_json_schema

from exp.config.components import import_object
from exp.config.parts import data_key
from exp.config.redaction import redact_known
from exp.data.chat.encoding import PromptEncoder
from exp.data.chat.tool_calls import tools_in
from exp.data.records import Message
from exp.data.rows import BadRow, Record
from exp.data.thoughts import without_thoughts
from exp.environments.protocol import Step
from exp.errors import UserError, first_line
from exp.progress import made_progress
from exp.user_code import calls
from exp.user_code.shared_loop import call_async
from exp.user_code.timeouts import TimedOut

Runner = Callable[[Callable[[], Any]], Awaitable[Any]]  # runs some of a reply's calls

_MOST_AT_ONCE = 16  # of one reply's calls


class Tools:
    """The episode ends with the first reply that calls no tool. It earns nothing here: the run's rewards judge it.

    A call's result or error goes back to the model. Arguments are checked against the type hints and converted, so
    `"20"` reaches an `int` as 20. The chat template must list tools and write calls as JSON, as those of Qwen 2.5, Qwen
    3 and Llama 3 do.

    Args:
        functions: Import paths, such as `[my_module.add]`. Each function needs type hints, and a docstring with an
            `Args:` section. Calls of `async` functions in one reply overlap, and others keep their order.
    """

    timeout: float | None = None  # seconds for one call, which the run sets
    checks_arguments = True

    def __init__(self, functions: Annotated[list[str], Field(min_length=1)]) -> None:
        self._functions = {f.__name__: f for f in (import_object(path, "env.functions") for path in functions)}
        self._calls = self._failures = self._timeouts = 0

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return list(self._functions.values())

    def schemas(self) -> list[dict[str, Any]]:
        """For the chat template."""
        return [_schema_of(function, "env.functions") for function in self._functions.values()]

    def check_template(self, encoder: PromptEncoder) -> None:
        """That it shows the tools and their results, and writes calls in a form that `calls_in` reads."""
        call = {"name": next(iter(self._functions)), "arguments": {"city": "Oslo"}}
        asked: Message = {"role": "user", "content": "a day"}
        calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
        try:
            opening = encoder.render([asked]) if encoder.chat else ""
            whole = opening and encoder.render([asked, calling, _result(call["name"], "sunny")])
        except BadRow:
            opening = whole = ""
        written = whole.rpartition("a day")[2].partition("sunny")[0]
        is_read = call in calls_in(written) or call in calls_in(written[written.find("{") : written.rfind("}") + 1])
        if not (call["name"] in opening and "sunny" in whole and is_read):
            raise UserError(
                "env=tools needs a chat template that lists tools and writes a call as JSON, as those of Qwen 2.5, "
                f"Qwen 3 and Llama 3 do. Choose such a model, or give {data_key()}.template=FILE."
            )

    def reset(self, example: Record) -> None:
        return None

    def step(self, text: str) -> Step:
        return self._step_with(self._run_each(calls_in(text, self._functions)))

    @property
    def overlaps(self) -> bool:
        """Whether `step_at_once` is to be used, which it isn't if a subclass has a `step` of its own."""
        return type(self).step is Tools.step and any(map(iscoroutinefunction, self._functions.values()))

    async def step_at_once(self, text: str, run_plain: Runner, run_async: Runner) -> Step:
        """Calls of async tools that follow each other overlap. Plain ones keep their places."""
        results: list[Message] = []
        for is_plain, requests in groupby(calls_in(text, self._functions), self._is_plain):
            runner, run = (run_plain, self._run_each) if is_plain else (run_async, self._run_together)
            results += await runner(partial(run, list(requests)))
        return self._step_with(results)

    def _is_plain(self, request: dict[str, Any]) -> bool:
        function = self._functions.get(str(request.get("name")))
        return function is not None and not iscoroutinefunction(function)

    def _step_with(self, results: list[Message]) -> Step:
        self._calls += len(results)
        counts = {"tool_calls": self._calls, "tool_failures": self._failures}
        return Step(results, None, not results, counts | ({"tool_timeouts": self._timeouts} if self.timeout else {}))

    def _run_each(self, requests: list[dict[str, Any]]) -> list[Message]:
        def run(request: dict[str, Any]) -> Message:
            name = str(request.get("name"))
            try:
                return _result(name, calls.call(name, self._bound(name, request), self._limit))
            except Exception as error:
                return self._mistake(name, error)
            finally:
                made_progress()

        return list(map(run, requests))

    async def _run_together(self, requests: list[dict[str, Any]]) -> list[Message]:
        slots = asyncio.Semaphore(_MOST_AT_ONCE)

        async def run(request: dict[str, Any]) -> Message:
            name = str(request.get("name"))
            try:
                async with slots:
                    return _result(name, await call_async(name, self._bound(name, request), self._limit))
            except Exception as error:
                return self._mistake(name, error)
            finally:
                made_progress()

        return await asyncio.gather(*map(run, requests))

    @property
    def _limit(self) -> calls.Timeout:
        return calls.Timeout("timeout.tool", self.timeout)

    def _mistake(self, name: str, error: Exception) -> Message:
        """It goes back to the model, which may mend it."""
        self._failures += 1
        if not isinstance(error, TimedOut):
            return _result(name, {"error": redact_known(str(error))})
        logging.getLogger(__name__).warning("%s", error)
        self._timeouts += 1
        return _result(name, {"error": f"timed out after {self.timeout:g} seconds"})

    def _bound(self, name: str, request: dict[str, Any]) -> Callable[[], Any]:
        if name not in self._functions:
            raise LookupError(f"expected JSON with arguments, and the name of one of: {', '.join(self._functions)}")
        function, arguments = self._functions[name], request["arguments"]
        if not isinstance(arguments, dict):
            raise TypeError("the arguments must be a JSON object")
        try:
            return _binder(function)(**arguments) if self.checks_arguments else partial(function, **arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc'])):.60}: {fault['msg']}" for fault in error.errors()[:3])
            raise TypeError("; ".join(faults)) from None


def declared_tools(environment: Any) -> list[dict[str, Any]]:
    """Its `tools`, as functions or in OpenAI's form. Only a `step` that takes `tool_calls` makes them the model's."""
    if "tool_calls" not in list(signature(environment.step).parameters)[1:]:
        return []
    tools = getattr(environment, "tools", None)
    if not (tools and isinstance(tools, list | tuple) and all(callable(t) or isinstance(t, dict) for t in tools)):
        raise UserError("env: step takes tool_calls, so the environment needs `tools`: a list of functions or schemas.")
    try:
        return tools_in([_schema_of(tool, "env: tools") if callable(tool) else tool for tool in tools], "tools")
    except BadRow:
        raise UserError("env: each of its `tools` must be a function, or a JSON schema with a name.") from None


def _schema_of(function: Callable[..., Any], where: str) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except Exception as error:  # it has a class of its own for each kind of omission
        raise UserError(f"{where}: {first_line(error)} Give type hints and an `Args:` docstring.") from None


@cache
def _binder(function: Callable[..., Any]) -> Callable[..., Callable[[], Any]]:
    """Checks and converts arguments by the function's signature, and gives the call without making it."""

    @wraps(function)
    def bind(*arguments: Any, **named: Any) -> Callable[[], Any]:
        return partial(function, *arguments, **named)

    return validate_call(config=ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True))(bind)


def calls_in(text: str, names: Collection[str] = ()) -> list[dict[str, Any]]:
    """JSON between <tool_call> tags, or a reply that is nothing but such JSON. An unreadable call is empty."""
    text = without_thoughts(text).removeprefix("<|python_tag|>")  # with which Llama 3 may begin a call
    tagged = [_call(body, names) for body in re.findall(r"<tool_call>(.*?)(?:</tool_call>|$)", text, re.DOTALL)]
    return tagged or list(filter(None, [_call(text, names)]))


def _call(text: str, names: Collection[str]) -> dict[str, Any]:
    """A name alone is a call if it is a tool's. Any other may be the answer."""
    call = _parsed(text)
    try:
        is_bare = len(call) == 1 and call["name"] in names
        arguments = None if is_bare else call["arguments" if "arguments" in call else "parameters"]
        arguments = _parsed(arguments) if isinstance(arguments, str) else arguments  # as OpenAI's models write them
        return {"name": call["name"], "arguments": {} if arguments in (None, "") else arguments}
    except (LookupError, TypeError):
        return {}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _result(name: Any, value: Any) -> Message:
    return {"role": "tool", "name": name, "content": str(value)}
