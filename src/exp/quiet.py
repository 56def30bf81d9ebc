"""What the libraries must be told before they are imported."""

import logging
import os


def quieten_libraries() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # the hub's client reads it once, on import
    # On some CPUs it warns, in every run, of a missing 4-bit kernel that `models/policy.py` turns off.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
