"""Take a run's logs and evaluations back to the step that it goes on from."""

from exp.runs.files import read_rows, write_json, write_rows
from exp.runs.folder import RunFolder


def rewind(folder: RunFolder, step: int) -> None:
    folder.forget_finished()
    for file in (folder.metrics, folder.samples):
        write_rows(file, [row for row in read_rows(file) if row["step"] <= step])
    for file in folder.path.glob("evals/step-*.jsonl"):
        if int(file.stem.removeprefix("step-")) > step:
            file.unlink()
    stale = ("after", "front") if step else ("before", "after", "front")
    write_json(folder.path / "eval.json", {k: v for k, v in folder.read_evaluation().items() if k not in stale})
    for label in stale:
        folder.evaluation_file(label).unlink(missing_ok=True)
