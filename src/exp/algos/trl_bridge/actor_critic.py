"""What PPO needs from TRL's trainer: a critic that is trained and saved, and several optimizer steps in a step."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate.utils import gather_object
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl import GRPOConfig

from exp.algos.task import Task
from exp.algos.trl_bridge.fast import FastTrainer
from exp.algos.trl_bridge.passes import ScoredRows
from exp.algos.trl_bridge.scoring import own_tokens, padded, rows_of
from exp.models.critic import ActorCritic, Critic
from exp.rollout.packing import Tokens
from exp.rollout.self_check import check_architecture, check_packed_states
from exp.runs.files import Row

_CRITIC_FILE = "critic_weights.safetensors"


@dataclass(frozen=True)
class Episodes:
    """One step's replies. Every rank holds all of them, so the maths needs no word between ranks."""

    rows: list[Tokens]
    scores: Tensor  # [replies]
    was_cut: Tensor  # [replies], at the cap on length
    mask: Tensor  # [replies, tokens], as are the rest; all false for a reply that no reward scored
    log_probs: Tensor
    reference_log_probs: Tensor  # the policy's own when there is no reference
    values: Tensor


class ActorCriticTrainer(FastTrainer, ABC):
    """`self.model` stays the policy alone, which is what TRL samples from and saves."""

    def __init__(self, policy: PreTrainedModel, critic: Critic, args: GRPOConfig, task: Task) -> None:
        super().__init__(policy, args, task)
        self.actor_critic = ActorCritic(self.model, critic)
        self._has_reference = args.beta != 0
        self.beta = 0.0  # or TRL would score the reference, in one padded batch
        self._optimizer_step_due = False
        self._critic_problem = None
        if critic.trunk is not None:  # a pass then keeps the activations of two models
            self.passes = replace(self.passes, budget=max(1, self.passes.budget // 2))
        if critic.trunk is not None and task.sampler.speed.fast:  # now, while ZeRO-3 has not yet sharded it
            problem = check_architecture(critic.trunk.config, task.sequence_bound)
            self._critic_problem = problem or check_packed_states(critic.trunk)

    @property
    def compared_replies(self) -> int:
        return 1  # each is set against the critic

    @abstractmethod
    def learn(self, episodes: Episodes) -> Tensor:
        """Call `descend` once or more, and return the loss to log."""

    def descend(self, rows: Sequence[Tokens], minibatch: Tensor, loss_of: Callable[[ScoredRows], Tensor]) -> None:
        """One optimizer step on the sum of `loss_of` over the minibatch, of which each rank takes a share."""
        if self._optimizer_step_due:
            self._step_optimizer()
        ranks = self.accelerator.num_processes  # their gradients are averaged, where we want the sum
        share = minibatch.sort().values.tensor_split(ranks)[self.accelerator.process_index].tolist()
        self.passes.backward(self.model_wrapped, rows, share, lambda scored: ranks * loss_of(scored))
        self._optimizer_step_due = True

    def training_step(self, model: nn.Module, inputs: list[Row], num_items_in_batch: Any = None) -> Tensor:
        began = time.perf_counter()
        self._begin_training_step(model)
        loss = self.learn(self.collect(inputs))
        self._optimizer_step_due = False  # the last one is Trainer's to take, as it steps the schedule too
        self.record(step_time=time.perf_counter() - began)
        return loss

    def collect(self, prompts: list[Row]) -> Episodes:
        batch = self._generate_and_score_completions(prompts)
        del self._metrics["train"]["frac_reward_zero_std"]  # PPO learns from such groups too
        rows, scores = rows_of(batch), self.scores()
        now = self.passes.score(self.model_wrapped, rows, range(len(rows)))
        reference = self._score_reference(rows) if self._has_reference else now

        def of_all_ranks(scored: ScoredRows, part: str) -> Tensor:
            mine = (getattr(scored[row], part) if row in scored else None for row in range(len(rows)))
            return self._gather_padded(padded(mine, batch["completion_ids"]))

        return Episodes(
            rows=gather_object(rows),
            scores=scores.nan_to_num(0),
            was_cut=scores.new_tensor(gather_object([r.stop == "length" for r in self._rollouts])).bool(),
            mask=self._gather_padded(own_tokens(batch).int()).bool() & ~scores.isnan()[:, None],
            log_probs=of_all_ranks(now, "log_probs"),
            reference_log_probs=of_all_ranks(reference, "log_probs"),
            values=of_all_ranks(now, "values"),
        )

    def _score_reference(self, rows: list[Tokens]) -> ScoredRows:
        with self.model.disable_adapter() if self.ref_model is None else nullcontext():
            return self.passes.score(self.model if self.ref_model is None else self.ref_model, rows, range(len(rows)))

    def _gather_padded(self, mine: Tensor) -> Tensor:
        return self.accelerator.gather(self.accelerator.pad_across_processes(mine, dim=1))

    def _step_optimizer(self) -> None:
        """Under DeepSpeed these do nothing: it has clipped and stepped in the backward pass."""
        if self.args.max_grad_norm > 0:
            self._clip_grad_norm(self.model_wrapped)
        self.optimizer.step()
        self.model_wrapped.zero_grad()

    def _unpackable_option(self) -> str | None:
        return super()._unpackable_option() or (self._critic_problem and f"in the critic, {self._critic_problem}")

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            weights = list(self.actor_critic.critic.trained_weights().values())
            group = {"params": weights, "lr": self.args.critic_learning_rate, "weight_decay": 0.0}
            super().create_optimizer(model).add_param_group(group)
        return self.optimizer

    def _prepare_for_training(self, *arguments: Any) -> Any:
        prepare = self.accelerator.prepare
        with mock.patch.object(self.accelerator, "prepare", lambda _, *rest: prepare(self.actor_critic, *rest)):
            return super()._prepare_for_training(*arguments)

    def _save(self, output_dir: str, state_dict: dict[str, Tensor] | None = None) -> None:
        if state_dict is not None:  # DeepSpeed's, of both models
            state_dict = {k.removeprefix("policy."): v for k, v in state_dict.items() if k.startswith("policy.")}
        super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save and not self.is_deepspeed_enabled:  # whose own files hold the critic
            weights = self.actor_critic.critic.trained_weights()
            save_file({name: weight.contiguous() for name, weight in weights.items()}, Path(output_dir, _CRITIC_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if not self.is_deepspeed_enabled:
            saved = load_file(Path(checkpoint, _CRITIC_FILE))
            for name, weight in self.actor_critic.critic.trained_weights().items():
                weight.data.copy_(saved[name])
