"""`algo=reward_model`: a Bradley-Terry model of the preferences, which `reward=rm` then reads as it was trained."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import trl
from transformers import PreTrainedModel

from exp.algos.offline.base import FULL_FIELDS, TRL_DATA_FIELDS, OfflineAlgorithm, Parts
from exp.algos.offline.replies import identical_replies, judge_pair
from exp.algos.offline.trainers import RewardTrainer
from exp.config.scale import Sizes
from exp.config.schema import RunConfig
from exp.data.chat.encoding import PromptEncoder
from exp.data.records import TEMPLATE_OPTIONS, THOUGHT_FIELDS, final_message
from exp.data.rows import BadRow, Record
from exp.errors import UserError
from exp.job import Job
from exp.models.classifier import RewardModelLoader
from exp.models.policy import disable_dropout
from exp.rewards.model import right_padded
from exp.rewards.model_inputs import Form, InputEncoder, Usage, usual_form

_SIDES = ("chosen", "rejected")
_BESIDE_CONTENT = {"tool calls": ("tool_calls",), "thought": THOUGHT_FIELDS}


@dataclass
class RewardModelConfig(trl.RewardConfig):
    UNUSED: ClassVar[dict[str, str | None]] = TRL_DATA_FIELDS


@dataclass(frozen=True)
class Comparisons:
    """Through the encoder that `reward=rm` uses, so that training and scoring can't differ."""

    reader: InputEncoder
    max_length: int

    def __call__(self, record: Record) -> Record:
        self._check_is_read_whole(record)
        (chosen, cut), (rejected, other_cut) = (self.reader.encode(record, record[side]) for side in _SIDES)
        if chosen == rejected:
            raise identical_replies(self.max_length)
        length = max(len(chosen["input_ids"]), len(rejected["input_ids"]))
        return {"chosen_input": chosen, "rejected_input": rejected, "length": length, "was_cut": cut or other_cut}

    def _check_is_read_whole(self, record: Record) -> None:
        if record.get(TEMPLATE_OPTIONS) and self.reader.form != "chat":
            raise BadRow("only a chat template shows its tools or chat_template_kwargs. Set algo.input=chat.")
        for side, (part, fields) in itertools.product(_SIDES, _BESIDE_CONTENT.items()):
            reply, texts = final_message(record[side]), partial(self.reader.texts, record)
            if any(map(reply.get, fields)) and texts([reply]) == texts([reply | dict.fromkeys(fields)]):
                raise BadRow(
                    f"the reward model would not read the reply's {part}. Set algo.input=chat, with a chat template "
                    "that writes it, or move it into the content."
                )

    def identity(self) -> Any:
        return [self.reader.identity(), self.max_length]

    def describe(self) -> str:
        return f"it reads {self.reader.describe()}"

    def show(self, record: Record) -> list[str]:
        return [f"{side}: {self.reader.tokenizer.decode(record[f'{side}_input']['input_ids'])!r}" for side in _SIDES]


class TrainRewardModel(OfflineAlgorithm):
    """The model gets a head with one output, and learns to score the chosen reply higher, by the Bradley-Terry loss.

    It may start from a causal model or an encoder. It is saved as whole weights, together with the last three keys
    below and `trainer.max_length`, so `reward.rm.path=RUN` needs no other setting.

    Args:
        head_only: Train only the head, at a default learning rate of 1e-3. Otherwise `model.lora` decides what is
            trained with it.
        input: What the model reads, as for `reward.rm.input`.
        source: The column that the `source_` inputs read.
        append_eos: End each input with the EOS token.
    """

    name, title, kind = "reward_model", "Bradley-Terry reward modelling", "pair"
    argument_class = RewardModelConfig
    learning_rates = 1e-4, 1e-5
    full_sizes: Sizes = Sizes((5e-5, 5e-6), batch=64, eval_every=200, trainer={**FULL_FIELDS, "warmup_steps": 0.03})

    def __init__(
        self,
        head_only: bool = False,
        input: Form | Literal["auto"] = "auto",
        source: str = "post",
        append_eos: bool = False,
    ) -> None:
        self._head_only, self._form, self._source, self._append_eos = head_only, input, source, append_eos
        if head_only:
            self.learning_rates = 1e-3, 1e-3
            self.full_sizes = replace(self.full_sizes, learning_rates=self.learning_rates)

    def complete(self, config: RunConfig) -> RunConfig:
        if config.dataset.system_prompt:
            raise UserError("A reward model is never shown dataset.system_prompt. Set it to null.")
        if self._head_only:
            if config.model.quantization:
                raise UserError("algo.head_only can't be combined with model.quantization. Remove one.")
            config = config.model_copy(update={"model": config.model.model_copy(update={"lora": None})})
        return super().complete(config.model_copy(update={"reward": {}}))  # it writes no replies to score

    def describe_objective(self, config: RunConfig) -> list[tuple[str, str]]:
        centring = config.trainer.get("center_rewards_coefficient")
        return [("loss", "Bradley-Terry" + (f", plus {centring:g} x a pair's squared sum" if centring else ""))]

    def new_loader(self, job: Job) -> RewardModelLoader:
        return RewardModelLoader(job.config.model, job.config.hardware, job.device, self._head_only)

    def tokenizer_of_records(self, encoder: PromptEncoder, max_length: int) -> Comparisons:
        if encoder.template.text and not encoder.chat:
            raise UserError("A reward model can't keep a dataset.template in EasyDistill's form. Set it to null.")
        form = usual_form(encoder.tokenizer) if self._form == "auto" else self._form
        reader = InputEncoder(encoder.tokenizer, form, max_length, self._source, self._append_eos, "algo")
        return Comparisons(reader, max_length)

    def build_trainer(self, parts: Parts, model: PreTrainedModel, arguments: Any) -> RewardTrainer:
        if arguments.disable_dropout:
            disable_dropout(model)
        tokenizer = parts.loader.tokenizer
        collate = partial(_collate, tokenizer.pad_token_id, arguments.pad_to_multiple_of)
        return RewardTrainer(model, arguments, collate, train_dataset=parts.splits.train, processing_class=tokenizer)

    def judge(self, record: Record, measures: dict[str, float]) -> tuple[float, dict[str, float]]:
        return judge_pair(record, measures)

    def describe_use(self, parts: Parts, model_folder: Path) -> None:
        assert isinstance(parts.tokenize, Comparisons)
        reader = parts.tokenize.reader
        Usage(reader.form, source=reader.source, append_eos=reader.append_eos, max_length=reader.max_length).save(
            model_folder
        )


def _collate(pad_id: int, multiple: int | str | None, records: list[Record]) -> dict[str, torch.Tensor]:
    """TRL's own would drop the token types, by which an encoder tells the two texts of a pair apart."""
    encodings = [record[f"{side}_input"] for side in _SIDES for record in records]
    step = multiple if isinstance(multiple, int) else 1
    return right_padded(encodings, -(-max(record["length"] for record in records) // step) * step, pad_id)
