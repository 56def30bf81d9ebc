"""`reward=rm`: a sequence classifier with its own tokenizer."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel

from exp.config.components import import_object
from exp.config.schema import DType, HubIdOrFolder
from exp.data.records import Text
from exp.errors import UserError
from exp.models.source import Source, find_source
from exp.models.tokenizer import read_tokenizer
from exp.rewards.inputs import FORM_DESCRIPTIONS, Encoding, Form, InputEncoder, usual_form

Score = Literal["logit", "probability"]


@dataclass(frozen=True)
class Usage:
    form: Form | None = None
    label: str | None = None
    score: Score = "logit"


# Kept by model, not in the YAML, so that another `path` doesn't inherit how this one is read.
_KNOWN_USAGE = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": Usage("reply", "POSITIVE", "probability"),
    "distilbert-base-uncased-finetuned-sst-2-english": Usage("reply", "POSITIVE", "probability"),
}


class RewardModel:
    def __init__(
        self,
        path: HubIdOrFolder,
        input: Form | Literal["auto"] = "auto",
        label: int | str | None = None,
        score: Score | None = None,
        max_length: PositiveInt | None = None,
        batch_size: PositiveInt = 16,
        dtype: DType = "auto",
        revision: str | None = None,
        model_class: str | None = None,
        trust_remote_code: bool = False,
        *,
        device: torch.device,
        setting: str = "reward.rm",
    ) -> None:
        source = find_source(setting, path, revision, trust_remote_code)
        config, tokenizer = source.read_config(), read_tokenizer(source)
        usage = _KNOWN_USAGE.get(path, Usage())
        form = (usage.form or usual_form(tokenizer)) if input == "auto" else input
        if form == "chat" and not tokenizer.chat_template:
            raise UserError(f"{setting}.input=chat, but {path} has no chat template. Use text, pair or reply.")
        _check_has_head(source, config, model_class)
        self.label = _label_index(config, usage.label if label is None else label, setting)
        self._score = score or usage.score
        self._encoder = InputEncoder(tokenizer, form, max_length or _length_limit(config, tokenizer.model_max_length))
        self.source, self.tokenizer = source, tokenizer
        self._batch_size = batch_size
        self._metric_prefix = setting.replace("reward.", "rewards/")
        self.model = _load_classifier(source, model_class, dtype, device)
        output = f" of {config.id2label[self.label]}" if config.num_labels > 1 else ""
        self.description = f"{path} reads {FORM_DESCRIPTIONS[form]}; {self._score}{output}"

    def reads(self, prompt: Text, completion: Text) -> str:
        return str(self.tokenizer.decode(self._encoder.encode(prompt, completion)[0]["input_ids"]))

    def __call__(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        log_metric: Callable[[str, float], None] | None = None,
        **_: Any,
    ) -> list[float]:
        encodings, cuts = zip(*map(self._encoder.encode, prompts, completions), strict=True)
        if log_metric:
            log_metric(f"{self._metric_prefix}/cut_ratio", sum(cuts) / len(cuts))
        by_length = sorted(range(len(encodings)), key=lambda row: len(encodings[row]["input_ids"]))
        scores: dict[int, float] = {}
        for start in range(0, len(by_length), self._batch_size):
            rows = by_length[start : start + self._batch_size]
            scores.update(zip(rows, self._score_batch([encodings[row] for row in rows]), strict=True))
        return [scores[row] for row in range(len(encodings))]

    @torch.no_grad()
    def _score_batch(self, encodings: list[Encoding]) -> list[float]:
        config = self.model.config.get_text_config()
        declared_pad = config.pad_token_id
        if declared_pad is None:
            # A decoder scores the last token that isn't padding, so pad with one that ends no text.
            last_tokens = {encoding["input_ids"][-1] for encoding in encodings}
            config.pad_token_id = next(token for token in itertools.count() if token not in last_tokens)
        try:
            logits = self.model(**_right_padded(encodings, config.pad_token_id, self.model.device)).logits.float()
        finally:
            config.pad_token_id = declared_pad
        if self._score == "probability":
            independent = logits.shape[-1] == 1 or config.problem_type == "multi_label_classification"
            logits = logits.sigmoid() if independent else logits.softmax(-1)
        return logits[:, self.label].tolist()


def _right_padded(encodings: list[Encoding], pad_id: int, device: torch.device) -> dict[str, torch.Tensor]:
    width = max(len(encoding["input_ids"]) for encoding in encodings)
    rows = [{**encoding, "attention_mask": [1] * len(encoding["input_ids"])} for encoding in encodings]
    fills = {name: pad_id if name == "input_ids" else 0 for name in rows[-1]}
    return {
        name: torch.tensor([(row.get(name, []) + [fill] * width)[:width] for row in rows], device=device)
        for name, fill in fills.items()
    }


def _check_has_head(source: Source, config: PreTrainedConfig, model_class: str | None) -> None:
    saved_as = (config.architectures or [""])[0]
    if source.adapter:
        raise UserError(f"{source.setting}.path is a LoRA adapter. Merge it into its base model, and give that folder.")
    if saved_as.endswith(("CausalLM", "LMHeadModel", "MaskedLM")) and not model_class:
        raise UserError(f"{source.setting}.path={source.base.path} is a {saved_as}: give a sequence classifier.")


def _label_index(config: PreTrainedConfig, label: int | str | None, setting: str) -> int:
    names = [config.id2label[index] for index in range(config.num_labels)]
    if label is None and len(names) == 1:
        return 0
    if isinstance(label, int) and 0 <= label < len(names):
        return label
    if isinstance(label, str) and label.lower() in (lowered := [name.lower() for name in names]):
        return lowered.index(label.lower())
    problem = "The reward model has several outputs" if label is None else f"The reward model has no output {label!r}"
    raise UserError(f"{problem}. Set {setting}.label to the one to reward, by name or index: {', '.join(names)}.")


def _length_limit(config: PreTrainedConfig, tokenizer_limit: int) -> int:
    return min(getattr(config.get_text_config(), "max_position_embeddings", None) or tokenizer_limit, tokenizer_limit)


def _load_classifier(source: Source, class_path: str | None, dtype: str, device: torch.device) -> PreTrainedModel:
    setting = source.setting
    loader = import_object(class_path, f"{setting}.model_class") if class_path else AutoModelForSequenceClassification
    if device.type == "meta":
        return source.skeleton(loader, dtype if dtype == "auto" else getattr(torch, dtype))
    if dtype == "auto":  # which, to transformers, means the checkpoint's own
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = "auto" if has_bf16 else "float32"
    with source.explaining_errors():
        model, loading = loader.from_pretrained(
            source.base.path, dtype=dtype, output_loading_info=True, **source.options(source.base)
        )
    if missing := sorted(loading["missing_keys"]):
        raise UserError(
            f"{setting}.path={source.base.path} has no weights for {missing[0]}, so its scores would be random. "
            f"Give a trained classifier, or its own class as {setting}.model_class."
        )
    return model.to(device).eval()
