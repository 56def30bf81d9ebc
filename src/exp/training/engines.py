"""What samples during training: our sampler, vLLM, or transformers' continuous batching."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from accelerate.utils import gather_object
from transformers.generation import ContinuousBatchingConfig
from trl import GRPOConfig
from trl.generation.vllm_generation import VLLMGeneration

from exp.environments.collector import SampleFunction
from exp.errors import UserError
from exp.rollout.generate import generation_config
from exp.rollout.record import Request, Rollout
from exp.rollout.settings import Sampling, Stopper

_VLLM_FIELDS = {  # its argument, and the trainer's field after `vllm_`
    **{name: name for name in ("mode", "structured_outputs_regex", "group_port", "tensor_parallel_size")},
    **{name: name for name in ("gpu_memory_utilization", "max_model_length", "enable_sleep_mode", "model_impl")},
    **{f"server_{name}": f"server_{name}" for name in ("base_url", "host", "port", "timeout")},
}
_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def training_sampling(args: GRPOConfig, stops: Sampling) -> Sampling:
    extra = {k: v for k, v in (args.generation_kwargs or {}).items() if k not in ("eos_token_id", "stop_strings")}
    if args.cache_implementation and not args.use_vllm:
        extra["cache_implementation"] = args.cache_implementation
    fields = {name: getattr(args, name) for name in _SAMPLING_FIELDS}
    return replace(stops, max_new_tokens=args.max_completion_length, **fields, extra=extra)


class Engine(ABC):
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._args, self._sampling = trainer, trainer.args, trainer.sampling
        self._stopper = Stopper(trainer.processing_class, trainer.sampling)

    @abstractmethod
    def sampling(self) -> AbstractContextManager[SampleFunction]:
        """A function that samples from the policy as it is now. Entered on every rank."""

    def why_not_fast(self) -> str | None:
        return None


def load_engine(trainer: Any) -> Engine:
    if trainer.args.use_vllm:
        return VLLM(trainer)
    return ContinuousBatching(trainer) if trainer.args.use_transformers_continuous_batching else OwnSampler(trainer)


class OwnSampler(Engine):
    @property
    def _is_sharded(self) -> bool:
        return self._trainer.is_zero3 and not self._args.ds3_gather_for_generation

    @contextmanager
    def sampling(self) -> Iterator[SampleFunction]:
        with self._trainer.whole_policy(gather=not self._is_sharded) as policy:
            yield lambda requests: self._trainer.task.sampler.sample(policy, requests, self._sampling, self._is_sharded)

    def why_not_fast(self) -> str | None:
        if self._sampling.extra:
            return f"only transformers' generate has {', '.join(self._sampling.extra)}"
        return "trainer.ds3_gather_for_generation is off" if self._is_sharded else None


class ContinuousBatching(Engine):
    @contextmanager
    def sampling(self) -> Iterator[SampleFunction]:
        with self._trainer.whole_policy() as policy, self._trainer.task.sampler.inference(policy) as model:
            yield lambda requests: self._sample(model, requests)

    def _sample(self, model: Any, requests: Sequence[Request]) -> list[Rollout]:
        # Half of the memory stays free for the update. After a filter, its log-probabilities are not the policy's.
        defaults = {"max_memory_percent": 0.5, "return_logprobs": self._sampling.is_unfiltered}
        settings = {
            **defaults,
            "seed": requests[0].seed % 2**31,
            **(self._args.transformers_continuous_batching_config or {}),
        }
        outputs = model.generate_batch(
            [list(request.prompt_ids) for request in requests],
            generation_config=generation_config(self._sampling, self._trainer.processing_class.pad_token_id),
            continuous_batching_config=ContinuousBatchingConfig(**settings),
        )
        errors = [output.error for output in outputs.values() if output.error]
        if errors or len(outputs) < len(requests):  # which it only logs
            raise RuntimeError(f"continuous batching failed: {errors[0] if errors else 'replies are missing'}")
        return [
            self._stopper.finish(request, output.generated_tokens, output.logprobs or None)
            for request, output in zip(requests, outputs.values(), strict=True)
        ]


class VLLM(Engine):
    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        args, sampling = self._args, self._sampling
        stops = {"stop_token_ids": sorted(sampling.end_ids), "stop": list(sampling.stop_strings)}
        is_filtered = sampling.top_p < 1 or bool(sampling.top_k or sampling.min_p)
        self._vllm = VLLMGeneration(
            model=trainer.model,
            accelerator=trainer.accelerator,
            processing_class=trainer.processing_class,
            **{name: getattr(args, f"vllm_{field}") for name, field in _VLLM_FIELDS.items()},
            **{name: getattr(args, name) for name in (*_SAMPLING_FIELDS, "max_completion_length", "trust_remote_code")},
            max_num_seqs=args.per_device_train_batch_size * args.steps_per_generation * args.vllm_tensor_parallel_size,
            logprobs=0,  # those of the sampled tokens alone
            generation_kwargs={**stops, **sampling.extra},
            return_sampling_mask=args.vllm_importance_sampling_correction and is_filtered,
        )
        self._loaded_step = -1
        if args.vllm_importance_sampling_correction:
            self._check_correction(is_filtered)

    @contextmanager
    def sampling(self) -> Iterator[SampleFunction]:
        if self._loaded_step != self._trainer.state.global_step:
            self._vllm.sync_weights()
            self._loaded_step = self._trainer.state.global_step
        yield self._sample

    def _sample(self, requests: Sequence[Request]) -> list[Rollout]:
        prompts = [list(request.prompt_ids) for request in requests]
        _, ids, log_probs, _, candidates = self._vllm.generate(prompts, None, self._args.num_generations)
        sampled = ([float("nan") if top[0] is None else top[0] for top in reply] for reply in log_probs)
        return list(map(self._stopper.finish, requests, ids, sampled, candidates or [None] * len(ids)))

    def _check_correction(self, is_filtered: bool) -> None:
        """It needs the probabilities after the temperature, and the tokens that a filter left to choose from."""
        job, args = self._trainer.task.job, self._args
        if args.vllm_mode == "server":
            (server,) = gather_object([self._vllm.vllm_client.get_server_info()["model_config"]] if job.is_main else [])
            self._vllm.return_sampling_mask &= server["return_sampling_mask"]
            if server["logprobs_mode"] != "processed_logprobs":
                job.warn("vLLM's correction is biased unless its server has --logprobs-mode processed_logprobs")
        if self._vllm.return_sampling_mask:
            return
        fix = "Set trainer.top_k, and start a server with --return-sampling-mask."
        if args.vllm_structured_outputs_regex or "structured_outputs" in self._sampling.extra:
            raise UserError(f"trainer.vllm_importance_sampling_correction can't correct structured outputs. {fix}")
        if is_filtered:
            job.warn(f"vLLM's correction is biased, since it doesn't say which tokens its filters left. {fix}")
