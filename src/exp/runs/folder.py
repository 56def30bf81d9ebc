"""The layout of a run's folder, and the format of its files. `make reference` copies what follows into the manual.

Files:
    config.yaml: The whole config, with every default written out, and its `format_version`. Secrets are saved as
        references.
    run.json: The run's status, and what started it.
    metrics.jsonl: One JSON object for each logged step. An evaluation adds its `eval/...` metrics to its step's row.
        The one before training is the row of step 0, whose `reward` is `null`.
    samples.jsonl: One JSON object for each reply that was sampled in training.
    eval.json: The held-out scores, with their intervals.
    evals/: The held-out replies, in `before.jsonl`, `step-N.jsonl` and `after.jsonl`. A row has `prompt_id`, `prompt`,
        `completion`, `reward` and `rewards`. For SFT, DPO and reward models it has the given replies and their
        `scores`. A score that is missing counts as the worst that its reward gave there, which the row has as
        `counted_as`. `sets/` has the same files for `eval.sets`, with a `set` in each row. Soups and Rewards-in-Context
        add `front.jsonl`, with a `preference` in each row.
    final_model/: The trained model, with its tokenizer and model card. Its chat template and `generation_config.json`
        prompt and sample as in training. Stop strings are only in the card, for you to pass. After LoRA it holds the
        adapter, with the base's weights in `base/` as hard links. If the base is on another disk they are copies, or
        above 2 GB are left out. It holds whole weights with `model.lora=null`, `export.merge=true`, or an adapter, run
        or checkpoint as `model.path`. `exp` itself reads `prompting.json`, `prompt.jinja`, `own_template.json`,
        `steering.json` and `reward_usage.json`, where they exist.
    final_model.former-N/: A final model that more steps or another export replaced, with any files that you added. It
        stays until `exp clean`.
    checkpoints/: A folder `checkpoint-N` for each saved step, which also serves as a `model.path`. It holds pickles, so
        resume only runs that you trust. A resume checks every file against its checksum, renames a damaged folder to
        `damaged-checkpoint-N`, and takes the one before. The contents are internal.
    logs/: `rankN.log` has what libraries and your own code printed, and any traceback. `slurm/` has each job's script,
        log and frozen code, and `tracker.log` the tracker's messages. The rest is internal.
    warnings.jsonl: The `text` of each warning, once, and its `step`, which is null before training. Those about the
        held-out replies follow from `eval.json` instead.
    trainer_defaults.json: The values of the `trainer` fields that the config leaves unset, for comparing runs.
    compute.json: The time that the run has worked, over all its attempts.
    inputs.json: Fingerprints of the models, code and files that the run began with, which a resume is checked against.
        `accepted` lists what `accept_changes` let through. Of a model above 2 GB only samples of each tensor are read,
        which finds another checkpoint but not an edit to a few numbers. Servers, installed packages and files that your
        code opens by itself are not checked.
    signature.json: Shows that the run is yours, so that it needs no `--trust`. It is made with a key in
        `~/.local/state/exp/`, or under `$XDG_STATE_HOME`.
    trained_questions.npy: Hashes of the prompts that this run and the runs before it trained on. With this run as
        `model.path`, none of them is held out.
    normalization.json: The mean and standard deviation that `normalize=measured` found for each reward. A resume, a
        soup and `algo=eval` on this run use them again.
    verdicts/: A judge's answers, so that a resumed run gets the same verdicts and doesn't ask twice. You can delete it
        once the run has finished.
    pairs.jsonl: The pairs that `algo=pairs` made. `chosen_stop` and `rejected_stop` say which replies were cut off, so
        that SFT and DPO leave those out.
    demonstrations.jsonl: The demonstrations that `algo=pairs` made, with the reply as `completion` and why it ended as
        `completion_stop`. An agent's episodes are conversations.
    tensorboard/: The metrics and some samples, for TensorBoard.
    tracker/: The files of Weights & Biases, MLflow or Trackio.

run.json:
    status: `queued`, `running`, `finished`, `failed` or `interrupted`. A run that was killed can't update this, so ask
        `exp ls`.
    error, exit_status: Why it failed, and with which exit status.
    started, ended: When the latest attempt did, in UTC.
    steps: The steps that it will have taken when it is finished.
    command, overrides: The command that made it, and this job's own overrides.
    derived, origins: The settings that were left unset, and why each got its value.
    branch: For a branch: the `trunk` that it left, the `step`, and the keys that it `changed`.
    working_directory, git_commit, git_dirty: Where it was started, and the state of that folder's git repository.
    packages, hardware, job_id: The latest attempt's package versions, machine and SLURM job.
    peak_memory_gb: The most memory that rank 0 used.
    merge: For an adapter merged in 16 bits: `kept` is the rounded change's projection on the exact one, where 1 is all
        of it. `noise` is the norm of the rounding errors over that of the exact change.

samples.jsonl:
    step, prompt, completion: The step that sampled the reply, and its text.
    stop: Why it ended. `length` means that it was cut off at the length limit.
    rewards: Each reward's score by name, before its weight. It is `null` where a reward gave none, or belongs to
        another source of a mix.
    reward: The weighted total. It leaves out bounded rewards, which do count in the advantage.
    advantage: The advantage that it was trained with. Under PPO it is the mean over the reply's tokens.
    group: The number of its group within the step, from 0.
    prompt_id: The prompt's row in the dataset, from 0. In a mix it is the prompt's place among the training prompts.
    policy_step: How many optimizer steps the weights that sampled it had taken. `algo.lag` makes that earlier.
    source: In a mix, the prompt's source.
    metrics: Numbers that the rewards and the environment logged for this reply.
    extra: Text that the rewards noted: `accuracy/extracted` and `accuracy/expected`, `code/verdict`,
        `instructions/missed`, and a judge's `rewards/judge/reasoning` and `rewards/judge/problem`.
    counts: For a metric that is a share of instructions, how many it was computed from.
    turns, failure: An episode's messages, and why it failed.
    calls: An agent's calls of the model, in order. Each has only its new messages, which follow the first `kept`
        messages of the call before.
    round, kept: Under dynamic sampling and Rewards-in-Context, the round that sampled it, and whether it was trained
        on.
    desired: Under Rewards-in-Context, the scores that its prompt asked for.

eval.json:
    before, after: The evaluations before and after training. Each has the total `reward`, and `rewards` and `metrics`
        by name. A score is `{mean, low, high, n}`: its mean, its 95% interval, and the number of prompts. `sources` and
        `sets` have the same for each source of a mix and each evaluation set, and `ranges` and `shares` what the
        intervals were computed with. `bounds` says whether each bound is `met`, `missed` or `unclear`, as its interval
        lies inside, outside or across it.
    replies: In each evaluation: the number `n` of replies, how many were `cut` off at the length limit, and how many of
        those were `looping`. `decorated` counts any that open with a quotation mark, an asterisk or an emoji.
    answers: In each evaluation whose right answers come from a small set: the accuracy for each answer, and the share
        of all replies in which it was `given`.
    best: If the run picks a best step: its `step`, the `measure` that picked it, whether it `is_exported`, and its
        scores. `after` is still the last step's.
    earlier: For a run that was given more steps, its former `after`, under the step at which it had ended.
    front: For soups and Rewards-in-Context, the scores at each preference of `eval.grid`.
    fingerprint: Identifies the held-out prompts.

compute.json:
    seconds, devices: How long it has worked, and on how many devices. Time in a queue is not counted.
    phases: Rank 0's seconds of `loading`, `sampling`, `tools`, `rewards`, `updating`, `evaluating`, `saving` and
        `other` work.
    idle: The seconds of `all` training steps, and those in which each device waited.
"""

import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from exp.config.credentials import hide, hide_in_text, mask, note_secrets, reveal
from exp.config.flat import each_text
from exp.config.parse import parse
from exp.config.rules import Rules
from exp.config.run_paths import (
    CONFIG_FILE,
    DEMONSTRATIONS_FILE,
    FINAL_MODEL,
    PAIRS_FILE,
    RUN_FILE,
    SAFE_LOADER,
    relocated,
)
from exp.config.schema import FORMAT_VERSION, RunConfig
from exp.errors import UserError, first_line
from exp.runs.files import DamagedFile, Row, read_json, write_atomically, write_json
from exp.runs.migration import rules_of, upgrade_config, upgrade_record
from exp.runs.record import Branch, RunRecord, Status

TYPED_IN = "EXP_TYPED_IN"  # the user's working directory, while ours is another


def as_exported(evaluation: Row) -> Row:
    """The contents of eval.json, with the scores of `final_model/` as `after`, whichever step that is."""
    best = evaluation.get("best", {})
    return {**evaluation, "after": best} if best.get("is_exported") else evaluation


def describe_branch(branch: Branch) -> str:
    changes = f"with other {', '.join(branch.changed)}" if branch.changed else "with the same settings"
    return f"leaves {RunFolder(Path(branch.trunk))} at step {branch.step}, {changes}"


def _without_secrets(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(hide(settings), sort_keys=False, allow_unicode=True)


def new_folder(root: Path, name: str) -> Path:
    """Make a folder under `root` that no other run has, even one started in the same second."""
    stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}"
    for attempt in itertools.count(1):
        path = root.expanduser().resolve() / (stem if attempt == 1 else f"{stem}_{attempt}")
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if path.is_dir():
                continue
            raise UserError(f"output_root={root}: can't make a folder there ({error.strerror}).") from None
        break
    return path


def _entry(name: str) -> "cached_property[Path]":
    """An attribute of `RunFolder` that gives the path of this file or folder in it."""
    return cached_property(lambda folder: folder.path / name)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    config_file = _entry(CONFIG_FILE)
    inputs = _entry("inputs.json")
    metrics = _entry("metrics.jsonl")
    samples = _entry("samples.jsonl")
    evaluation_summary = _entry("eval.json")
    normalization = _entry("normalization.json")
    verdicts = _entry("verdicts")
    pairs = _entry(PAIRS_FILE)
    demonstrations = _entry(DEMONSTRATIONS_FILE)
    final_model = _entry(FINAL_MODEL)
    checkpoints = _entry("checkpoints")
    unfinished_front = _entry("checkpoints/front.jsonl")
    tensorboard = _entry("tensorboard")
    tracker = _entry("tracker")
    logs = _entry("logs")
    lock_file = _entry("logs/lock")
    _as_finished = _entry("logs/as-finished.json")

    @classmethod
    def at(cls, path: Path) -> "RunFolder":
        """For a path as the user typed it."""
        return cls(path.expanduser().resolve())

    def __str__(self) -> str:
        """The path as the user would type it."""
        path, here = str(self.path), os.environ.get(TYPED_IN) or str(Path.cwd())
        return "." if path == here else path.removeprefix(here.rstrip("/") + "/")

    def evaluation_file(self, label: str) -> Path:
        return self.path / "evals" / f"{label}.jsonl"

    def sets_file(self, label: str) -> Path:
        """The same evaluation's replies to the named sets."""
        return self.path / "evals" / "sets" / f"{label}.jsonl"

    def evaluated_steps(self) -> list[int]:
        """The steps that have an evaluation labelled `step-N`, in order."""
        return sorted(int(file.stem.removeprefix("step-")) for file in self.path.glob("evals/step-*.jsonl"))

    def scored_rounds(self) -> list[Path]:
        """The files in which Rewards-in-Context keeps its replies with their scores."""
        return list(self.checkpoints.glob("round-*.jsonl"))

    def write_config(self, config: RunConfig) -> None:
        write_atomically(self.config_file, _without_secrets(config.model_dump(mode="json")))

    def read_saved_config(self) -> dict[str, Any]:
        """The upgraded config, with the list of its `secrets`. Paths that moved with the run are followed."""
        try:
            values = yaml.load(self.config_file.read_text(encoding="utf-8"), SAFE_LOADER)
        except (OSError, UnicodeError, yaml.YAMLError) as error:
            raise UserError(f"Can't read {self.config_file}: {first_line(error)}") from None
        version = values.get("format_version") if isinstance(values, dict) else None
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(f"{self.config_file} has format version {version}; this exp reads up to {FORMAT_VERSION}.")
        note_secrets(values)
        then, now = Path(values["run_dir"]) if values.get("run_dir") else None, self.path.resolve()
        return upgrade_config(each_text(values, lambda _, text: relocated(text, then, now)))

    def read_config_values(self) -> dict[str, Any]:
        """The config to look at and to show, with every secret masked."""
        return dict(mask({key: value for key, value in self.read_saved_config().items() if key != "secrets"}))

    def read_settings(self, unneeded: Iterable[str] = ()) -> dict[str, Any]:
        """The config to run with. Secrets are looked up, but for those under `unneeded`."""
        values = self.read_saved_config()
        return dict(reveal(values, values.pop("secrets", ()), tuple(unneeded)))

    def read_config(self) -> RunConfig:
        return parse(RunConfig, self.read_settings())

    def read_rules(self) -> Rules:
        return rules_of(self.read_saved_config())

    def read_record(self) -> RunRecord:
        """One without a status, if the folder holds no run yet."""
        file = self.path / RUN_FILE
        try:
            return RunRecord.model_validate(upgrade_record(read_json(file)))
        except ValidationError as error:
            raise DamagedFile.of(file, f"its {error.errors()[0]['loc'][0]} can't be read") from None

    def update_record(self, status: Status, **fields: Any) -> None:
        changed = {**self.read_record().model_dump(exclude_unset=True), "status": status, **fields}
        values = RunRecord.model_validate(changed).model_dump(exclude_unset=True)
        quoting = {key: values[key] for key in ("command", "overrides") if key in values}
        write_json(self.path / RUN_FILE, values | each_text(quoting, lambda _, text: hide_in_text(text)))

    def read_evaluation(self) -> Row:
        return read_json(self.evaluation_summary)

    def exported_label(self) -> str:
        """The label of the evaluation that scored `final_model/`."""
        best = self.read_evaluation().get("best", {})
        is_earlier = best.get("is_exported") and best["step"] != self.read_record().steps
        return f"step-{best['step']}" if is_earlier else "after"

    def update_evaluation(self, **fields: Any) -> None:
        write_json(self.evaluation_summary, {**self.read_evaluation(), **fields})

    def remember_finished(self) -> None:
        """Keep a finished run's config, since the attempt that takes it up again may yet be refused."""
        if (record := self.read_record()).is_finished:
            config = _without_secrets(yaml.load(self.config_file.read_bytes(), SAFE_LOADER))
            write_json(self._as_finished, {"config": config, "steps": record.steps})

    def return_to_finished(self) -> None:
        """Undo a refused attempt, if the run was finished and none of its results has been touched since."""
        if earlier := read_json(self._as_finished):
            write_atomically(self.config_file, earlier["config"])
            self.update_record("finished", steps=earlier["steps"], error=None)

    def forget_finished(self) -> None:
        self._as_finished.unlink(missing_ok=True)
