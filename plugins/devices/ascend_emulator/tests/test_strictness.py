"""The emulator refuses what a card would get wrong, late or only sometimes."""

import subprocess
import sys
import threading
from collections import Counter

import pytest
import torch
import torch_npu

from vllm_cairn_ascend_emulator import _streams, counters


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device="npu")


def waits_of(work):
    before = Counter(counters()["waits"])
    work()
    return (Counter(counters()["waits"]) - before).total()


def test_fp64_and_mixed_devices_are_refused():
    with pytest.raises(TypeError, match="float64"):
        ones(2).double()
    with pytest.raises(RuntimeError, match="same device"):
        ones(2) + torch.ones(2)
    with pytest.raises(RuntimeError, match="both the host and the device"):
        torch_npu.npu_rms_norm(ones(2), torch.ones(2).bfloat16())
    assert (ones(2) * 3 + torch.tensor(1.0)).tolist() == [4, 4]


def test_new_memory_holds_no_value():
    assert torch.empty(3, device="npu").isnan().all()


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.copy_(torch.ones(3), non_blocking=True),
        lambda x: torch_npu.npu.synchronize(),
    ],
)
def test_waits_are_counted(work):
    x = ones(3, dtype=torch.float32)
    assert waits_of(lambda: work(x)) == 1
    assert waits_of(lambda: (x + 1).copy_(torch.ones(3).pin_memory(), non_blocking=True)) == 0


def test_a_copy_to_the_host_arrives_only_when_its_event_is_awaited():
    early, late = torch_npu.npu.Event(), torch_npu.npu.Event()
    source, host = ones(2, dtype=torch.float32), torch.zeros(2).pin_memory()
    early.record()
    host.copy_(source, non_blocking=True)
    late.record()
    source.zero_()
    early.synchronize()
    assert host.isnan().all()
    late.synchronize()
    assert host.tolist() == [1, 1]


def test_an_event_is_not_done_while_another_thread_delivers_its_copy():
    event, begun, seen = torch_npu.npu.Event(), threading.Event(), []
    source, host = ones(2, dtype=torch.float32), torch.zeros(2).pin_memory()
    _streams.deliver_when_awaited(lambda: (begun.set(), asking.join(0.2)))
    host.copy_(source, non_blocking=True)
    event.record()

    def ask():
        begun.wait()
        seen.extend([event.query(), host.tolist()])

    asking = threading.Thread(target=ask)
    asking.start()
    event.synchronize()
    asking.join()
    assert seen == [True, [1, 1]]


def test_reading_another_streams_result_needs_a_wait():
    side, x = torch_npu.npu.Stream(), ones(2)
    with torch_npu.npu.stream(side), pytest.raises(RuntimeError, match="without waiting"):
        x + 1
    side.wait_stream(torch_npu.npu.current_stream())
    with torch_npu.npu.stream(side):
        assert (x + 1).tolist() == [2, 2]


def capture(work):
    graph = torch_npu.npu.NPUGraph()
    torch_npu.npu.synchronize()
    with torch_npu.npu.stream(torch_npu.npu.Stream()):
        graph.capture_begin()
        try:
            return graph, work()
        finally:
            graph.capture_end()


def test_a_capture_runs_nothing_and_freezes_addresses_and_host_arguments():
    inputs, state = {"x": ones(2), "factor": 2}, ones(2)
    first = inputs["x"]
    graph, out = capture(lambda: state.add_(inputs["x"]) * inputs["factor"])
    assert state.tolist() == [1, 1]
    assert out.isnan().all()

    inputs.update(x=ones(2) * 50, factor=100)
    first.fill_(3)
    graph.replay()
    assert (state.tolist(), out.tolist()) == ([4, 4], [8, 8])


@pytest.mark.parametrize("work", [lambda x: x.sum().item(), lambda x: x.copy_(torch.ones(2))])
def test_a_capture_refuses_the_host(work):
    x = ones(2)
    with pytest.raises(RuntimeError, match="capture"):
        capture(lambda: work(x))


def test_a_capture_must_join_the_streams_that_it_forks():
    x, side = ones(2), torch_npu.npu.Stream()

    def work():
        side.wait_stream(torch_npu.npu.current_stream())
        with torch_npu.npu.stream(side):
            return x + 1

    with pytest.raises(RuntimeError, match="joined"):
        capture(work)


def attention(**changes):
    arguments = {
        "query": ones(5, 4, 128),
        "key": ones(3, 128, 256),
        "value": ones(3, 128, 256),
        "atten_mask": ones(2048, 2048, dtype=torch.int8).triu(1),
        "actual_seq_lengths": [2, 5],
        "actual_seq_lengths_kv": [9, 3],
        "block_table": ones(2, 1, dtype=torch.int32),
        "block_size": 128,
        "input_layout": "TND",
        "num_heads": 4,
        "num_key_value_heads": 2,
        "sparse_mode": 3,
    }
    return torch_npu.npu_fused_infer_attention_score(**(arguments | changes))[0]


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda: {"query": ones(5, 4, 128, dtype=torch.float32)}, "fp16 or bf16"),
        (lambda: {"query": ones(5, 4, 512)}, "head size"),
        (lambda: {"query": ones(5, 8, 128)[:, :4]}, "contiguous"),
        (lambda: {"key": ones(3, 128, 2, 128)}, "a cache is not"),
        (lambda: {"block_size": 7}, "block_size"),
        (lambda: {"block_table": ones(2, 1, dtype=torch.int64)}, "int32"),
        (lambda: {"block_table": ones(2, 1, dtype=torch.int32) * 3}, "out of range"),
        (lambda: {"atten_mask": ones(5, 5, dtype=torch.int8)}, "2048"),
        (lambda: {"num_heads": 3}, "the query is not"),
        (lambda: {"actual_seq_lengths": [2, 3]}, "cumulative"),
        (lambda: {"actual_seq_lengths_kv": [1, 3]}, "fewer keys"),
        (lambda: {"actual_seq_lengths_kv": [129, 3]}, "too narrow"),
    ],
)
def test_the_limits_of_attention(change, rule):
    assert (attention() == 1).all()
    with pytest.raises(RuntimeError, match=rule):
        attention(**change())


def scatter(slots, **mode):
    new, cache = ones(2, 1, 4), ones(1, 8, 1, 4)
    torch_npu.npu_scatter_pa_kv_cache(new, new, cache, cache, torch.tensor(slots).to("npu"), **mode)


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: scatter([0, 1]), "Norm"),
        (lambda: scatter([1, 1], cache_mode="Norm"), "unique"),
        (lambda: scatter([1, 8], cache_mode="Norm"), "out of range"),
        (lambda: torch_npu.npu_rms_norm(ones(2, 4), ones(3)), "size"),
        (lambda: torch_npu.npu_rms_norm(ones(2, 4), ones(4).float()), "dtype"),
        (lambda: torch_npu.npu_swiglu(ones(2, 5)), "even"),
        (lambda: torch_npu.npu_clipped_swiglu(ones(2, 6)[:, :4]), "contiguous"),
        (lambda: torch_npu.npu_dequant_swiglu_quant(ones(1, 2, 4), activate_left=True), "matrix"),
        (
            lambda: torch_npu.npu_add_rms_norm_quant(*ones(3, 4).bfloat16(), *ones(2, 4).float()),
            "bf16",
        ),
        (lambda: torch_npu.npu_top_k_top_p(ones(1, 2000), None, ones(1).int() * 1025), "1024"),
        (lambda: torch_npu.npu_top_k_top_p(ones(1, 9), ones(1).int(), ones(1)), "int32"),
        (lambda: torch_npu.npu_prefetch(ones(2), None, 0), "positive"),
    ],
)
def test_the_limits_of_the_other_operators(call, rule):
    with pytest.raises(RuntimeError, match=rule):
        call()


def test_only_matrix_products_read_nz(monkeypatch):
    monkeypatch.setattr(torch_npu.npu.config, "allow_internal_format", False)
    with pytest.raises(RuntimeError, match="allow_internal_format"):
        torch_npu.npu_format_cast(ones(4, 4), 29)
    torch_npu.npu.config.allow_internal_format = True
    tiled = torch_npu.npu_format_cast(ones(4, 4), 29)
    assert (ones(1, 4) @ tiled).tolist() == [[4] * 4]
    with pytest.raises(RuntimeError, match="NZ"):
        tiled + 1
    tiled.copy_(other := torch_npu.npu_format_cast(2 * ones(4, 4), 29))
    assert (ones(1, 4) @ tiled).tolist() == [[8] * 4]
    for target, source in (tiled[:2], other[:2]), (tiled, ones(4, 4)):
        with pytest.raises(RuntimeError, match="out of the NZ format"):
            target.copy_(source)


def test_hccl_runs_over_gloo_and_each_rank_exits_cleanly(tmp_path):
    program = f"""
import sys, torch, torch.distributed as dist, vllm_cairn_ascend_emulator
vllm_cairn_ascend_emulator.install()
rank = int(sys.argv[1])
dist.init_process_group("hccl", "file://{tmp_path}/store", rank=rank, world_size=2)
def mine():
    return torch.tensor([1.0, 2.0]).to("npu") + 10 * rank
x, both, half = mine(), torch.empty(4, device="npu"), torch.empty(1, device="npu")
dist.all_reduce(x)
assert x.tolist() == [12, 14]
dist.all_gather_into_tensor(both, mine())
assert both.tolist() == [1, 2, 11, 12]
dist.reduce_scatter_tensor(half, mine())
assert half.tolist() == [12 + 2 * rank]
dist.all_to_all_single(x, mine())
assert x.tolist() == [1 + rank, 11 + rank]
dist.broadcast(x, 1)
assert x.tolist() == [2, 12]
dist.recv(x, 0) if rank else dist.send(mine(), 1)
assert x.tolist() == ([1, 2] if rank else [2, 12])
dist.barrier()
dist.destroy_process_group()
"""
    ranks = [subprocess.Popen([sys.executable, "-c", program, rank]) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
