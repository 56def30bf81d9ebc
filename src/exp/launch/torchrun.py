"""Start a run's ranks under torchrun, and find out how they ended.

torchrun's agent runs in this process: one in between would leave its workers behind when it is signalled.
"""

import functools
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch.distributed
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from exp.config.schema import HardwareConfig
from exp.errors import Exit
from exp.runs.folder import RunFolder
from exp.runs.outcome import INTERRUPTED, Outcome, ended_early, first_failure, proven_done
from exp.runs.scrubbing import scrub_ranks
from exp.runs.stop import TIME_LIMIT_WARNING, Stop

_ASKED_TO_STOP = (signal.SIGTERM, signal.SIGINT, TIME_LIMIT_WARNING)
_LIKELY_CAUSES: dict[int, str] = {
    signal.SIGKILL: " That often means that memory ran out.",
    signal.SIGABRT: " On GPUs that often means that it waited longer than trainer.ddp_timeout for another rank.",
}
_FOLDER_KEY = f"exp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/folder"


@dataclass(frozen=True)
class Rendezvous:
    """Where the nodes of a run find each other, and which of them this is."""

    nodes: int
    node: int
    address: str
    port: int
    timeout: int = 900  # seconds for all nodes to arrive


def run_ranks(folder: RunFolder, processes: int, rendezvous: Rendezvous | None = None) -> Outcome:
    if rendezvous is None:
        store = _store_on_loopback()
        return run_ranks(folder, processes, Rendezvous(1, 0, store.host, store.port))
    config = LaunchConfig(
        **_rendezvous_options(rendezvous),
        nproc_per_node=processes,
        max_restarts=0,
        signals_to_handle="SIGQUIT",  # on which the agent ends the ranks at once. For the others, they save first.
        **_prompt_shutdown(),
        logs_specs=DefaultLogsSpecs(str(folder.logs / "torchrun")),
    )
    flags = ["-P"] if sys.flags.safe_path else []
    worker = [*flags, "-m", "exp.worker", str(folder.path), str(os.getpid())]
    stop = Stop(_pass_stop_on)
    stop.defer()
    try:
        with _agent_contained(), stop.listening():
            elastic_launch(config, sys.executable)(*worker)
    except (SignalException, KeyboardInterrupt):
        outcome = INTERRUPTED
    except ChildFailedError as error:
        outcome = _why(folder, {rank: failure.exitcode for rank, failure in error.failures.items()})
    else:
        first = rendezvous.node * processes
        outcome = proven_done(folder, range(first, first + processes))
    if outcome.exit != Exit.DONE:
        scrub_ranks(folder)
    return replace(outcome, signal=stop.received)


def _store_on_loopback() -> torch.distributed.TCPStore:
    """The agent shares it. One of its own would listen on every interface, whatever address it was given."""
    listener = socket.create_server(("127.0.0.1", 0))
    address, port = listener.getsockname()
    return torch.distributed.TCPStore(
        address, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _rendezvous_options(rendezvous: Rendezvous) -> dict[str, Any]:
    return {
        **dict.fromkeys(("min_nodes", "max_nodes"), rendezvous.nodes),
        "run_id": str(rendezvous.port),
        "rdzv_backend": "static",
        "rdzv_endpoint": f"{rendezvous.address}:{rendezvous.port}",
        "rdzv_configs": {"rank": rendezvous.node, "timeout": rendezvous.timeout},
    }


def _prompt_shutdown() -> dict[str, Any]:
    """torch 2.11 has no such setting, and gives a rank that ignores its signal 30 seconds before killing it."""
    return {"shutdown_timeout": 3} if hasattr(LaunchConfig, "shutdown_timeout") else {}


def _pass_stop_on() -> None:
    told = 0
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "exp.worker" in child.cmdline():
                child.terminate()
                told += 1
    if not told:
        raise KeyboardInterrupt


def _why(folder: RunFolder, exit_codes: dict[int, int]) -> Outcome:
    """A rank that was killed could record nothing, and what the others recorded is only its echo."""
    recorded = first_failure(folder)
    if recorded and (recorded.stalled or recorded.exit != Exit.FAILED):
        return recorded
    for rank, code in sorted(exit_codes.items()):
        if code < 0 and -code not in _ASKED_TO_STOP:
            role = ", a sampler," if _is_sampler(folder, rank) else ""
            death = f"Rank {rank}{role} was killed by {signal.Signals(-code).name}.{_LIKELY_CAUSES.get(-code, '')}"
            if recorded and recorded != ended_early(rank):
                death += f"\nAnother rank then reported: {recorded.message}"
            return Outcome(Exit.FAILED, death)
    if all(-code in _ASKED_TO_STOP for code in exit_codes.values()):
        return recorded or INTERRUPTED
    return recorded or Outcome(Exit.FAILED, f"The ranks ended with statuses {exit_codes}. See {folder}/logs/")


def _is_sampler(folder: RunFolder, rank: int) -> bool:
    return rank >= HardwareConfig(**folder.read_config_values()["hardware"]).world_size


@contextmanager
def _agent_contained() -> Iterator[None]:
    """The agent takes over a signal's handler for good, and logs what we report ourselves."""
    handler = signal.getsignal(signal.SIGQUIT)
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        if signal.getsignal(signal.SIGQUIT) != handler:  # it takes none outside the main thread, where we can't either
            signal.signal(signal.SIGQUIT, handler)


@functools.cache
def _store() -> torch.distributed.Store:
    store: torch.distributed.Store = next(torch.distributed.rendezvous("env://"))[0]
    return store


def announce_folder(folder: RunFolder | None) -> None:
    """Under the user's own torchrun, rank 0 makes the run and tells the other ranks where it is.

    None says that there is nothing to run. Only the first announcement counts.
    """
    _store().compare_set(_FOLDER_KEY, "", str(folder.path) if folder else "-")


def await_folder() -> RunFolder | None:
    announced = os.fsdecode(_store().get(_FOLDER_KEY))
    return None if announced == "-" else RunFolder(Path(announced))
