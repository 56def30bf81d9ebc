"""`make bench`: speed and memory, against stock TRL."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from transformers import logging

from benchmarks import data, earlier, grpo, offline, ppo
from benchmarks.measure import Trial
from benchmarks.random_models import SHAPES, save_random_model

_PARTS: dict[str, tuple[Callable[[Trial], None], str]] = {  # what to run, on which workload
    **{name: (grpo.compare, name) for name in ("chat", "retrieval", "long")},
    **dict.fromkeys(("windowed", "hybrid"), (partial(grpo.compare, with_ckpt=False), "chat")),
    "scaling": (grpo.scaling, "chat"),
    "ppo": (ppo.compare, "mixed"),
    "ppo-even": (ppo.compare, "chat"),
    **{name: (offline.compare, name) for name in ("sft", "dpo")},
    "data": (data.scaling, "chat"),
}
_OWN_MODELS = {"windowed": "random-gemma", "hybrid": "random-lfm"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"or {', '.join(SHAPES)}")
    parser.add_argument("--steps", type=int, help="of several, the first warms up and is not counted")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--against", metavar="COMMIT", help="compare with exp at this commit, in place of TRL")
    options = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for part in options.only:
        with tempfile.TemporaryDirectory() as folder:
            (run, workload), model = _PARTS[part], _OWN_MODELS.get(part, options.model)
            print(f"\n{part}, on {model}", flush=True)
            if model in SHAPES:
                mean_reply_length = 24 if workload in ("chat", "mixed") else None
                model = save_random_model(model, Path(folder) / "model", mean_reply_length)
            # On a CPU a step of TRL takes minutes, so only the headline figure gets several.
            steps = options.steps or {"chat": 2, "sft": 9, "dpo": 5}.get(part, 3 if options.device == "cuda" else 1)
            trial = Trial("run_exp", workload, model, options.device, folder, steps, 1 if part in _OWN_MODELS else 2)
            if not options.against:
                run(trial)
            elif run in (grpo.compare, ppo.compare):
                earlier.compare(ppo.our_side(trial) if run is ppo.compare else trial, options.against)


if __name__ == "__main__":
    main()
