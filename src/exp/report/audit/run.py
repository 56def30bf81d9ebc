"""Load a run's policy and rewards on one device of this machine, and audit each of its datasets."""

import tempfile
from pathlib import Path

from exp.algos.base import SamplingAlgorithm
from exp.config.components import build
from exp.config.parts import working_on
from exp.config.schema import HardwareConfig, RunConfig
from exp.errors import UserCodeError, UserError
from exp.job import Job
from exp.models.onednn import onednn_products
from exp.models.policy import check_model
from exp.report.audit.collecting import AuditSizes, collect, sampling_of
from exp.report.audit.results import audit_results, print_audit
from exp.runs.files import Row
from exp.runs.folder import RunFolder
from exp.runs.terminal.console import new_console
from exp.tasks.normalization import normalize_rewards
from exp.worker import devices
from exp.worker.process import output_to


def run_audit(
    config: RunConfig, hardware: HardwareConfig, prompts: int, samples: int | None, run: Path | None
) -> dict[str, Row]:
    """Prints the results, and returns them by source. The scales that `run` measured for its rewards are kept."""
    algorithm = build(config.algo, "algo")
    if not isinstance(algorithm, SamplingAlgorithm):
        raise UserError(f"algo={algorithm.name} doesn't train on rewards. To audit them, set algo=grpo.")
    if not config.reward:
        raise UserError("The run has no reward to audit. Choose one, such as reward=accuracy.")
    check_model(config.model, hardware)
    sizes = AuditSizes.of(config, algorithm, prompts, samples)
    local = config.model_copy(update={"hardware": hardware, "eval": config.eval.model_copy(update={"sets": {}})})
    with tempfile.TemporaryDirectory() as scratch, output_to(Path(scratch) / "log") as terminal:
        job = Job(local, RunFolder(Path(scratch)), devices.join(hardware), 0, new_console(terminal))
        job.say([("hardware", devices.describe(hardware, job.device))])
        if config.eval.sets:
            job.note(f"eval.sets ({', '.join(config.eval.sets)}) are not trained on, and so not audited")
        try:
            with onednn_products(hardware.onednn):
                parts = _audit_parts(job, algorithm, sizes, run)
        except UserCodeError as error:
            raise UserError(f"On the policy's own replies, {error}") from error
        job.console.print()
        print_audit(job.console, parts)
    return parts


def _audit_parts(job: Job, algorithm: SamplingAlgorithm, sizes: AuditSizes, run: Path | None) -> dict[str, Row]:
    task = algorithm.load_task(job)
    model = task.load_for_sampling()
    normalize_rewards(task, model, run)
    parts = {}
    for key, part in task.training_parts.items():
        source, sampling = key.rpartition(".")[2], sampling_of(part, algorithm)
        count = min(sizes.prompts, len(part.splits.train or part.splits.held_out))
        what = f"{count} prompts x {sizes.samples} replies of at most {sampling.max_new_tokens} tokens"
        job.say([("sampling", f"{f'{source}: ' if source else ''}{what}, at temperature {sampling.temperature:g}")])
        with working_on(key):
            parts[source] = audit_results(collect(part, model, sampling, sizes))
    return parts
