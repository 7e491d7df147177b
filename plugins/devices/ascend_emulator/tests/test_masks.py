"""Assigning a number by a mask, which on a card waits for the device."""

import pytest
import torch

from vllm_cairn_ascend._capture import AclGraphPool


def test_a_graph_holds_it_and_follows_the_mask():
    positions, x = torch.arange(4, device="npu"), torch.ones(4, 2, device="npu")

    def work(value=0):
        out = x.clone()
        out[positions == 0] = value
        return out

    graph = AclGraphPool(False).record(work)
    positions.copy_(torch.tensor([5, 0, 1, 0]))
    assert graph.replay().cpu().tolist() == [[1, 1], [0, 0], [1, 1], [0, 0]]
    with pytest.raises(RuntimeError, match="indexing with a mask"):
        AclGraphPool(False).record(lambda: work(x[0]))
