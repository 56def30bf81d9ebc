import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from exp.rollout.packing import Pack, Tokens, plan_packs
from exp.rollout.tiles import TiledLayout

CPU = torch.device("cpu")
GROUPS = st.lists(
    st.tuples(st.integers(0, 40), st.lists(st.integers(1, 150), min_size=1, max_size=5)), min_size=1, max_size=3
)


@given(GROUPS)
def test_tiled_attention_equals_attending_to_each_sequence_alone(groups):
    prefixes, branches = zip(*groups, strict=True)
    torch.manual_seed(0)
    total = sum(prefixes) + sum(map(sum, branches))
    states = [torch.randn(total, heads, 4, requires_grad=True) for heads in (4, 2, 2)]
    expected, prefix_start, start = torch.zeros(total, 4, 4), 0, sum(prefixes)
    for prefix, lengths in groups:
        for length in lengths:
            tokens = [*range(prefix_start, prefix_start + prefix), *range(start, start + length)]
            inputs = (tensor[tokens].transpose(0, 1) for tensor in states)
            expected[tokens] = scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True).transpose(0, 1)
            start += length
        prefix_start += prefix
    actual = TiledLayout(prefixes, branches, CPU).attend(None, *states, None)
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(actual)
    gradients = [torch.autograd.grad(output, states, weights) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_attention_cost_grows_in_proportion_to_the_group():
    def area(completions):
        batches = TiledLayout([50], [[64] * completions], CPU)._batches
        return sum(batch.queries.numel() * batch.keys.shape[1] for batch in batches)

    assert area(64) <= 8 * area(8)


@given(GROUPS, st.integers(8, 400))
def test_packs_hold_every_row_once_within_the_budget(groups, budget):
    rows = [Tokens((g,) * (prefix + 1), (1,) * n) for g, (prefix, lengths) in enumerate(groups) for n in lengths]
    packs = plan_packs(rows, budget)
    assert sorted(row for pack in packs for row in pack) == list(range(len(rows)))
    for pack in packs:
        tokens = Pack([rows[row] for row in pack], CPU).input_ids.numel()
        assert len(pack) == 1 or tokens <= max(budget, len(rows[pack[0]].prompt_ids) + budget // 4)
    for g, (prefix, lengths) in enumerate(groups):
        pieces = sum(any(rows[row].prompt_ids[0] == g for row in pack) for pack in packs)
        assert pieces == 1 or prefix + sum(lengths) > budget
