"""A batch that is on its way to the update, and the JSON in which a checkpoint holds it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerState

from exp.data.rows import Record
from exp.errors import UserError
from exp.rewards.combined import PendingRows
from exp.rollout.record import Call, Episode, Exchange, Rollout
from exp.training.experience.dynamic_sampling import DrawnPrompt, DrawnRound

_MOMENT = ("global_step", "epoch", "num_input_tokens_seen")  # what a resumed trainer's state has otherwise

StoredRecords = Callable[[list[int]], list[Record]]  # for a batch's rows, this rank's records as the data has them


@dataclass
class InFlight:
    """One rank's share of it."""

    rows: list[int]  # of the training split, one for each group of all ranks
    state: TrainerState  # when it was sampled, which is what its rewards are told
    drawn: DrawnRound | None = None  # with dynamic sampling
    records: list[Record] = field(default_factory=list)
    rollouts: list[Rollout] = field(default_factory=list)
    scores: PendingRows | None = None


def write_in_flight(file: Path, batches: Sequence[InFlight], stored: StoredRecords) -> None:
    """Scores are left out, so that a save waits for no reward, and a branch may have other rewards."""
    saved = [
        {
            "rows": batch.rows,
            "state": {name: getattr(batch.state, name) for name in _MOMENT},
            "drawn": batch.drawn and asdict(batch.drawn),
            "records": list(map(_changes, stored(batch.rows), batch.records)),
            "rollouts": [
                vars(rollout) | {"episode": rollout.episode and vars(rollout.episode)} for rollout in batch.rollouts
            ],
        }
        for batch in batches
    ]
    file.write_text(json.dumps(saved, default=_plain))


def read_in_flight(file: Path, state: TrainerState, stored: StoredRecords) -> list[InFlight]:
    """`state` is the resumed trainer's."""
    return [
        InFlight(
            saved["rows"],
            _state_at(saved["state"], state),
            saved["drawn"] and _drawn_round(**saved["drawn"]),
            list(map(_changed, stored(saved["rows"]), saved["records"])),
            list(map(_rollout, saved["rollouts"])),
        )
        for saved in json.loads(file.read_text())
    ]


def _changes(stored: Record, record: Record) -> dict[str, Any]:
    """What a curriculum or an environment made of a record. The data's own cells may be of any type."""
    return {name: [] if name in stored and stored[name] == value else [value] for name, value in record.items()}


def _changed(stored: Record, changes: dict[str, Any]) -> Record:
    return {name: new[0] if new else stored[name] for name, new in changes.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    if isinstance(value, Exchange):
        return vars(value)
    raise UserError(
        f"With algo.lag, a checkpoint keeps prompts and episodes as JSON, and one holds a {type(value).__name__}, "
        f"{value!r:.60}. Have the environment or the curriculum give text, numbers, lists and dicts."
    )


def _state_at(moment: dict[str, Any], state: TrainerState) -> TrainerState:
    history = [row for row in state.log_history if row["step"] <= moment["global_step"]]
    return replace(state, **moment, log_history=history)


def _drawn_round(prompts: list[dict[str, Any]], turns: int) -> DrawnRound:
    known = ({**p, "remembered": p["remembered"] and torch.tensor(p["remembered"])} for p in prompts)
    return DrawnRound([DrawnPrompt(**prompt) for prompt in known], turns)


def _rollout(saved: dict[str, Any]) -> Rollout:
    fields: dict[str, Any] = {name: _tuples(value) for name, value in saved.items() if name != "episode"}
    fields["calls"] = tuple(Call(*call) for call in fields.get("calls", ()))
    return Rollout(**fields, episode=saved["episode"] and _episode(**saved["episode"]))


def _episode(calls: Sequence[dict[str, Any]] = (), **fields: Any) -> Episode:
    return Episode(**fields, calls=[Exchange(**call) for call in calls])


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
