import math
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from scipy import stats
from trl.trainer.utils import add_fused_lm_head

import families
import tiny
from exp.rollout.burst import next_tokens
from exp.rollout.cache_size import AttentionProbe
from exp.rollout.own_cache import decode_on_own_cache
from exp.rollout.pace import Pace
from exp.rollout.prefix_cache import PrefixCache
from exp.rollout.record import Request
from exp.rollout.sampler import Sampler, Speed
from exp.rollout.scorer import packed, score_packed
from exp.rollout.settings import Sampling, derive_seed
from harness import DEVICE

TOKENIZER = tiny.tokenizer()
ENDS = frozenset({2, 4})
PROMPTS = [(1,), (1, 8, 9), (1, 10, 11, 12, 13, 14, 15), tuple(range(5, 25)) * 2]


def requests(prompts=PROMPTS, each=3):
    return [Request(prompt, g, derive_seed(g, n)) for g, prompt in enumerate(prompts) for n in range(each)]


def sampler(model, fast=True, max_rows=64, token_budget=64, dtype=torch.float32):
    result = Sampler(TOKENIZER, Speed(fast, max_rows, token_budget), dtype)
    assert result.check_fast_path(model, longest_sequence=100) is None
    assert result.fast == fast
    return result


def lively(kind="llama", lora=False, **changes):
    """With weights large enough that greedy output doesn't settle on one token."""
    model = tiny.causal_lm(kind, initializer_range=0.3, **changes)
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    return model.to(DEVICE).eval()


def greedy_by_transformers(model, prompt, **settings):
    ids = torch.tensor([prompt], device=DEVICE)
    options = {"do_sample": False, "eos_token_id": sorted(ENDS), "pad_token_id": 0, **settings}
    return tuple(model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist())


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("kind", "lora"), [("llama", False), ("qwen2", True), ("qwen3", True), ("gpt2", True)])
def test_greedy_output_equals_generate(kind, lora, fast):
    model = lively(kind, lora)
    sampling = Sampling(12, ENDS, temperature=0, repetition_penalty=1.3)
    for rollout in sampler(model, fast, max_rows=5).sample(model, requests(), sampling):
        expected = greedy_by_transformers(model, rollout.prompt_ids, max_new_tokens=12, repetition_penalty=1.3)
        assert rollout.completion_ids == expected
        assert rollout.stop == ("end_token" if expected[-1] in ENDS else "length")


@pytest.fixture(scope="module")
def one_by_one():
    model = lively(lora=True)
    alone = sampler(model)
    return model, {r: alone.sample(model, [r], Sampling(9, ENDS))[0] for r in requests(each=6)}


@given(st.lists(st.sampled_from(requests(each=6)), min_size=1, unique=True), st.integers(1, 12), st.integers(1, 64))
def test_a_sample_does_not_depend_on_its_batch(one_by_one, chosen, max_rows, budget):
    model, expected = one_by_one
    batched = Sampler(TOKENIZER, Speed(True, max_rows, budget))
    batched.fast = True
    assert batched.sample(model, chosen, Sampling(9, ENDS)) == [expected[request] for request in chosen]


def allowed(probabilities, top_k=0, top_p=1.0, min_p=None, **_):
    """The filters, worked out from their definitions."""
    ranked = sorted(probabilities.items(), key=lambda item: -item[1])[: top_k or None]
    total, kept, mass = sum(p for _, p in ranked), {}, 0
    for token, p in ranked:
        if mass < top_p and p >= (min_p or 0) * ranked[0][1]:
            kept[token] = p
        mass += p / total
    return {token: p / sum(kept.values()) for token, p in kept.items()}


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1.7}, {"top_k": 4}, {"top_p": 0.7, "temperature": 2.0}, {"min_p": 0.2}], ids=str
)
def test_sampled_frequencies_match_the_models_distribution(settings, fast):
    model, prompt, count = lively(), PROMPTS[2], 3000
    model.generation_config.update(do_sample=True, top_k=1, min_p=0.9, suppress_tokens=[8, 9, 10])  # to be ignored

    def distribution(ids):
        with torch.no_grad():
            logits = model(torch.tensor([ids], device=DEVICE)).logits[0, -1] / settings.get("temperature", 1)
        return allowed(dict(enumerate(logits.softmax(-1).tolist())), **settings)

    expected = {(a, b): p * q for a, p in distribution(prompt).items() for b, q in distribution((*prompt, a)).items()}
    sampling = Sampling(2, frozenset({999}), **settings)
    rollouts = sampler(model, fast, max_rows=1000).sample(model, requests([prompt], count), sampling)
    seen = Counter(rollout.completion_ids for rollout in rollouts)
    assert seen.keys() <= expected.keys()
    common = [pair for pair, p in expected.items() if p * count >= 5]
    cells = [(seen[pair], expected[pair] * count) for pair in common]
    if len(common) < len(expected):
        cells.append((count - sum(o for o, _ in cells), count - sum(e for _, e in cells)))
    assert stats.chi2.sf(sum((o - e) ** 2 / e for o, e in cells), len(cells) - 1) > 1e-3


@pytest.mark.parametrize("fast", [True, False])
def test_a_stop_string_ends_a_reply_and_is_cut_from_its_text(fast):
    model = lively()
    free = Sampling(12, frozenset({999}), temperature=0)
    (whole,) = sampler(model, fast).sample(model, requests([PROMPTS[2]], 1), free)
    words = whole.text.split()
    stop = f"{words[2][-1]} {words[3]}"  # starts inside one token and ends in the next
    (cut,) = sampler(model, fast).sample(model, requests([PROMPTS[2]], 1), replace(free, stop_strings=(stop,)))
    assert (cut.stop, cut.text) == ("stop_string", whole.text[: whole.text.index(stop)])
    assert cut.completion_ids == whole.completion_ids[: len(cut.completion_ids)]
    assert stop not in TOKENIZER.decode(cut.completion_ids[:-1])


def test_each_prompt_is_computed_once_and_finished_rows_are_dropped():
    model, fed = lively(), []
    fitted = sampler(model, max_rows=8)
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    rollouts = fitted.sample(model, requests(each=4), Sampling(30, ENDS))
    assert len({len(rollout.completion_ids) for rollout in rollouts}) > 3
    assert sum(fed) == len(prefixes_of(PROMPTS)) + sum(len(rollout.completion_ids) - 1 for rollout in rollouts)


def prefixes_of(sequences):
    return {sequence[:length] for sequence in sequences for length in range(1, len(sequence) + 1)}


def play(sample, turns=8):
    """Episodes under one system prompt, each of which reads its replies again with a few more tokens."""
    histories, played = [PROMPTS[3] + (5 + n // 2,) * 3 for n in range(6)], []
    for turn in range(turns):
        played += sample([Request(ids, 0, derive_seed(turn, n), continues=True) for n, ids in enumerate(histories)])
        histories = [r.prompt_ids + r.completion_ids + (7, 8, 9, 10) for r in played[-6:]]
    return played


@pytest.mark.parametrize("pace", [Pace(), Pace(4)])
@pytest.mark.parametrize(("kind", "changes"), [("llama", {}), ("mistral", {"sliding_window": 20})])
def test_a_history_is_computed_once_and_gives_the_same_replies(kind, changes, pace):
    model, fed, sampling = lively(kind, lora=True, **changes), [], Sampling(8, ENDS)
    fitted = sampler(model, max_rows=4)
    fitted.pace = pace
    with (
        model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel())),
        fitted.serving(model, sampling) as sample,
    ):
        kept = play(sample)
    assert kept == play(lambda asked: [fitted.sample(model, [request], sampling)[0] for request in asked])
    for rollout in kept[-6:]:
        expected = log_probs_by_transformers(model, rollout)
        torch.testing.assert_close(expected.new_tensor(rollout.log_probs), expected, atol=1e-3, rtol=0)
    if pace.steps == 1:  # a burst goes on past a reply's end
        assert sum(fed) <= 1.2 * len(prefixes_of(r.prompt_ids + r.completion_ids for r in kept))


@pytest.mark.parametrize("tokens", [1, 64])
def test_prefixes_are_kept_within_their_memory(tokens, monkeypatch):
    model, sampling, sizes = lively(), Sampling(8, ENDS), []
    fitted, write = sampler(model), PrefixCache.write
    with fitted.serving(model, sampling) as sample:
        expected = play(sample, turns=4)
    monkeypatch.setattr(AttentionProbe, "prefix_tokens_in", lambda *_: tokens)
    monkeypatch.setattr(PrefixCache, "write", lambda cache, *more: sizes.append(len(cache)) or write(cache, *more))
    with fitted.serving(model, sampling) as sample:
        assert play(sample, turns=4) == expected
    assert max(sizes) <= tokens + 6 * len(expected[-1].prompt_ids)


def test_new_weights_are_never_sampled_through_old_prefixes():
    model, sampling = lively(lora=True), Sampling(6, ENDS)
    fitted = sampler(model)
    before = fitted.sample(model, requests(), sampling)
    for weight in model.parameters():
        weight.data *= 1.5
    assert before != fitted.sample(model, requests(), sampling) == sampler(model).sample(model, requests(), sampling)


def test_each_reply_is_reported_as_it_ends():
    model, ended = lively(), []
    with sampler(model).serving(model, Sampling(30, ENDS)) as sample:
        rollouts = sample(requests(), lambda *reported: ended.append(reported))
    assert dict(ended) == dict(enumerate(rollouts)) and len(ended) == len(rollouts)
    lengths = [len(rollout.completion_ids) for _, rollout in ended]
    assert lengths == sorted(lengths)


@given(st.integers(1, 700), st.integers(0, 2**32))
def test_a_draw_picks_the_token_at_that_point_of_the_distribution(vocabulary, seed):
    generator = torch.Generator().manual_seed(seed)
    logits = 3 * torch.randn(6, vocabulary, generator=generator)
    logits[:, 1:][torch.rand(6, vocabulary - 1, generator=generator) < 0.5] = -math.inf
    draws = torch.tensor([0, 1 - 2**-53, *torch.rand(4, generator=generator)], dtype=torch.float64)[:, None]
    tokens, log_probs = next_tokens(logits, draws, None, Sampling(1, ENDS))
    above = logits.double().softmax(-1).cumsum(-1).gather(1, tokens)
    assert log_probs.isfinite().all()
    assert ((above - log_probs.exp() - 1e-6 <= draws) & (draws <= above + 1e-6)).all()


def test_sampling_skips_the_adapter_and_leaves_weights_and_random_state_alone():
    model, calls = lively(lora=True).to(torch.bfloat16).train(), []
    fitted = sampler(model, dtype=torch.bfloat16)
    adapter = model.model.model.layers[0].mlp.up_proj.lora_A["default"]
    adapter.register_forward_hook(lambda *_: calls.append(1))
    weights, state = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    for _ in range(3):
        fitted.sample(model, requests(), Sampling(4, ENDS))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (calls, model.training, torch.equal(state, torch.get_rng_state())) == ([], True, True)
    model(torch.tensor([PROMPTS[1]], device=DEVICE))
    assert calls == [1]


def test_nan_logits_stop_the_run():
    model = lively()
    fitted = sampler(model)
    model.lm_head.weight.data[0] = math.nan
    with pytest.raises(FloatingPointError, match="diverged"):
        fitted.sample(model, requests(), Sampling(4, ENDS))


def of_family(family, **changes):
    text_kind, text, _ = families.FAMILIES[family]
    return lively(text_kind or family, **{**text, "pad_token_id": 0, **changes})


def with_sinks():
    model = of_family("gpt_oss", sliding_window=5)
    for layer in model.model.layers:
        layer.self_attn.sinks.data = torch.tensor([-1.0, 3.0, 0.5, 2.0], device=DEVICE)
    return model


VARIANTS = {  # each with a window that the prompts and the replies exceed
    "mistral": lambda: lively("mistral", sliding_window=5),
    "gemma2": lambda: lively("gemma2", sliding_window=5, query_pre_attn_scalar=8, attn_logit_softcapping=2.0),
    "gemma4": lambda: of_family("gemma4", sliding_window=5),
    "gpt_oss": with_sinks,
}


def log_probs_by_transformers(model, rollout):
    ids = torch.tensor([rollout.prompt_ids + rollout.completion_ids], device=DEVICE)
    logits = model(ids[:, :-1]).logits[0, len(rollout.prompt_ids) - 1 :]
    return logits.log_softmax(-1).gather(1, ids[0, len(rollout.prompt_ids) :, None])[:, 0]


@pytest.mark.parametrize("kind", VARIANTS)
def test_windows_soft_caps_and_sinks_get_the_fast_path(kind):
    model = VARIANTS[kind]()
    rollouts = sampler(model).sample(model, requests(each=2), Sampling(12, frozenset({999})))
    expected = torch.cat([log_probs_by_transformers(model, rollout) for rollout in rollouts])
    sampled = expected.new_tensor([log_prob for rollout in rollouts for log_prob in rollout.log_probs])
    torch.testing.assert_close(sampled, expected, atol=1e-3, rtol=0)
    gradients = torch.autograd.grad(expected.sum(), model.parameters(), materialize_grads=True)
    add_fused_lm_head(model, 1.0, False, ("log_probs",))
    with packed(model):
        scores = torch.cat([one.log_probs for one in score_packed(model, rollouts, DEVICE)])
        actual = torch.autograd.grad(scores.sum(), model.parameters(), materialize_grads=True)
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)
    for ours, theirs in zip(actual, gradients, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-5


UNSERVED = {
    "sliding window of 24": lambda: lively("phimoe", sliding_window=24, num_local_experts=2),
    "conv layers": lambda: lively("lfm2", layer_types=["conv", "full_attention"]),
    "linear_attention layers": lambda: of_family("qwen3_5_text"),
    "keyword arguments": lambda: tiny.MasklessLlama(tiny.config(initializer_range=0.3)).to(DEVICE),
    "differed from the model's own": lambda: tiny.PositionlessGPT2(tiny.config("gpt2")).to(DEVICE).eval(),
}


@pytest.mark.parametrize("reason", UNSERVED)
def test_a_model_that_the_fast_path_cannot_serve_is_detected_and_still_sampled_right(reason):
    model = UNSERVED[reason]()
    fitted = Sampler(TOKENIZER, Speed(True, 5, 64))
    assert reason in fitted.check_fast_path(model, longest_sequence=50)
    assert fitted.on_own_cache
    for rollout in fitted.sample(model, requests(each=2), Sampling(6, ENDS, temperature=0)):
        assert rollout.completion_ids == greedy_by_transformers(model, rollout.prompt_ids, max_new_tokens=6)


@pytest.mark.parametrize("steps", [1, 4])
def test_linear_attention_computes_each_prompt_once_and_drops_finished_rows(steps):
    model, fed = of_family("qwen3_next"), []
    with model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].shape)):
        rollouts = decode_on_own_cache(model, TOKENIZER, requests(each=4), Sampling(17, ENDS), 64, steps)
    lengths = [len(rollout.completion_ids) for rollout in rollouts]
    assert len(set(lengths)) > 3
    assert fed[0] == (4, 40)
    assert sum(rows for rows, _ in fed[1:]) == sum(math.ceil((length - 1) / steps) * steps for length in lengths)
    for rollout in rollouts:
        expected = log_probs_by_transformers(model, rollout)
        torch.testing.assert_close(expected.new_tensor(rollout.log_probs), expected, atol=1e-3, rtol=0)


def test_a_recurrent_model_is_detected():
    model = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=25, hidden_size=16, num_hidden_layers=2))
    assert Sampler(TOKENIZER, Speed(True, 64, 64)).check_fast_path(model.to(DEVICE), longest_sequence=50)


def test_a_window_in_a_mask_that_is_never_reached_keeps_the_fast_path():
    assert sampler(lively("phimoe", sliding_window=100, num_local_experts=2)).fast
