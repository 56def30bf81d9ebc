"""Signatures. A config names code to import and a checkpoint holds pickles, so only one's own may be run.

A folder is the user's own while its config bears their signature. In a copy, the checkpoints' pickles must too.
"""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exp.config import user_store
from exp.config.flat import flattened, is_under
from exp.config.run_paths import SWEEP_FILE, is_run
from exp.config.shipped import shipped_targets
from exp.errors import UserError
from exp.runs.files import read_chunks, read_json, write_json
from exp.runs.folder import RunFolder
from exp.runs.migration import signature_folders
from exp.runs.modules import IMPORT_PATH_KEYS

SIGNATURE = "signature.json"
_PICKLES = (".pkl", ".pt", ".pth", ".bin")
_UNSAFE_NAMES = (*IMPORT_PATH_KEYS, "trust_remote_code", "url", "python")  # in any section
_RUNS_CODE = (
    *("env.command", "launcher.setup", "launcher.wrapper", "launcher.options", "hardware.deepspeed.other"),
    *("export.hub_id", "trainer.log_completions_hub_repo", "trainer.vllm_server_base_url", "trainer.vllm_server_host"),
    "secrets",  # which would copy variables of the environment into any setting
)


def sign_run(path: Path) -> None:
    """Mark a run or a sweep as this user's. Call it whenever its config is written."""
    write_json(path / SIGNATURE, {"signature": _signature(path), "place": _place_signature(path)})


def sign_checkpoint(checkpoint: Path) -> None:
    write_json(checkpoint / SIGNATURE, {"signature": _pickles_signature(checkpoint)})


def is_own(path: Path, pickles: bool = False) -> bool:
    signatures = (_saved(place).get("signature") for place in signature_folders(path))
    if _signature(path) not in signatures:
        return False
    checkpoints = RunFolder(path).checkpoints.glob("checkpoint-*") if pickles and not _is_original(path) else ()
    return all(_is_signed(checkpoint) for checkpoint in checkpoints if (checkpoint / "complete.json").exists())


def check_own(path: Path) -> None:
    """Refuse to go on with a run or a sweep that this user hasn't signed."""
    if not is_own(path, pickles=True):
        raise _refusal(path, "Resuming it runs the code that it names, and unpickles its checkpoint", "--trust")


def check_code(folder: RunFolder, values: dict[str, Any], flag: str = "--trust") -> None:
    """Refuse these settings of someone else's run, if any of them can run code or send data."""
    named = [f"{key}={value!r:.80}" for key, value in flattened(values).items() if _can_run_code(key, value)]
    brings_code = any(folder.final_model.glob("*.py"))  # which no signature covers
    if named and not (is_own(folder.path) and (not brings_code or _is_original(folder.path))):
        raise _refusal(folder.path, f"Its config can run code or send data, by {', '.join(named)}", flag)


def _refusal(path: Path, risk: str, flag: str) -> UserError:
    return UserError(
        f"{RunFolder(path)} is not signed by you, or has been changed since. {risk}.\n"
        f"If it is yours, or you trust whoever it came from, add {flag}."
    )


def _can_run_code(key: str, value: Any) -> bool:
    name = key.rpartition(".")[2]
    if name == "_target_":
        return value not in shipped_targets()  # not by a prefix: a path can walk from our modules to any other
    if key.startswith("model.kwargs.") or (key == "model.attention" and "/" in str(value)):  # a kernel on the hub
        return True
    return bool(value) and (name in _UNSAFE_NAMES or is_under(key, _RUNS_CODE))


def _is_original(path: Path) -> bool:
    return bool(_saved(path).get("place") == _place_signature(path))


def _place_signature(path: Path) -> str:
    """What is unpacked in a deleted file's place often gets its inode, but no archive can give it its ctime."""
    file = _signed_file(path)
    found = (file if file.exists() else path).stat()
    return user_store.signed(f"{_signature(path)} {found.st_ino} {found.st_ctime_ns}".encode())


def _signed_file(path: Path) -> Path:
    config = RunFolder(path).config_file
    return config if is_run(path) or config.exists() else path / SWEEP_FILE


def _saved(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / SIGNATURE)
    except (OSError, ValueError, UserError):
        return {}


def _signature(path: Path) -> str:
    """Covers the config, which names the code to run, and the working directory, where that is looked for."""
    file = _signed_file(path)
    directory = "" if file.name == SWEEP_FILE else str(RunFolder(path).read_record().working_directory)
    return user_store.signed((file.read_bytes() if file.exists() else b"") + os.fsencode(directory))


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
        is_archive = path.suffix != ".pkl" and file.read(4) == b"PK\x03\x04"
    if is_archive:
        with zipfile.ZipFile(path) as archive:
            yield from (archive.read(each) for each in archive.infolist() if "/data/" not in each.filename)
    else:
        yield from read_chunks(path)
