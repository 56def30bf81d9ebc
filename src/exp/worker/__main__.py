"""`python -m exp.worker RUN`: what torchrun starts, once for each rank."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from exp.errors import Exit
from exp.runs.folder import RunFolder
from exp.runs.outcome import INTERRUPTED, claim_failure
from exp.worker.rank import run_rank


def _follow_parent_in_death(folder: RunFolder, parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    claim_failure(folder, INTERRUPTED)
    os._exit(Exit.INTERRUPTED)


def main() -> None:
    folder = RunFolder(Path(sys.argv[1]))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a Python handler would wait for a collective that never ends
    threading.Thread(target=_follow_parent_in_death, args=(folder, os.getppid()), daemon=True).start()
    outcome, _ = run_rank(folder)
    if outcome.exit != Exit.DONE:
        os._exit(outcome.exit)  # an orderly exit can block on the ranks that are still waiting for this one


if __name__ == "__main__":
    main()
