"""The kernels of recurrent layers, and Kimi K3's."""

import attrs
import pytest
import torch

from vllm_cairn.checks import row_over
from vllm_cairn.step import Batch, Kind, Row
from vllm_cairn_ascend_triton._kernels import _recurrent_tokens, recurrence
from vllm_cairn_kimi_k3 import _examples as kimi_examples
from vllm_cairn_kimi_k3 import ops as kimi
from vllm_cairn_mamba import _examples, ops
from vllm_cairn_mamba.states import StateIndex, move_states
from vllm_cairn_testkit.devices import plain_device

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The tokens of each row. A tuple is a row with drafts, and a negative count is padding.
DECODE, DRAFTS = (1, 1, -1), (1, (4,), (2,), 3, -4, -1)
MIXED, EDGES = (1, (3,), 2, 5, 70, -6), (2, 3, 4, 32, 33, 64, 65, -1)
BLOCKS = 10


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def device_of(tensor, drafts=0):
    device = plain_device(16, 512, 1024, drafts)
    device.torch_device = tensor.device
    return device


def on_rows(operation, step):
    """`operation`, with an index for the `step` after its states, less padding's results."""
    free, rows = iter(range(BLOCKS - 1, 0, -1)), []
    for each in step:
        if isinstance(each, tuple):
            row = row_over([next(free) for _ in range(*each)], 5, *each)
            rows.append(attrs.evolve(row, kind=Kind.VERIFY))
        else:
            rows.append(
                row_over([next(free)], 5, each) if each > 0 else Row(Kind.PADDING, None, 0, -each)
            )

    def run(before, after):
        drafts = 3 * any(row.kind is Kind.VERIFY for row in rows)
        index = StateIndex(device_of(before[0], drafts), 0, 512, [])
        index.update(Batch((row_over([1], 5, 9),) * 12))  # What a larger step leaves behind.
        index.update(Batch(tuple(rows)))
        out = operation(*before, index, *after)
        assert out.cpu().isfinite().all()
        return out[: sum(row.count for row in rows if row.request)]

    return run, sum(row.count for row in rows)


def spaced(dtype, rows, *shape):
    """A view whose rows are not adjacent."""
    return torch.randn(rows, 2, *shape).to(dtype)[:, 1]


@pytest.mark.parametrize(
    ("step", "width", "channels", "dtype", "stored_as", "silu"),
    [
        (DECODE, 4, 1100, BF16, BF16, True),
        (DRAFTS, 4, 37, FP32, FP32, True),
        (DRAFTS, 2, 16, FP16, FP32, False),
        (MIXED, 3, 300, FP32, FP32, False),
        (EDGES, 4, 130, BF16, FP32, True),
    ],
)
def test_the_convolution(agrees, step, width, channels, dtype, stored_as, silu):
    run, tokens = on_rows(ops.causal_conv1d, step)
    filters = torch.randn(width, channels), torch.randn(channels) if silu else None
    windows = spaced(stored_as, BLOCKS, width - 1, channels)
    windows.copy_(windows.to(dtype))  # They hold earlier inputs.
    agrees(run, (spaced(dtype, tokens, channels), *filters, windows), (silu,))


def recurrent_call(rule, step, sizes, dtype, stored_as=FP32):
    """The function, and its arguments as a list."""
    groups, heads, keys, values = sizes
    run, tokens = on_rows(ops.selective_scan if rule == "mamba2" else ops.delta_rule, step)
    decays = heads * (keys if rule.startswith("kda") else 1)
    vectors = [spaced(dtype, tokens, *shape) for shape in [(groups, keys)] * 2 + [(heads, values)]]
    forget, states = spaced(dtype, tokens, decays), spaced(stored_as, BLOCKS, heads, values, keys)
    floor, limits = -0.5 if rule == "kda floor" else None, (0.01, 0.9)
    forgetting = ops.Forgetting(torch.rand(decays), torch.randn(decays) - 2, floor, limits)
    if rule == "mamba2":
        return run, [*vectors, forget, forgetting, torch.randn(heads), states]
    scales = ops.unit_scales(keys, "cpu")
    return run, [*vectors, forget, spaced(dtype, tokens, heads), forgetting, 2.0, scales, states]


# An fp32 state has the errors of the 16-bit vectors that went into it.
ROUNDING = {FP32: None, FP16: 3e-3, BF16: 2e-2}


@pytest.mark.parametrize("rule", ["gdn", "kda", "kda floor", "mamba2"])
@pytest.mark.parametrize(
    ("step", "sizes", "dtype", "stored_as"),
    [
        (DECODE, (3, 6, 16, 32), FP16, FP16),
        (DRAFTS, (3, 3, 24, 40), FP32, FP32),
        (MIXED, (1, 2, 24, 20), FP32, FP32),
        slow(MIXED, (2, 2, 16, 32), BF16, BF16),
        slow(EDGES, (1, 2, 96, 192), FP32, FP32),
        slow(MIXED, (1, 1, 256, 72), FP16, FP32),
    ],
)
def test_a_recurrence(agrees, rule, step, sizes, dtype, stored_as):
    run, arguments = recurrent_call(rule, step, sizes, dtype, stored_as)
    agrees(run, arguments, (), limit=ROUNDING[dtype])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "stored_as"), [(BF16, FP32), (BF16, BF16), (FP16, FP32)])
@pytest.mark.parametrize(
    ("rule", "sizes"),
    [("gdn", (2, 6, 128, 128)), ("kda floor", (3, 3, 128, 128)), ("mamba2", (1, 16, 128, 64))],
)
def test_a_recurrence_at_published_widths(agrees, rule, sizes, dtype, stored_as):
    run, arguments = recurrent_call(rule, MIXED, sizes, dtype, stored_as)
    assert len(agrees(run, arguments, (), limit=ROUNDING[dtype])) == 3


@pytest.mark.parametrize("rule", ["gdn", "kda"])
@pytest.mark.parametrize("trouble", ["like keys", "sudden forgetting"])
def test_chunks_are_as_exact_as_single_tokens(agrees, rule, trouble):
    """The definition's own chunks lose more than the limit here, so it goes token by token."""
    _, arguments = recurrent_call(rule, (150,), (1, 1, 16, 16), FP32)
    _, key, _, forget, write, forgetting, *_ = arguments
    arguments[5:7] = ops.Forgetting(forgetting.rate + 1, forgetting.bias), 1.0
    forget.fill_(-30)
    if trouble == "like keys":
        key.copy_(key[0] + 0.01 * key), write.fill_(3)
    else:
        forget[torch.rand(forget.shape) < 0.3] = 200

    def run(*given):
        if not given[0].is_cpu:
            return on_rows(ops.delta_rule, (150,))[0](given, ())
        single = on_rows(ops.delta_rule, (1,))[0]
        by_token = zip(*(x.split(1) for x in given[:5]), strict=True)
        return torch.cat([single((*token, *given[5:]), ()) for token in by_token])

    agrees(run, *arguments)


def test_a_decoding_row_reads_and_writes_its_state_once(agrees):
    run, arguments = recurrent_call("gdn", DECODE, (1, 2, 128, 128), BF16)
    (report,) = agrees(run, arguments, (), limit=ROUNDING[BF16])
    least = 2 * 2 * arguments[-1][0].nbytes
    assert least < report.accessed_bytes < 1.03 * least
    assert least < report.declared["bytes"] < 1.03 * least


def test_a_planted_fault_is_seen(agrees, monkeypatch):
    """Each draft's state goes to the block of its row's first token."""

    class Faulty:
        def __getitem__(self, grid):
            def launch(blocks, starts, **others):
                blocks[1:5] = blocks[1].clone()
                _recurrent_tokens.recur_tokens[grid](blocks=blocks, starts=starts, **others)

            return launch

    monkeypatch.setattr(recurrence, "recur_tokens", Faulty())
    run, arguments = recurrent_call("gdn", DRAFTS, (1, 1, 16, 16), FP32)
    with pytest.raises(AssertionError, match="not close"):
        agrees(run, arguments, ())


@pytest.mark.parametrize(
    ("shape", "scales", "gating", "dtype"),
    [
        ((1, 1, 5), 1, "sigmoid", FP32),
        ((35, 3, 37), 3, "silu_first", FP32),
        ((3, 48, 128), 1, "silu", BF16),
        ((2, 1, 5120), 1, "silu_first", FP16),
    ],
)
def test_the_gated_norm(agrees, shape, scales, gating, dtype):
    x, gate = spaced(dtype, *shape), spaced(dtype, *shape)
    agrees(ops.gated_norm, x, 4 * gate, torch.randn(scales, shape[2]), 0.1, gating)


@pytest.mark.parametrize("moves", [[], [(0, 2)], [(3, 1), (0, 2), (3, 5), (6, 4)]])
def test_moving_states(agrees, moves):
    parts = torch.randn(3, 7, 2, 130, 131)[:, :, 1], torch.randn(3, 7, 3, 5).bfloat16()
    memory = [part.transpose(0, 1) for part in parts]
    assert len(agrees(lambda m: move_states(m, moves, device_of(m[0])), memory)) == len(parts)


@pytest.mark.parametrize(
    ("shape", "value_limit", "dtype"),
    [((1, 2), 25.0, FP32), ((70, 74), None, FP32), ((2, 3, 2200), 3.0, BF16)],
)
def test_situ(agrees, shape, value_limit, dtype):
    x = torch.randn(shape) * 10 ** torch.empty(shape).uniform_(-3, 2.5)
    agrees(kimi.situ, x.to(dtype), 4.0, value_limit)


@pytest.mark.parametrize("counts", [[0], [3, 0, 66]])
def test_situ_spares_the_rows_that_no_expert_has(agrees, counts):
    def live(*given):
        return kimi.grouped_situ(*given)[: sum(counts)]

    (report,) = agrees(live, torch.randn(200, 74), 4.0, 25.0, torch.tensor(counts))
    assert report.distinct_bytes == sum(counts) * 3 * 37 * 4 + 8 * len(counts)


@pytest.mark.parametrize(
    ("entries", "tokens", "width", "updates", "dtype"),
    [(0, 1, 37, False, FP32), (8, 70, 37, True, FP32), (2, 3, 7168, True, BF16)],
)
def test_mixing_residuals(agrees, entries, tokens, width, updates, dtype):
    sums = torch.randn(2 + entries, tokens, width).to(dtype)
    given = sums[2:], sums[0], sums[1] if updates else None, torch.randn(width) / width**0.5, 1e-3
    agrees(kimi.mix_residuals, *given)
    agrees(kimi.mix_and_norm, *given, torch.randn(width).to(dtype))


FUSED = [
    e
    for e in (*_examples.EXAMPLES, *kimi_examples.EXAMPLES)
    if e.operation not in ("gates", "recur")
]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("example", FUSED, ids=lambda e: f"{e.operation} {e.case}")
def test_the_examples(passes, example, dtype):
    passes(attrs.evolve(example, dtype=dtype))
