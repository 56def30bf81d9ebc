"""TRL's SFT, DPO and reward trainers, on records that we have already tokenized."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
import trl
from accelerate.utils import gather_object, send_to_device
from datasets import Dataset
from rich.console import Console
from torch import Tensor
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from exp.algos.offline.lean import LeanLayers, scoring_only_labels
from exp.data.rows import Record
from exp.models.lora import without_reference_adapter
from exp.private import SupervisedHooks
from exp.progress import made_progress
from exp.rollout.cpu_head import quick_head
from exp.rollout.scorer import language_model
from exp.runs.terminal.console import showing_progress
from exp.training.resumable import Resumable

Measures = dict[str, Tensor]  # each has a value for every record of a batch


class OfflineTrainer(SupervisedHooks, Resumable):
    measure: Callable[[dict[str, Tensor]], Measures]
    stand_in: ClassVar[Record]  # a row that TRL can prepare
    scores_tokens = True
    _tokens = _earlier_tokens = 0  # TRL counts from where this process began

    def __init__(self, *arguments: Any, train_dataset: Dataset, packs: bool = False, **options: Any) -> None:
        """TRL prepares whichever dataset it is given, and our records are tokenized already."""
        given = _packable(train_dataset) if packs else Dataset.from_list([self.stand_in])
        super().__init__(*arguments, train_dataset=given, **options)
        if not packs:
            self.train_dataset = train_dataset
        self.args.remove_unused_columns = False  # the collators take what they need, and `group_by_length` needs more
        reference = getattr(self, "ref_model", None)
        self._layers = LeanLayers(language_model(self.model), reference, not self.args.torch_compile)

    def training_step(self, *arguments: Any) -> Tensor:
        with self._quick_heads(), self._layers:
            loss = super().training_step(*arguments)
        made_progress()
        self._tokens = self._earlier_tokens + int(self.unlogged["num_tokens"][-1])
        self.unlogged["num_tokens"] = [self._tokens]
        return self.count_loss(loss)

    def compute_loss(self, *arguments: Any, **options: Any) -> Any:
        with self._layers.forward_passes():
            return super().compute_loss(*arguments, **options)

    @contextmanager
    def _quick_heads(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.args.device.type == "cpu" and self.scores_tokens and not self.args.torch_compile:
                head = language_model(self.model).get_output_embeddings()
                is_trained = any(weight.requires_grad for weight in head.parameters())
                stack.enter_context(quick_head(self.args.device, is_trained))  # for DPO's reference too
                for model in filter(None, (self.model, getattr(self, "ref_model", None))):
                    stack.enter_context(scoring_only_labels(language_model(model)))
            yield

    @torch.no_grad()
    def measure_all(self, records: Dataset, console: Console) -> list[dict[str, float]]:
        """Every rank must call this, and each gets the result for all records, in order."""
        was_training, found = self.model.training, []
        self.model.eval()
        batches = list(self._my_batches(list(records["length"])))
        with showing_progress(console, f"{len(records)} rows", len(batches)) as advance:
            for indices in batches:
                batch = self.collate_unpacked([records[index] for index in indices or [0]])
                with self.accelerator.autocast(), self._quick_heads():
                    measures = self.measure(send_to_device(batch, self.args.device))
                found += [(index, {k: v[row].item() for k, v in measures.items()}) for row, index in enumerate(indices)]
                made_progress()
                advance()
        self.model.train(was_training)
        return [measures for _, measures in sorted(gather_object(found), key=lambda item: item[0])]

    def collate_unpacked(self, records: list[Record]) -> dict[str, Tensor]:
        return self.data_collator(records)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "tokens": self._tokens}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._tokens = self._earlier_tokens = state["tokens"]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.state.num_input_tokens_seen = self._tokens
        super().log(logs, start_time)

    def _my_batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Equally many on every rank, if need be with empty ones, since under ZeRO-3 each pass is a collective."""
        size, ranks = self.args.per_device_train_batch_size, self.accelerator.num_processes
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        for start in range(0, len(order), size * ranks):
            yield order[start : start + size * ranks][self.accelerator.process_index :: ranks]


class SFTTrainer(OfflineTrainer, trl.SFTTrainer):
    stand_in: ClassVar[Record] = {"input_ids": [0, 0], "labels": [0, 0]}

    def collate_unpacked(self, records: list[Record]) -> dict[str, Tensor]:
        return DataCollatorForLanguageModeling(self.processing_class.pad_token_id)(records)  # also when training packs

    def measure(self, batch: dict[str, Tensor]) -> Measures:
        output = self.model(**batch, use_cache=False, fused_lm_head=True)
        return {"loss": -output.log_probs.sum(1) / output.label_mask.sum(1)}


def _packable(dataset: Dataset) -> Dataset:
    """In Arrow's own types, which TRL's packing works on."""
    return Dataset.from_list([{name: row[name] for name in ("input_ids", "labels")} for row in dataset])


class ScheduledSFTTrainer(SFTTrainer):
    """Asks for each step's records when the step begins, so that they may depend on the weights."""

    records_at: Callable[[int, int], list[Record]]  # from the steps done and the number wanted, the same on every rank

    def __init__(self, model: Any, arguments: Any, tokenizer: Any) -> None:
        self._step_size = arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
        blanks = Dataset.from_dict({"input_ids": [[0]] * (self._step_size * arguments.max_steps)})  # keep the count
        super().__init__(model, arguments, train_dataset=blanks, processing_class=tokenizer)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        records, ranks = self.records_at(self.state.global_step, self._step_size), self.accelerator
        mine = sorted(records, key=lambda record: len(record["input_ids"]))[ranks.process_index :: ranks.num_processes]
        size = len(mine) // num_batches
        batches = (self.data_collator(mine[n * size : (n + 1) * size]) for n, _ in enumerate(epoch_iterator))
        return super().get_batch_samples((send_to_device(batch, device) for batch in batches), num_batches, device)


class DPOTrainer(OfflineTrainer, trl.DPOTrainer):
    stand_in: ClassVar[Record] = {"prompt": "", "chosen": "", "rejected": ""}

    def __init__(self, model: Any, *arguments: Any, **options: Any) -> None:
        with without_reference_adapter(model):
            super().__init__(model, *arguments, **options)

    def measure(self, batch: dict[str, Tensor]) -> Measures:
        """A reply's reward is how much likelier the policy finds it than the reference does."""
        labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)
        inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "labels": labels}

        def log_probs(model: Any) -> Tensor:
            return model(**inputs, use_cache=False, fused_lm_head=True).log_probs.sum(1)

        if self.ref_model is None:
            with self.model.disable_adapter():
                reference = log_probs(self.model)
        else:
            reference = log_probs(self.ref_model)
        chosen, rejected = (self.beta * (log_probs(self.model) - reference)).chunk(2)
        return {"chosen": chosen, "rejected": rejected}


class RewardTrainer(OfflineTrainer, trl.RewardTrainer):
    stand_in: ClassVar[Record] = {"chosen_ids": [0], "rejected_ids": [0]}
    scores_tokens = False

    def measure(self, batch: dict[str, Tensor]) -> Measures:
        chosen, rejected = self.model(**batch, use_cache=False).logits[:, 0].float().chunk(2)
        return {"chosen": chosen, "rejected": rejected}
