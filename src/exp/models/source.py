"""Where a model's files are: on the hub, in a folder, under an adapter, or in an earlier run."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import local_torch_dtype
from transformers.utils import cached_file

from exp.config.lacking import Lack, can_do_without
from exp.config.run_paths import FINAL_MODEL, is_run, named_by
from exp.errors import UserError, first_line

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Location:
    path: str
    revision: str | None = None

    def file(self, name: str, download: bool = True) -> Path | None:
        try:
            found = cached_file(self.path, name, revision=self.revision, local_files_only=not download)
        except OSError as error:
            if _is_out_of_reach(error) or (isinstance(error.__cause__, GatedRepoError) and self._can_stay_closed()):
                return None
            raise
        return Path(found) if found else None

    def _can_stay_closed(self) -> bool:
        what = f"access to {self.path}, which is gated (for a dry run, a folder with its config.json will do)"
        return can_do_without(Lack(what, "the gated files", self.path))

    @property
    def is_folder_without_weights(self) -> bool:
        folder = Path(self.path)
        return folder.is_dir() and not any(file.suffix in _WEIGHT_SUFFIXES for file in folder.rglob("*"))

    def weight_files(self, download: bool = True, names: Sequence[str] = _MODEL_FILES) -> list[Path]:
        """The first of these files that exists, or all of its shards, or nothing."""
        for name in names:
            if whole := self.file(name, download):
                return [whole]
            if index := self.file(f"{name}.index.json", download):
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                found = [file for shard in shards if (file := self.file(shard, download))]
                return found if len(found) == len(shards) else []
        return []


@dataclass(frozen=True)
class ModelSource:
    setting: str  # the config section that named this model, for errors
    base: Location
    adapter: Location | None = None
    trust_remote_code: bool = False

    @property
    def named(self) -> Location:
        """What the setting named, as opposed to an adapter's base."""
        return self.adapter or self.base

    def options(self, location: Location) -> dict[str, Any]:
        return {"revision": location.revision, "trust_remote_code": self.trust_remote_code}

    def read_config(self) -> PreTrainedConfig:
        with self.explaining_errors():
            return AutoConfig.from_pretrained(self.base.path, **self.options(self.base))

    def skeleton(self, model_class: Any, dtype: Any, config: PreTrainedConfig | None = None) -> PreTrainedModel:
        """The model on the `meta` device, where it has its shapes and takes no memory."""
        config, folder = config or self.read_config(), self.base.path
        lack = Lack(f"the weights of {folder}", "the names and shapes of the missing weights", folder)
        if self.base.is_folder_without_weights and not can_do_without(lack):
            raise UserError(
                f"{self.setting}.path: {folder} has no weights. Give the folder that the model was saved to."
            )
        dtype = config.dtype or torch.float32 if dtype == "auto" else dtype
        with self.explaining_errors(), torch.device("meta"):
            if isinstance(model_class, type) and issubclass(model_class, PreTrainedModel):
                return _construct(dtype, model_class, config)
            return model_class.from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code)

    def fetch_weights(self) -> str:
        with self.explaining_errors():
            for place in {self.base, self.named}:
                place.file("generation_config.json")
            found = self.base.weight_files() and (not self.adapter or self.adapter.weight_files(names=ADAPTER_FILES))
        name = self.named.path
        if not found:
            raise UserError(f"{self.setting}.path: the weights of {name} can't be found.")
        return name

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            if "trust_remote_code" in str(error):
                problem = f"it brings its own code. If you trust that code, set {self.setting}.trust_remote_code=true."
            elif isinstance(error, OSError):
                problem = f"{first_line(error)}\nCheck the name or folder; a gated model needs HF_TOKEN."
            else:
                problem = first_line(error)
            raise UserError(f"{self.setting}.path: can't load {self.base.path}: {problem}") from error


def find_source(setting: str, path: str, revision: str | None = None, trust_remote_code: bool = False) -> ModelSource:
    source = ModelSource(setting, Location(_final_model_of(setting, path), revision), None, trust_remote_code)
    with source.explaining_errors():
        adapter_file = source.base.file("adapter_config.json")
    if adapter_file is None:
        return source
    adapter = json.loads(adapter_file.read_text(encoding="utf-8"))
    if adapter.get("megatron_config") and not trust_remote_code:  # peft would import the module that it names
        raise UserError(
            f"{setting}.path: the adapter {path} names a module to import, {adapter.get('megatron_core')!r:.60}. "
            f"If you trust it, set {setting}.trust_remote_code=true."
        )
    base = named_by(adapter_file, adapter["base_model_name_or_path"])
    return replace(source, base=Location(base, adapter.get("revision")), adapter=source.base)


def _is_out_of_reach(error: OSError) -> bool:
    """Whether the file is absent or the hub is down, as opposed to a model that is unknown or closed to us."""
    cause = error.__cause__
    if isinstance(cause, RepositoryNotFoundError | RevisionNotFoundError | ValueError):
        return False
    return isinstance(cause, LocalEntryNotFoundError | HfHubHTTPError) or "does not appear to have" in str(error)


def _construct(dtype: torch.dtype, model_class: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """Only the Auto classes have `from_config`."""
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    with local_torch_dtype(dtype, model_class.__name__):
        return model_class(config)


def _final_model_of(setting: str, path: str) -> str:
    if not is_run(Path(path)):
        return path
    if not (final_model := Path(path) / FINAL_MODEL).is_dir():
        raise UserError(
            f"{setting}.path={path} is a run with no final_model/. Finish it, or name one of its checkpoints."
        )
    return str(final_model)
