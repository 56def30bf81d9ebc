"""Call a verifier in another process, where it can hang or crash without taking the run along."""

import functools
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from exp.progress import made_progress


class VerifierError(Exception):
    """The call raised, crashed, or ran out of time."""


class Verifier:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def call(self, name: str, seconds: float, **arguments: Any) -> Any:
        """`name` is one of `server.CALLS`."""
        with self._lock:
            process, line = self._process or self._start(), ""
            assert process.stdin and process.stdout
            self._process = None  # until it has answered: after an interruption, its answer would be read as the next
            with suppress(BrokenPipeError):
                print(json.dumps([name, seconds, arguments]), file=process.stdin, flush=True)
                line = process.stdout.readline()
            made_progress()  # each call has a limit of its own
            if not line:
                with suppress(BrokenPipeError):
                    process.communicate()
                raise VerifierError(f"it crashed, or took over {seconds:g} s")
            self._process = process
        answer = json.loads(line)
        if "error" in answer:
            raise VerifierError(answer["error"])
        return answer["result"]

    def _start(self) -> "subprocess.Popen[str]":
        # Some tasks of reasoning-gym walk through sets, and would make other questions in each process.
        environment = {**os.environ, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1", "MPLBACKEND": "agg"}
        command = [sys.executable, "-P", "-m", "exp.verifiers.server"]
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
        )


@functools.cache
def verifier() -> Verifier:
    """This process's own."""
    return Verifier()
