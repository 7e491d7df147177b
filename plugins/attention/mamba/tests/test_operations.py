"""The definitions and the CPU's kernels against a loop over tokens, in fp64."""

import pytest
import torch
from torch.nn import functional

from vllm_cairn.checks import row_over
from vllm_cairn.step import Batch, Kind, Row
from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_mamba import ops
from vllm_cairn_mamba.states import StateIndex
from vllm_cairn_testkit.devices import plain_device

BLOCKS = 3, 1, 4, 2
HEADS, KEYS, VALUES = 6, 32, 48

every_dtype = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.01), (torch.bfloat16, 0.08)]
)
every_step = pytest.mark.parametrize("counts", [(1, 1, 1), (1, 2, 16, 17), (600, 1)], ids=str)


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def _implementation(request):
    torch.manual_seed(0)
    with running_only(request.param):
        yield


def index_of(counts):
    """Rows that go on from their states, and one of padding. Returns each row's block and span."""
    rows = tuple(row_over([block], 5, n) for block, n in zip(BLOCKS, counts, strict=False))
    index = StateIndex(plain_device(4, 1024, 1024), 0, 1024, [])
    index.update(Batch(rows).padded([1]))
    starts = index.host_query_starts
    return index, [(BLOCKS[r], range(starts[r], starts[r + 1])) for r in range(len(counts))]


def close(actual, expected, tolerance):
    torch.testing.assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


@every_dtype
@every_step
@pytest.mark.parametrize(("width", "silu"), [(2, True), (3, False), (4, True)])
def test_convolve(dtype, tolerance, counts, width, silu):
    index, rows = index_of(counts)
    x, windows = torch.randn(sum(counts) + 1, 96).to(dtype), torch.randn(6, width - 1, 80).to(dtype)
    taps, bias, after = torch.randn(width, 80), torch.randn(80), windows.double()
    result = ops.causal_conv1d(x[:, 16:], taps, bias, windows, index, silu)
    for block, span in rows:
        seen = torch.cat([after[block], x[span, 16:].double()])
        sums = functional.conv1d(seen.T, taps.T[:, None].double(), bias.double(), groups=80)
        close(result[span], functional.silu(sums.T) if silu else sums.T, tolerance)
        after[block] = seen[1 - width :]
    assert torch.equal(windows.double(), after)


def check_recurrence(counts, dtype, tolerance, corrects, key, log_decay):
    index, rows = index_of(counts)
    key = functional.normalize(key, dim=-1).to(dtype)
    query = (torch.randn(key.shape) / KEYS**0.5).to(dtype)
    value, strength = torch.randn(len(key), HEADS, VALUES).to(dtype), torch.rand(len(key), HEADS)
    skip = None if corrects else torch.randn(HEADS)
    states = torch.randn(6, 2, HEADS, VALUES, KEYS)[:, 1]  # Blocks need not be adjacent.
    after = states.double()
    result = ops.recur(query, key, value, log_decay, strength, corrects, skip, states, index)

    q, k = (x.double().repeat_interleave(HEADS // key.shape[1], 1) for x in (query, key))
    for block, span in rows:
        state, wanted = after[block], []
        for t in span:
            state *= log_decay[t].double().exp()[:, None]
            news = value[t] - torch.einsum("hvk,hk->hv", state, k[t]) * corrects
            state += torch.einsum("h,hv,hk->hvk", strength[t].double(), news, k[t])
            read = torch.einsum("hvk,hk->hv", state, q[t])
            wanted.append(read if corrects else read + skip[:, None] * value[t])
        close(result[span], torch.stack(wanted), tolerance)
    close(states, after, 1e-4)
    assert torch.equal(states[0].double(), after[0])
    assert result.isfinite().all()


@every_dtype
@every_step
@pytest.mark.parametrize(
    ("decays", "corrects"), [(1, True), (KEYS, True), (1, False)], ids=["gdn", "kda", "mamba2"]
)
def test_recur(dtype, tolerance, counts, decays, corrects):
    tokens = sum(counts) + 1
    log_decay = -0.1 * torch.rand(tokens, HEADS, decays)
    check_recurrence(counts, dtype, tolerance, corrects, torch.randn(tokens, 2, KEYS), log_decay)


@pytest.mark.parametrize("decays", [1, KEYS])
def test_chunks_stay_accurate_with_like_keys_and_with_sudden_forgetting(decays):
    alike = torch.randn(1, HEADS, KEYS) + 0.01 * torch.randn(201, HEADS, KEYS)
    check_recurrence([200], torch.float32, 1e-4, True, alike, torch.zeros(201, HEADS, decays))
    sudden = -30.0 * (torch.rand(201, HEADS, decays) < 0.3)
    check_recurrence([200], torch.float32, 1e-4, True, torch.randn(201, HEADS, KEYS), sudden)


@every_dtype
def test_gates(dtype, tolerance):
    forget, write = (20 * torch.randn(7, 21)).to(dtype), torch.randn(7, 3).to(dtype)
    rate, bias = torch.rand(21), torch.randn(21)
    z, strength = forget.double() + bias, 2 * write.double().sigmoid()
    step = functional.softplus(z)
    held = step.clamp(0.2, 3)
    for forgetting, given, expected in [
        (ops.Forgetting(rate, bias), write, (-rate * step, strength)),
        (ops.Forgetting(rate, bias, floor=-5), write, (-5 * (rate * z).sigmoid(), strength)),
        (ops.Forgetting(rate, bias, step_limits=(0.2, 3)), None, (-rate * held, held)),
    ]:
        for found, wanted in zip(ops.gates(forget, forgetting, given, 2), expected, strict=True):
            close(found, wanted, 1e-5)


@every_dtype
@pytest.mark.parametrize("scales", [1, 3])
def test_gated_norm(dtype, tolerance, scales):
    (x, gate), scale = torch.randn(2, 5, 3, 37).to(dtype), torch.randn(scales, 37)
    wide, silu = x.double(), functional.silu(gate.double())
    for gating, expected in {
        "silu": torch.rms_norm(wide, (37,), eps=0.1) * silu,
        "sigmoid": torch.rms_norm(wide, (37,), eps=0.1) * gate.double().sigmoid(),
        "silu_first": torch.rms_norm(wide * silu, (37,), eps=0.1),
    }.items():
        close(ops.gated_norm(x, gate, scale, 0.1, gating), expected * scale, tolerance)


@pytest.mark.parametrize("start", [5, 13, 15])
@pytest.mark.parametrize("kept", [1, 2, 3, 5])
def test_a_row_goes_on_from_its_last_accepted_draft(start, kept):
    """In blocks of 16, beside a long row. The state at a block's end must stay in that block."""
    blocks, tokens = range(1, 8), 5 + 20
    x, taps = torch.randn(tokens, 32), torch.randn(4, 32)
    vectors = [0.3 * torch.randn(tokens, 2, 16) for _ in range(3)]
    inputs = [x, *vectors, -torch.rand(tokens, 2, 1), torch.rand(tokens, 2)]
    initial = [torch.randn(9, 2, 16, 16), torch.randn(9, 3, 32)]

    def run(*steps):
        memory = [part.clone() for part in initial]
        index = StateIndex(plain_device(4, 64, 1024, max_drafts=4), 0, 16, memory)
        request = row_over(blocks, start, 1).request
        for kind, first, count in steps:
            index.update(Batch((Row(kind, request, start + first, count), row_over([8] * 2, 1, 9))))
            x, *rest = (each[first : first + count + 9] for each in inputs)
            convolved = ops.causal_conv1d(x, taps, None, memory[1], index, True)
            recurred = ops.recur(*rest, True, None, memory[0], index)
        return [convolved[0], recurred[0]], [part[1] for part in memory]

    last = Kind.DECODE, kept, 1
    after_drafts, at_the_edge = run((Kind.VERIFY, 0, 5), last)
    expected, expected_edge = run(*((Kind.DECODE, first, 1) for first in range(kept)), last)
    torch.testing.assert_close(after_drafts, expected)
    if start + kept >= 16:
        torch.testing.assert_close(at_the_edge, expected_edge)
