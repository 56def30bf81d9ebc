"""`reward=rm`: a sequence classifier with its own tokenizer."""

import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification

from exp.config.schema import DType, HubIdOrFolder
from exp.data.chat.transcripts import RAW_PROMPT
from exp.data.parsing.cells import column_of, value_at, values_at
from exp.data.records import TEMPLATE_OPTIONS, Text, final_message
from exp.data.rows import Record
from exp.errors import UserError
from exp.models.classifier import ClassifierLoader, length_limit
from exp.models.precision import computes_in_float32
from exp.models.source import ModelSource, find_source
from exp.models.tokenizer import read_tokenizer
from exp.progress import made_progress
from exp.rewards.model_inputs import RENDERED, Encoding, Form, InputEncoder, Score, usage_of, usual_form
from exp.rewards.protocol import RewardFunction, with_prefill_moved
from exp.rollout.attention import without_cudnn
from exp.rollout.packing import Pack, Tokens, plan_packs
from exp.rollout.scorer import packed
from exp.rollout.self_check import check_layers, check_packed_states

_PACK_TOKENS = 1024


class BatchedClassifier:
    """Scores many texts at once, each exactly as if it were alone.

    `at_last_token` overrules transformers, which scores a decoder's last token that isn't its padding token.
    """

    def __init__(self, model: PreTrainedModel, batch_size: int, at_last_token: bool, sample: Encoding) -> None:
        self._model, self._batch_size, self._at_last_token = model, batch_size, at_last_token
        alone, padded = (self._forward([sample], len(sample["input_ids"]) + pads) for pads in (0, 5))
        tolerance = 1e-5 if computes_in_float32(model) else 0.05
        self._may_pad = torch.allclose(alone, padded, rtol=tolerance, atol=tolerance)  # FNet, for one, sees padding
        if not self._may_pad:
            logging.getLogger(__name__).warning(
                "Padding changes the scores of %s, so only texts of equal length share a batch.", model.name_or_path
            )

    def logits(self, encodings: Sequence[Encoding]) -> Tensor:
        """[texts, labels]"""
        found: dict[int, Tensor] = {}
        for rows, logits in self._in_packs(encodings) if self._can_pack else self._in_padded_batches(encodings):
            found.update(zip(rows, logits, strict=True))
            made_progress()
        return torch.stack([found[row] for row in range(len(encodings))])

    @cached_property
    @torch.no_grad()
    def _can_pack(self) -> bool:
        """Whether it is a decoder under transformers' usual head, which reads the state of one token."""
        model = self._model
        if model.device.type != "cpu" or type(model).forward is not GenericForSequenceClassification.forward:
            return False
        return self._batch_size > 1 and not (check_layers(model, sys.maxsize) or check_packed_states(model.base_model))

    def _in_packs(self, encodings: Sequence[Encoding]) -> Iterator[tuple[list[int], Tensor]]:
        """A prompt is read once for all of its replies. A pack is about as large as a padded batch, at most."""
        texts = [Tokens(self._through_scored_token(encoding["input_ids"]), (0,)) for encoding in encodings]
        longest = max(len(text.prompt_ids) for text in texts)
        for rows in plan_packs(texts, min(self._batch_size * longest, max(_PACK_TOKENS, 2 * longest))):
            pack = Pack([texts[row] for row in rows], self._model.device)
            with torch.no_grad(), packed(self._model):
                inputs = {"input_ids": pack.input_ids, "position_ids": pack.position_ids, "layout": pack.layout}
                states = self._model.base_model(**inputs, use_cache=False).last_hidden_state[0]
                logits = self._model.score(states).float()
            yield rows, logits

    def _through_scored_token(self, ids: list[int]) -> tuple[int, ...]:
        pad = None if self._at_last_token else self._model.config.get_text_config().pad_token_id
        return tuple(ids[: 1 + next((place for place in reversed(range(len(ids))) if ids[place] != pad), 0)])

    def _in_padded_batches(self, encodings: Sequence[Encoding]) -> Iterator[tuple[list[int], Tensor]]:
        for rows in self._batches(encodings):
            batch = [encodings[row] for row in rows]
            yield rows, self._forward(batch, len(batch[-1]["input_ids"]))

    def _batches(self, encodings: Sequence[Encoding]) -> Iterator[list[int]]:
        """Of similar lengths, the longest last."""
        config = self._model.config

        def must_match(row: int) -> tuple[Any, ...]:
            ids = encodings[row]["input_ids"]
            ends = ids.count(config.eos_token_id) if config.is_encoder_decoder else 0  # BART refuses unequal counts
            return ends, 0 if self._may_pad else len(ids)

        order = sorted(range(len(encodings)), key=lambda row: (must_match(row), len(encodings[row]["input_ids"])))
        for _, group in itertools.groupby(order, must_match):
            while rows := list(itertools.islice(group, self._batch_size)):
                yield rows

    @torch.no_grad()
    def _forward(self, encodings: Sequence[Encoding], width: int) -> Tensor:
        config = self._model.config.get_text_config()
        declared_pad = config.pad_token_id
        if declared_pad is None or self._at_last_token:
            last_tokens = {encoding["input_ids"][-1] for encoding in encodings}
            config.pad_token_id = next(token for token in itertools.count() if token not in last_tokens)
        try:
            inputs = right_padded(encodings, width, config.pad_token_id, self._model.device)
            with without_cudnn():
                return self._model(**inputs).logits.float()
        finally:
            config.pad_token_id = declared_pad


class RewardModel(RewardFunction):
    """Any sequence classifier will do, with its own tokenizer. `dry_run=true` shows the very text that it reads.

    Each rank holds a whole copy, under ZeRO-3 too. Its weights load when it is first used. A model from
    `algo=reward_model` brings its own `input`, `source`, `append_eos` and `max_length`.

    Args:
        path: A hub id, or a model, adapter or run folder. On the built-in prompts it defaults to the demonstration's
            sentiment classifier.
        input: What it reads. `chat` is the conversation through its own chat template, `pair` the prompt and the reply
            as a sentence pair, and `text` the prompt followed by the reply. `auto` takes the first of those three that
            its tokenizer supports. `reply` is the reply alone. `transcript` is a pair whose prompt has `Human:` and
            `Assistant:` turns. `source_pair` is a pair of the reply and its source text, and `source_text` joins those
            two with the BOS token.
        label: The output to reward, by name or index. It is required if the model has several. The demonstration
            takes `NEGATIVE` on `dataset=reviews`.
        score: The `logit`, or the `probability`, which is a softmax over the labels or the sigmoid of a single output.
            `null` takes the logit, except for distilbert's SST-2 classifier. `experiment=quickstart` takes its logit.
        source: The column that the `source_` inputs read, which may be `prompt`. `null` takes `post`.
        append_eos: End each input with the EOS token, for a model that was trained with one that its tokenizer doesn't
            add.
        position: Where a decoder is scored. `auto` is its last token that is not padding, as transformers trains it.
            `last` is the very last, for a model trained at an EOS that is also its padding token.
        max_length: The most tokens that it reads. `null` takes the model's limit. A longer input loses the start of its
            prompt or the end of its source, and only then the end of the reply.
        batch_size: Texts in a forward pass.
        dtype: `auto` keeps the checkpoint's number format on a GPU with bfloat16, and keeps bfloat16 on a CPU that has
            it. Otherwise it is float32. In bfloat16, a score's rounding can vary with the batch.
        revision: A commit, tag or branch on the hub.
        model_class: The import path of a class with `from_pretrained`, to load it with.
        trust_remote_code: Let the model's repository run its own code.
    """

    source: ModelSource

    def __init__(
        self,
        path: HubIdOrFolder,
        input: Form | Literal["auto"] = "auto",
        label: int | str | None = None,
        score: Score | None = None,
        source: str | None = None,
        append_eos: bool | None = None,
        position: Literal["auto", "last"] = "auto",
        max_length: PositiveInt | None = None,
        batch_size: PositiveInt = 16,
        dtype: DType = "auto",
        revision: str | None = None,
        model_class: str | None = None,
        trust_remote_code: bool = False,
        *,
        device: torch.device,
        has_bf16: bool = False,
        setting: str = "reward.rm",
    ) -> None:
        self.source = find_source(setting, path, revision, trust_remote_code)
        self._loader, self.tokenizer = ClassifierLoader(self.source, model_class, device), read_tokenizer(self.source)
        config, usage = self._loader.config, usage_of(self.source)
        form = (usage.form or usual_form(self.tokenizer)) if input == "auto" else input
        limit = _length_limit(config, self.tokenizer.model_max_length, max_length or usage.max_length, setting)
        append_eos = usage.append_eos if append_eos is None else append_eos
        self.encoder = InputEncoder(self.tokenizer, form, limit, source or usage.source, append_eos, setting)
        self.label = _label_index(config, usage.label if label is None else label, setting)
        self._score, self._at_last_token = score or usage.score, position == "last"
        self.range = (0, 1) if self._score == "probability" else None
        self._batch_size, self._dtype, self._has_bf16 = batch_size, dtype, has_bf16
        self._metric_prefix = setting.replace("reward.", "rewards/")
        output = f" of {config.id2label[self.label]}" if config.num_labels > 1 else ""
        self.description = f"{path} reads {self.encoder.describe()}; {self._score}{output}"

    @cached_property
    def model(self) -> PreTrainedModel:
        model = self._loader.load(self._dtype, self._has_bf16)
        if self.source.adapter and (config := model.config.get_text_config()).pad_token_id is None:
            config.pad_token_id = self.tokenizer.pad_token_id  # an adapter saves only the tokenizer's
        return model

    def reads(self, record: Record, completion: Text, rendered_prompt: str) -> str:
        prompt, completion, rendered_prompt = with_prefill_moved(record["prompt"], completion, rendered_prompt)
        source = {self.encoder.source: value_at(record, self.encoder.source)}
        record = {**record, **source, "prompt": prompt, RENDERED: rendered_prompt}
        return str(self.tokenizer.decode(self._encode(record, completion)[0]["input_ids"]))

    def __call__(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float]:
        names = (RAW_PROMPT, RENDERED, TEMPLATE_OPTIONS, self.encoder.source)
        read = {name: values_at(columns, name) for name in names if column_of(name, columns)}
        records = [{**{name: read[name][row] for name in read}, "prompt": p} for row, p in enumerate(prompts)]
        encodings, cuts = zip(*map(self._encode, records, completions), strict=True)
        if log_metric:
            log_metric(f"{self._metric_prefix}/cut_ratio", sum(cuts) / len(cuts))
        logits = self._batched.logits(encodings)
        if self._score == "probability":
            independent = logits.shape[-1] == 1 or self.model.config.problem_type == "multi_label_classification"
            logits = logits.sigmoid() if independent else logits.softmax(-1)
        return logits[:, self.label].tolist()

    def _encode(self, record: Record, completion: Text) -> tuple[Encoding, bool]:
        if RENDERED not in record:  # so no policy wrote it
            return self.encoder.encode(record, completion)
        reply = final_message(completion)
        return self.encoder.encode(record, [{**reply, "content": self.encoder.as_text(reply["content"])}])

    @cached_property
    def _batched(self) -> BatchedClassifier:
        sample, _ = self.encoder.encode({self.encoder.source: "a day", "prompt": "a day"}, "it was good")
        return BatchedClassifier(self.model, self._batch_size, self._at_last_token, sample)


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


def _length_limit(config: PreTrainedConfig, tokenizer_limit: int, asked: int | None, setting: str) -> int:
    if asked and asked > (positions := length_limit(config, sys.maxsize)):
        raise UserError(f"{setting}.max_length={asked}, but the model has {positions} positions. Lower it.")
    return asked or length_limit(config, tokenizer_limit)


def right_padded(
    encodings: Sequence[Encoding], width: int, pad_id: int, device: torch.device | None = None
) -> dict[str, Tensor]:
    rows = [{**encoding, "attention_mask": [1] * len(encoding["input_ids"])} for encoding in encodings]
    fills = {name: pad_id if name == "input_ids" else 0 for name in rows[-1]}
    return {
        name: torch.tensor([(row.get(name, []) + [fill] * width)[:width] for row in rows], device=device)
        for name, fill in fills.items()
    }
