"""The definition and the CPU's kernels against a loop over tokens."""

import pytest
import torch

from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_lora.ops import add_low_rank


@pytest.mark.host
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize(("rank", "inputs", "outputs"), [(1, 3, 5), (8, 64, 48), (6, 101, 37)])
def test_add_low_rank(implementation, dtype, limit, rank, inputs, outputs):
    torch.manual_seed(0)
    x, before = torch.randn(90, inputs).to(dtype), torch.randn(90, outputs + 9).to(dtype)
    down = (torch.randn(3, rank, inputs) / inputs**0.5).to(dtype)
    up = torch.randn(3, rank, outputs).to(dtype)
    slots = torch.randint(-1, 3, (90,), dtype=torch.int32)
    expected, out = before.double(), before.clone()
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            expected[token, 4:-5] += x[token].double() @ down[slot].double().T @ up[slot].double()
    with running_only(implementation):
        add_low_rank(x, down, up, slots, out[:, 4:-5])
    assert (out - expected).abs().max() < limit
    assert torch.equal(out[slots < 0], before[slots < 0])
