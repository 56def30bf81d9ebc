"""Run a subclass of the first release's `GroupTrainer`, which overrides methods of TRL's, on today's step.

Its loss may do anything, so it gets a padded pass for each micro-batch and no shortcut.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import trl
from torch import Tensor, nn

from exp.algos.grpo import GRPOTrainer
from exp.algos.rloo import RLOOTrainer
from exp.compat.slices import Slice, as_slice, fields_of, unpadded
from exp.data.rows import Record
from exp.errors import UserError
from exp.rollout.packing import Tokens
from exp.training.batch import Batch, padded
from exp.training.dynamic_sampling.settings import DynamicSampling

_HOOKS = {
    *("_generate_and_score_completions", "_compute_loss", "compute_loss", "_get_per_token_logps_and_entropies"),
    *("scores", "score_slice"),
}
# Beside TRL's own, the methods that were called then and are not now.
_GONE = {"_prepare_inputs", "_get_train_sampler", "_zero_flat_groups", "_handle_truncation"}
_GONE_FROM_PPO = {"targets", "descend", "_record_batch"}


def adapted(trainer_class: Any) -> Any:
    """A user's subclass, with the adapter underneath if it overrides what only the adapter calls."""
    own = {name for base in trainer_class.__mro__ if _is_users(base) for name in vars(base)}
    served = _HOOKS if issubclass(trainer_class, GRPOTrainer) else set()
    gone = (vars(trl.GRPOTrainer).keys() - set(dir(GroupTrainer)) | _GONE | _HOOKS) - served
    for name in sorted(own & (gone if served else gone | _GONE_FROM_PPO)):
        raise UserError(
            f"{trainer_class.__name__}.{name} would never be called. Override a stage of exp.training.step."
        )
    base = GroupTrainer if own & _HOOKS else _OldAttributes
    if issubclass(trainer_class, base) or not served:
        return trainer_class
    return type(trainer_class.__name__, (trainer_class, base), {"__module__": trainer_class.__module__})


def _is_users(base: type) -> bool:
    return base.__module__.partition(".")[0] not in ("exp", "transformers", "builtins")


def _stored_as(part: str, name: str) -> property:
    return property(
        lambda self: getattr(getattr(self, part), name), lambda self, value: setattr(getattr(self, part), name, value)
    )


class _OldAttributes(GRPOTrainer):
    """TRL's trainer had its settings as attributes, and a schedule would assign to these."""

    beta, entropy_coef = _stored_as("args", "beta"), _stored_as("entropy_bonus", "coef")
    epsilon_low = property(lambda self: self.clip_range[0], lambda self, low: self._clip(low, self.clip_range[1]))
    epsilon_high = property(lambda self: self.clip_range[1], lambda self, high: self._clip(self.clip_range[0], high))

    def _clip(self, low: float, high: float) -> None:
        self.clip_range = low, high

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "args" not in vars(self):
            raise AttributeError(name)
        return getattr(self.args, name)


@dataclass(frozen=True)
class _Row(Tokens):
    """Remembers where it came from, through the step's shuffling."""

    origin: tuple[Slice, Batch, int] | None = field(default=None, compare=False)


class GroupTrainer(_OldAttributes):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.objective.advantage or self.objective.loss:
            raise UserError("This algorithm's trainer has its own objective. Remove algo.advantage and algo.loss.")
        self.router_aux_loss_coef, self.aux_loss_enabled = self.balancing_coef, bool(self.balancing_coef)
        self._metrics = {"train": self.unlogged}
        self._logs: dict[str, Any] = defaultdict(partial(deque, maxlen=self.args.generation_batch_size))
        self._scored: list[Batch] = []
        self._sampled_rows: dict[Tokens, Tokens] = {}

    def sample_dynamically(self, settings: DynamicSampling) -> None:
        raise UserError(
            "This algorithm's trainer overrides TRL's methods, which expect replies to the prompts that they were "
            "given. Remove algo.dynamic_sampling, or override a stage of exp.training.step instead."
        )

    def add_advantages(self, batch: Batch) -> Batch:
        self._rewards = self.accelerator.gather(batch.rewards.contiguous())
        if isinstance(self, RLOOTrainer):  # which read its rewards from `scores`
            batch = replace(batch, rewards=self.own_share(self.scores()))
        return super().add_advantages(batch)

    def scores(self) -> Tensor:
        """The weighted reward of every rank's latest completions, with NaN where there is none."""
        return self._rewards

    def score_slice(self, model: nn.Module, batch: Slice, for_loss: bool = False) -> tuple[Tensor, Any, Any]:
        """Log-probabilities as [rows, tokens]; for a loss, also the entropies and the experts' balancing loss."""
        ids, mask = (torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1) for part in ("ids", "mask"))
        options = {"compute_entropy": for_loss, "compute_aux_loss": for_loss and self.aux_loss_enabled}
        return self._get_per_token_logps_and_entropies(model, ids, mask, batch["completion_ids"].shape[1], **options)

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **options: Any
    ) -> tuple[Tensor, Any, Any]:
        parts = slice(-logits_to_keep), slice(-logits_to_keep, None)
        rows = list(map(Tokens, *(unpadded(input_ids[:, part], attention_mask[:, part]) for part in parts)))
        rows = [self._sampled_rows.get(row, row) for row in rows]  # with vLLM's candidates
        passes = replace(self.passes, balances_experts=bool(options.get("compute_aux_loss")))
        size = self.args.per_device_train_batch_size
        scores = [
            one for start in range(0, len(rows), size) for one in passes.forward(model, rows[start : start + size])
        ]
        like = input_ids[:, parts[1]]
        entropy = padded((one.entropy for one in scores), like) if options.get("compute_entropy") else None
        return padded((one.log_probs for one in scores), like), entropy, scores[0].balancing_loss

    def _generate_and_score_completions(self, inputs: Sequence[Record]) -> Slice:
        self._batch = super().collect(inputs)
        self._score_as_sampled(self._batch)
        piece = as_slice(self._batch, self.processing_class.pad_token_id, self.args.generation_batch_size)
        sampled = self._batch.sampler_log_probs.where(self._batch.mask, 0)
        return {**piece, "sampling_per_token_logps": sampled} if self.args.use_vllm else piece

    def _score_as_sampled(self, batch: Batch) -> None:
        self._sampled_rows = {Tokens(row.prompt_ids, row.completion_ids): row for row in batch.rows}

    def compute_loss(self, model: nn.Module, inputs: Slice, *_: Any, **__: Any) -> Tensor:
        return self._compute_loss(model, inputs)

    def _compute_loss(self, model: nn.Module, inputs: Slice) -> Tensor:
        batch = self.add_weights(replace(self._micro_batch, **fields_of(inputs, self.args.generation_batch_size)))
        log_probs, entropy, balancing = self.score_slice(model, inputs, for_loss=True)
        batch = replace(
            batch,
            log_probs=log_probs,
            entropy=entropy,
            old_log_probs=log_probs.detach() if batch.old_log_probs is None else batch.old_log_probs,
            balancing_loss=(log_probs.new_zeros(()) if balancing is None else balancing).expand(len(batch)),
        )
        self._scored.append(batch)
        return self.reply_losses(batch).sum()

    def collect(self, prompts: Sequence[Record]) -> Batch:
        piece, batch = self._generate_and_score_completions(prompts), self._batch
        if advantages := self._logs.pop("advantages", None):
            self.monitor.observe_advantages(torch.tensor(advantages))
        rows: list[Tokens] = [
            _Row(row.prompt_ids, row.completion_ids, origin=(piece, batch, n)) for n, row in enumerate(batch.rows)
        ]
        return replace(batch, rows=rows)

    def update(self, batch: Batch) -> Tensor:
        size, losses, self._scored = self.args.per_device_train_batch_size, [], []

        def loss_of(rows: Sequence[Any]) -> Tensor:
            (piece, whole, _), places = rows[0].origin, [row.origin[2] for row in rows]
            self._micro_batch = replace(whole.select(places), sampler_log_probs=whole.sampler_log_probs[places])
            self._score_as_sampled(self._micro_batch)
            inputs = {k: v[places] if isinstance(v, Tensor) and v.dim() else v for k, v in piece.items()}
            lists = {k: [v[place] for place in places] for k, v in piece.items() if isinstance(v, list)}
            losses.append(self.compute_loss(self.model_wrapped, inputs | lists))
            return losses[-1]

        micro_batches = [batch.rows[start : start + size] for start in range(0, len(batch), size)]
        self.passes.accumulate(self.model_wrapped, [partial(loss_of, rows) for rows in micro_batches])
        if self._scored:
            with torch.no_grad():
                self.record_update(Batch.join(self._scored))
        return torch.stack(losses).detach().sum()

    def _unpackable_option(self) -> str | None:
        return "a trainer that overrides TRL's methods is given padded micro-batches; algo.loss is not"
