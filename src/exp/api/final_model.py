"""A finished run's model, which answers prompts as it was prompted in training. For `exp generate` and `exp.load`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import cast, get_args

import torch
import transformers
from transformers.utils import GENERATION_CONFIG_NAME

from exp.config.components import checked
from exp.config.measures import as_preference, even
from exp.config.parts import sources_of, training_settings
from exp.config.schema import DatasetConfig, DType, HardwareConfig, ModelConfig, RunConfig
from exp.data.chat.encoding import PromptEncoder
from exp.data.chat.prompting import Prompting, Steering, prompting_folder, saved_template
from exp.data.records import Text
from exp.data.rows import BadRow, Record
from exp.data.splits import load_splits
from exp.errors import UserError
from exp.launch.hardware import resolve_hardware, this_machine
from exp.models.classifier import ClassifierLoader
from exp.models.onednn import onednn_products
from exp.models.policy import PolicyLoader
from exp.models.source import find_source
from exp.models.tokenizer import declared_end_ids
from exp.rollout.record import Request, Rollout
from exp.rollout.sampler import Sampler, Speed
from exp.rollout.settings import Sampling, derive_seed
from exp.runs.continuity import change_of_base
from exp.runs.folder import RunFolder
from exp.runs.lineage import is_merged_in_float32
from exp.runs.trust import check_code
from exp.tasks.part import with_stops
from exp.training.exporting import trained_filters
from exp.worker.process import tune_cpu_memory

_PROMPTS_AT_ONCE = 64
_USUAL_LENGTH = 256
_LOADING = ("model_class", "trust_remote_code", "kwargs")


def check_model_code(folder: RunFolder, flag: str) -> None:
    """Refuses someone else's run if loading its final model would run code. `flag` is how to allow that."""
    if folder.final_model.is_dir():
        model = folder.read_saved_config()["model"]
        check_code(folder, {"model": {name: model[name] for name in _LOADING}}, flag)


def load_final_model(folder: RunFolder, dtype: DType = "auto") -> transformers.PreTrainedModel:
    if dtype not in get_args(DType):
        raise UserError(f"dtype={dtype!r} should be one of {', '.join(map(repr, get_args(DType)))}.")
    hardware = resolve_hardware(HardwareConfig(), this_machine())
    device = torch.device(hardware.device)
    if _holds_reward_model(folder):
        trusted = folder.read_config_values()["model"]["trust_remote_code"]
        return ClassifierLoader(find_source("model", str(folder.path), None, trusted), None, device).load(dtype)
    exact: DType = "float32" if dtype == "auto" and _holds_adapter(folder) else dtype  # a merge in 16 bits adds noise
    model = PolicyLoader(_config_of(folder, exact).model, hardware, device).load_start()
    if (folder.final_model / GENERATION_CONFIG_NAME).exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder.final_model)
    return model.to(device).eval()


class _SamplingLoader(PolicyLoader):
    merges = False


class FinalModel:
    def __init__(
        self,
        folder: RunFolder,
        max_new_tokens: int | None,
        temperature: float,
        spell: Callable[[str], str],
        source: str | None = None,
    ) -> None:
        """`spell` gives an argument's name as the user writes it."""
        if not temperature >= 0 or (max_new_tokens is not None and max_new_tokens < 1):
            raise UserError(f"{spell('temperature')} must be 0 or more, and {spell('max_new_tokens')} 1 or more.")
        self._spell = spell
        config, saved = _config_of(folder), folder.final_model
        name = _chosen_source(config, saved, source, spell("source")) or ""
        part = next(part for part in training_settings(config) if part.name == name)
        saved = prompting_folder(saved, name)
        dataset = part.dataset.model_copy(update={"template": saved_template(saved)})
        hardware = _hardware_for(folder)
        self._device, self._onednn = torch.device(hardware.device), hardware.onednn
        self._loader = _SamplingLoader(config.model, hardware, self._device)
        self._encoder = PromptEncoder(self._loader.tokenizer, dataset, config.trainer.get("chat_template_kwargs"))
        self._prompting = Prompting.read(saved)
        self._steered: Callable[[Text], Text] = lambda prompt: prompt
        usual = min(_USUAL_LENGTH, (self._loader.context_length or 2 * _USUAL_LENGTH) // 2)
        length = max_new_tokens or part.training_limit or usual
        ends = declared_end_ids(self._loader.source) | set(self._encoder.end_ids)
        filters = trained_filters(config.trainer)
        sampling = Sampling(length, ends, temperature, **filters, stop_strings=self._prompting.stop_strings)
        self.sampling = with_stops(sampling, config.trainer.get("generation_kwargs") or {})
        speed = Speed.on(self._device, True, None, None)
        self.sampler = Sampler(self._loader.tokenizer, speed, self._loader.precision.compute)

    def steer(self, given: str | float | Sequence[float] | None) -> None:
        setting = self._spell("preference")
        if not (steering := Steering.read(self._loader.source.named.file)):
            if given is not None:
                raise UserError(f"{setting} steers a model from algo=ric, and this is not one. Remove it.")
            return
        names = list(steering.scales)
        shares = _shares(given, names) if isinstance(given, str) else given
        targets = steering.targets(even(names) if shares is None else as_preference(shares, names, setting))
        self._steered = lambda prompt: steering.prompt(prompt, targets)

    def answer(self, records: Sequence[Record], seed: int) -> Iterator[Rollout]:
        """Each prompt is encoded twice, so that all are checked before the first reply and none is held."""
        if not records:
            return
        weights = self.load(max(len(self.encode(record, n)) for n, record in enumerate(records)))
        requests = (Request(self.encode(record, n), n, derive_seed(seed, n)) for n, record in enumerate(records))
        with self.sampler.serving(weights, self.sampling) as sample:
            while batch := list(islice(requests, _PROMPTS_AT_ONCE)):
                with onednn_products(self._onednn):
                    rollouts = sample(batch)
                yield from rollouts

    def read(self, file: Path) -> Sequence[Record]:
        """The file's prompts, which stay on disk."""
        if not file.exists():
            raise UserError(f"--file {file} does not exist.")
        source = checked(
            DatasetConfig.model_validate({"_target_": "exp.data.files.load_file", "path": str(file)}), "dataset"
        )
        return cast(Sequence[Record], load_splits(source, self._encoder, None, hold_out=False).train)

    def encode(self, record: Record, number: int) -> tuple[int, ...]:
        prompt, encoder = self._prompting.framed(record["prompt"]), self._encoder.for_record(record)
        try:
            encoder.check(prompt, encoder.render(prompt))
            ids = encoder.encode(self._steered(prompt))
        except BadRow as problem:
            raise UserError(f"Prompt {number + 1}: {problem}") from None
        if (context := self._loader.context_length) and len(ids) + self.sampling.max_new_tokens > context:
            raise UserError(
                f"Prompt {number + 1} has {len(ids)} tokens, and the model's context {context}. "
                f"Shorten it, or lower {self._spell('max_new_tokens')} from {self.sampling.max_new_tokens}."
            )
        return tuple(ids)

    def load(self, longest_prompt: int) -> transformers.PreTrainedModel:
        tune_cpu_memory()
        model = self._loader.load_for_sampling().to(self._device)
        self.sampler.check_fast_path(model, longest_prompt + self.sampling.max_new_tokens)
        return model


def _chosen_source(config: RunConfig, model_folder: Path, given: str | None, setting: str) -> str | None:
    """The source of a mix whose prompting to use. It may go unnamed if all are prompted alike."""
    sources = sources_of(config)
    if given and not sources:
        raise UserError(f"{setting} is for a run of dataset=mix, and this is not one. Remove it.")
    ways = {
        (s.system_prompt, s.system_role, s.format, s.template, Prompting.read(prompting_folder(model_folder, name)))
        for name, s in sources.items()
    }
    if given not in sources and (given or len(ways) > 1):
        raise UserError(f"Say which source's prompting to use, with {setting}: {', '.join(sources)}.")
    usual = config.trainer.get("max_completion_length", 0)
    return given or max(sources, key=lambda name: sources[name].max_new_tokens or usual, default=None)


def _shares(text: str, names: Sequence[str]) -> float | list[float]:
    try:
        shares = [float(share) for share in text.strip("[]").split(",")]
    except ValueError:
        raise UserError(f"--preference {text}: give numbers for {', '.join(names)}, with commas between.") from None
    return shares[0] if len(shares) == 1 else shares


def _holds_reward_model(folder: RunFolder) -> bool:
    return (folder.final_model / "reward_usage.json").exists()


def _holds_adapter(folder: RunFolder) -> bool:
    return (folder.final_model / "adapter_config.json").exists()


def _hardware_for(folder: RunFolder) -> HardwareConfig:
    """This machine's. What one CPU trained without bfloat16, another samples without it."""
    here, trained = resolve_hardware(HardwareConfig(), this_machine()), folder.read_saved_config()["hardware"]
    stays_exact = here.device == trained.get("device") == "cpu" and not trained.get("bf16")
    return here.model_copy(update={"bf16": False}) if stays_exact else here


def _config_of(folder: RunFolder, dtype: DType = "auto") -> RunConfig:
    """Its saved model, without what lay outside the folder and may have moved."""
    if not folder.final_model.is_dir():
        raise UserError(f"{folder} has no final_model/. Give the folder of a finished training run.")
    if _holds_reward_model(folder):
        raise UserError(f"{folder} holds a reward model, which scores text and writes none. Use it as reward.rm.path.")
    arguments = [f"dataset.{name}" for name in folder.read_saved_config()["dataset"] if name != "system_prompt"]
    values = folder.read_settings(unneeded=("reward", "env", "algo", "launcher", "trainer", "eval", *arguments))
    kept = {name: values["model"][name] for name in _LOADING}
    if _holds_adapter(folder) and (change := change_of_base(folder)):
        raise UserError(
            f"The base of {folder}'s adapter is no longer the one that it was trained on ({change}), so its replies "
            f"would be wrong. Restore {values['model']['path']}."
        )
    dtype = "float32" if dtype == "auto" and is_merged_in_float32(str(folder.path)) else dtype
    model = ModelConfig(path=str(folder.path), dtype=dtype, **kept).model_dump()
    return RunConfig.model_validate({**values, "model": model, "hardware": {}})
