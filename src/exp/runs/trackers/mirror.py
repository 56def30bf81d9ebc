"""Send a tracker the steps of a run's logs that it has not had. So no step is sent twice, and an outage loses none.

Each tracker has a client with the same two calls. Their libraries read the environment as they are imported.
"""

import heapq
import itertools
import json
import os
import re
import time
import traceback
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Protocol

from exp.config.flat import flattened
from exp.config.run_paths import SWEEP_FILE
from exp.config.schema import TrackerConfig
from exp.data.digests import digest
from exp.runs.files import Row, last_row, read_json, rows_from, write_json
from exp.runs.folder import RunFolder
from exp.runs.sampled import shown_samples
from exp.runs.stop import Ending

Scalars = dict[str, float]
_COLUMNS = ["prompt", "completion", "rewards"]
_LONGEST_MLFLOW_NAME = 250
_STATUS = "exp_status"  # since no tracker has a state for a run that is paused


@dataclass(frozen=True)
class TrackedRun:
    id: str  # the same in every attempt
    name: str
    group: str | None  # its sweep
    config: Row
    files: Path


class Client(Protocol):
    destination_variables: ClassVar[tuple[str, ...]]  # of the environment, which say where the steps go
    last_step: int | None  # that has really arrived, where `log` returns before that and the server can tell

    def __init__(self, run: TrackedRun, settings: TrackerConfig) -> None: ...
    def log(self, step: int, scalars: Scalars, samples: Sequence[Row]) -> None: ...
    def close(self, ending: Ending) -> None: ...


class WandB:
    destination_variables: ClassVar[tuple[str, ...]] = ("WANDB_BASE_URL", "WANDB_ENTITY", "WANDB_MODE")

    def __init__(self, run: TrackedRun, settings: TrackerConfig) -> None:
        os.environ |= {f"WANDB_{kind}_DIR": str(run.files) for kind in ("CACHE", "DATA", "ARTIFACT")}
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        options: dict[str, Any] = {"console": "off", "disable_git": True, "disable_code": True, "x_disable_meta": True}
        options |= {"base_url": settings.url} if settings.url else {}
        self._run = wandb.init(
            id=run.id,
            name=run.name,
            group=run.group,
            config=run.config,
            dir=run.files,
            project=settings.project,
            mode="offline" if settings.offline else None,
            resume="allow",
            allow_val_change=True,
            settings=wandb.Settings(**options),
        )
        self._table = wandb.Table
        self.last_step = None if self._run.offline else self._run.step - 1

    def log(self, step: int, scalars: Scalars, samples: Sequence[Row]) -> None:
        table = {"samples": self._table(columns=list(_COLUMNS), data=_cells(samples))} if samples else {}
        self._run.log({**scalars, **table}, step=step, commit=True)

    def close(self, ending: Ending) -> None:
        self._run.summary[_STATUS] = ending
        self._run.finish(exit_code={"failed": 1, "interrupted": 255}.get(ending, 0))


class MLflow:
    destination_variables: ClassVar[tuple[str, ...]] = ("MLFLOW_TRACKING_URI",)
    last_step: int | None = None

    def __init__(self, run: TrackedRun, settings: TrackerConfig) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # we try again ourselves, and say so
        import mlflow

        server, self._entities = settings.url or os.environ.get("MLFLOW_TRACKING_URI"), mlflow.entities
        mlflow.set_tracking_uri(server or f"sqlite:///{run.files / 'mlflow.db'}")
        self._client = client = mlflow.MlflowClient()
        found = client.get_experiment_by_name(settings.project)
        artifacts = None if server else (run.files / "artifacts").as_uri()
        experiment = found.experiment_id if found else client.create_experiment(settings.project, artifacts)
        tags = {"exp_id": run.id} | ({"group": run.group} if run.group else {})
        earlier = client.search_runs([experiment], f"tags.exp_id = '{run.id}'")
        mine = earlier[0] if earlier else client.create_run(experiment, tags=tags, run_name=run.name)
        self._id = mine.info.run_id
        client.update_run(self._id, status="RUNNING")
        self._log_file(run.config, "config.json")  # as it is now, where a parameter can never change
        params = {_mlflow_name(key): str(value) for key, value in flattened(run.config).items()}
        new = [self._entities.Param(name, value) for name, value in params.items() if name not in mine.data.params]
        client.log_batch(self._id, params=new)

    def _log_file(self, content: Row, name: str) -> None:
        """Files go to a store of their own, which may be out of reach while the server takes metrics."""
        try:
            self._client.log_dict(self._id, content, name)
        except Exception as error:  # each store has its own
            traceback.print_exc()
            self._client.set_tag(self._id, "missing_artifacts", f"{name}: {type(error).__name__}; see logs/tracker.log")

    def log(self, step: int, scalars: Scalars, samples: Sequence[Row]) -> None:
        if samples:  # first, since it is safe to repeat
            self._log_file({"columns": _COLUMNS, "data": _cells(samples)}, f"samples/{step:06}.json")
        now = int(time.time() * 1000)
        metrics = [self._entities.Metric(_mlflow_name(name), value, now, step) for name, value in scalars.items()]
        self._client.log_batch(self._id, metrics)

    def close(self, ending: Ending) -> None:
        self._client.set_tag(self._id, _STATUS, ending)
        self._client.set_terminated(self._id, {"failed": "FAILED", "interrupted": "KILLED"}.get(ending, "FINISHED"))


class Trackio:
    destination_variables: ClassVar[tuple[str, ...]] = ("TRACKIO_DIR", "TRACKIO_SPACE_ID")
    last_step: int | None = None

    def __init__(self, run: TrackedRun, settings: TrackerConfig) -> None:
        os.environ.setdefault("TRACKIO_DIR", str(run.files))
        os.environ["TRACKIO_RECORD_PROVENANCE"] = "0"  # which would be this process's, and not the run's
        import trackio

        self._run = trackio.init(
            settings.project,
            name=f"{run.name}-{run.id[:6]}",  # by which it resumes
            group=run.group,
            config=run.config,
            server_url=settings.url,
            resume="allow",
            auto_log_cpu=False,
            auto_log_gpu=False,
        )
        self._table = trackio.Table

    def log(self, step: int, scalars: Scalars, samples: Sequence[Row]) -> None:
        table = {"samples": self._table(columns=_COLUMNS, data=_cells(samples))} if samples else {}
        self._run.log({**scalars, **table}, step=step)

    def close(self, ending: Ending) -> None:
        self._run.finish()


CLIENTS: dict[str, type[Client]] = {"wandb": WandB, "mlflow": MLflow, "trackio": Trackio}


def _cells(samples: Sequence[Row]) -> list[list[str]]:
    return [[_as_text(sample[column]) for column in _COLUMNS] for sample in samples]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _mlflow_name(name: str) -> str:
    """MLflow refuses a whole step for one name that is too long, or that is no plain path."""
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")).split("/")
    path = "/".join(f"_{part}" if part in ("", ".") or part.startswith("..") else part for part in parts)
    return path if len(path) <= _LONGEST_MLFLOW_NAME else f"{path[: _LONGEST_MLFLOW_NAME - 9]}-{digest(name)[:8]}"


class Mirror:
    def __init__(self, folder: RunFolder, settings: TrackerConfig) -> None:
        self._folder, self._settings = folder, settings
        self._files = folder.tracker / str(settings.name)
        self._files.mkdir(parents=True, exist_ok=True)
        destination = [settings.model_dump(), *map(os.environ.get, CLIENTS[str(settings.name)].destination_variables)]
        self._state_file = self._files / f"sent-{digest(destination)[:8]}.json"
        self._state = read_json(self._state_file) or {"id": uuid.uuid4().hex, "step": -1}
        write_json(self._state_file, self._state)
        self._client: Client | None = None

    def catch_up(self) -> None:
        if not self._client:
            self._client = CLIENTS[str(self._settings.name)](self._tracked_run(), self._settings)
            if self._client.last_step is not None:
                self._state["step"] = self._client.last_step
        for step, rows in itertools.groupby(self._unsent(), itemgetter("step")):
            samples, scalars = [], {}
            for row in rows:
                if "completion" in row:
                    samples.append(row)
                else:
                    scalars = {name: value for name, value in row.items() if name != "step" and value is not None}
            self._client.log(step, scalars, shown_samples(samples))
            self._state["step"] = step
            write_json(self._state_file, self._state)

    def close(self, ending: Ending | None = None) -> None:
        if self._client:
            self._client.close(ending or self._ending())

    def _ending(self) -> Ending:
        folder, record = self._folder, self._folder.read_record()
        if record.status == "failed":
            return "failed"
        has_all_steps = last_row(folder.metrics).get("step", 0) >= (record.steps or 0)
        if "after" in folder.read_evaluation() or (has_all_steps and not folder.evaluation_file("before").exists()):
            return "finished"
        return "paused" if record.paused_step else "interrupted"

    def _unsent(self) -> Iterator[Row]:
        first, last = self._state["step"] + 1, self._last_whole_step()
        logs = (rows_from(file, first) for file in (self._folder.samples, self._folder.metrics))
        return itertools.takewhile(lambda row: row["step"] <= last, heapq.merge(*logs, key=itemgetter("step")))

    def _last_whole_step(self) -> int:
        """The last step of training waits for its evaluation, since some trackers can't add to a step."""
        row = last_row(self._folder.metrics)
        step, is_evaluated = int(row.get("step", -1)), any(name.startswith("eval/") for name in row)
        ends_training = step == self._folder.read_record().steps and "loss" in row
        return step - 1 if ends_training and not is_evaluated else step

    def _tracked_run(self) -> TrackedRun:
        path = self._folder.path
        sweep = path.parent.name if (path.parent / SWEEP_FILE).exists() else None
        name = f"{sweep}-{path.name}" if sweep else path.name
        return TrackedRun(self._state["id"], name, sweep, self._folder.read_config_values(), self._files)
