"""The trainer with the fast update, and the choice of when to use it."""

import time
from typing import Any

import torch
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl import GRPOConfig

from exp.algos.task import Task
from exp.algos.trl_bridge.online import OnlineTrainer
from exp.algos.trl_bridge.scoring import padded, score_rows, unpadded, without_left_padding
from exp.algos.trl_bridge.update import PackedUpdate, Slice
from exp.rollout.packing import Tokens
from exp.rollout.self_check import check_fused_head, check_packed_scores


class FastTrainer(OnlineTrainer):
    def __init__(self, model: PreTrainedModel, args: GRPOConfig, task: Task) -> None:
        super().__init__(model, args, task)
        self.packs = False  # until the self-check has passed
        self._fused_head = True
        self._slices: list[Slice] = []

    def choose_paths(self) -> None:
        """Check the fast paths against this model, and say which can't be used."""
        sampler = self.task.sampler
        with self.whole_policy() as policy:
            model_problem = sampler.fit(policy, self.task.longest_sequence)
            with sampler.inference(policy) as model:
                update_problem = model_problem or self._unpackable_option()
                if sampler.speed.fast and not update_problem:
                    update_problem = check_packed_scores(model, self.temperature)
                update_problem = next(filter(None, gather_object([update_problem])), None)  # ranks must agree
                self.packs = sampler.speed.fast and not update_problem
                self._fused_head = self.packs or check_fused_head(model, self.temperature) is None
        if not sampler.speed.fast:
            return
        if update_problem:
            self.task.job.note(f"the stock {'path' if model_problem else 'update'} is used: {update_problem}")
        if not model_problem and (problem := self._stock_sampling_option()):
            self.task.job.note(f"the stock sampler is used: {problem}")

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Collect TRL's slices, and do the work for all of them when the optimizer is about to step."""
        if not self.packs:
            return super().training_step(model, inputs, num_items_in_batch)
        began = time.perf_counter()
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimizers have modes
            self.optimizer.train()
        self._slices.append(self._prepare_inputs(inputs))
        self._step += 1
        loss = torch.zeros((), device=self.args.device)
        if self.accelerator.sync_gradients:
            slices, self._slices = self._slices, []
            loss = PackedUpdate(self, model, slices, self.task.sampler.speed.token_budget).run()
            if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
                clear_device_cache()
        self._count_time(time.perf_counter() - began)
        return loss

    def _count_time(self, seconds: float) -> None:
        self._current_train_step_time += seconds
        if self.accelerator.sync_gradients:
            self._metrics["train"]["step_time"].append(self._current_train_step_time)
            self._current_train_step_time: float = 0.0

    def _prepare_for_training(self, *arguments: Any) -> Any:
        prepared = super()._prepare_for_training(*arguments)
        self.choose_paths()  # not earlier: sharded weights can be gathered only once DeepSpeed's engine exists
        return prepared

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **options: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """With packs, TRL calls this only for the old policy and the reference."""
        if not self.packs:
            flushed = without_left_padding(model, None if self._fused_head else self.temperature)
            return super()._get_per_token_logps_and_entropies(
                flushed, input_ids, attention_mask, logits_to_keep, **options
            )
        prompts, completions = (
            unpadded(input_ids[:, part], attention_mask[:, part])
            for part in (slice(-logits_to_keep), slice(-logits_to_keep, None))
        )
        rows = list(map(Tokens, prompts, completions))
        budget = self.task.sampler.speed.token_budget
        scores = score_rows(model, rows, range(len(rows)), budget, self.accelerator, options.get("sampling_mask"))
        log_probs = (scores[row].log_probs if row in scores else None for row in range(len(rows)))
        return padded(log_probs, input_ids[:, -logits_to_keep:]), None, None

    def _unpackable_option(self) -> str | None:
        problems = {
            "trainer.top_entropy_quantile ranks all of a micro-batch's tokens at once": self.top_entropy_quantile < 1,
            "the experts' balancing loss counts the prompt once for each completion": self.aux_loss_enabled,
            "trainer.neftune_noise_alpha gives each copy of a prompt its own noise": self.args.neftune_noise_alpha,
            "trainer.torch_compile would compile again for every pack": self.args.torch_compile,
            "LOMO updates the weights in every backward pass": "lomo" in self.args.optim.value,
        }
        return next((problem for problem, applies in problems.items() if applies), None)

    def _stock_sampling_option(self) -> str | None:
        if self.samples_elsewhere:
            return None
        if self.sampling.extra:
            return f"only transformers' generate has {', '.join(self.sampling.extra)}"
        return "trainer.ds3_gather_for_generation is off" if self.samples_sharded else None
