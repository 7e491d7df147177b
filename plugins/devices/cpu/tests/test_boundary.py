"""Arguments that do not fit never reach a kernel. `tox -e sanitizers` tries every kernel so."""

import attrs
import pytest
import torch

from vllm_cairn import ops
from vllm_cairn.kernels import kernel_calls
from vllm_cairn_cpu._kernels import kernels_of
from vllm_cairn_cpu._signature import Signature

SIGNATURE = Signature(
    x="T[tokens* heads width]/width",
    scale="T?[width]",
    slots="i32[tokens*]",
    count="heads",
    where=lambda n: n.width % 2 == 0,
)
FITTING = {
    "x": torch.zeros(3, 2, 4),
    "scale": torch.zeros(4),
    "slots": torch.zeros(3).int(),
    "n": 2,
}


@pytest.mark.parametrize(
    ("change", "fits"),
    [
        ({}, True),
        ({"scale": None}, True),
        ({"x": torch.zeros(3, 5, 9)[:, :2, :4]}, True),
        ({"x": torch.zeros(0, 2, 4), "slots": torch.zeros(0).int()}, True),
        ({"x": None}, False),
        ({"x": torch.zeros(3, 8)}, False),
        ({"x": torch.zeros(3, 4, 2).mT}, False),
        ({"x": torch.zeros(3, 0, 4), "n": 0}, False),
        ({"x": torch.zeros(3, 2, 5), "scale": None}, False),
        ({"x": torch.zeros(3, 2, 4).double(), "scale": None}, False),
        ({"scale": torch.zeros(3)}, False),
        ({"scale": torch.zeros(4).half()}, False),
        ({"scale": torch.zeros(1).expand(4)}, False),
        ({"scale": torch.zeros(4, device="meta")}, False),
        ({"slots": torch.zeros(3).long()}, False),
        ({"n": 3}, False),
    ],
)
def test_a_signature_takes_only_what_it_states(change, fits):
    assert SIGNATURE.fits(*(FITTING | change).values()) is fits


@pytest.mark.usefixtures("library")
def test_a_misfit_goes_to_the_definition_which_raises():
    with pytest.raises(RuntimeError, match="must match"):
        ops.rms_norm(torch.randn(2, 8), torch.randn(5), 1e-5)
    assert kernel_calls()["rms_norm"] == {"portable": 1}


@pytest.mark.usefixtures("library")
def test_a_misfit_of_a_packed_weight_is_named():
    x, weight = torch.randn(2, 5), ops.pack_weight(torch.randn(8, 5), True)
    for arguments, named in [
        ((x, weight, torch.randn(7), x.dtype), "bias must be"),
        ((x.double(), weight, None, x.dtype), "x must be"),
        ((x.to("meta"), weight, None, x.dtype), "another device"),
        ((x, attrs.evolve(weight, rows=65), None, x.dtype), "matrices must be"),
        ((x, weight, None, torch.int8), "cannot give"),
    ]:
        with pytest.raises(ValueError, match=named):
            ops.linear(*arguments)


def test_indexes_that_are_data_are_bounded(library):
    # By name alone: the plugins that define these operations need not be installed.
    run = {str(kernel.operation).rpartition(":")[2]: kernel.run for kernel in kernels_of(library)}
    x, wild = torch.randn(3, 5), torch.tensor([[1], [2**31 - 1], [-7]], dtype=torch.int32)
    assert run["dispatch"](x, wild, 2)[2].tolist() == [2, 1]
    assert torch.equal(run["combine"](x, wild[:, 0], torch.ones(3, 1), None), x[[1, 0, 0]])
    stack = torch.randn(2, 4, 5)
    out = run["grouped_linear"](x, run["pack_experts"](stack), torch.tensor([-4, 2**40]))
    torch.testing.assert_close(out, x @ stack[1].T)
