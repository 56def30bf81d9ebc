"""Run the user's agent once: a function in this process, or a command in a process group of its own."""

import asyncio
import inspect
import json
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from tempfile import TemporaryFile
from typing import IO, Any

import psutil

from exp.config.components import import_object
from exp.config.schema import EnvConfig
from exp.data.rows import Record
from exp.environments.agents.children import Children
from exp.environments.protocol import EpisodeFailed
from exp.errors import UserError
from exp.user_code.calls import Timeout, call, copied
from exp.user_code.shared_loop import call_async
from exp.user_code.timeouts import in_background, interrupt_thread

_OFFERED = ("example", "base_url", "api_key", "model")
_MOST_FUNCTIONS, _MOST_COMMANDS = 256, 32  # at once, unless env.max_episodes says otherwise
_LONGEST_ANSWER, _LONGEST_ERROR = 2**20, 500  # bytes, from the end
# The pipe closes when the run does, even by SIGKILL, and the command's group then ends itself.
_WITH_LIFELINE = '(read _ <"/dev/fd/$1"; kill -KILL 0) >/dev/null 2>&1 & exec /bin/sh -c "$2"'


class Agent:
    """The agent calls a server on 127.0.0.1, with a key that lasts for one episode. It doesn't run in a sandbox.

    Each call is trained as a sequence of its own, so the agent may trim its context, retry or call in parallel. An
    episode's calls share its reward. If the agent raises, exits with an error or never calls the model, the episode
    fails, and the rewards get an empty answer. In a request:

    - `tools`, `tool_choice`, `parallel_tool_calls`, `stop`, `max_tokens` and `stream` are honoured. A tool call that
      can't be parsed comes back as text, and its arguments are not held to the schema.
    - `reasoning_effort` and `chat_template_kwargs` go to the chat template. Reasoning comes back as
      `reasoning_content`.
    - The run's own settings win over `temperature`, `top_p`, `top_k`, `min_p`, `seed` and the penalties. Any `model` is
      the policy. A system message replaces `dataset.system_prompt`.
    - `n` above 1, `logprobs`, `response_format`, `logit_bias`, images and unknown fields get status 400, and so does a
      prompt that leaves no room for a reply. The Responses API gets 404.

    Args:
        function: The import path of a function, which may be `async`. It gets `base_url`, and those of `example` (the
            row), `api_key` and `model` that it names. It returns its answer as text, or a number for `reward=env`, or
            both as a pair.
        command: Any program, in place of `function`. It gets `OPENAI_BASE_URL`, `OPENAI_API_KEY` and `OPENAI_MODEL`,
            and the row as JSON on its input. What it prints is its answer. Unlike a function's, its files are not
            copied for a SLURM job or checked on a resume.
    """

    def __init__(self, function: str | None = None, command: str | None = None) -> None:
        if bool(function) == bool(command):
            raise UserError("env=agent needs either env.function=module.fn or env.command='...', and not both.")
        self.command = command
        self._function: Any = function and import_object(function, "env.function")
        self._wanted = _wanted_by(self._function, f"env.function={function}") if function else _OFFERED
        self.withheld: str | None = None  # a variable that a command must not inherit, beside OpenAI's
        self._coroutines: dict[str, Any] = {}  # of the open episodes, by key

    @property
    def takes_key(self) -> bool:
        return "api_key" in self._wanted

    @property
    def is_plain(self) -> bool:
        return not (self.command or inspect.iscoroutinefunction(self._function))

    def episodes_at_once(self, config: EnvConfig) -> int:
        if self.is_plain:
            return min(config.threads, config.max_episodes or config.threads)
        return config.max_episodes or (_MOST_COMMANDS if self.command else _MOST_FUNCTIONS)

    async def run(self, example: Record, base_url: str, api_key: str, model: str, children: Children) -> Any:
        """What it returns or prints. Cancelling this stops it."""
        if self.command:
            kept = {n: v for n, v in os.environ.items() if "OPENAI_" not in n.upper() and n != self.withheld}
            own = {"BASE_URL": base_url, "API_BASE": base_url, "API_KEY": api_key, "MODEL": model}
            variables = children.marked(kept | {f"OPENAI_{name}": value for name, value in own.items()})
            return await _run_command(self.command, example, variables)
        offered = dict(zip(_OFFERED, (copied(example), base_url, api_key, model), strict=True))

        def work() -> Any:
            children.adopt()
            return self._function(**{name: offered[name] for name in self._wanted})

        return await (_in_a_thread(work) if self.is_plain else self._on_the_shared_loop(work, api_key))

    def is_held_up(self, api_key: str) -> bool:
        """Async episodes share a loop, so one that blocks it keeps the others from calling."""
        running = [key for key, coroutine in self._coroutines.copy().items() if getattr(coroutine, "cr_running", False)]
        return bool(running) and api_key not in running

    async def _on_the_shared_loop(self, work: Callable[[], Any], api_key: str) -> Any:
        try:
            return await call_async(
                "the agent", lambda: self._coroutines.setdefault(api_key, work()), Timeout("timeout.env")
            )
        finally:
            self._coroutines.pop(api_key, None)


def _wanted_by(function: Any, setting: str) -> tuple[str, ...]:
    if not callable(function):
        raise UserError(f"{setting} must name a function.")
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if unknown := [p.name for p in named if p.default is p.empty and p.name not in _OFFERED]:
        raise UserError(f"{setting} needs {unknown[0]}, but can be given only {', '.join(_OFFERED)}.")
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    wanted = _OFFERED if takes_all else tuple(p.name for p in named if p.name in _OFFERED)
    if "base_url" not in wanted:
        raise UserError(f"{setting} has no parameter base_url, so it can't reach the policy. Pass that to its client.")
    return wanted


async def _in_a_thread(work: Callable[[], Any]) -> Any:
    def outcome() -> tuple[Any, BaseException | None]:
        try:
            return call("the agent", work, Timeout("timeout.env")), None
        except BaseException as error:  # not every kind can pass through a future
            return None, error

    thread, future = in_background(outcome)
    try:
        result, error = await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if future.cancel():  # it has not ended
            interrupt_thread(thread)
        raise
    if error:
        raise error
    return result


async def _run_command(command: str, example: Record, variables: dict[str, str]) -> str:
    """Through files, since a child that it leaves behind would hold a pipe open."""
    with ExitStack() as stack:
        row, out, errors = (stack.enter_context(TemporaryFile()) for _ in range(3))
        row.write(json.dumps(example, default=str).encode() + b"\n")
        row.seek(0)
        for end in (lifeline := os.pipe()):
            stack.callback(os.close, end)
        process = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _WITH_LIFELINE, "sh", str(lifeline[0]), command),
            stdin=row,
            stdout=out,
            stderr=errors,
            env=variables,
            pass_fds=lifeline[:1],
            start_new_session=True,
        )
        try:
            await process.wait()
        finally:
            _kill_all_of(process)
            await process.wait()
        if process.returncode:
            raise EpisodeFailed(f"the command ended with status {process.returncode}: {_tail(errors, _LONGEST_ERROR)}")
        return _tail(out, _LONGEST_ANSWER)


def _kill_all_of(process: asyncio.subprocess.Process) -> None:
    """Its group, and its descendants that have left the group."""
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True) if process.returncode is None else ():
            with suppress(psutil.Error):
                child.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _tail(file: IO[bytes], size: int) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - size))
    return file.read().decode(errors="replace").strip()
