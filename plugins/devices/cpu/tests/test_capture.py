"""Recording and replaying."""

import copy
import gc
import time

import pytest
import torch

from vllm_cairn import StartupError, ops
from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import kernel_calls
from vllm_cairn_cpu._capture import CpuGraphPool


@pytest.fixture
def pool(library):
    with torch.inference_mode():
        yield CpuGraphPool(library)


def native_layers(x, depth=6):
    weight = ops.pack_weight(torch.randn(64, 32), True)

    def work():
        hidden = x
        for _ in range(depth):
            wide = ops.linear(ops.rms_norm(hidden, None, 1e-6), weight, None, torch.float32)
            hidden = ops.act_and_mul(wide, "silu").view(-1, 32)
        return hidden

    return work


def assert_replays(graph, work, x):
    for _ in range(3):
        x.normal_()
        assert torch.equal(graph.replay(), work())


def test_native_kernels_replay_without_python(pool):
    x = torch.randn(5, 32)
    work = native_layers(x)
    graph = pool.capture(work)
    calls = kernel_calls()
    graph.replay()
    assert (graph.callbacks, len(graph.steps), kernel_calls()) == (0, 0, calls)
    assert_replays(graph, work, x)


@pytest.mark.parametrize("pause", [0, 0.01])
def test_a_replay_that_is_left_to_a_helper_gives_the_same(pool, library, pause):
    x = torch.randn(400, 32)
    work = native_layers(x, depth=40)
    graph = pool.capture(work)
    for _ in range(20):
        x.normal_()
        library.may_work_aside = True
        result = graph.launch()
        library.may_work_aside = False
        time.sleep(pause)  # So that the helper is done, or else has perhaps not begun.
        assert library._unfinished == (library, graph)
        after = ops.rms_norm(result, None, 1e-5)  # A kernel waits by itself.
        assert library._unfinished is None
        assert torch.equal(after, ops.rms_norm(work(), None, 1e-5))


def test_two_engines_in_a_process_wait_for_each_others_replays(pool, library):
    x, other = torch.randn(400, 32), copy.copy(library)
    work = native_layers(x, depth=40)
    graph = pool.capture(work)
    library.may_work_aside = True
    x.normal_()
    result = graph.launch()
    other.program([])(owner=x)
    other.join()
    assert torch.equal(result.clone(), work())
    graph.replay()  # Its caller may read the result at once.
    assert library._unfinished is None


def test_other_operations_become_callbacks(pool):
    x, order = torch.randn(4, 32), torch.tensor([2, 0, 3, 1])

    def work():
        normed = ops.rms_norm(x, None, 1e-6)
        normed[:, :5] *= 3
        normed[0, :2] = torch.tensor([1.0, 2.0]).add_(x[0, :2])
        normed[1] = torch.add(x[1], x[2], out=torch.empty(0))
        values, places = normed.T.contiguous().sort(dim=0)
        total = torch.zeros(32, 4).add_(values).unsqueeze_(0) + places + torch.tensor(2.0)
        return ops.act_and_mul(total[0].T[order].reshape(8, 16), "silu")

    graph = pool.capture(work)
    assert graph.callbacks > 5
    assert_replays(graph, work, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 300])
def test_sums_copies_and_concatenations_replay_as_kernels(pool, dtype, rows):
    x = torch.randn(rows, 70).to(dtype)

    def work():
        wide = torch.cat([x[:, :33] + x[:, 37:], x.clone(), x[:, 5:6]], dim=-1)
        return torch.cat([wide, wide + wide])

    graph = pool.capture(work)
    assert graph.callbacks == 0
    assert_replays(graph, work, x)


@pytest.mark.parametrize(
    "unusual",
    [
        lambda x: x + x[0],
        lambda x: x + x[:, :1],
        lambda x: x + 2,
        lambda x: x + x.bfloat16(),
        lambda x: x.add(x, alpha=3),
        lambda x: x.T + x,
        lambda x: x.T.clone(),
        lambda x: x.T.contiguous(),
        lambda x: x[:1].expand(6, 6).clone(),
        lambda x: torch.cat([x, x.half()], dim=1),
        lambda x: torch.cat([x, x[:0], x.T]),
        lambda x: torch.cat([x, x.new_empty(0)]),
        lambda x: torch.complex(x, x)[:, :1].conj().imag + x[:, :1],
        lambda x: torch.complex(x, x).conj().clone(),
    ],
)
def test_unusual_sums_and_copies_replay_rightly(pool, unusual):
    x = torch.randn(6, 6)
    assert_replays(pool.capture(lambda: unusual(x)), lambda: unusual(x), x)


def test_outside_graph_sees_the_host_anew_and_counts_once(pool):
    x, host = torch.randn(4, 32), {"rows": 1}

    def clear(hidden):
        hidden.copy_(ops.rms_norm(hidden + 1, None, 1e-6))
        outside_graph(lambda: hidden[: host["rows"]].zero_())

    def work():
        hidden = ops.rms_norm(x, None, 1e-6)
        outside_graph(clear, hidden)
        return ops.act_and_mul(hidden, "silu")

    graph = pool.capture(work)
    host["rows"] = 3
    assert graph.callbacks == 1
    assert_replays(graph, work, x)


def test_graphs_share_a_few_buffers_and_outlive_their_pool(library):
    pool = CpuGraphPool(library)
    inputs = [torch.randn(rows, 32) for rows in (9, 4, 2)]
    works = [native_layers(x, depth=20) for x in inputs]
    graphs = [pool.capture(work) for work in works]
    assert len(pool._scratch._chunks) <= 5
    del pool
    gc.collect()
    litter = [torch.full((9, 64), 7.0) for _ in range(100)]
    for graph, work, x in zip(graphs, works, inputs, strict=True):
        assert_replays(graph, work, x)
    assert all((tensor == 7).all() for tensor in litter)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x if x[0] > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0)[0],
        lambda x: x * torch.is_nonzero(x[0]),
        lambda x: torch.tensor([x[0], x[1]]),
        lambda x: torch.tensor_split(x, torch.ones_like(x[:1]).long())[0],
        lambda x: x[: x.argmax()],
    ],
)
def test_work_that_depends_on_values_is_refused(pool, library, read):
    x = torch.randn(4)
    with pytest.raises(StartupError, match="--enforce-eager"):
        pool.capture(lambda: read(x))
    assert library.observer is None
