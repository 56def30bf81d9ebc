"""The compiled function itself, traced as on a GPU but with no kernel built."""

import pytest
import torch

from exp.rollout import flex


@pytest.mark.slow
def test_a_soft_cap_is_traced_as_a_constant_for_any_length():
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for part in graph.modules() for node in part.graph.nodes])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.manual_seed(0)
    for tokens in (200, 300):
        query, key, value = torch.randn(3, 1, 2, tokens, 16)
        actual = flex.kernel(backend)(query.clone(), key.clone(), value.clone(), score_mod=flex._capped(0.5))
        torch.testing.assert_close(actual, (0.5 * (query @ key.mT / 4 / 0.5).tanh()).softmax(-1) @ value)
    assert len(graphs) == 1 and "item" not in graphs[0]  # which is how a symbolic float is read
