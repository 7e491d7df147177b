"""Running a kernel on the emulator beside its portable definition on the host."""

import copy
import os
from contextlib import contextmanager

import attrs
import pytest

import vllm_cairn_ascend_emulator

# Before anything imports vLLM, which chooses its platform once.
os.environ["CAIRN_DEVICE"] = "ascend-emulator"
os.environ["CAIRN_EMULATOR_STRICT"] = "1"
vllm_cairn_ascend_emulator.install()

import torch  # noqa: E402

from vllm_cairn.kernels import kernel_calls, other_kernels  # noqa: E402
from vllm_cairn_ascend_emulator.triton_ascend import scrutiny  # noqa: E402
from vllm_cairn_ascend_triton._kernels import kernels_of  # noqa: E402
from vllm_cairn_check.running import error_of, limit_of, prepared  # noqa: E402
from vllm_cairn_testkit.devices import plain_device  # noqa: E402

# Of the largest value: a few roundings in the dtype.
LIMITS = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def card():
    device = plain_device(8, 512, 512)
    device.torch_device = torch.device("npu", 0)
    return device


@contextmanager
def scrutinized():
    """Each launch within it must fit the cores, and do the work that it declares to the planner."""
    with scrutiny() as reports:
        yield reports
    assert reports, "No Triton kernel ran."
    for each in reports:
        assert each.programs <= (20 if each.arithmetic else 40), each
        assert each.distinct_bytes <= 1.1 * each.declared["bytes"] + 4096, each
        assert bool(each.declared["flops"]) or not each.arithmetic, each


def moved(value, to, found):
    """A deep copy, whose tensors keep their strides and share what they shared."""
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        if storage.data_ptr() not in found:
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            found[storage.data_ptr()] = torch.cat([whole, whole.new_zeros(-len(whole) % 8)]).to(to)
        memory = found[storage.data_ptr()].view(value.dtype)
        found[len(found), "view"] = memory.as_strided(
            value.shape, value.stride(), value.storage_offset()
        )
        return found[len(found) - 1, "view"]
    if type(value) in (list, tuple):
        return type(value)(moved(each, to, found) for each in value)
    if isinstance(value, tuple):
        return type(value)(*(moved(each, to, found) for each in value))
    if attrs.has(type(value)):
        value = copy.copy(value)
        for field in attrs.fields(type(value)):
            object.__setattr__(value, field.name, moved(getattr(value, field.name), to, found))
    return value


def assert_close(ours, expected, limit=None):
    if not isinstance(expected, torch.Tensor):
        for pair in zip(ours or (), expected or (), strict=True):
            assert_close(*pair, limit)
        return
    finite = expected[expected.isfinite()]
    scale = float(finite.abs().max()) if expected.is_floating_point() and finite.numel() else 0
    allowed = scale * (limit or LIMITS.get(expected.dtype, 0))
    torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=allowed, equal_nan=True)


@pytest.fixture
def agrees(card):
    """Check the result of an operation on host `arguments`, and all that it changes in them."""

    def check(operation, *arguments, limit=None):
        on_host, on_card = {}, {}
        with other_kernels([]):
            expected = operation(*moved(arguments, "cpu", on_host))
        given = moved(arguments, "npu", on_card)
        with other_kernels(kernels_of(card)), scrutinized() as reports:
            assert_close(operation(*given), expected, limit)
            assert all(set(calls) == {"triton"} for calls in kernel_calls().values())
        views = ([v for k, v in found.items() if type(k) is tuple] for found in (on_card, on_host))
        assert_close(*views, limit)
        return reports

    return check


@pytest.fixture
def on_card(card):
    """What a function of host `arguments` gives with the Triton kernels, and their launches."""

    def run(function, *arguments):
        given = moved(arguments, "npu", {})
        with other_kernels(kernels_of(card)), scrutinized() as reports:
            return function(*given), reports

    return run


@pytest.fixture
def passes(card):
    """Check an `Example`, for an operation whose arguments have to be made on their device."""

    def check(example):
        with prepared(example, card, kernels_of(card)) as run, scrutinized() as reports:
            result = run().cpu()
        assert error_of(example, result, card.settings) <= limit_of(example, card.settings)
        return reports

    return check
