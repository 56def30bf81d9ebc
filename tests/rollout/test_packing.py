import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import flex_attention

from exp.rollout import flex
from exp.rollout.attention import Variant
from exp.rollout.packing import Pack, Tokens, plan_packs
from exp.rollout.tiles import TiledLayout
from exp.rollout.tree import PrefixTree

CPU = torch.device("cpu")
GROUPS = st.lists(
    st.tuples(st.integers(0, 40), st.lists(st.integers(1, 150), min_size=1, max_size=5)), min_size=1, max_size=3
)


def sequences_of(longest_run):
    """Runs of two tokens, so that they part and nest at any depth."""
    runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 2, 20, longest_run])), min_size=1, max_size=3)
    return st.lists(runs.map(lambda runs: sum(((token,) * n for token, n in runs), ())), min_size=1, max_size=5)


WINDOWS = st.sampled_from([None, 1, 30, 140])
VARIANTS = st.builds(Variant, WINDOWS, st.sampled_from([None, 0.5]), st.sampled_from([None, torch.arange(4.0)]))


def prefixes_of(sequences):
    return {sequence[:length] for sequence in sequences for length in range(1, len(sequence) + 1)}


@given(sequences_of(30))
def test_a_tree_has_each_prefix_once(sequences):
    tree, prefixes = PrefixTree.of(sequences), sorted(prefixes_of(sequences))
    assert tree.ids == [prefix[-1] for prefix in prefixes]
    assert tree.positions == [len(prefix) - 1 for prefix in prefixes]
    assert [prefixes[path[-1]] for path in tree.paths] == sequences
    assert [prefixes[parent] if parent >= 0 else () for parent in tree.parents] == [p[:-1] for p in prefixes]
    assert tree.ends == [1 + max(n for n, p in enumerate(prefixes) if p[: len(own)] == own) for own in prefixes]


def each_sequence_alone(tree, states, variant):
    """By the definitions."""
    expected = torch.zeros(len(tree), 4, 4)
    for tokens in tree.paths:
        query, key, value = (tensor[tokens].repeat_interleave(4 // tensor.shape[1], 1) for tensor in states)
        scores = torch.einsum("qhd,khd->hqk", query, key) / 2
        if variant.softcap:
            scores = variant.softcap * (scores / variant.softcap).tanh()
        weights = scores.exp().tril().triu(1 - (variant.window or len(tree)))
        sinks = 0 if variant.sinks is None else variant.sinks.exp()[:, None, None]
        expected[tokens] = torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sinks), value)
    return expected


def random_states(tree):
    torch.manual_seed(0)
    return [torch.randn(len(tree), heads, 4, requires_grad=True) for heads in (4, 2, 2)]


def assert_attends_rightly(layout, sequences, variant):
    tree = PrefixTree.of(sequences)
    states = random_states(tree)
    actual, expected = (
        layout(tree, CPU).attend(None, *states, None, variant),
        each_sequence_alone(tree, states, variant),
    )
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(actual)
    gradients = [torch.autograd.grad(output, states, weights) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@given(sequences_of(140), VARIANTS)
def test_tiled_attention_equals_attending_to_each_sequence_alone(sequences, variant):
    assert_attends_rightly(TiledLayout, sequences, variant)


@given(sequences_of(140), VARIANTS, st.data())
def test_any_nodes_can_be_computed_alone_and_in_bfloat16(sequences, variant, data):
    tree = PrefixTree.of(sequences)
    nodes = sorted(data.draw(st.sets(st.integers(0, len(tree) - 1), min_size=1)))
    query, key, value = states = [part.bfloat16() for part in random_states(tree)]
    actual = TiledLayout(tree, CPU, nodes).attend(None, query[nodes], key, value, None, variant)
    expected = each_sequence_alone(tree, [part.float() for part in states], variant)[nodes]
    torch.testing.assert_close(actual.float(), expected, atol=0.05, rtol=0)


@pytest.fixture
def unfused(monkeypatch):
    """torch's plain version of the kernel has a backward pass on a CPU too, but declines to use it."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "kernel", lambda: flex_attention.flex_attention)
    flex._kernel_is_right.cache_clear()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("variant", [Variant(), Variant(30, 0.5, torch.arange(4.0))])
def test_flex_attention_equals_attending_to_each_sequence_alone(unfused, variant, caplog):
    sequences = [(0,) * 150 + (1,) * 3, (0,) * 290, (1,) * 7, (2,) * 80, (2,) * 20 + (3,)]
    assert_attends_rightly(flex.FlexLayout, sequences, variant)
    assert "is not used" not in caplog.text


def test_a_kernel_that_is_wrong_is_not_used(unfused, monkeypatch, caplog):
    monkeypatch.setattr(flex, "kernel", lambda: lambda query, key, value, **_: (query + key.sum() + value.sum(), None))
    assert_attends_rightly(flex.FlexLayout, [(0,) * 8, (0,) * 5 + (1,) * 4], Variant())
    assert "Flex attention is not used, so the update is slower: its results were off" in caplog.text


@given(sequences_of(300), WINDOWS)
def test_the_kernel_is_told_which_blocks_to_read(sequences, window):
    visibility = flex.FlexLayout(PrefixTree.of(sequences), CPU).visibility
    tokens, actual = len(visibility.ends), flex.block_mask(visibility, window)
    nodes = torch.arange(tokens)
    visible = visibility.sees(nodes[:, None], nodes, window)
    assert torch.equal(actual.mask_mod(0, 0, nodes[:, None], nodes), visible)
    expected = flex_attention.create_block_mask(lambda _, __, q, k: visible[q, k], 1, 1, tokens, tokens, CPU)
    torch.testing.assert_close(actual.full_kv_num_blocks, expected.full_kv_num_blocks)
    assert (actual.to_dense() >= expected.to_dense()).all()
    if window is None:  # with one, a block at its edge may be read for nothing
        torch.testing.assert_close(actual.as_tuple()[2:10], expected.as_tuple()[2:10])


def test_attention_cost_grows_in_proportion_to_the_group():
    def area(completions):
        batches = TiledLayout(PrefixTree.of([(0,) * 50 + (n,) * 64 for n in range(completions)]), CPU)._batches
        return sum(batch.queries.numel() * batch.keys.shape[1] for batch in batches)

    assert area(64) <= 1.1 * 8 * area(8)


@given(GROUPS, st.integers(8, 400))
def test_packs_hold_every_row_once_within_the_budget(groups, budget):
    rows = [Tokens((g,) * (prefix + 1), (n,) * n) for g, (prefix, lengths) in enumerate(groups) for n in lengths]
    packs = plan_packs(rows, budget)
    assert sorted(row for pack in packs for row in pack) == list(range(len(rows)))
    for pack in packs:
        tokens = Pack([rows[row] for row in pack], CPU).input_ids.numel()
        longest_prompt = max(len(rows[row].prompt_ids) for row in pack)
        longest_row = max(len(rows[row].prompt_ids + rows[row].completion_ids) for row in pack)
        assert tokens <= max(budget, longest_prompt + budget // 4, longest_row)
    for g, (prefix, lengths) in enumerate(groups):
        pieces = sum(any(rows[row].prompt_ids[0] == g for row in pack) for pack in packs)
        assert pieces == 1 or prefix + sum(lengths) > budget


@pytest.mark.parametrize("budget", [64, 4096])
def test_the_calls_of_a_long_episode_share_one_pass_whatever_the_budget(budget):
    history, rows = (0,) * 100, []
    for turn in range(1, 30):
        rows.append(Tokens(history, (turn,) * 10))
        history += (turn,) * 10 + (0,) * 5
    assert len(plan_packs(rows, budget)) == 1
    assert Pack(rows, CPU).input_ids.numel() == len(history) - 6
