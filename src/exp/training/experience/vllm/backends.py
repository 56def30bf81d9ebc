"""Where vLLM runs: inside every rank, or in a server that rank 0 talks to. Every rank calls every method.

TRL's `VLLMGeneration` is not used. It has one seed and one length for all requests, leaves vLLM to choose its own
dtype and revision, and gathers a whole ZeRO-3 model to add an adapter.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from accelerate.utils import broadcast_object_list, gather_object
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn
from trl import GRPOConfig
from trl.generation.vllm_client import VLLMClient
from trl.import_utils import is_vllm_available

from exp.errors import UserError, first_line
from exp.patching import replaced
from exp.progress import made_progress
from exp.rollout.record import Request
from exp.tasks.task import Task
from exp.training.experience.vllm.settings import VLLMMemory, context_length
from exp.training.experience.vllm.weights import PolicyWeights

_FEWEST_SEQUENCES, _MOST_SEQUENCES = 64, 512  # in flight; evaluation may bring more than a batch has
_TOKENS_IN_A_PASS = 4096  # vLLM sets memory aside for this many


class Generation(NamedTuple):
    ids: Sequence[int]
    log_probs: Sequence[float]
    candidates: Sequence[Sequence[int]] | None


class Backend(ABC):
    has_candidates: bool  # if so, vLLM refuses a request without top_k, and a greedy one
    pools_ranks: bool  # if so, all ranks must call `generate` equally often

    @abstractmethod
    def serving(self, policy_changed: bool) -> AbstractContextManager[None]:
        """Inside, vLLM has the policy's weights as they are now."""

    @abstractmethod
    def generate(
        self, requests: Sequence[Request], settings: dict[str, Any], with_candidates: bool
    ) -> list[Generation]:
        """One reply for each request, drawn with that request's seed."""


class Colocated(Backend):
    def __init__(self, task: Task, policy: nn.Module, args: GRPOConfig, needs_candidates: bool) -> None:
        self._args, self._weights = args, PolicyWeights(policy, task.policy.precision.compute)
        self.has_candidates, self.pools_ranks = needs_candidates, args.vllm_tensor_parallel_size > 1
        options = llm_options(task, policy, args, needs_candidates)
        self._llm = _start(options, args.process_index, args.local_process_index, args.world_size)
        if args.vllm_enable_sleep_mode:
            self._llm.sleep(level=2)

    @contextmanager
    def serving(self, policy_changed: bool) -> Iterator[None]:
        if not self._args.vllm_enable_sleep_mode:
            if policy_changed:
                self._load_weights()
            yield
            return
        clear_device_cache()  # vLLM can't use what torch keeps from the update
        self._llm.wake_up(tags=["weights"])
        self._load_weights()  # which sleeping threw away
        clear_device_cache()
        self._llm.wake_up(tags=["kv_cache"])
        yield
        self._llm.sleep(level=2)

    def generate(
        self, requests: Sequence[Request], settings: dict[str, Any], with_candidates: bool
    ) -> list[Generation]:
        if not self.pools_ranks:
            return generate(self._llm, requests, settings, with_candidates)
        # The ranks that share one vLLM must all give it the same requests.
        first = self._args.process_index - (place := self._args.process_index % self._args.vllm_tensor_parallel_size)
        shares = gather_object([requests])[first : first + self._args.vllm_tensor_parallel_size]
        return _own(generate(self._llm, list(chain(*shares)), settings, with_candidates), shares, place)

    def _load_weights(self) -> None:
        buffers = self._weights.buffers() if self._args.vllm_enable_sleep_mode else ()
        load_weights(self._llm, chain(self._weights, buffers))


def load_weights(llm: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
    for named in weights:
        llm.apply_model(methodcaller("load_weights", [named]))
    llm.reset_prefix_cache()


def generate(
    llm: Any, requests: Sequence[Request], settings: dict[str, Any], with_candidates: bool
) -> list[Generation]:
    prompts = [{"prompt_token_ids": list(request.prompt_ids)} for request in requests]
    each = [sampling_params(_seeded(settings, request)) for request in requests]
    with replaced(llm.llm_engine, "step", partial(_step_with_progress, llm.llm_engine.step)):
        outputs = [output.outputs[0] for output in llm.generate(prompts, each, use_tqdm=False)]
    return [
        Generation(
            output.token_ids,
            [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)],
            output.sampling_mask.token_ids if with_candidates else None,
        )
        for output in outputs
    ]


def _step_with_progress(step: Callable[[], Any]) -> Any:
    """One call of `generate` can take an hour. It takes a step for each token."""
    made_progress()
    return step()


def sampling_params(settings: dict[str, Any]) -> Any:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    if structure := settings.get("structured_outputs"):
        settings = {**settings, "structured_outputs": StructuredOutputsParams(**structure)}
    return SamplingParams(**settings)


def start_alone(options: dict[str, Any], device: torch.device) -> Any:
    """On one of `hardware.samplers`. vLLM takes up the default group, and would open a port if it had to make one."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    return _start(options, 0, device.index or 0, 1)


def _start(options: dict[str, Any], rank: int, local_rank: int, world_size: int) -> Any:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    # vLLM joins the other ranks by torchrun's variables, and wants them in a lone process too.
    places = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": world_size}
    os.environ.update({name: str(value) for name, value in places.items()})
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "0")  # one that is free now may be another run's by the time vLLM binds it
    clear_device_cache()
    from vllm import LLM

    return LLM(**options)


def llm_options(task: Task, model: nn.Module, args: GRPOConfig, needs_candidates: bool) -> dict[str, Any]:
    policy, context = task.policy, context_length(task)
    engines = task.job.config.hardware.samplers or args.world_size // args.vllm_tensor_parallel_size
    batch = args.per_device_train_batch_size * args.steps_per_generation * args.world_size // engines
    sequences = min(max(batch, _FEWEST_SEQUENCES), _MOST_SEQUENCES)
    return dict(
        model=policy.source.base.path,
        **policy.source.options(policy.source.base),
        tokenizer=policy.tokenizer.name_or_path if policy.config.tokenizer else None,
        hf_overrides={name: value for name, value in policy.config.kwargs.items() if name in vars(policy.architecture)},
        dtype=_name(policy.precision.compute),
        model_impl=args.vllm_model_impl,
        moe_backend="triton",  # the others rearrange the experts' weights after loading, and so take no new ones
        seed=args.seed,
        distributed_executor_backend="external_launcher",
        tensor_parallel_size=args.vllm_tensor_parallel_size,
        gpu_memory_utilization=VLLMMemory.of(task, model).share,
        enable_sleep_mode=args.vllm_enable_sleep_mode,
        max_model_len=context,
        max_num_seqs=sequences,
        max_num_batched_tokens=min(_TOKENS_IN_A_PASS, sequences * context),
        logprobs_mode="processed_logprobs",  # after the temperature, as the trainer's are
        **({"return_sampling_mask": True} if needs_candidates else {}),
        # From this version on, a growing cache would cap the trainer's memory too.
        **({"enable_extensible_kv_cache": False} if is_vllm_available(min_version="0.34.0") else {}),
    )


class Server(Backend):
    pools_ranks = True

    def __init__(self, task: Task, policy: nn.Module, args: GRPOConfig, needs_candidates: bool) -> None:
        self._args = args
        self._url = args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"
        self._client: Any = None
        (server,) = gather_object([self._connect(task, needs_candidates)] if task.job.is_main else [])
        self.has_candidates = bool(server.get("return_sampling_mask"))
        self._weights = PolicyWeights(policy, getattr(torch, server["dtype"].removeprefix("torch.")))

    @contextmanager
    def serving(self, policy_changed: bool) -> Iterator[None]:
        if policy_changed and self._client:
            announced = [(name, _name(self._weights.dtype), shape) for name, shape in self._weights.shapes.items()]
            self._client.update_named_params(announced, iter(self._weights))
            self._client.reset_prefix_cache()
        elif policy_changed:
            for _ in self._weights:  # rank 0 needs this rank's shards
                pass
        yield

    def generate(
        self, requests: Sequence[Request], settings: dict[str, Any], with_candidates: bool
    ) -> list[Generation]:
        shares, replies = gather_object([requests]), []
        if self._client:
            with ThreadPoolExecutor(_MOST_SEQUENCES) as pool:
                replies = list(pool.map(partial(self._ask, settings, with_candidates), chain(*shares)))
        return _own(broadcast_object_list([replies])[0], shares, self._args.process_index)

    def _ask(self, settings: dict[str, Any], with_candidates: bool, request: Request) -> Generation:
        """A call has one seed, so each request is one. The server's prefix cache spares a group its repeated prompt."""
        output = self._client.generate(
            [list(request.prompt_ids)],
            generation_kwargs=_seeded(settings, request),
            return_sampling_mask=with_candidates,
        )
        made_progress()
        log_probs = [torch.nan if step[0] is None else step[0] for step in output["logprobs"][0]]
        return Generation(
            output["completion_ids"][0], log_probs, output["sampling_mask"][0] if with_candidates else None
        )

    def _connect(self, task: Task, needs_candidates: bool) -> dict[str, Any]:
        """Returns the server's settings for its model."""
        from requests.adapters import HTTPAdapter  # which comes with vLLM

        args = self._args
        try:
            client = VLLMClient(self._url, group_port=args.vllm_group_port, connection_timeout=args.vllm_server_timeout)
            server = client.get_server_info()["model_config"]
            _check_server(server, task, args, needs_candidates)
            client.init_communicator(task.job.device)
        except (OSError, RuntimeError) as error:
            raise UserError(f"trainer.vllm_mode=server: {first_line(error)}") from error
        retries = client.session.get_adapter(self._url).max_retries
        client.session.mount(client.base_url, HTTPAdapter(pool_maxsize=_MOST_SEQUENCES, max_retries=retries))
        self._client = client
        return server


def _check_server(server: dict[str, Any], task: Task, args: GRPOConfig, needs_candidates: bool) -> None:
    if server["max_model_len"] < (context := context_length(task)):
        raise UserError(
            f"vLLM's server takes {server['max_model_len']} tokens, and a prompt with its reply may have {context}. "
            f"Restart it with --max-model-len {context}, or lower trainer.vllm_max_model_length."
        )
    mode, is_reshaped = server["logprobs_mode"], args.temperature != 1 or needs_candidates
    is_as_drawn = mode == "processed_logprobs" or (mode == "raw_logprobs" and not is_reshaped)
    if args.vllm_importance_sampling_correction and not is_as_drawn:
        raise UserError(
            "vLLM's server doesn't report the probabilities that it draws with, which would bias every gradient. "
            "Restart it with --logprobs-mode processed_logprobs."
        )
    if server.get("return_sampling_mask") and not args.top_k:
        raise UserError("vLLM's server has --return-sampling-mask. Restart it without, or set trainer.top_k.")
    if needs_candidates and not server.get("return_sampling_mask"):
        raise UserError(
            "vLLM's server doesn't say which tokens its filters left, which would bias every gradient. "
            "Restart it with --return-sampling-mask --enable-scale-out."
        )


def _seeded(settings: dict[str, Any], request: Request) -> dict[str, Any]:
    """A seed in `trainer.generation_kwargs` alone would make a group's replies all the same."""
    return {**settings, "seed": request.seed + (settings.get("seed") or 0)}


def _own(replies: list[Generation], shares: Sequence[Sequence[Request]], place: int) -> list[Generation]:
    start = sum(map(len, shares[:place]))
    return replies[start : start + len(shares[place])]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
