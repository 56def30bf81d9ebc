"""Start a run's folder as a copy of another run at one of its checkpoints. From there on it is an ordinary resume."""

import itertools
import shutil
from contextlib import ExitStack
from pathlib import Path

from exp.config.flat import is_under
from exp.config.open_settings import LENGTH
from exp.config.roles import Role
from exp.config.run_paths import SWEEP_FILE, is_run
from exp.config.schema import RunConfig, roles_of
from exp.errors import UserError
from exp.runs import checkpoints, continuity
from exp.runs.checkpoints import Checkpoint
from exp.runs.files import lines_from, read_json, read_lines, write_chunks, write_json
from exp.runs.folder import RunFolder
from exp.runs.lineage import check_same_sources
from exp.runs.migration import in_saved_sections
from exp.runs.record import Branch
from exp.runs.trust import sign_checkpoint, sign_run
from exp.runs.warnings import inherit_warnings
from exp.worker.rank import current_inputs

_CHECKPOINT_PARTS = {Role.WEIGHTS: "weights", Role.OPTIMIZER: "optimizer", Role.DATA_ORDER: "place in the data"}


def trunk_of(path: Path) -> RunFolder:
    """The run at `path`, or the one that owns the checkpoint there, which may be gone by now."""
    path = path.expanduser().absolute()
    trunk = RunFolder((path if is_run(path) else path.parent.parent).resolve())
    if (path / SWEEP_FILE).exists():
        raise UserError(f"{path} is a sweep. Give one of its jobs, such as {path / '0'}.")
    if not is_run(trunk.path):
        raise UserError(f"{path} is neither a run's folder nor one of its checkpoints. `exp ls` lists the runs.")
    return trunk


def branch_point(path: Path) -> tuple[RunFolder, Checkpoint]:
    """A run's folder stands for its latest checkpoint."""
    path, trunk = path.expanduser().absolute(), trunk_of(path)
    usable = [
        checkpoint for checkpoint in checkpoints.sound_checkpoints(trunk.checkpoints) if not checkpoint.is_closing
    ]
    if not usable:
        raise UserError(f"{trunk} has no checkpoint to branch from. To train on its final model: model.path={trunk}")
    if not (chosen := [checkpoint for checkpoint in usable if is_run(path) or checkpoint.path.name == path.name]):
        raise UserError(f"{trunk} has no whole {path.name}. It has: {', '.join(each.path.name for each in usable)}.")
    return trunk, chosen[-1]


def check_branch(config: RunConfig) -> Branch:
    assert config.branch_from
    trunk, start = branch_point(config.branch_from)
    then, now = continuity.comparable_settings(trunk, config)
    inputs = current_inputs(continuity.with_pinned_commits(trunk, config))
    changed = {key for key in then | now if then.get(key) != now.get(key) and Role.PER_FOLDER not in roles_of(key)}
    changed = in_saved_sections(changed, trunk.read_saved_config()) - continuity.same_content(trunk, inputs, config)
    if tied := _tied_settings(trunk, sorted(changed)):
        part, key = tied[0]
        raise UserError(
            f"A branch keeps the checkpoint's {part}, so {key} must stay {then.get(key)!r}. "
            f"For a new run from these weights alone: python -m exp.run model.path={RunFolder(start.path)}"
        )
    earlier = trunk.read_record().branch
    data_seed = earlier.data_seed if earlier else then["seed"]
    branch = Branch(trunk=str(trunk.path), step=start.step, changed=sorted(changed), data_seed=data_seed)
    _check_length(trunk, branch, config)
    if not branch.changes("reward", "algo.teacher"):
        check_same_sources(trunk, config)
    continuity.check_inputs(trunk, inputs, config.accept_changes, replaced=tuple(changed))
    return branch


def _tied_settings(trunk: RunFolder, keys: list[str]) -> list[tuple[str, str]]:
    """Those of `keys` that a part of the checkpoint follows from, each after that part's name."""
    tied = [(part, key) for role, part in _CHECKPOINT_PARTS.items() for key in keys if role in roles_of(key)]
    if trunk.scored_rounds():
        tied += [("scored replies", key) for key in keys if is_under(key, ("algo", "reward", "seed"))]
    return tied


def _check_length(trunk: RunFolder, branch: Branch, config: RunConfig) -> None:
    steps = config.trainer.get("max_steps", -1)
    if steps < 0 and not branch.changes(*LENGTH):
        steps = trunk.read_record().steps or -1
    if 0 < steps < branch.step or (steps == branch.step and branch.changed):
        raise UserError(
            f"The branch would start at step {branch.step} and end at step {steps}. "
            f"Raise trainer.max_steps, or give an earlier checkpoint in {trunk}/checkpoints."
        )


def start_branch(folder: RunFolder, config: RunConfig) -> None:
    assert config.branch_from
    trunk, start = branch_point(config.branch_from)
    best = checkpoints.best_checkpoint(trunk.checkpoints, up_to=start.step) if config.checkpoint.keep_best else None
    earlier = [best] if best and best.step < start.step else []
    with ExitStack() as held:  # the trunk may be training on
        for checkpoint in (start, *earlier):
            held.enter_context(checkpoints.kept_from_pruning(checkpoint))
        branch = check_branch(config.model_copy(update={"branch_from": start.path}))
        kept = [start] if branch.evaluates_anew else [start, *earlier]
        _copy(trunk, kept, folder, branch)
    _seal(folder, kept, branch)
    folder.write_config(config.model_copy(update={"run_dir": folder.path}))
    sign_run(folder.path)


def _copy(trunk: RunFolder, kept: list[Checkpoint], folder: RunFolder, branch: Branch) -> None:
    try:
        for checkpoint in kept:
            _copy_checkpoint(checkpoint, folder)
        _copy_logs(trunk, folder, branch)
        _copy_inputs(trunk, folder, branch)
    except OSError as error:
        advice = "If the disk is full, make room. If the trunk has since deleted it, give another checkpoint."
        raise UserError(f"{RunFolder(kept[0].path)} can't be copied to {folder} ({error}). {advice}") from None


def _copy_checkpoint(checkpoint: Checkpoint, folder: RunFolder) -> None:
    copy = folder.checkpoints / checkpoint.path.name
    shutil.copytree(checkpoint.path, copy, ignore=shutil.ignore_patterns(f".{checkpoints.SEAL}.*"))  # a seal's draft
    if altered := checkpoints.altered_files(copy):
        raise UserError(f"{checkpoint.path / altered[0]} is damaged. Branch from another checkpoint.")


def _seal(folder: RunFolder, kept: list[Checkpoint], branch: Branch) -> None:
    checkpoints.proof_of_saving(folder).touch()
    folder.update_record("running", branch=branch)
    checkpoints.choose_mark(folder)
    for checkpoint in kept:
        sign_checkpoint(copy := folder.checkpoints / checkpoint.path.name)
        checkpoints.flush_to_disk(copy)
        score = None if branch.evaluates_anew else checkpoint.score
        checkpoints.seal(
            folder.checkpoints, checkpoint.step, score, checkpoint.data, is_reviewed=checkpoint.is_reviewed
        )


def _copy_logs(trunk: RunFolder, folder: RunFolder, branch: Branch) -> None:
    """TensorBoard's are cut to the step when training starts, as in any resume."""
    for log in (trunk.metrics, trunk.samples):
        beyond = next(lines_from(log, branch.step + 1), b"")
        write_chunks(folder.path / log.name, itertools.takewhile(beyond.__ne__, read_lines(log)))
    inherit_warnings(trunk, folder, branch.step)
    evaluations = [] if branch.evaluates_anew else _copy_evaluation(trunk, folder, branch.step)
    for file in [*trunk.tensorboard.glob("events.*"), *trunk.scored_rounds(), *filter(Path.exists, evaluations)]:
        (copy := folder.path / file.relative_to(trunk.path)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _copy_evaluation(trunk: RunFolder, folder: RunFolder, step: int) -> list[Path]:
    """eval.json as it was at that step. Returns the files of replies that belong to it."""
    saved, moments = trunk.read_evaluation(), ["before"]
    moments += ["after"] if step == trunk.read_record().steps else []
    values = {key: saved[key] for key in (*moments, "fingerprint") if key in saved}
    earlier = {number: summary for number, summary in saved.get("earlier", {}).items() if int(number) <= step}
    folder.update_evaluation(**values, **({"earlier": earlier} if earlier else {}))
    steps = [f"step-{number}" for number in trunk.evaluated_steps() if number <= step]
    return [file(label) for label in (*moments, *steps) for file in (trunk.evaluation_file, trunk.sets_file)]


def _copy_inputs(trunk: RunFolder, folder: RunFolder, branch: Branch) -> None:
    if saved := read_json(trunk.inputs):
        own = [name for name in saved.get("own_files", []) if name.partition("[")[0] not in branch.changed]
        zone = f"{continuity.began(trunk):%z}"
        write_json(folder.inputs, {"began": saved.get("began"), "utc_offset": zone, "own_files": own})
        continuity.record_inputs(folder, continuity.recorded_inputs(trunk, replaced=tuple(branch.changed)))
    if scales := {name: scale for name, scale in read_json(trunk.normalization).items() if name not in branch.rescored}:
        write_json(folder.normalization, scales)
