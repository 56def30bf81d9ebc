"""Turn the trainer's saved weights into a folder that plain transformers or peft can load."""

import shutil
from pathlib import Path

import torch
from huggingface_hub import HfApi
from peft import PeftModel
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from exp.config.schema import ExportConfig
from exp.errors import UserError, first_line
from exp.models.adapter import merged, with_adapter
from exp.models.policy import PolicyLoader
from exp.models.rounding import Rounding
from exp.models.sharding import unsharded
from exp.models.source import Location
from exp.run_paths import owning_run


def saves_adapter(policy: PolicyLoader, export: ExportConfig) -> bool:
    """An adapter is merged if it has no base to name: on top of another one, or on a run's model, which may change."""
    base = Path(policy.source.base.path)
    has_base = policy.source.adapter is None and owning_run(base) != base.parent
    return policy.saves_adapters and policy.config.lora is not None and not export.merge and has_base


def save_stop_tokens(model: torch.nn.Module, folder: Path) -> None:
    """peft saves an adapter without the generation config, which holds them."""
    if isinstance(model, PeftModel) and (settings := getattr(model, "generation_config", None)):
        settings.to_json_file(folder / GENERATION_CONFIG_NAME, use_diff=True)


def merge_in_place(folder: Path, policy: PolicyLoader, dtype: str = "auto") -> Rounding:
    """Into the base as it was in training. Only the layer that is being merged has a copy in float32."""
    base, rounding = policy.load_for_merging(policy.precision.weights), Rounding()
    if dtype == "float32":
        base = base.float()
    with unsharded():
        model = merged(with_adapter(base, Location(str(folder)), "model", torch_device="cpu"), rounding)
    if (folder / GENERATION_CONFIG_NAME).exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    model.save_pretrained(folder)
    for file in folder.glob("adapter_*"):
        file.unlink()
    return rounding


def publish(staged: Path, final: Path) -> None:
    """A `final_model/` that exists is complete."""
    (staged / "training_args.bin").unlink(missing_ok=True)  # a pickle, and config.yaml says the same
    shutil.rmtree(final, ignore_errors=True)
    staged.rename(final)


def check_hub_access(export: ExportConfig) -> None:
    """Find a missing login before training, not after."""
    if export.hub_id:
        try:
            HfApi().whoami()
        except Exception as error:
            raise UserError(f"export.hub_id needs a hub login: set HF_TOKEN. ({first_line(error)})") from error


def push(folder: Path, export: ExportConfig) -> None:
    if export.hub_id:
        api = HfApi()
        repository = api.create_repo(export.hub_id, private=export.private, exist_ok=True)
        api.upload_folder(repo_id=repository.repo_id, folder_path=folder)
