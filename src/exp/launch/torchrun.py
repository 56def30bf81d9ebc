"""Start a run's ranks under torchrun, and find out how they ended.

torchrun's agent runs in this process: one in between would leave its workers behind when it is signalled.
"""

import logging
import signal
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from exp.errors import Exit
from exp.runs.folder import RunFolder
from exp.runs.outcome import DONE, INTERRUPTED, Outcome, first_failure

_TAKEN_OVER = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def run_ranks(folder: RunFolder, processes: int) -> Outcome:
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",  # any free port
        local_addr="127.0.0.1",
        max_restarts=0,
        signals_to_handle=",".join(s.name for s in _TAKEN_OVER if signal.getsignal(s) != signal.SIG_IGN),
        logs_specs=DefaultLogsSpecs(str(folder.logs / "torchrun")),
    )
    try:
        with _agent_contained():
            elastic_launch(config, sys.executable)("-m", "exp.worker", str(folder.path))
    except (SignalException, KeyboardInterrupt):
        return INTERRUPTED
    except ChildFailedError as error:
        return _why(folder, {rank: failure.exitcode for rank, failure in error.failures.items()})
    return DONE


def _why(folder: RunFolder, exit_codes: dict[int, int]) -> Outcome:
    """A rank that was killed could record nothing, and what the others recorded is only its echo."""
    recorded = first_failure(folder)
    for rank, code in sorted(exit_codes.items()):
        if code < 0 and -code != signal.SIGTERM and not (recorded and recorded.exit == Exit.BAD_INPUT):
            hint = " That often means that memory ran out." if -code == signal.SIGKILL else ""
            death = f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}"
            return Outcome(
                Exit.FAILED, f"{death}\nAnother rank then reported: {recorded.message}" if recorded else death
            )
    if all(code == -signal.SIGTERM for code in exit_codes.values()):
        return recorded or INTERRUPTED
    return recorded or Outcome(Exit.FAILED, f"The ranks ended with statuses {exit_codes}. See {folder}/logs/")


@contextmanager
def _agent_contained() -> Iterator[None]:
    """The agent takes over our signal handlers for good, and logs what we report ourselves."""
    handlers = {number: signal.getsignal(number) for number in _TAKEN_OVER}
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        for number, handler in handlers.items():
            signal.signal(number, handler)
