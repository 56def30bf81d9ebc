"""Where a model's files are: on the hub, in a folder, under an adapter, or in an earlier run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from exp.errors import UserError, first_line

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


@dataclass(frozen=True)
class Location:
    path: str
    revision: str | None = None

    def file(self, name: str) -> Path | None:
        found = cached_file(
            self.path,
            name,
            revision=self.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return Path(found) if found else None

    def has_weights(self, *names: str) -> bool:
        """In the first of these files that exists, or in its shards. Fetches them unless offline."""
        for name in names:
            if self.file(name):
                return True
            if index := self.file(f"{name}.index.json"):
                return all(map(self.file, set(json.loads(index.read_bytes())["weight_map"].values())))
        return False


@dataclass(frozen=True)
class Source:
    setting: str  # the config section that named this model, for errors
    base: Location
    adapter: Location | None = None
    trust_remote_code: bool = False

    def options(self, location: Location) -> dict[str, Any]:
        return {"revision": location.revision, "trust_remote_code": self.trust_remote_code}

    def read_config(self) -> PreTrainedConfig:
        with self.explaining_errors():
            return AutoConfig.from_pretrained(self.base.path, **self.options(self.base))

    def skeleton(self, model_class: Any, dtype: Any) -> PreTrainedModel:
        """The model on the `meta` device, where it has its shapes and takes no memory."""
        config, folder = self.read_config(), Path(self.base.path)
        if folder.is_dir() and not any(file.suffix in _WEIGHT_SUFFIXES for file in folder.rglob("*")):
            raise UserError(
                f"{self.setting}.path: {folder} has no weights. Give the folder that the model was saved to."
            )
        dtype = config.dtype or torch.float32 if dtype == "auto" else dtype
        with self.explaining_errors(), torch.device("meta"):
            if hasattr(model_class, "_from_config"):
                return model_class._from_config(config, dtype=dtype)
            return model_class.from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code)

    def fetch_weights(self) -> str:
        with self.explaining_errors():
            self.base.file("generation_config.json")
            found = self.base.has_weights("model.safetensors", "pytorch_model.bin") and (
                not self.adapter or self.adapter.has_weights("adapter_model.safetensors", "adapter_model.bin")
            )
        name = (self.adapter or self.base).path
        if not found:
            raise UserError(f"{self.setting}.path: the weights of {name} can't be found.")
        return name

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError) as error:
            if "trust_remote_code" in str(error):
                problem = f"it brings its own code. If you trust that code, set {self.setting}.trust_remote_code=true."
            elif isinstance(error, OSError):
                problem = f"{first_line(error)}\nCheck the name or folder; a gated model needs HF_TOKEN."
            else:
                problem = first_line(error)
            raise UserError(f"{self.setting}.path: can't load {self.base.path}: {problem}") from error


def find_source(setting: str, path: str, revision: str | None = None, trust_remote_code: bool = False) -> Source:
    source = Source(setting, Location(_final_model_of(setting, path), revision), None, trust_remote_code)
    with source.explaining_errors():
        adapter_file = source.base.file("adapter_config.json")
    if adapter_file is None:
        return source
    adapter = json.loads(adapter_file.read_text(encoding="utf-8"))
    return replace(
        source, base=Location(adapter["base_model_name_or_path"], adapter.get("revision")), adapter=source.base
    )


def _final_model_of(setting: str, path: str) -> str:
    if not (Path(path) / "run.json").exists():
        return path
    if not (final_model := Path(path) / "final_model").is_dir():
        raise UserError(
            f"{setting}.path={path} is a run with no final_model/. Finish it, or name one of its checkpoints."
        )
    return str(final_model)
