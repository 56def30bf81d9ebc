"""The update's quicker ways give what plain torch and transformers give."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from trl.trainer.utils import add_fused_lm_head

from exp.rollout import cpu_head
from exp.rollout.packing import Tokens
from exp.rollout.scorer import packed, score_packed
from test_sampler import lively, log_probs_by_transformers, prefixes_of

CPU = torch.device("cpu")
OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@given(st.integers(1, 200), st.sampled_from([0.1, 1, 10]), st.sampled_from([0, 0.3]), st.sampled_from([1, 0.7]))
def test_the_head_scores_tokens_by_the_definitions(tokens, size, bonus, temperature):
    torch.manual_seed(tokens)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), size * torch.randn(50, 8)
    logits = hidden.double() @ weight.double().T * 2 / temperature
    targets, of_tokens = torch.multinomial(logits.softmax(-1), 1)[:, 0], torch.randn(tokens)
    log_probs = logits.log_softmax(-1)
    expected = [
        log_probs[range(tokens), targets],
        -(log_probs.exp() * log_probs).sum(-1),
        (2 * log_probs).logsumexp(-1),
        logits.mean(-1),
        logits.argmax(-1) == targets,
    ]
    actual = cpu_head._CPUHead(False).apply(hidden, weight, None, targets, temperature, 0, None, 2, OUTPUTS, None, None)
    torch.testing.assert_close([*actual[:5]], expected, atol=1e-4, rtol=1e-4, check_dtype=False)
    slopes = [torch.autograd.grad(((s[0] + bonus * s[1]) * of_tokens).sum(), hidden) for s in (actual, expected)]
    torch.testing.assert_close(*slopes, atol=1e-3 * size, rtol=1e-4)


def test_a_token_that_is_all_but_certain_keeps_its_gradient():
    hidden, weight = torch.ones(1, 1, requires_grad=True), torch.tensor([[30.0], [0.0]])
    log_prob, *_ = cpu_head._CPUHead(False).apply(
        hidden, weight, None, torch.tensor([0]), 1, 0, None, 1, (), None, None
    )
    other = torch.tensor(-30.0).exp().item()
    assert log_prob.item() == pytest.approx(-other, rel=1e-5, abs=0)
    assert torch.autograd.grad(log_prob, hidden)[0].item() == pytest.approx(30 * other, rel=1e-5, abs=0)


@pytest.fixture(scope="module", params=["qwen3", "gemma3_text", "gpt2"])
def model(request):
    model = lively(request.param, lora=True).cpu()
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    add_fused_lm_head(model.get_base_model(), 1.0, False, ("log_probs",))
    return model


TOKENS = st.lists(st.integers(5, 6), min_size=1, max_size=5).map(tuple)


@settings(max_examples=10)
@given(st.lists(st.builds(Tokens, TOKENS, TOKENS), min_size=1, max_size=8))
def test_rows_that_overlap_in_any_way_get_their_own_gradients(model, rows):
    trained, fed = [weight for weight in model.parameters() if weight.requires_grad], []
    expected = torch.cat([log_probs_by_transformers(model, row) for row in rows])
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    with (
        packed(model),
        cpu_head.quick_head(CPU),
        model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel())),
    ):
        scores = torch.cat([one.log_probs for one in score_packed(model, rows, CPU)])
        actual = torch.autograd.grad(scores, trained, weights)
    assert fed == [len(prefixes_of((row.prompt_ids + row.completion_ids)[:-1] for row in rows))]
    torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)
    for ours, theirs in zip(actual, torch.autograd.grad(expected, trained, weights), strict=True):
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm() + 1e-5
