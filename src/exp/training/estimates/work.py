"""Count what a run computes and reads, from its models' shapes and a sample of its prompts."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from exp.config.scale import samples_per_prompt
from exp.config.schema import RunConfig
from exp.data.records import reply_to
from exp.rewards.code.reward import Code
from exp.rewards.protocol import RewardFunction
from exp.rollout.cache_size import AttentionProbe, cache_bytes_per_token, heads_by_layer
from exp.tasks.part import Part
from exp.tasks.task import Task
from exp.training.estimates import assumptions as assumed
from exp.training.estimates.facts import spread_rows
from exp.training.estimates.hours import Cost, Work

_PROMPTS_READ = 32


@dataclass(frozen=True)
class ModelSize:
    layers: int
    body: float  # weights that multiply each token
    head: float  # and each token that is sampled or scored
    weight_bytes: float
    attention: float = 0  # numbers in a token's queries, over all layers
    cache_bytes: float = 0  # of a token
    sweeps: float = 1  # forward passes that an update is worth

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, recomputes: bool = False) -> "ModelSize":
        config = model.config.get_text_config()
        output = model.get_output_embeddings()
        head = sum(weight.numel() for weight in output.parameters() if weight.ndim > 1) if output else 0
        matrices = list(_matrices(model, config, output))
        body = sum(weight.numel() * share for weight, share in matrices)
        trained = sum(weight.numel() * share for weight, share in matrices if weight.requires_grad)
        queries = [heads * width for heads, _, width in heads_by_layer(config)]
        stored = head + sum(weight.numel() for weight, _ in matrices)
        sweeps = 2 + trained / body + recomputes  # forward, back to the inputs, and back to the trained weights
        cached = cache_bytes_per_token(config, dtype)
        return cls(len(queries), body, head, stored * dtype.itemsize, sum(queries), cached, sweeps)

    def flops(self, tokens: float, scored: float, context: float) -> float:
        return tokens * (2 * self.body + 4 * self.attention * context) + scored * 2 * self.head

    def forward(self, tokens: float, scored: float, context: float, passes: float) -> Cost:
        return Cost(self.flops(tokens, scored, context), passes * self.weight_bytes, 0, passes * self.layers)


def _matrices(model: nn.Module, config: object, output: nn.Module | None) -> Iterator[tuple[nn.Parameter, float]]:
    """Each with the share of tokens that it multiplies, which for an expert's is below 1."""
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    routed = (getattr(config, "num_experts_per_tok", None) or experts) / experts if isinstance(experts, int) else 1
    apart = set(output.modules()) if output else set()
    for name, module in model.named_modules():
        if module not in apart and not isinstance(module, nn.Embedding):
            share = routed if "experts" in name.split(".") else 1
            yield from ((weight, share) for weight in module.parameters(recurse=False) if weight.ndim > 1)


@dataclass(frozen=True)
class Replies:
    """Those of one batch on one device. Lengths are means, in tokens."""

    rows: float
    group: int  # rows with one prompt
    prompt: float
    shared: float  # of a prompt's tokens, those that all prompts begin with
    reply: float  # in one turn
    longest: float  # reply in a turn
    turns: int = 1

    @property
    def written(self) -> float:
        return self.rows * self.turns * self.reply

    @property
    def read(self) -> float:
        """The distinct tokens of prompts and observations."""
        prompts = self.shared + max(1, self.rows / self.group) * (self.prompt - self.shared)
        return prompts + self.rows * (self.turns - 1) * assumed.OBSERVATION_TOKENS

    @property
    def length(self) -> float:
        return self.prompt + self.turns * self.reply + (self.turns - 1) * assumed.OBSERVATION_TOKENS

    def apart(self) -> "Replies":
        """For a model that reads each row whole."""
        return replace(self, group=1, shared=0)

    def sampling(self, model: ModelSize, at_once: float, budget: int, is_fast: bool = True) -> Cost:
        """A decoding step reads all weights, and each of its rows reads its cache."""
        steps, context = max(self.written / at_once, self.turns * self.longest), (self.prompt + self.length) / 2
        flops = model.flops(self.written, self.written, context)
        read = steps * model.weight_bytes + self.written * context * model.cache_bytes
        layers = steps * model.layers
        decoding = Cost(flops, read, decoded_layers=layers * is_fast, passed_layers=layers * (not is_fast))
        return decoding + model.forward(self.read, 0, self.prompt / 2, math.ceil(self.read / budget))

    def scoring(self, model: ModelSize, budget: float) -> Cost:
        tokens = self.read + self.written
        return model.forward(tokens, self.written, self.length / 2, math.ceil(tokens / budget))


class Tally:
    """Adds up a run's costs by phase, at one `end` of the range: 0 is the quick one."""

    def __init__(self, config: RunConfig, policy: nn.Module, dtype: torch.dtype, end: int, taken: float = 0) -> None:
        """`taken` is the memory that a device's cache can't have."""
        self.config, self.dtype, self.end, self._taken = config, dtype, end, taken
        self.phases: dict[str, Cost] = defaultdict(Cost)
        self.sizes: dict[nn.Module, ModelSize] = {}
        self.parts: dict[str, Part] = {}  # that were sampled or scored
        self.policy = self.size_of(policy)

    def size_of(self, model: nn.Module, dtype: torch.dtype | None = None) -> ModelSize:
        if model not in self.sizes:
            self.sizes[model] = ModelSize.of(model, dtype or self.dtype, self.config.model.gradient_checkpointing)
        return self.sizes[model]

    def add(self, phase: str, cost: Cost, times: float = 1) -> None:
        self.phases[phase] += cost * times

    def replies(self, part: Part, prompts: float, group: int, limit: int) -> Replies:
        """To so many prompts, over all devices."""
        self.parts[part.settings.key] = part
        rows = spread_rows(part, _PROMPTS_READ)
        ids = [part.encoder.for_record(row).encode(row["prompt"]) for row in rows]
        shared = len(os.path.commonprefix(ids))  # noqa: RUF071
        turns = self.config.env.max_turns if self.config.env else 1
        turns = turns if self.end else math.ceil(turns * assumed.FEW_TURNS)
        mean, longest = self._lengths(limit) if part.expects_an_end else (limit, limit)
        mine = prompts * group / self.config.hardware.world_size
        replies = Replies(mine, group, statistics.fmean(map(len, ids)), shared, mean, longest, turns)
        return replies if part.sampler.speed.fast else replies.apart()

    def _lengths(self, limit: int) -> tuple[float, float]:
        """The mean and the longest."""
        mean = limit if self.end else limit * assumed.SHORT_REPLY
        return mean, min(limit, mean * assumed.LONGEST_REPLY)

    def sample(self, phase: str, part: Part, replies: Replies, times: float = 1) -> None:
        speed, hardware, taken = part.sampler.speed, self.config.hardware, self._taken
        if hardware.samplers:  # which share out all rows, and hold only the policy
            replies = replace(replies, rows=replies.rows * hardware.world_size / hardware.samplers)
            taken = self.policy.weight_bytes
        is_fast, at_once = speed.fast or bool(self.config.trainer.get("use_vllm")), speed.max_rows
        if is_fast and speed.fills_memory and hardware.gpu_memory_gb:
            probe, free = AttentionProbe([], int(self.policy.cache_bytes)), hardware.gpu_memory_gb * 2**30 - taken
            at_once = probe.rows_in(free, int(replies.prompt + part.longest_reply), part.policy.architecture.vocab_size)
        self.add(phase, replies.sampling(self.policy, at_once, speed.token_budget, is_fast), times)

    def reward(self, phase: str, part: Part, replies: Replies, times: float = 1) -> None:
        for reward in (reward for reward in part.rewards.each if reward.function.source):
            dtype = reward.function.model.dtype if self.config.hardware.bf16 else torch.float32
            model, settings = self.size_of(reward.function.model, dtype), part.settings.reward[reward.name].arguments
            at_once = settings.get("batch_size", 1)
            read = replace(replies.apart(), prompt=_tokens_around_a_reply(part, reward.function))
            if reward.function.writes_text:
                answers = Replies(read.rows, 1, read.length, 0, *self._lengths(settings.get("max_new_tokens", 0)))
                cost = answers.sampling(model, at_once, part.sampler.speed.token_budget)
            else:
                cost = read.scoring(model, at_once * read.length)
            self.add(phase, cost.in_float32() if dtype == torch.float32 else cost, times)

    def evaluate(self, task: Task, times: float = 1) -> None:
        for part in task.parts.values():
            samples, limit = samples_per_prompt(part.settings.eval), part.eval_sampling.max_new_tokens
            replies = self.replies(part, len(part.splits.held_out), samples, limit)
            self.sample("evaluating", part, replies, times)
            self.reward("evaluating", part, replies, times)

    def pass_rows(self, phase: str, rows: float, length: float, at_once: int, sweeps: float) -> None:
        """Rows that go through the policy whole, over all devices."""
        mine = rows / self.config.hardware.world_size
        self.add(phase, self.policy.forward(mine * length, mine * length, length / 2, mine / at_once), sweeps)


def _tokens_around_a_reply(part: Part, function: RewardFunction) -> float:
    """That a reward's model reads, as the policy's tokenizer counts them."""
    texts = [
        function.reads(row, reply_to(row["prompt"], ""), part.encoder.for_record(row).render(row["prompt"])) or ""
        for row in spread_rows(part, _PROMPTS_READ)
    ]
    return statistics.fmean(map(len, part.policy.tokenizer(texts, add_special_tokens=False)["input_ids"]))


def count_work(
    config: RunConfig, policy: nn.Module, dtype: torch.dtype, count: Callable[[Tally], None], taken: float = 0
) -> Work:
    """`count` tells a tally what the algorithm does, once for each end of the range."""
    quick, slow = (Tally(config, policy, dtype, end, taken) for end in (0, 1))
    count(quick)
    count(slow)
    loaded, parts = sum(size.weight_bytes for size in slow.sizes.values()), list(slow.parts.values())
    return Work([quick.phases, slow.phases], dtype, loaded, _guesses(config, parts), _uncounted(config, parts))


def evaluations_in(config: RunConfig, steps: int) -> int:
    return 2 + ((steps - 1) // config.eval.every if config.eval.every else 0)


def _guesses(config: RunConfig, parts: Sequence[Part]) -> list[str]:
    if not parts:
        return ["the rows' own lengths, without and with padding"]
    may_end, turns = any(part.expects_an_end for part in parts), config.env.max_turns if config.env else 1
    return [
        f"replies of {f'{assumed.SHORT_REPLY:.0%} to ' * may_end}100% of their limit",
        *([f"episodes of {math.ceil(turns * assumed.FEW_TURNS)} to {turns} turns"] if turns > 1 else []),
    ]


def _uncounted(config: RunConfig, parts: Sequence[Part]) -> list[str]:
    def waits(part: Part) -> Iterator[str]:
        for reward in part.rewards.each:
            function, url = reward.function, part.settings.reward[reward.name].arguments.get("url")
            if url or function.is_custom or not function.is_built_in or isinstance(function, Code):
                yield f"waiting for reward.{reward.name}"

    deepspeed, trainer = config.hardware.deepspeed, config.trainer
    others = {
        "waiting for the environment or its tools": config.env,
        "the speed of vLLM's server": trainer.get("use_vllm") and trainer.get("vllm_mode") == "server",
        "the network between nodes": config.hardware.nodes > 1,
        "offloading": deepspeed.offloads("optimizer") or deepspeed.offloads("param"),
        "unpacking quantized weights": config.model.quantization,
    }
    rewards = dict.fromkeys(text for part in parts for text in waits(part))
    return [*rewards, *(text for text, applies in others.items() if applies)]
