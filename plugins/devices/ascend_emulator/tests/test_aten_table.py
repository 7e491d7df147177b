"""What the emulator counts and refuses among torch's own operators."""

import warnings
from collections import Counter

import pytest
import torch
import torch_npu
from torch.nn import functional

from vllm_cairn import ops
from vllm_cairn.states import read_blocks, write_blocks
from vllm_cairn_ascend_emulator import counters
from vllm_cairn_moe.ops import dispatch


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


def longs(*shape):
    return ones(*shape, dtype=torch.int64)


def counted(kind, work):
    before = Counter(counters()[kind])
    work()
    return Counter(counters()[kind]) - before


@pytest.mark.parametrize(
    ("work", "elements"),
    [
        (lambda: longs(3, 5).int() >> 1, 15),
        (lambda: (longs(3, 5) * 3 & 6 ^ 1) // 2 % 2, 0),
        (lambda: (ones(7) > 0).cumsum(0), 7),
        (lambda: (ones(7) > 0).cumsum(0, dtype=torch.int32), 0),
        (lambda: longs(7).sort(), 7),
        (lambda: ones(7).sort(), 0),
        (lambda: longs(7).masked_fill(ones(7) > 0, 0), 7),
        (lambda: ones(9, 9)[longs(2, 1), longs(2, 3)], 6),
        (lambda: ones(9, 9)[longs(2, 3), longs(2, 3)], 0),
        (lambda: ones(9, 4, 9)[longs(2), :, longs(2)], 8),
        (lambda: ones(1000, 1000).gather(1, longs(1000, 3)), 3000),
        (lambda: ones(1000, 1000).gather(1, longs(1000, 2)), 0),
        (lambda: ones(2_000_000).scatter_(0, longs(1), ones(1)), 2_000_000),
        (lambda: ones(1_000_000).scatter_(0, longs(1), ones(1)), 0),
        (lambda: ones(3, 4, 8)[..., :4].fill_(0), 0),
        (lambda: ones(3, 4, 8).permute(2, 0, 1).fill_(0), 0),
        (lambda: ones(3, 4, 8)[:, :2, :4].fill_(0), 24),
        (lambda: ones(3, 4, 64)[:, :2, :32].fill_(0), 0),
        (lambda: functional.pad(ones(3, 4, 8), (0, 1, 0, 1)), 0),
    ],
)
def test_elements_on_the_aicpu_are_counted(work, elements):
    assert counted("aicpu", work).total() == elements


@pytest.mark.parametrize(
    ("work", "size"),
    [
        (lambda x: x.exp(), 0),
        (lambda x: x[:, :4].exp(), 128),
        (lambda x: x.clone(), 256),
        (lambda x: x @ x.T, 0),
        (lambda x: x[longs(1)], 0),
        (lambda x: x[:, longs(1)], 256),
        (lambda x: x[:, :4][longs(1)], 128),
        (lambda x: torch_npu.npu_swiglu(x[:, :4]), 128),
    ],
)
def test_copied_bytes_are_counted(work, size):
    x = ones(8, 8)
    assert counted("copies", lambda: work(x)).total() == size


def captured(work):
    graph = torch_npu.npu.NPUGraph()
    torch_npu.npu.synchronize()
    with torch_npu.npu.stream(torch_npu.npu.Stream()):
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    return graph


def test_a_graph_costs_at_each_replay_and_not_at_its_capture():
    x, graphs = longs(5), []
    assert not counted("aicpu", lambda: graphs.append(captured(lambda: x >> 1)))
    assert counted("aicpu", lambda: [graphs[0].replay() for _ in range(2)]) == {"__rshift__": 10}


def test_a_fallback_to_the_host_is_counted_waits_and_cannot_be_captured():
    x = ones(2)
    assert counted("fallbacks", lambda: x.fmax(x)) == {"fmax": 1}
    assert counted("waits", lambda: x.fmax(x)).total() == 1
    with pytest.raises(RuntimeError, match="falls back to the host"):
        captured(lambda: x.fmax(x))


def states():
    return ones(64, 2, 1 << 14)[:, 0]


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: longs(2, 1) >> longs(32), "does not broadcast"),
        (lambda: states()[longs(1)], "would copy all"),
        (lambda: states().index_select(0, longs(1)), "would copy all"),
        (lambda: states().index_put_((longs(1),), ones(1)), "would copy all"),
        (lambda: longs(2) + 2**24 + (2**24 + 1), "may round"),
        (lambda: longs(2, 2).int().max(1), "no max for int32"),
        (lambda: longs(2, 2) @ longs(2, 2), "no mm for int64"),
        (lambda: ones(2).to(torch.float8_e4m3fn), "no copy for float8"),
    ],
)
def test_what_a_card_fails_at(work, message):
    with pytest.raises(RuntimeError, match=message):
        work()


def test_what_is_near_those_works():
    assert (longs(2, 32) * 4 >> longs(32)).tolist() == [[2] * 32] * 2
    assert states()[longs(32)].shape == (32, 1 << 14)


def test_an_unknown_operator_is_an_error_here_and_one_warning_elsewhere(monkeypatch):
    with pytest.raises(RuntimeError, match="aten::acosh"):
        ones(2).acosh()
    monkeypatch.delenv("CAIRN_EMULATOR_STRICT")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert ones(2).acosh().tolist() == ones(2).acosh().tolist() == [0, 0]
    assert ["aten::acosh" in str(warning.message) for warning in caught] == [True]


def test_blocks_that_lie_apart_are_read_and_written_without_a_copy():
    part, block, values = states(), longs(1), ones(1, 1 << 14) * 2
    assert not counted("copies", lambda: write_blocks(part, block, values))
    assert not counted("copies", lambda: read_blocks(part, block))
    assert part[:3, -1].tolist() == [1, 2, 1]


def test_a_draw_stays_off_the_aicpu_and_gives_the_hosts_tokens():
    logits, keys = torch.randn(8, 5000), torch.randint(2**32, (8, 2))
    tokens = []
    assert not counted(
        "aicpu", lambda: tokens.append(ops.gumbel_sample(logits.to("npu"), keys.to("npu")))
    )
    assert tokens[0].tolist() == ops.gumbel_sample.portable(logits, keys).tolist()


@pytest.mark.parametrize(
    "work",
    [
        lambda: dispatch.portable(ones(5, 8), longs(5, 2).int(), 4),
        lambda: ops.rope.portable(ones(5, 2, 16), longs(5), ones(2, 8), True),
    ],
)
def test_portable_definitions_stay_off_the_aicpu(work):
    assert not counted("aicpu", work)
