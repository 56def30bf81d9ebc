"""`make bench`: speed and memory, against an earlier commit and stock TRL."""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from transformers import logging

from benchmarks import data, offline, ppo, zero
from benchmarks.measure import Trial
from benchmarks.random_models import SHAPES, save_random_model
from benchmarks.rivals import TrlSettings, fastest_trl, source_at
from benchmarks.table import HEADER, OURS, TABLE_HEADER, TURNS, in_turns, scaling
from benchmarks.workloads import WORKLOADS

_USUAL = ["chat", "long", "system", "episodes", "ppo", "sft", "dpo"]
_COMPARED = [*_USUAL, "retrieval", "windowed", "hybrid", "ppo-even"]
# These have no rival.
_ALONE: dict[str, Callable[[Trial], None]] = {"scaling": scaling, "data": data.scaling, "zero": zero.compare}
_WORKLOADS = {"ppo": "mixed", **dict.fromkeys(("windowed", "hybrid", "ppo-even", *_ALONE), "chat")}
_OWN_MODELS = {"windowed": "random-gemma", "hybrid": "random-lfm"}


def main() -> None:
    options, rows = _options(), []
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    for part in options.only:
        with tempfile.TemporaryDirectory() as folder:
            ours = _our_trial(part, options, Path(folder))
            if part in _ALONE:
                _ALONE[part](ours)
                continue
            print(HEADER)
            rows += (new := in_turns(part, _trials(part, ours, options)))
            print(*new, sep="\n", flush=True)
    if rows:
        device = torch.cuda.get_device_name() if options.device == "cuda" else torch.cpu.get_capabilities()["cpu_name"]
        print(f"\n{device}, {torch.get_num_threads()} threads: medians and ranges\n{TABLE_HEADER}", *rows, sep="\n")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"or {', '.join(SHAPES)}")
    parser.add_argument("--steps", type=int, help="of several, the first warms up and is not counted")
    parser.add_argument("--only", nargs="+", choices=[*_COMPARED, *_ALONE], default=_USUAL)
    parser.add_argument("--against", metavar="COMMIT", default="183d3fb", help="the earlier exp, or none")
    parser.add_argument("--turns", type=int, default=TURNS)
    parser.add_argument("--trl-turns", type=int, help="if fewer than --turns; 0 leaves TRL out")
    parser.add_argument("--trl", nargs=2, metavar=("DTYPE", "TOKENS"), help="its micro-batch, in place of a search")
    parser.add_argument("--trl-ppo", action="store_true", help="installs the last TRL that had a PPOTrainer")
    return parser.parse_args()


def _our_trial(part: str, options: argparse.Namespace, folder: Path) -> Trial:
    workload, model = _WORKLOADS.get(part, part), _OWN_MODELS.get(part, options.model)
    print(f"\n{part}, on {model}", flush=True)
    if model in SHAPES:
        model = save_random_model(model, folder / "model", None if workload in ("long", "retrieval") else 24)
    # On a CPU the rivals' steps are long, so few workloads get several.
    steps = options.steps or {"chat": 2, "system": 2, "sft": 5, "dpo": 3}.get(
        part, 3 if options.device == "cuda" else 1
    )
    trial = Trial("run_exp", workload, model, options.device, str(folder), steps)
    if part in offline.ROW_TOKENS:
        return replace(trial, runner="offline", prompts=offline.BATCH)
    if part.startswith("ppo"):
        return ppo.our_side(trial)
    return replace(trial, prompts=1 if part in _OWN_MODELS else WORKLOADS[workload].prompts)


def _trials(part: str, ours: Trial, options: argparse.Namespace) -> dict[str, tuple[Trial, int]]:
    """With the turns of each. The first one draws the replies that all then work on."""
    trials = {}
    if options.against != "none":
        trials[options.against] = replace(ours, source=source_at(options.against, Path(ours.folder))), options.turns
    trials[OURS] = ours, options.turns
    if options.trl_turns != 0 and (options.trl_ppo or not part.startswith("ppo")):
        if not options.trl:
            found = fastest_trl(ours)
            options.trl = found.dtype, found.tokens
        theirs = _trl_trial(ours, TrlSettings(options.trl[0], int(options.trl[1])))
        trials["TRL, {dtype}, batch {micro_batch}".format(**theirs.settings)] = (
            theirs,
            options.trl_turns or options.turns,
        )
    return trials


def _trl_trial(ours: Trial, trl: TrlSettings) -> Trial:
    if ours.runner == "offline":
        return replace(ours, settings=trl.for_rows(ours.prompts, offline.ROW_TOKENS[ours.workload]))
    shape = WORKLOADS[ours.workload]
    if ours.settings.get("algo") == "ppo":
        settings, python = trl.for_rows(ours.prompts, shape.row_tokens), ppo.old_trl(Path(ours.folder) / "venv")
        return replace(ours, runner="run_trl_ppo", settings=settings, python=python)
    return replace(ours, runner="run_trl", settings=trl.for_rows(ours.prompts * shape.group, shape.row_tokens))


if __name__ == "__main__":
    main()
