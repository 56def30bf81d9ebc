"""`make bench`: speed and memory, against stock TRL."""

import argparse
import tempfile
from pathlib import Path

from transformers import logging

from benchmarks import grpo, ppo
from benchmarks.measure import Trial
from benchmarks.random_qwen import save_random_qwen
from benchmarks.workloads import WORKLOADS

_PARTS = {**dict.fromkeys(WORKLOADS, grpo.compare), "scaling": grpo.scaling, "ppo": ppo.compare}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or random-qwen")
    parser.add_argument("--steps", type=int, help="of several, the first warms up and is not counted")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    options = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for part in options.only:
        with tempfile.TemporaryDirectory() as folder:
            workload, model = part if part in WORKLOADS else "chat", options.model
            if model == "random-qwen":
                model = save_random_qwen(Path(folder) / "model", mean_reply_length=24 if workload == "chat" else None)
            # On a CPU a step of TRL takes minutes, so only the headline figure gets several.
            steps = options.steps or (3 if options.device == "cuda" or part == "chat" else 1)
            _PARTS[part](Trial("run_exp", workload, model, options.device, folder, steps))


if __name__ == "__main__":
    main()
