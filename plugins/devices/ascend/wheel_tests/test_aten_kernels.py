"""The emulator's table of torch's own operators, as far as the wheel can tell.

It shows which have a kernel. Which unit runs one is CANN's choice, and is not in the wheel.
"""

import json
import os
import subprocess
import sys

import pytest

from vllm_cairn_ascend_emulator._aten_table import HOST, TABLE, row_name

_PROBE = """
import json, torch, torch_npu
has = torch._C._dispatch_has_kernel_for_dispatch_key
names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
card = {name for name in names if has(name, "PrivateUse1")}
composites = "ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional"
composed = {name for name in names if any(has(name, f"Composite{key}") for key in composites)}
print(json.dumps([list(card), list(set(names) - card - composed)]))
"""
# These fall back. The forms that make their result, or work in place, have kernels.
_WITH_OUT = {
    *("index.Tensor_out", "max.unary_out", "min.unary_out", "searchsorted.Scalar_out"),
    *("scatter.reduce_out", "scatter.value_reduce_out", "scatter_add.out"),
}


@pytest.fixture(scope="module")
def kernels(stub_cann):
    """The overloads with a kernel for the card, and those that are left to the fallback."""
    command = [sys.executable, "-c", _PROBE]
    output = subprocess.check_output(command, env=os.environ | stub_cann, text=True)
    found = json.loads(output.splitlines()[-1])
    return [{name.removeprefix("aten::") for name in names} for names in found]


def test_what_runs_on_the_card_has_a_kernel(kernels):
    card, left = kernels
    assert set(TABLE) <= card | set(map(row_name, card))
    assert {name for name in left if row_name(name) in TABLE} == _WITH_OUT


def test_what_falls_back_to_the_host_has_none(kernels):
    card, left = ({row_name(name) for name in names} for names in kernels)
    assert left - card >= HOST
