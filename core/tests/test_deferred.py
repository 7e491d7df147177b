"""Norms and gates that are put off."""

import pytest
import torch
from torch import nn

from vllm_cairn import deferred, ops
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import kernel_calls, other_kernels


class Norm(nn.Module):
    def forward(self, x, residual=None):
        return deferred.rms_norm(x, residual, None, 1e-6)


@pytest.fixture
def norm():
    with other_kernels([]):
        yield Norm()


def fuse(x):
    """What a layer that can fuse does."""
    work = deferred.pending(x)
    work.take(None if work.residual is None else work.x + work.residual)


def test_a_result_that_is_taken_over_is_never_computed(norm):
    x, residual = torch.randn(2, 3, 8)
    with deferred.Scope([norm], gates=True):
        normed, total = norm(x, residual)
        assert (normed.shape, normed.dtype, normed.device) == (x.shape, x.dtype, x.device)
        fuse(normed.view(3, 2, 4).flatten(1))
        fuse(deferred.silu_gate(Norm(), total))
        assert torch.equal(total, x + residual)
    assert kernel_calls() == {}


def test_a_second_use_computes_it(norm):
    x, residual = torch.randn(2, 3, 8)
    scope, expected = deferred.Scope([norm], gates=False), ops.rms_norm(x + residual, None, 1e-6)
    for _ in range(2):
        with scope:
            normed, _ = norm(x, residual)
            fuse(normed)
            assert torch.equal(torch.cat([normed.view(-1)]), expected.flatten())
            assert deferred.pending(normed) is None


def test_a_site_that_nothing_fuses_stops(norm):
    scope, seen = deferred.Scope([norm], gates=False), []
    for _ in range(2):
        with scope:
            seen.append(deferred.pending(normed := norm(torch.ones(3, 8))) is not None)
            outside_graph(lambda x: seen.append(type(x)), normed)
    assert seen == [True, torch.Tensor, False, torch.Tensor]


def double(x):
    x *= 2


@pytest.mark.parametrize(
    "write",
    [double, lambda x: x[:1].zero_(), lambda x: torch.neg(x, out=x), lambda x: x.__setitem__(0, 1)],
)
@pytest.mark.parametrize("into_total", [False, True])
def test_inputs_that_are_written_to_stop_a_site(norm, write, into_total):
    scope = deferred.Scope([norm], gates=False)
    for _ in range(2):
        x, residual = torch.randn(2, 3, 8)
        expected = ops.rms_norm(x + residual, None, 1e-6)
        with scope:
            normed, total = norm(x, residual)
            if into_total and deferred.pending(normed):
                fuse(normed)
            write(total if into_total else x)
            assert torch.equal(normed, expected)


@pytest.mark.parametrize("write", [torch.Tensor.add_, torch.ops.aten.add_.Scalar])
def test_a_write_that_only_a_later_pass_makes(norm, write):
    scope = deferred.Scope([norm], gates=False)
    with scope:
        fuse(norm(*torch.randn(2, 3, 8))[0])
    x, residual = torch.randn(2, 3, 8)
    expected = ops.rms_norm(x + residual, None, 1e-6)
    with scope:
        normed, _ = norm(x, residual)
        assert deferred.pending(normed)
        write(x, 1)
        assert torch.equal(normed, expected)


def test_nothing_is_put_off_outside_a_scope_or_by_another_norm(norm):
    scope, x = deferred.Scope([norm], gates=False), torch.ones(3, 8)
    assert type(norm(x)) is torch.Tensor
    with scope:
        assert type(Norm()(x)) is type(deferred.silu_gate(norm, x)) is torch.Tensor


def test_what_is_made_once_lasts_for_a_pass():
    scope, made = deferred.Scope([], gates=False), []
    for _ in range(2):
        with scope:
            made += deferred.once("key", object), deferred.once("key", object)
    assert made[0] is made[1] is not made[2] is made[3]
