"""`algo=sft`: fine-tune on demonstrations, with the loss on the assistant's words alone."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import trl
from transformers import PreTrainedModel

from exp.algos.offline.base import FULL_FIELDS, TRL_DATA_FIELDS, OfflineAlgorithm, Parts
from exp.algos.offline.replies import ReplyTokenizer
from exp.algos.offline.trainers import SFTTrainer
from exp.config.scale import Sizes
from exp.config.schema import RunConfig
from exp.data.chat.encoding import PromptEncoder
from exp.data.chat.transcripts import RAW_PROMPT
from exp.data.parsing.layouts import is_empty
from exp.data.records import TEMPLATE_OPTIONS, TURN_WEIGHTS, as_messages, as_reply, is_prefilled
from exp.data.rows import LeftOut, Record

Turns = Literal["auto", "last", "all"]
_WHOLE_CONVERSATIONS = ("messages", "conversations", "conversation", "chosen", RAW_PROMPT)  # columns

_UNTRAINED = -100


@dataclass
class SFTConfig(trl.SFTConfig):
    UNUSED: ClassVar[dict[str, str | None]] = {
        **TRL_DATA_FIELDS,
        **dict.fromkeys(("completion_only_loss", "eval_packing")),
        "assistant_only_loss": "algo.turns=all",
        "padding_free": "trainer.packing",
    }


def labelled(prompt: list[int], reply: list[int]) -> Record:
    return {"input_ids": prompt + reply, "labels": [_UNTRAINED] * len(prompt) + reply}


@dataclass(frozen=True)
class Demonstrations(ReplyTokenizer):
    turns: Turns = "auto"

    def __call__(self, record: Record) -> list[Record]:
        """One sequence for all turns, unless the template writes a turn otherwise once a later one follows it."""
        sequences: list[Record] = []
        for turn in self._turns_to_learn(record):
            try:
                prompt, (reply,), was_cut = self.encode(turn, ["completion"])
            except LeftOut:
                if not sequences:
                    raise
                sequences[-1]["was_cut"] = True  # the turns that fit are learnt
                break
            sequence = {**labelled(prompt, reply), "length": len(prompt) + len(reply), "was_cut": was_cut}
            if sequences and prompt[: sequences[-1]["length"]] == sequences[-1]["input_ids"]:
                earlier = sequences.pop()
                sequence["labels"][: earlier["length"]] = earlier["labels"]
            sequences.append(sequence)
        return sequences

    def _turns_to_learn(self, record: Record) -> Iterator[Record]:
        """A row that sets a prompt apart from its completion gives the prompt's turns only to be read."""
        is_conversation = any(record.get(column) for column in _WHOLE_CONVERSATIONS)
        messages, usual = (
            as_messages(record["prompt"]),
            int(is_conversation if self.turns == "auto" else self.turns == "all"),
        )
        weights = record.get(TURN_WEIGHTS) or [None] * len(messages)
        for place in range(1, len(messages) - is_prefilled(messages)):
            reply, weight = as_reply(messages[place]), usual if weights[place] is None else weights[place]
            if weight and messages[place]["role"] == "assistant" and not is_empty(reply):
                yield {"prompt": messages[:place], "completion": reply, TEMPLATE_OPTIONS: record.get(TEMPLATE_OPTIONS)}
        yield record

    def identity(self) -> Any:
        return [super().identity(), self.turns]

    def describe(self) -> str:
        return super().describe() + (
            "; only the last of the assistant's turns is learnt" if self.turns == "last" else ""
        )

    def show(self, record: Record) -> list[str]:
        tokens = zip(record["input_ids"], record["labels"], strict=True)
        decode = self.encoder.tokenizer.decode
        return [
            f"{'and learns' if is_learnt else 'it reads'} {decode([token for token, _ in run])!r}"
            for is_learnt, run in itertools.groupby(tokens, key=lambda token: token[1] != _UNTRAINED)
        ]


class SFT(OfflineAlgorithm):
    """The loss is on each reply and the token that ends it. A pair's chosen reply counts as a demonstration.

    Evaluation reports the held-out `loss`, and minus that loss stands for the reward. If you choose a reward, the
    model's own replies are also sampled and scored.

    Args:
        turns: Which of the assistant's turns are learnt: `all`, or the `last`. `auto` takes all turns of a
            conversation, but only the completion of a row that has a prompt and a completion. A message with `"weight":
            1` is always learnt, and one with `"weight": 0` never.
        keep_unfinished: Also learn the replies that `algo=pairs` cut off at its limit, with no token to end them.
            Without them, a model learns from the teacher's shortest replies alone. If nearly all were cut, it may
            forget how to finish.
    """

    name, title, kind = "sft", "SFT", "demonstration"
    argument_class = SFTConfig
    learning_rates = 2e-4, 2e-5
    full_sizes = Sizes(
        (1e-4, 1e-5), batch=64, eval_every=200, trainer={**FULL_FIELDS, "num_train_epochs": 2, "warmup_steps": 0.03}
    )
    turns: Turns = "auto"
    keep_unfinished = False

    def __init__(self, turns: Turns = "auto", keep_unfinished: bool = False) -> None:
        self.turns, self.keep_unfinished = turns, keep_unfinished

    def describe_objective(self, config: RunConfig) -> list[tuple[str, str]]:
        return [("loss", f"{config.trainer.get('loss_type', SFTConfig.loss_type)}, on the replies' tokens")]

    def tokenizer_of_records(self, encoder: PromptEncoder, max_length: int) -> Demonstrations:
        return Demonstrations(encoder, max_length, self.turns, keeps_unfinished=self.keep_unfinished)

    def build_trainer(self, parts: Parts, model: PreTrainedModel, arguments: Any) -> SFTTrainer:
        parts.teach_ends(model)
        data = {"train_dataset": parts.splits.train, "processing_class": parts.loader.tokenizer}
        return SFTTrainer(model, arguments, packs=arguments.packing, **data)

    def judge(self, record: Record, measures: dict[str, float]) -> tuple[float, dict[str, float]]:
        return -measures["loss"], measures
