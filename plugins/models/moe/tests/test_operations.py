"""The definitions and the CPU's kernels against a loop over tokens."""

import pytest
import torch
from torch.nn.functional import silu

from vllm_cairn.ops import act_and_mul
from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_moe import ops
from vllm_cairn_moe.experts import Experts


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def _implementation(request):
    torch.manual_seed(0)
    with running_only(request.param):
        yield


def choices(logits, routing):
    """One token's {expert: weight}."""
    scores = (logits.softmax(0) if routing.scoring == "softmax" else logits.sigmoid()).tolist()
    biased = routing.bias is not None
    ranks = [score + (float(routing.bias[e]) if biased else 0) for e, score in enumerate(scores)]
    size = len(scores) // routing.groups
    groups = [range(first, first + size) for first in range(0, len(scores), size)]
    groups.sort(key=lambda group: -sum(sorted(ranks[e] for e in group)[-1 - biased :]))
    allowed = [expert for group in groups[: routing.top_groups] for expert in group]
    best = sorted(allowed, key=lambda expert: -ranks[expert])[: routing.top_k]
    total = sum(scores[expert] for expert in best) if routing.renormalize else 1
    return {expert: routing.scale * scores[expert] / total for expert in best}


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("experts", "groups", "top_groups"), [(5, 1, 1), (36, 6, 2), (256, 8, 4)])
def test_routing(scoring, renormalize, biased, experts, groups, top_groups):
    # A bias this low leaves every rank negative, where a barred expert must still lose.
    bias = 0.1 * torch.randn(experts) - 2 if biased else None
    routing = ops.Routing(4, scoring, renormalize, 2.5, bias, groups, top_groups)
    logits = 2 * torch.randn(20, experts)
    for row, weights, chosen in zip(logits, *ops.route(logits, routing), strict=True):
        found = dict(zip(chosen.tolist(), weights.tolist(), strict=True))
        assert found == pytest.approx(choices(row.double(), routing), rel=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_name_experts(value):
    routing = ops.Routing(3, "sigmoid", True, bias=torch.zeros(12), groups=4, top_groups=2)
    for chosen in ops.route(torch.full((2, 12), value), routing)[1].tolist():
        assert set(chosen) <= set(range(12))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.01), (torch.bfloat16, 0.08)]
)
@pytest.mark.parametrize("tokens", [1, 3, 70])
def test_a_layer(dtype, tolerance, tokens):
    count, width, inner = 9, 45, 70
    gates, ups = (torch.randn(2, count, inner, width) / width**0.5).to(dtype)
    downs = (torch.randn(count, width, inner) / inner**0.5).to(dtype)
    stacks = {"g": gates, "u": ups, "d": downs}
    layer = Experts(
        count, width, inner, lambda x: act_and_mul(x, "silu"), ("g", "u", "d"), None, ""
    )
    named = ((f"{e}.{n}.weight", stack[e]) for n, stack in stacks.items() for e in range(count))
    assert set(layer.to(dtype).load_weights(named)) == {"w13_weight", "w2_weight"}
    layer.process_weights_after_loading()

    x, shared = torch.randn(2, tokens, width).to(dtype)
    logits, routing = torch.randn(tokens, count), ops.Routing(3, "softmax", True)
    logits[:, 4] = -30  # An expert that gets no token.
    expected = shared.double()
    for token, row in enumerate(x.double()):
        for e, weight in choices(logits[token], routing).items():
            hidden = silu(gates[e].double() @ row) * (ups[e].double() @ row)
            expected[token] += weight * downs[e].double() @ hidden
    result = layer(x, logits, routing, lambda: shared)
    torch.testing.assert_close(result.double(), expected, atol=tolerance, rtol=0)
