"""Settings that libraries read when they are imported."""

import os

from exp.config.schema import HardwareConfig


def prepare_environment(hardware: HardwareConfig) -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if hardware.device == "cpu":
        os.environ["DS_ACCELERATOR"] = "cpu"
    else:
        os.environ.pop("DS_ACCELERATOR", None)  # an earlier job of the sweep may have set it
