"""A stored matrix on its way through a model class."""

import pytest
import torch

from vllm_cairn import StartupError
from vllm_cairn_quant_layers._stored import StoredMatrix
from vllm_cairn_quant_layers.matrices import Matrix, Share, SplitError, require_whole_groups

VALUES = torch.arange(3 * 10 * 4.0).view(3, 10, 4)


class Plain(Matrix):
    def __init__(self, tensors):
        self.values = tensors[".weight"]
        self.rows, self.columns = self.values.shape
        if (self.values < 0).any():
            raise ValueError("it is negative")

    def floats(self, rows):
        return self.values[rows]

    def share(self, columns):
        return Share(None, lambda rows: {"weight": self.values[rows, columns]})


def stored(values):
    return StoredMatrix.of({".weight": values}, Plain, values.shape, torch.float32, "a layer")


def test_its_shape_and_its_parts_decode_nothing():
    stack = stored(-VALUES)
    assert (len(stack), stack[1][::2].shape, stack.dtype) == (3, (5, 4), torch.float32)
    with pytest.raises(StartupError, match="a layer cannot load: it is negative"):
        stack[1].clone()


@pytest.mark.parametrize("rows", [slice(1, None, 2), slice(0, None, 2), slice(5, 10)])
def test_some_rows_of_an_expert_stay_stored(rows):
    part = stored(VALUES)[2][rows]
    assert isinstance(part, StoredMatrix)
    share = part.matrix.share(slice(2, 4))
    assert share.convert(slice(1, 4))["weight"].equal(VALUES[2][rows][1:4, 2:])


def test_any_other_use_gives_the_floats():
    stack = stored(VALUES)
    assert stack.mT.equal(VALUES.mT)
    assert torch.cat([stack[0], stack[1][:, 1:].repeat(1, 2)[:, :4]])[:10].equal(VALUES[0])
    assert stack[1:].equal(VALUES[1:])


def test_only_a_group_that_two_ranks_would_share_is_refused():
    for group, share, columns in (32, 64, 128), (128, 64, 128), (32, 80, 80):
        require_whole_groups(group, share, columns)
    with pytest.raises(SplitError, match="32 does not divide a rank's 48 of its 96"):
        require_whole_groups(32, 48, 96)
