"""A judge whose weights are on this rank's device."""

import logging
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedModel

from exp.config.schema import DatasetConfig
from exp.data.chat.dialect import OPENED_THOUGHT, THINK, THOUGHT_END
from exp.data.chat.encoding import PromptEncoder
from exp.errors import UserError
from exp.models import dry_load
from exp.models.adapter import dequantized, merge_adapter, with_adapter
from exp.models.classifier import length_limit
from exp.models.precision import frozen_dtype
from exp.models.source import ModelSource
from exp.models.tokenizer import declared_end_ids, read_tokenizer
from exp.models.trunk import is_language_model, language_model_class
from exp.progress import made_progress
from exp.rewards.judge.verdicts import CUE, Answer, before_verdict
from exp.rollout.attention import without_cudnn
from exp.rollout.record import Request
from exp.rollout.sampler import Sampler, Speed
from exp.rollout.settings import Sampling

_CUE_TOKENS = 16  # room for what is put between the reasons and the verdict


class LocalJudge:
    """It decodes greedily. Given `verdicts`, it reads their probabilities after its reasons."""

    def __init__(
        self,
        source: ModelSource,
        device: torch.device,
        dtype: str,
        batch_size: int,
        max_new_tokens: int,
        template_options: dict[str, Any],
        verdicts: Sequence[str] = (),
        has_bf16: bool = False,
    ) -> None:
        self.source, self._device, self._dtype, self._batch_size = source, device, dtype, batch_size
        self._config, self.tokenizer = source.read_config(), read_tokenizer(source)
        self._max_new_tokens, self._verdicts, self._has_bf16 = max_new_tokens, verdicts, has_bf16
        self._context = length_limit(self._config.get_text_config(), sys.maxsize)
        self._check_model()
        self._encoder = PromptEncoder(self.tokenizer, DatasetConfig.model_validate({"_target_": ""}), template_options)
        self._verdict_ids, self._first_verdicts_length = self._tokens_of(verdicts) if verdicts else ([], 0)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def _check_model(self) -> None:
        setting, saved_as = self.source.setting, (self._config.architectures or [""])[0]
        is_decoder = is_language_model(self._config) or hasattr(self._config, "auto_map")
        if not is_decoder or saved_as.endswith(("Classification", "MaskedLM")):
            raise UserError(
                f"{setting}.path={self.source.named.path} is not a causal language model. For a classifier, use "
                "reward=rm."
            )
        if self._max_new_tokens + _CUE_TOKENS >= self._context:
            raise UserError(
                f"{setting}.max_new_tokens={self._max_new_tokens} leaves no room in the judge's context of "
                f"{self._context} tokens. Lower it."
            )

    def _tokens_of(self, verdicts: Sequence[str]) -> tuple[list[int], int]:
        """The token at which each parts from the others, and the first one's length from there. Many tokenizers
        write the space before a digit as a token of its own."""
        rows = [self.tokenizer.encode(f"{CUE} {verdict}", add_special_tokens=False) for verdict in verdicts]
        shared = len(os.path.commonprefix(rows))  # noqa: RUF071
        firsts = [row[shared] if len(row) > shared else None for row in rows]
        for verdict, first in zip(verdicts, firsts, strict=True):
            if first in (None, self.tokenizer.unk_token_id) or firsts.count(first) > 1:
                raise UserError(
                    f"{self.source.setting}.probabilities needs a token that tells each verdict from the others, and "
                    f"the judge has none for {verdict!r}. Use single digits, or words such as [no,yes], as "
                    f"{self.source.setting}.verdicts."
                )
        return [row[shared] for row in rows], len(rows[0]) - shared

    @cached_property
    def model(self) -> PreTrainedModel:
        source, model_class, dtype = self.source, language_model_class(self._config), self._dtype
        skeleton = source.skeleton(model_class, dtype if dtype == "auto" else getattr(torch, dtype))
        with source.explaining_errors():
            files = source.base.weight_files(download=self._device.type != "meta")
        if files and not (source.trust_remote_code or hasattr(self._config, "quantization_config")):
            dry_load.check_weights(source, skeleton, files, may_be_new=False)
        if self._device.type == "meta":
            return skeleton
        chosen = frozen_dtype(dtype, self._device, self._has_bf16, self._config, bool(source.adapter))
        options = {"dtype": chosen, **source.options(source.base)}
        with source.explaining_errors(), torch.random.fork_rng([]):
            model = model_class.from_pretrained(source.base.path, device_map={"": self._device}, **options)
            if source.adapter:
                model = merge_adapter(with_adapter(dequantized(model), source.adapter, source.setting))
        return model.eval()

    def rendered(self, question: str) -> str:
        return self._encoder.render(question if self._encoder.chat else f"{question}\n\n")

    def answers(self, questions: Sequence[str]) -> Iterator[tuple[str, Answer]]:
        room = self._context - self._max_new_tokens - _CUE_TOKENS
        prompts = {question: self._encode(self.rendered(question)) for question in questions}
        fitting = {question: ids for question, ids in prompts.items() if len(ids) <= room}
        written = dict(zip(fitting, self._write(list(fitting.values())), strict=True))
        for question, ids in prompts.items():
            if question not in written:
                yield question, Answer(problem=f"the question has {len(ids)} tokens, and the judge has room for {room}")
                continue
            text, was_cut = written[question]
            if self._verdicts:
                yield question, self._weigh(self.rendered(question), text)
            else:
                yield question, Answer(text, problem=self._cut if was_cut else "")

    @property
    def _cut(self) -> str:
        return f"the answer was cut at {self.source.setting}.max_new_tokens"

    def _write(self, prompts: Sequence[list[int]]) -> list[tuple[str, bool]]:
        """Each answer, and whether it was cut."""
        if not (self._max_new_tokens and prompts):
            return [("", False)] * len(prompts)
        requests = [Request(tuple(ids), group, 0) for group, ids in enumerate(prompts)]
        rollouts = self._sampler.sample(self.model, requests, self._sampling)
        return [(rollout.text, rollout.stop == "length") for rollout in rollouts]

    @cached_property
    def _sampler(self) -> Sampler:
        sampler = Sampler(self.tokenizer, Speed.on(self._device, True, self._batch_size, None), self.model.dtype)
        if problem := sampler.check_fast_path(self.model, self._context):
            logging.getLogger(__name__).warning("%s uses the stock sampler: %s", self.source.setting, problem)
        return sampler

    @cached_property
    def _sampling(self) -> Sampling:
        return Sampling(self._max_new_tokens, declared_end_ids(self.source) | set(self._encoder.end_ids), temperature=0)

    @torch.no_grad()
    def _weigh(self, opening: str, written: str) -> Answer:
        """One question in a pass, so that no rounding depends on the others."""
        reasons = before_verdict(written)
        if (THINK in reasons or OPENED_THOUGHT.search(opening)) and THOUGHT_END not in reasons:
            reasons += f"\n{THOUGHT_END}\n"
        gap = "\n" if reasons else " " if re.match(r"[\w:]", opening[-1]) else ""  # as after "ASSISTANT:"
        ids = self._encode(f"{opening}{reasons}{gap}{CUE} {self._verdicts[0]}")[: -self._first_verdicts_length]
        if len(ids) > self._context:  # a text may take more tokens than it was written in
            return Answer(written, problem=self._cut)
        inputs = torch.tensor([ids], device=self._device)
        with without_cudnn(), self.model.get_output_embeddings().register_forward_hook(self._unrounded_verdicts):
            logits = self.model(input_ids=inputs, use_cache=False, logits_to_keep=1).logits[0, -1]
        probabilities = logits.cpu().double().softmax(-1)[self._verdict_ids].tolist()
        made_progress()
        if not (math.isfinite(total := sum(probabilities)) and total):
            return Answer(written, problem="the verdicts' probabilities are not numbers above 0")
        return Answer(written, probabilities=probabilities)

    def _unrounded_verdicts(self, head: Any, inputs: tuple[torch.Tensor], logits: torch.Tensor) -> torch.Tensor:
        """Logits in bfloat16 go in steps of an eighth or so, and replies would tie."""
        if not (self._dtype == "auto" and logits.is_cpu and logits.dtype != torch.float32):
            return logits
        ids, logits = self._verdict_ids, logits.float()
        bias = None if head.bias is None else head.bias[ids].float()
        logits[..., ids] = torch.nn.functional.linear(inputs[0].float(), head.weight[ids].float(), bias)
        return logits

    def _encode(self, text: str) -> list[int]:
        return self._encoder.tokenize([text])[0]
