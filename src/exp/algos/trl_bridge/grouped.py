"""GRPO's trainer: TRL's advantages and loss, with the update made from packs."""

import time
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl import GRPOConfig

from exp.algos.task import Task
from exp.algos.trl_bridge.fast import FastTrainer
from exp.algos.trl_bridge.scoring import Slice
from exp.algos.trl_bridge.update import PackedUpdate
from exp.runs.files import Row


class GroupTrainer(FastTrainer):
    def __init__(self, model: PreTrainedModel, args: GRPOConfig, task: Task) -> None:
        super().__init__(model, args, task)
        self._slices: list[Slice] = []

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Collect TRL's slices, and do the work for all of them when the optimizer is about to step."""
        if not self.passes.packs:
            return super().training_step(model, inputs, num_items_in_batch)
        began = time.perf_counter()
        self._begin_training_step(model)
        self._slices.append(self._prepare_inputs(inputs))
        self._step += 1
        loss = torch.zeros((), device=self.args.device)
        if self.accelerator.sync_gradients:
            slices, self._slices = self._slices, []
            loss = PackedUpdate(self, model, slices, self.passes).run()
        self._count_time(time.perf_counter() - began)
        return loss

    def _count_time(self, seconds: float) -> None:
        self._current_train_step_time += seconds
        if self.accelerator.sync_gradients:
            self._metrics["train"]["step_time"].append(self._current_train_step_time)
            self._current_train_step_time: float = 0.0

    def _generate_and_score_completions(self, inputs: list[Row]) -> Slice:
        batch = super()._generate_and_score_completions(inputs)
        if self.multi_objective_aggregation == "sum_then_normalize":
            self._zero_flat_groups(batch["advantages"])
        return batch

    def _zero_flat_groups(self, advantages: Tensor) -> None:
        """Equal rewards are no signal, but TRL divides the rounding error of their mean by a spread near zero."""
        size = self.num_generations
        flat = [len(set(self._totals[i : i + size]) - {None}) <= 1 for i in range(0, len(self._totals), size)]
        advantages[[flat[rollout.group] for rollout in self._rollouts]] = 0
        if self.scale_rewards != "batch":
            self._metrics["train"]["frac_reward_zero_std"][-1:] = [sum(flat) / len(flat)]
