"""What samples during training: our sampler, vLLM, or transformers' continuous batching."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import PreTrainedModel
from transformers.generation import ContinuousBatchingConfig
from trl import GRPOConfig

from exp.config.trainer import engine_of
from exp.errors import UserError, first_line
from exp.models.sharding import gather_throughout, gathered_model, release_gathered, release_if_in_use, shards_weights
from exp.patching import replaced
from exp.progress import made_progress
from exp.rollout.generate import generation_config
from exp.rollout.link import Link
from exp.rollout.record import OnFinish, Request, Rollout, SampleFunction
from exp.rollout.scorer import language_model
from exp.rollout.self_check import check_layers
from exp.rollout.settings import Sampling, Stopper
from exp.tasks.actor import ServedPolicy
from exp.tasks.task import Task
from exp.training.experience.remote.client import Samplers
from exp.training.experience.remote.protocol import Setup
from exp.training.experience.vllm.backends import Colocated, Server, llm_options, sampling_params
from exp.training.experience.vllm.settings import MOST_CANDIDATES, request_settings

_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_FILLER = Request((0,), 0, 0)  # sampled from while only other ranks have requests


def training_sampling(args: GRPOConfig, stops: Sampling) -> Sampling:
    extra = {k: v for k, v in (args.generation_kwargs or {}).items() if k not in ("eos_token_id", "stop_strings")}
    if args.cache_implementation and not args.use_vllm:
        extra["cache_implementation"] = args.cache_implementation
    if args.vllm_structured_outputs_regex and args.use_vllm:
        extra["structured_outputs"] = {"regex": args.vllm_structured_outputs_regex}
    fields = {name: getattr(args, name) for name in _SAMPLING_FIELDS}
    return replace(stops, max_new_tokens=args.max_completion_length, **fields, extra=extra)


def load_engine(
    task: Task, model: PreTrainedModel, args: GRPOConfig, sampling: Sampling, accelerator: Accelerator
) -> "Engine":
    if task.job.link:
        return Remote(task, model, args, sampling, task.job.link)
    engines = {"vllm": VLLM, "continuous_batching": ContinuousBatching, "sharded": Sharded, "own": Engine}
    return engines[engine_of(vars(args), shards_weights(accelerator))](task, model, args, sampling)


class Engine(ServedPolicy):
    """Our sampler, on whole weights. Every rank enters each of these contexts."""

    is_remote = False

    def __init__(self, task: Task, model: PreTrainedModel, args: GRPOConfig, sampling: Sampling) -> None:
        self._task, self._model, self._args, self._sampling = task, model, args, sampling
        self._tokenizer = task.policy.tokenizer
        self.take_weights(model, 0)

    def take_weights(self, wrapped: Any, step: int) -> None:
        """The model has had so many optimizer steps. `wrapped` is the model inside DDP or DeepSpeed's engine."""
        self._wrapped, self._step = wrapped, step

    @contextmanager
    def policy(self) -> Iterator[PreTrainedModel]:
        """For passes outside the update, such as the self-check's."""
        with gathered_model(self._model, self._wrapped):
            yield self._model

    def check_fast_path(self, policy: PreTrainedModel) -> str | None:
        """Get ready for this model. Returns why it can't take the fast paths, if it can't."""
        return self._task.sampler.check_fast_path(policy, self._task.sequence_bound)

    def sampling(self, **limits: Any) -> AbstractContextManager[SampleFunction]:
        """Sample with training's settings. A source of a mix has `limits` of its own, on where a reply ends."""
        return self.serving(replace(self._sampling, **limits))

    @contextmanager
    def serving(self, sampling: Sampling) -> Iterator[SampleFunction]:
        with self.policy() as policy, self._task.sampler.serving(policy, sampling) as sample:
            yield sample

    def why_not_fast(self) -> str | None:
        return f"only transformers' generate has {', '.join(self._sampling.extra)}" if self._sampling.extra else None


class NeverGathering(Engine):
    """Under ZeRO-3 a layer's weights are gathered while it runs, so all ranks must make the same passes."""

    @contextmanager
    def policy(self) -> Iterator[PreTrainedModel]:
        yield self._model
        release_gathered(self._wrapped)

    def check_fast_path(self, policy: PreTrainedModel) -> str | None:
        """Our decoder isn't used, and checking it would take whole weights."""
        if not self._task.sampler.speed.fast:
            return None
        with self._task.sampler.inference(policy) as model:
            return check_layers(model, self._task.sequence_bound)


class Sharded(NeverGathering):
    def check_fast_path(self, policy: PreTrainedModel) -> str | None:
        # `generate` teaches DeepSpeed to fetch the output layer ahead, and the scoring head then finds it whole.
        gather_throughout(self._wrapped.module, language_model(policy).get_output_embeddings())
        sampler = self._task.sampler
        with replaced(sampler, "speed", replace(sampler.speed, fast=False)):
            sampler.check_fast_path(policy, self._task.sequence_bound)
        return super().check_fast_path(policy)

    @contextmanager
    def serving(self, sampling: Sampling) -> Iterator[SampleFunction]:
        with self.policy() as policy, _in_lockstep(partial(self._sample, policy, sampling)) as sample:
            yield sample

    def _sample(self, policy: PreTrainedModel, sampling: Sampling, requests: Sequence[Request]) -> list[Rollout]:
        if requests:
            return self._task.sampler.sample(policy, requests, sampling, True)
        self._task.sampler.sample(policy, [_FILLER], replace(sampling, max_new_tokens=1, extra={}), True)
        return []

    def why_not_fast(self) -> str | None:
        return "trainer.ds3_gather_for_generation is off"


class VLLM(NeverGathering):
    def __init__(self, task: Task, model: PreTrainedModel, args: GRPOConfig, sampling: Sampling) -> None:
        super().__init__(task, model, args, sampling)
        if args.vllm_mode == "colocate":
            _check_names(sampling)
        needs_candidates = _needs_candidates(args)
        backend_class = Colocated if args.vllm_mode == "colocate" else Server
        self._backend = backend_class(task, model, args, needs_candidates)
        self._uses_candidates = needs_candidates and self._backend.has_candidates
        self._loaded_step: int | None = None
        if self._backend.has_candidates:
            _note_top_k(task)

    def sampling(self, **limits: Any) -> AbstractContextManager[SampleFunction]:
        return self._serving(replace(self._sampling, **limits), self._uses_candidates)

    @contextmanager
    def serving(self, sampling: Sampling) -> Iterator[SampleFunction]:
        sampling = _with_top_k(sampling) if self._backend.has_candidates else sampling
        with self._serving(sampling, with_candidates=False) as sample:
            yield sample

    @contextmanager
    def _serving(self, sampling: Sampling, with_candidates: bool) -> Iterator[SampleFunction]:
        stopper, settings = Stopper(self._tokenizer, sampling), request_settings(sampling)

        def sample(requests: Sequence[Request], _: OnFinish | None = None) -> list[Rollout]:
            replies = self._backend.generate(requests, settings, with_candidates)
            return [stopper.finish(request, *reply) for request, reply in zip(requests, replies, strict=True)]

        with self._backend.serving(policy_changed=self._step != self._loaded_step):
            self._loaded_step = self._step
            with _in_lockstep(sample) if self._backend.pools_ranks else nullcontext(sample) as paced:
                yield paced

    def why_not_fast(self) -> str | None:
        return None


def _check_names(sampling: Sampling) -> None:
    """Refuse unknown sampling settings now, since starting vLLM takes minutes."""
    try:
        sampling_params(request_settings(sampling))
    except Exception as error:  # vLLM's own errors have no narrower base that all its versions share
        raise UserError(f"vLLM refuses trainer.generation_kwargs: {first_line(error)}") from error


def _needs_candidates(args: GRPOConfig) -> bool:
    return bool(args.use_vllm and args.vllm_importance_sampling_correction and args.top_k)


def _note_top_k(task: Task) -> None:
    if task.eval_sampling.temperature:
        task.job.note(f"vLLM now needs a top_k in evaluation too, where it is {MOST_CANDIDATES}")


def _with_top_k(sampling: Sampling) -> Sampling:
    """For a vLLM that reports candidates. One candidate is the greedy choice."""
    top_k = (sampling.top_k or MOST_CANDIDATES) if sampling.temperature else 1
    return replace(sampling, top_k=top_k, temperature=sampling.temperature or 1.0)


class Remote(NeverGathering):
    """`hardware.samplers`, with our sampler or vLLM.

    A context samples from the weights that were the latest when it was made. Any thread may enter it, since it makes
    no collective among the trainers.
    """

    is_remote = True

    def __init__(self, task: Task, model: PreTrainedModel, args: GRPOConfig, sampling: Sampling, link: Link) -> None:
        self._task, self._model, self._args, self._sampling = task, model, args, sampling
        self._samplers, self._has_candidates = Samplers(link, task.job.stop), _needs_candidates(args)
        if args.use_vllm:
            _check_names(sampling)
        if self._has_candidates:
            _note_top_k(task)
        vllm = llm_options(task, model, args, self._has_candidates) if args.use_vllm else None
        setup = Setup(task.sampler.speed, task.sequence_bound, args.cast_lm_head_to_fp32, vllm)
        self._problem = self._samplers.start(setup)

    def take_weights(self, wrapped: Any, step: int) -> None:
        super().take_weights(wrapped, step)
        release_if_in_use(self._model, wrapped)
        self._snapshot = self._samplers.take_weights(self._model)

    def sampling(self, **limits: Any) -> AbstractContextManager[SampleFunction]:
        sampling = replace(self._sampling, **limits)
        return self._samplers.session(self._snapshot, sampling, is_training=True, with_candidates=self._has_candidates)

    def serving(self, sampling: Sampling) -> AbstractContextManager[SampleFunction]:  # type: ignore[override]
        sampling = _with_top_k(sampling) if self._has_candidates else sampling
        return self._samplers.session(self._snapshot, sampling, is_training=False, with_candidates=False)

    def why_not_fast(self) -> str | None:
        return None if self._args.use_vllm else self._problem or super().why_not_fast()


@contextmanager
def _in_lockstep(sample: Callable[[Sequence[Request]], list[Rollout]]) -> Iterator[SampleFunction]:
    """For a `sample` that all ranks must call together, though their episodes have different numbers of turns."""

    def announced(requests: Sequence[Request], _: OnFinish | None = None) -> list[Rollout]:
        gather_object([True])
        return sample(requests)

    yield announced
    while any(gather_object([False])):
        sample([])


class ContinuousBatching(Engine):
    @contextmanager
    def sampling(self, **limits: Any) -> Iterator[SampleFunction]:
        with self.policy() as policy, self._task.sampler.inference(policy) as model:
            sampling = replace(self._sampling, **limits)
            yield lambda requests, _=None: self._sample(model, requests, sampling) if requests else []

    def why_not_fast(self) -> str | None:
        return None

    def _sample(self, model: Any, requests: Sequence[Request], sampling: Sampling) -> list[Rollout]:
        # Half of the memory stays free for the update. After a filter, its log-probabilities are not the policy's.
        defaults = {"max_memory_percent": 0.5, "return_logprobs": sampling.is_unfiltered}
        settings = {
            **defaults,
            "seed": requests[0].seed % 2**31,
            **(self._args.transformers_continuous_batching_config or {}),
        }
        with model.register_forward_hook(lambda *_: made_progress()):
            outputs = model.generate_batch(
                [list(request.prompt_ids) for request in requests],
                generation_config=generation_config(sampling, self._tokenizer.pad_token_id),
                continuous_batching_config=ContinuousBatchingConfig(**settings),
            )
        errors = [output.error for output in outputs.values() if output.error]
        if errors or len(outputs) < len(requests):  # which it only logs
            raise RuntimeError(f"continuous batching failed: {errors[0] if errors else 'replies are missing'}")
        stopper = Stopper(self._tokenizer, sampling)
        return [
            stopper.finish(request, output.generated_tokens, output.logprobs or None)
            for request, output in zip(requests, outputs.values(), strict=True)
        ]
