"""What can be checked about `tracker` before the run starts."""

from importlib.util import find_spec

from exp.config.schema import TrackerConfig
from exp.errors import UserError

_PACKAGES = {"wandb": "wandb", "mlflow": "mlflow-skinny sqlalchemy alembic", "trackio": "trackio"}


def check_tracker(tracker: TrackerConfig) -> None:
    if tracker.name is None:
        if tracker != TrackerConfig():
            raise UserError(f"tracker.* is set, but no tracker is chosen. Add tracker={'|'.join(_PACKAGES)}.")
        return
    if tracker.offline and tracker.name != "wandb":
        raise UserError(f"tracker.offline is for wandb. Without a tracker.url, {tracker.name} stays on this machine.")
    if not all(find_spec(package.removesuffix("-skinny")) for package in _PACKAGES[tracker.name].split()):
        raise UserError(
            f"tracker={tracker.name} needs packages that are missing: pip install {_PACKAGES[tracker.name]}"
        )
