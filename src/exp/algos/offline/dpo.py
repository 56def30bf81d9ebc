"""`algo=dpo`: Direct Preference Optimization (Rafailov et al., 2023)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import trl
from transformers import PreTrainedModel

from exp.algos.offline.base import FULL_FIELDS, TRL_DATA_FIELDS, OfflineAlgorithm, Parts
from exp.algos.offline.replies import ReplyTokenizer, identical_replies, judge_pair
from exp.algos.offline.trainers import DPOTrainer
from exp.config.scale import Sizes
from exp.config.schema import RunConfig
from exp.data.chat.encoding import PromptEncoder
from exp.data.rows import Record
from exp.errors import UserError
from exp.models.policy import disable_dropout
from exp.training.estimates.plan import describe_kl

# TRL would refuse another at the first step.
_LOSSES = (
    "sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot aot_unpaired apo_zero apo_down discopop sft "
    "sigmoid_norm udpo"
).split()


@dataclass
class DPOConfig(trl.DPOConfig):
    UNUSED: ClassVar[dict[str, str | None]] = {
        **TRL_DATA_FIELDS,
        **dict.fromkeys(("precompute_ref_log_probs", "precompute_ref_batch_size", "padding_free")),
    }


class Pairs(ReplyTokenizer):
    def __call__(self, record: Record) -> Record:
        prompt, (chosen, rejected), was_cut = self.encode(record, ["chosen", "rejected"])
        if chosen == rejected:
            raise identical_replies(self.max_length)
        length = len(prompt) + max(len(chosen), len(rejected))
        return {
            "prompt_ids": prompt,
            "chosen_ids": chosen,
            "rejected_ids": rejected,
            "length": length,
            "was_cut": was_cut,
        }

    def show(self, record: Record) -> list[str]:
        labels = {"prompt": "it reads", "chosen": "and learns to prefer", "rejected": "to"}
        return [f"{label} {self.encoder.tokenizer.decode(record[f'{part}_ids'])!r}" for part, label in labels.items()]


class DPO(OfflineAlgorithm):
    """A reply's score is `trainer.beta` times the log of how much likelier it has become since the start.

    Evaluation reports the share of held-out pairs whose chosen reply scores higher, and that stands for the reward.
    Pairs with equal scores in columns such as `score_chosen` and `score_rejected` are left out. DPO can't teach a base
    model to stop, so begin such a model with SFT.
    """

    name, title, kind = "dpo", "DPO", "pair"
    argument_class = DPOConfig
    has_reference = True
    learning_rates = 5e-5, 1e-6
    full_sizes = Sizes((5e-6, 5e-7), batch=64, eval_every=200, trainer={**FULL_FIELDS, "warmup_steps": 0.1})

    def complete(self, config: RunConfig) -> RunConfig:
        config = super().complete(config)
        if config.trainer.get("sync_ref_model") and config.model.lora:
            raise UserError("trainer.sync_ref_model needs a reference of its own: model.lora=null.")
        if config.trainer.get("beta") == 0:
            raise UserError("trainer.beta=0 makes every score 0, so DPO learns nothing. Raise it.")
        losses = config.trainer.get("loss_type", [])
        for loss in sorted({*([losses] if isinstance(losses, str) else losses)} - set(_LOSSES)):
            raise UserError(f"trainer.loss_type={loss} is not one of {', '.join(_LOSSES)}.")
        return config

    def describe_objective(self, config: RunConfig) -> list[tuple[str, str]]:
        losses, beta = config.trainer.get("loss_type", "sigmoid"), config.trainer.get("beta") or DPOConfig.beta
        kl = describe_kl(beta, "trainer.beta", "implicit in the loss")
        return [("loss", losses if isinstance(losses, str) else " plus ".join(losses)), kl]

    def tokenizer_of_records(self, encoder: PromptEncoder, max_length: int) -> Pairs:
        return Pairs(encoder, max_length)

    def build_trainer(self, parts: Parts, model: PreTrainedModel, arguments: Any) -> DPOTrainer:
        # TRL would load the reference by name, and so miss a custom class, a revision or a merged adapter.
        reference = None if parts.job.config.model.lora else parts.loader.load_start().requires_grad_(False)
        for network in filter(None, (model, reference)) if arguments.disable_dropout else ():
            disable_dropout(network)  # TRL's switch misses the attention's
        parts.teach_ends(model)
        data = {"train_dataset": parts.splits.train, "processing_class": parts.loader.tokenizer}
        return DPOTrainer(model, reference, arguments, **data)

    def judge(self, record: Record, measures: dict[str, float]) -> tuple[float, dict[str, float]]:
        return judge_pair(record, measures)
