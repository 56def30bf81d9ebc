"""The reward: it pairs each reply's code with its row's tests, and runs those in parallel sandboxes."""

import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from exp.config.components import build, import_object
from exp.config.schema import RewardConfig
from exp.data.records import Text, as_plain, final_reply
from exp.data.rows import BadRow, Record
from exp.errors import UserCodeError, UserError
from exp.rewards.code.replies import extract_code, reply_without_thoughts
from exp.rewards.code.rows import imported_by, tests_of
from exp.rewards.protocol import RewardFunction, last_question, rows_of
from exp.rewards.sandbox.bubblewrap import Python, Sandbox, SandboxError, SandboxLimits
from exp.rewards.sandbox.verdicts import Tests, Verdict, verdict_on

FAILURES = tuple("no_code syntax_error missing_name wrong_answer error exited timeout memory output".split())
_MB = 2**20
_TRIVIAL = ("def one(): return 1",), Tests("assert one() == 1", ("one",), ("one",))
_INSTALL = "Install bubblewrap and libseccomp, with apt, dnf or conda."
_PERMIT = (
    "bubblewrap needs user namespaces, which a container or the system may forbid, and a Python whose libraries are "
    "in the usual places. See 'Getting a sandbox' in docs/install.md."
)
_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")

Attempt = tuple[tuple[str, ...], Tests]


class Code(RewardFunction):
    """The code runs with no network, none of your files, and one process with one thread. It can't write a file.

    The tests run in a second sandbox and call the reply's functions through a pipe, so exiting early or patching the
    tests earns nothing. The sandbox shares your kernel, and is no stronger than that kernel's namespaces.

    - The code is taken from the reply's Python blocks, in order, so a corrected function replaces its draft. Reasoning,
      and the reply's own examples and tests, are left out.
    - Tests may define `check(candidate)`, as in HumanEval, or be asserts, as in MBPP. They may be inputs and outputs,
      as in APPS, CodeContests and LiveCodeBench, for a program or for the function in `fn_name`. `unittest` is not
      supported.
    - Printed output must have the expected words in the same order, however they are spaced. A decimal may be off by
      the error that the problem states, or else by 1e-5, or 1e-9 of its value. A problem with several right outputs
      accepts only the one in its tests, so filter those out of your data.
    - Where the tests are inputs and outputs or use a class `Solution`, names such as `List`, `Counter`, `math` and
      `ListNode` need no import.

    Args:
        column: The column that holds the tests. `null` takes the first of `test`, `test_list`, `tests`, `test_cases`
            and `input_output` that the row fills, or else LiveCodeBench's or CodeContests' columns, or `inputs` and
            `outputs`.
        timeout: Seconds of CPU time for a reply, or for each case of inputs and outputs. Code that sleeps is stopped
            after four times that, plus 2 seconds.
        memory_mb: The address space of each process. Each worker runs two.
        output_mb: The most that a reply may print to one stream, or return from one call.
        workers: Replies that each rank tests at once. `null` takes the rank's share of the cores.
        python: An interpreter, of Python 3.9 or later, whose packages the code may import. With `null` there is only
            the standard library. Try `/usr/bin/python3` if a cluster's Python can't find its libraries in the sandbox.
    """

    range = (0, 1)

    def __init__(
        self,
        column: str | None = None,
        timeout: Annotated[float, Field(ge=0.1, le=3600)] = 5,
        memory_mb: Annotated[int, Field(ge=64, le=2**20)] = 1024,
        output_mb: Annotated[float, Field(ge=0.01, le=1024)] = 16,
        workers: PositiveInt | None = None,
        python: str | None = None,
        *,
        setting: str = "reward.code",
    ) -> None:
        self._column, self._python, self.concurrency = column, python, workers or _cores_of_this_rank()
        self._pool = ThreadPoolExecutor(self.concurrency)  # for all calls, which may overlap
        self._limits = SandboxLimits(timeout, memory_mb * _MB, int(output_mb * _MB))
        self._setting, self._name = setting, setting.removeprefix("reward.")
        self.columns, self.column_setting = (column,) if column else (), f"{setting}.column"
        self.shares = [f"{self._name}/{metric}" for metric in ("exact", "failed/*", "untestable")]
        self.description = f"runs the row's tests in bubblewrap, with {timeout:g} s of CPU and {memory_mb} MB"

    def __call__(
        self,
        prompts: list[Text],
        completions: list[Text],
        rendered_prompts: list[str],
        log_extra: Callable[[str, list[Any]], None],
        **columns: Any,
    ) -> list[float | None]:
        rows = rows_of({**columns, "prompt": list(prompts)}, len(prompts))
        attempts = list(map(self._attempt, rows, completions, rendered_prompts))
        ran = self._run_all(attempt for attempt in attempts if not isinstance(attempt, Verdict))
        verdicts = [attempt if isinstance(attempt, Verdict) else ran[attempt] for attempt in attempts]
        scores = [None if verdict.outcome == "untestable" else float(verdict.passed) for verdict in verdicts]
        log_extra(f"{self._name}/exact", scores)
        for failure in FAILURES:
            log_extra(f"{self._name}/failed/{failure}", [verdict.outcome == failure for verdict in verdicts])
        log_extra(f"{self._name}/untestable", [score is None for score in scores])
        log_extra(f"{self._name}/verdict", [": ".join(filter(None, [v.outcome, v.detail])) for v in verdicts])
        return scores

    def check_machine(self) -> None:
        _ = self._sandbox

    def check_row(self, record: Record) -> None:
        modules = imported_by(self._tests(record))
        if runners := sorted(modules & {"unittest", "solution"}):
            problem = f"has tests that import {runners[0]}. Write plain asserts, which use the reply's names directly"
            raise self._refusal(record, problem)
        if not self._python and (packages := sorted(modules - sys.stdlib_module_names)):
            question = last_question(record["prompt"])
            raise UserError(
                f"{self._setting}: the tests of the row {question!r:.60} import {packages[0]}, and the "
                f"sandbox has only the standard library. Set {self._setting}.python to an interpreter that has it."
            )

    def _tests(self, record: Record) -> Tests:
        try:
            return tests_of(record, last_question(record["prompt"]), self._column)
        except BadRow as error:
            raise self._refusal(record, str(error)) from None

    def _refusal(self, record: Record, problem: str) -> UserError:
        row = last_question(record["prompt"]).strip()
        return UserError(f"{self._setting}: the row {row!r:.80} {problem}, or set {self.column_setting}.")

    def _attempt(self, row: Record, completion: Text, rendered_prompt: str) -> Attempt | Verdict:
        tests = self._tests(row)
        code = extract_code(
            reply_without_thoughts(final_reply(completion), rendered_prompt), tests, as_plain(row["prompt"])
        )
        return code if isinstance(code, Verdict) else (code, tests)

    def _run_all(self, attempts: Iterable[Attempt]) -> dict[Attempt, Verdict]:
        self.check_machine()
        distinct = list(dict.fromkeys(attempts))
        try:
            return dict(zip(distinct, self._pool.map(self._run, distinct), strict=True))
        except SandboxError as error:
            raise UserCodeError(f"{self._setting}: the sandbox failed twice on one reply: {error}") from error

    def _run(self, attempt: Attempt) -> Verdict:
        try:
            return verdict_on(self._sandbox, *attempt)
        except SandboxError:  # a scheduler's warning to the whole job ends bubblewrap too
            return verdict_on(self._sandbox, *attempt)

    @cached_property
    def _sandbox(self) -> Sandbox:
        refusal = f"{self._setting} runs no code without a sandbox"
        if not shutil.which("bwrap"):
            raise UserError(f"{refusal}, and there is no bwrap on PATH. {_INSTALL}{_apparmor_advice()}")
        sandbox = Sandbox(self._interpreter(), self._limits)
        try:
            verdict = verdict_on(sandbox, *_TRIVIAL)
        except SandboxError as error:
            advice = _INSTALL if "libseccomp" in str(error) else _apparmor_advice().strip() or _PERMIT
            raise UserError(f"{refusal}, and it doesn't start here: {error}\n{advice}") from None
        if not verdict.passed:
            raise UserError(
                f"{self._setting}: even a trivial function fails in the sandbox ({verdict.outcome} {verdict.detail}). "
                f"Raise {self._setting}.timeout or {self._setting}.memory_mb."
            )
        return sandbox

    def _interpreter(self) -> Python:
        try:
            return Python.at(self._python) if self._python else Python.standard()
        except (OSError, SandboxError) as error:
            raise UserError(f"{self._setting}.python: {error}. Name an interpreter, such as env/bin/python.") from None


def check_sandbox(configs: Mapping[str, RewardConfig]) -> None:
    """If any of these rewards needs one."""
    for name, config in configs.items():
        if import_object(config.target, f"reward.{name}._target_") is Code:
            build(config, f"reward.{name}").check_machine()


def _apparmor_advice() -> str:
    """For Ubuntu 24.04 and later, where no way of installing bubblewrap is enough."""
    if not (os.access(_APPARMOR, os.R_OK) and _APPARMOR.read_text().strip() == "1"):
        return ""
    program = os.path.realpath(shutil.which("bwrap") or "/usr/bin/bwrap")  # a profile is matched past any link
    profile = f'abi <abi/4.0>, profile exp-bwrap "{program}" flags=(unconfined) {{ userns, }}'
    return (
        "\nAppArmor restricts user namespaces here, for conda's bubblewrap too. An administrator can allow them:\n"
        f"  echo {shlex.quote(profile)} | sudo tee /etc/apparmor.d/exp-bwrap\n"
        "  sudo apparmor_parser -r /etc/apparmor.d/exp-bwrap\n"
        "In a container, that is up to the host. See 'Getting a sandbox' in docs/install.md."
    )


def _cores_of_this_rank() -> int:
    return max(1, len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
