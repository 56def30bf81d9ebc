"""What a CPU can prove about sampling on a GPU: the same tokens, few waits, few shapes, and a step that replays."""

import copy
import random
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import families
import tiny
from exp.rollout import cache as caches
from exp.rollout import decode, fused_linears, pace, sampler
from exp.rollout.cache_size import AttentionProbe
from exp.rollout.pace import GPU_STEPS, Pace
from exp.rollout.sampler import Sampler, Speed
from exp.rollout.settings import Sampling
from test_sampler import ENDS, PROMPTS, TOKENIZER, VARIANTS, lively, requests

NEVER = frozenset({999})
FILTERED = {"temperature": 1.3, "top_k": 12, "top_p": 0.95, "min_p": 0.01, "repetition_penalty": 1.2}


def again(step):
    step()
    return step


def traced(step):
    """As with a CUDA graph, the replay runs no Python of the step's, and reads and writes the same memory."""
    return make_fx(lambda: step())()


def sample(model, chosen, sampling, pace=None, max_rows=64):
    return decode.decode(model, TOKENIZER, chosen, sampling, decode.Limits(max_rows, 64, 1000), pace or Pace())


def assert_same(actual, expected):
    assert actual == expected
    torch.testing.assert_close(
        *([p for r in side for p in r.log_probs] for side in (actual, expected)), atol=1e-4, rtol=0
    )


@pytest.fixture(scope="module")
def model():
    return lively().cpu()


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(requests(each=6)), min_size=1, unique=True),
    st.integers(1, 24),
    st.sampled_from([{}, FILTERED, {"stop_strings": ("d a", "we")}, {"temperature": 0}]),
    st.sampled_from([Pace(8, again), Pace(3, again), Pace(8)]),
)
def test_the_pace_changes_no_token(model, chosen, max_rows, options, pace):
    sampling = Sampling(14, ENDS, **options)
    assert_same(sample(model, chosen, sampling, pace, max_rows), sample(model, chosen, sampling))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_recorded_step_can_be_replayed(kind, monkeypatch):
    monkeypatch.setattr(caches, "_FEWEST_COLUMNS", 48)  # so that the cache grows meanwhile
    model = lively() if kind == "llama" else VARIANTS[kind]()
    if kind == "gpt_oss":
        model.set_experts_implementation("batched_mm")
    model.cpu()
    sampling, chosen = Sampling(20, frozenset({2}), **FILTERED), requests(each=2)
    assert_same(sample(model, chosen, sampling, Pace(4, traced), max_rows=4), sample(model, chosen, sampling))


def test_no_row_passes_the_last_position():
    model, sampling = lively("gpt2", n_positions=45).cpu(), Sampling(6, NEVER)  # the longest prompt has 40
    assert_same(sample(model, requests(), sampling, Pace(8, again)), sample(model, requests(), sampling))


@pytest.mark.parametrize("kind", ["llama", *(pytest.param(kind, marks=pytest.mark.slow) for kind in VARIANTS)])
def test_a_step_compiles_with_no_graph_break(kind, monkeypatch):
    monkeypatch.setattr(fused_linears, "packs_weights", lambda _: False)  # as on a GPU
    model = lively(lora=True).to(torch.bfloat16) if kind == "llama" else VARIANTS[kind]()
    fitted, sampling = Sampler(TOKENIZER, Speed(True, 64, 64), model.dtype), Sampling(4, NEVER, **FILTERED)
    if kind == "gpt_oss":
        model.set_experts_implementation("batched_mm")
    assert fitted.check_fast_path(model.cpu(), 100) is None
    fitted.pace = Pace(8, again)
    expected = fitted.sample(model, requests(), sampling)
    torch.compiler.reset()
    fitted.pace = Pace(8, lambda step: again(torch.compile(step, fullgraph=True, backend="eager")))
    assert_same(fitted.sample(model, requests(), sampling), expected)


class Counting(TorchFunctionMode):
    READS = frozenset({"tolist", "item", "__bool__", "__int__", "__float__", "__index__", "nonzero", "cpu", "numpy"})

    def __init__(self):
        super().__init__()
        self.waits, self.shapes = 0, set()

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        is_upload = name == "new_tensor" or (name in ("tensor", "as_tensor") and "device" in options)
        self.waits += name in self.READS or is_upload
        if name == "scaled_dot_product_attention" or (name == "softmax" and arguments[0].dim() == 4):
            self.shapes.add(arguments[0].shape)
        return function(*arguments, **options)


def test_waits_and_shapes_in_a_generation_of_1024_tokens(monkeypatch):
    model = lively(num_hidden_layers=1).cpu()
    ends = iter(random.Random(0).sample(range(50, 1000), 23))  # so that rows finish all along
    lengths = {}

    def reason(_, tokens):
        limit = lengths.setdefault(id(tokens), next(ends, 1024) if id(tokens) not in lengths else None)
        return "length" if len(tokens) >= limit else None

    monkeypatch.setattr(decode.Stopper, "reason", reason)
    monkeypatch.setattr(decode.Stopper, "finish", lambda _, request, tokens, log_probs: len(tokens))
    with Counting() as counted:
        sampled = sample(model, requests(each=6), Sampling(1024, NEVER), Pace(GPU_STEPS, again))
    assert (max(sampled), len(set(sampled))) == (1024, 24)
    assert counted.waits == 1 + 1024 // GPU_STEPS <= 1024 / 4
    assert 6 <= len(counted.shapes) <= 12


def test_waits_when_rows_are_refilled(model):
    steps = []
    with model.get_input_embeddings().register_forward_hook(lambda *_: steps.append(1)), Counting() as counted:
        sample(model, requests(each=8), Sampling(200, ENDS, **FILTERED), Pace(GPU_STEPS, again), max_rows=8)
    assert 0 < counted.waits <= len(steps) / 4


def test_the_cache_grows_with_need(model, monkeypatch):
    shapes, zeros = set(), caches.KVCache._zeros
    monkeypatch.setattr(caches.KVCache, "_zeros", lambda cache, like: shapes.add(cache.shape) or zeros(cache, like))
    rollouts = sample(model, requests(), Sampling(4096, ENDS))
    assert max(len(rollout.completion_ids) for rollout in rollouts) < 216
    assert max(shapes) == (12, 256)
    assert {columns for _, columns in shapes} == {256}


def test_rows_fill_the_free_memory(model, monkeypatch):
    probe = AttentionProbe.of(model)
    assert probe.token_bytes == 2 * 2 * (2 * 8) * 4  # layers, keys and values, their width, float32
    row = (40 + 10) * 256 + 25 * 40
    assert [probe.rows_in(int(rows * row / 0.7), 50, 25) for rows in (0, 7.9, 8.1, 1e6)] == [1, 4, 8, 1024]
    monkeypatch.setattr(sampler, "free_memory", lambda _: 7 * row)
    fitted, fed = Sampler(TOKENIZER, Speed(True, 64, 1, fills_memory=True)), []
    fitted.check_fast_path(model, 100)
    with model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel())):
        fitted.sample(model, requests([PROMPTS[3]], 12), Sampling(10, NEVER))
    assert Counter(fed) == {40: 1, 1: 2, 4: 27}  # the prompt is kept, and there is no second probe
    gpu = torch.device("cuda")
    assert [Speed.on(gpu, True, rows, None).fills_memory for rows in (None, 8)] == [True, False]


def test_a_replay_that_is_wrong_is_not_used(model, monkeypatch, caplog):
    def replaying_nothing(step):
        step()
        return lambda: None

    monkeypatch.setattr(sampler, "paces_on", lambda _: [Pace(8, replaying_nothing), Pace(8)])
    fitted = Sampler(TOKENIZER, Speed(True, 64, 64))
    assert (fitted.check_fast_path(model, 100), fitted.pace) == (None, Pace(8))
    assert "CUDA graphs are not used" in caplog.text


def test_a_later_burst_that_is_wrong_shows_in_the_self_check(model, monkeypatch):
    monkeypatch.setattr(sampler, "paces_on", lambda _: [Pace(8, again), Pace(8)])
    fitted = Sampler(TOKENIZER, Speed(True, 64, 64))
    assert (fitted.check_fast_path(model, 100), fitted.pace) == (None, Pace(8, again))
    monkeypatch.setattr(decode.Burst, "copy_from", lambda burst, _: (burst._step.zero_(), burst.positions.sub_(3)))
    assert (fitted.check_fast_path(model, 100), fitted.pace) == (None, Pace(8))


def test_a_step_that_waits_for_the_device_is_launched_and_not_recorded(model, monkeypatch, caplog):
    monkeypatch.setattr(pace, "_waits", lambda _: "called a synchronizing CUDA operation")
    sampling = Sampling(20, ENDS)
    assert_same(sample(model, requests(), sampling, Pace(8, pace.cuda_graph)), sample(model, requests(), sampling))
    assert caplog.text.count("CUDA graphs are not used for some batches") == 1


def test_no_path_samples_with_cudnns_attention(model):
    with Sampler(TOKENIZER, Speed(False, 64, 64)).inference(model):
        assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_full_weights_are_cast_once_for_all_tokens(model, monkeypatch):
    monkeypatch.setattr(fused_linears, "_is_small", lambda *_: False)

    class Casts(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.count += function is torch.ops.aten._to_copy.default and arguments[0] is model.lm_head.weight
            return function(*arguments, **options or {})

    fitted = Sampler(TOKENIZER, Speed(True, 64, 64), torch.bfloat16)
    assert fitted.check_fast_path(model, 100) is None
    with Casts() as casts:
        fitted.sample(model, requests(each=20), Sampling(6, NEVER))
    assert casts.count == 1


@pytest.mark.parametrize(("kind", "is_small"), [("llama", True), ("llama", False), ("qwen3_5_text", True)])
def test_an_adapter_of_one_small_step_is_sampled_from_in_bfloat16(kind, is_small, monkeypatch):
    """Folded into bfloat16 weights, under half of this step at learning rate 1e-5 would be left."""
    monkeypatch.setattr(fused_linears, "_is_small", lambda *_: is_small)
    shape = {"hidden_size": 256, "intermediate_size": 512, **(families.FAMILIES[kind][1] if kind != "llama" else {})}
    base = tiny.causal_lm(kind, **{**shape, "initializer_range": 0.05}).to(torch.bfloat16)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=256, target_modules="all-linear"))
    fitted = Sampler(TOKENIZER, Speed(True, 256, 512), torch.bfloat16)
    fitted.check_fast_path(model, 100)
    ids = torch.randint(5, 25, (128, 4), generator=torch.Generator().manual_seed(0))
    chosen, greedy = requests(list(map(tuple, ids.tolist())), 1), Sampling(1, NEVER, temperature=0)
    before = fitted.sample(model, chosen, greedy)
    tokens = torch.tensor([rollout.completion_ids for rollout in before])

    def log_probs(policy):
        return policy(ids).logits[:, -1].float().log_softmax(-1).gather(1, tokens)[:, 0]

    start = log_probs(copy.deepcopy(model).float())
    (-log_probs(model).mean()).backward()
    torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=1e-5).step()
    after, learnt = fitted.sample(model, chosen, greedy), (log_probs(copy.deepcopy(model).float()) - start).detach()
    same = [row for row in range(len(ids)) if before[row] == after[row]]
    sampled = torch.tensor([after[row].log_probs[0] - before[row].log_probs[0] for row in same])
    assert len(same) > 100 and learnt[same].mean() > 0.005
    assert sampled.mean().item() == pytest.approx(learnt[same].mean().item(), rel=0.15)
