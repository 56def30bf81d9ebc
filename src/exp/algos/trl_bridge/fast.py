"""The base of GRPO, RLOO and PPO: a trainer that checks which fast paths serve its model, and scores by them."""

from typing import Any

import torch
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from transformers import PreTrainedModel
from trl import GRPOConfig

from exp.algos.task import Task
from exp.algos.trl_bridge.online import OnlineTrainer
from exp.algos.trl_bridge.passes import Passes
from exp.algos.trl_bridge.scoring import Slice, padded, unpadded, without_left_padding
from exp.rollout.packing import Tokens
from exp.rollout.self_check import check_fused_head, check_packed_scores


class FastTrainer(OnlineTrainer):
    def __init__(self, model: PreTrainedModel, args: GRPOConfig, task: Task) -> None:
        super().__init__(model, args, task)
        self.passes = Passes(self.accelerator, task.sampler.speed.token_budget)  # no packs before the self-check

    def choose_paths(self) -> None:
        """Check the fast paths against this model, and say which can't be used."""
        sampler = self.task.sampler
        with self.whole_policy() as policy:
            model_problem = sampler.fit(policy, self.task.sequence_bound)
            with sampler.inference(policy) as model:
                update_problem = model_problem or self._unpackable_option()
                if sampler.speed.fast and not update_problem:
                    update_problem = check_packed_scores(model, self.temperature)
                update_problem = next(filter(None, gather_object([update_problem])), None)  # ranks must agree
                packs = sampler.speed.fast and not update_problem
                fused_head = packs or check_fused_head(model, self.temperature) is None
        self.passes = Passes(self.accelerator, self.passes.budget, packs, None if fused_head else self.temperature)
        if not sampler.speed.fast:
            return
        if update_problem:
            self.task.job.note(f"the stock {'path' if model_problem else 'update'} is used: {update_problem}")
        if not model_problem and (problem := self._stock_sampling_option()):
            self.task.job.note(f"the stock sampler is used: {problem}")

    def _begin_training_step(self, model: nn.Module) -> None:
        """What Trainer's own `training_step` does besides the passes."""
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # schedule-free optimizers have modes
            self.optimizer.train()
        if self.args.torch_empty_cache_steps and self.state.global_step % self.args.torch_empty_cache_steps == 0:
            clear_device_cache()

    def score_slice(self, model: nn.Module, batch: Slice, for_loss: bool = False) -> tuple[Tensor, Any, Any]:
        """Log-probabilities as [rows, tokens]; for a loss, also the entropies and the experts' balancing loss."""
        ids, mask = (torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1) for part in ("ids", "mask"))
        return self._get_per_token_logps_and_entropies(
            model,
            ids,
            mask,
            batch["completion_ids"].shape[1],
            batch_size=self.args.per_device_train_batch_size,
            compute_entropy=for_loss,
            compute_aux_loss=for_loss and self.aux_loss_enabled,
        )

    def _prepare_for_training(self, *arguments: Any) -> Any:
        prepared = super()._prepare_for_training(*arguments)
        self.choose_paths()  # not earlier: sharded weights can be gathered only once DeepSpeed's engine exists
        return prepared

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **options: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """With packs, TRL calls this only for the old policy and the reference."""
        if not self.passes.packs:
            flushed = without_left_padding(model, self.passes.plain_head_temperature)
            return super()._get_per_token_logps_and_entropies(
                flushed, input_ids, attention_mask, logits_to_keep, **options
            )
        prompts, completions = (
            unpadded(input_ids[:, part], attention_mask[:, part])
            for part in (slice(-logits_to_keep), slice(-logits_to_keep, None))
        )
        rows = list(map(Tokens, prompts, completions))
        scores = self.passes.score(model, rows, range(len(rows)), options.get("sampling_mask"))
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
