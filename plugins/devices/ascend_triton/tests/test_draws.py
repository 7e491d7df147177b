import pytest
import torch

from vllm_cairn import ops


@pytest.mark.parametrize(("rows", "vocabulary"), [(1, 1), (45, 257), (3, 2048), (3, 6145)])
def test_the_draw(agrees, rows, vocabulary):
    keys = torch.tensor([ops.noise_keys(7, position) for position in range(rows)])
    keys[1::3] = -1
    logits = torch.randn(rows, vocabulary).round()  # Rows without noise have ties.
    agrees(ops.gumbel_sample, logits.masked_fill(logits < -1, -torch.inf), keys)
