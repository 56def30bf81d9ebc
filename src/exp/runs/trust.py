"""Whose folder this is. A config names code to import and a checkpoint holds pickles, so only one's own may be run.

A folder is the user's own if it is the very one that they made, or a copy whose signatures still hold.
"""

import os
import zipfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from exp import user_store
from exp.config.flat import flattened, is_under
from exp.config.shipped import shipped_targets
from exp.errors import UserError
from exp.run_paths import SWEEP_FILE, is_run, saved_place
from exp.runs.files import read_json, write_json
from exp.runs.folder import RunFolder
from exp.runs.modules import IMPORT_PATH_KEYS

SIGNATURE = "signature.json"
_SECONDS_TO_START = 2  # from the time in run.json, which is rounded down, to the writing of the config
_PICKLES = (".pkl", ".pt", ".pth", ".bin")
_UNSAFE_NAMES = (*IMPORT_PATH_KEYS, "trust_remote_code", "url", "python")  # in any section
_RUNS_CODE = (
    *("launcher.setup", "launcher.wrapper", "launcher.options", "hardware.deepspeed.other"),
    *("export.hub_id", "trainer.log_completions_hub_repo", "trainer.vllm_server_base_url", "trainer.vllm_server_host"),
    "secrets",  # which would copy variables of the environment into any setting
)


def adopt(path: Path) -> None:
    """Of a run or a sweep. Called whenever its config is written."""
    (path / "logs").mkdir(exist_ok=True)
    write_json(path / "logs" / SIGNATURE, {"inode": path.stat().st_ino, "signature": _signature(path)})


def sign_checkpoint(checkpoint: Path) -> None:
    write_json(checkpoint / SIGNATURE, {"signature": _pickles_signature(checkpoint)})


def is_own(path: Path, pickles: bool = False) -> bool:
    if _is_original(path):
        return True
    checkpoints = RunFolder(path).checkpoints.glob("checkpoint-*") if pickles else ()
    sealed = (checkpoint for checkpoint in checkpoints if (checkpoint / "complete.json").exists())
    return _saved(path / "logs").get("signature") == _signature(path) and all(map(_is_signed, sealed))


def check_own(path: Path) -> None:
    """Before a run or a sweep goes on."""
    if not is_own(path, pickles=True):
        raise _refusal(path, "Resuming it runs the code that it names, and unpickles its checkpoint", "--trust")


def check_code(folder: RunFolder, values: dict[str, Any], flag: str = "--trust") -> None:
    """Before these of its settings are used."""
    named = [f"{key}={value!r:.80}" for key, value in flattened(values).items() if _can_run_code(key, value)]
    brings_code = any(folder.final_model.glob("*.py"))  # which no signature covers
    if named and not (_is_original(folder.path) if brings_code else is_own(folder.path)):
        raise _refusal(folder.path, f"Its config can run code or send data, by {', '.join(named)}", flag)


def _refusal(path: Path, risk: str, flag: str) -> UserError:
    return UserError(
        f"{RunFolder(path)} was not made by you, or was changed after it was copied. {risk}.\n"
        f"If you trust whoever it came from, add {flag}."
    )


def _can_run_code(key: str, value: Any) -> bool:
    name = key.rpartition(".")[2]
    if name == "_target_":
        return value not in shipped_targets()  # not by a prefix: a path can walk from our modules to any other
    if key.startswith("model.kwargs.") or (key == "model.attention" and "/" in str(value)):  # a kernel on the hub
        return True
    return bool(value) and (name in _UNSAFE_NAMES or is_under(key, _RUNS_CODE))


def _is_original(path: Path) -> bool:
    if path.stat().st_uid != os.geteuid():
        return False
    if mark := _saved(path / "logs"):
        return bool(mark.get("inode") == path.stat().st_ino)
    first = path if is_run(path) else path / "0"  # the first release signed nothing
    return saved_place(first) == first or _was_written_here(RunFolder(first))


def _was_written_here(folder: RunFolder) -> bool:
    """Renaming a folder leaves its files' ctime as it was, and no copy or archive can set one."""
    try:
        started = datetime.fromisoformat(folder.read_record()["started"]).timestamp()
        return 0 <= folder.config_file.stat().st_ctime - started <= _SECONDS_TO_START
    except (OSError, KeyError, TypeError, ValueError):
        return False


def _saved(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / SIGNATURE)
    except (OSError, ValueError, UserError):
        return {}


def _signature(path: Path) -> str:
    """Of what says which code runs, and where that is looked for."""
    if not is_run(path):
        return user_store.signed((path / SWEEP_FILE).read_bytes()) if (path / SWEEP_FILE).exists() else ""
    folder = RunFolder(path)
    config = folder.config_file.read_bytes() if folder.config_file.exists() else b""
    return user_store.signed(config + os.fsencode(str(folder.read_record().get("working_directory"))))


def _is_signed(checkpoint: Path) -> bool:
    try:
        return bool(_saved(checkpoint).get("signature") == _pickles_signature(checkpoint))
    except (OSError, zipfile.BadZipFile):
        return False


def _pickles_signature(checkpoint: Path) -> str:
    signer = user_store.signer()
    for file in sorted(file for file in checkpoint.rglob("*") if file.suffix in _PICKLES):
        signer.update(os.fsencode(file.relative_to(checkpoint)))
        for chunk in _pickled(file):
            signer.update(chunk)
    return signer.hexdigest()


def _pickled(path: Path) -> Iterator[bytes]:
    """torch's archives keep their tensors apart from the pickle, so little has to be read."""
    with path.open("rb") as file:
        if path.suffix != ".pkl" and file.read(4) == b"PK\x03\x04":
            with zipfile.ZipFile(file) as archive:
                yield from (archive.read(each) for each in archive.infolist() if "/data/" not in each.filename)
            return
        file.seek(0)
        yield from iter(lambda: file.read(2**22), b"")
