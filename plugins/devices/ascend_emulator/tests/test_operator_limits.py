"""Products, selection, parking and the profiler, at the edges of what CANN takes."""

from types import SimpleNamespace

import pytest
import torch
import torch_npu
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import ProfilerConfig

from vllm_cairn.checks import noise
from vllm_cairn.device import PlainDevice
from vllm_cairn.kernels import install_kernels, kernel_calls
from vllm_cairn.ops import linear, pack_weight
from vllm_cairn_ascend import _kernels
from vllm_cairn_ascend._parking import park
from vllm_cairn_ascend.device import AscendDevice
from vllm_cairn_mla import ops as mla
from vllm_cairn_moe.ops import grouped_linear, pack_experts
from vllm_cairn_sparse.examples import MIXED, filled_cache
from vllm_cairn_sparse.ops import select_entries
from vllm_cairn_w8a8 import ops as w8a8

ND, NZ = 2, 29
SETTINGS = SimpleNamespace(
    dtype=torch.bfloat16,
    max_rows=8,
    max_tokens=512,
    max_length=512,
    vllm_config=SimpleNamespace(cache_config=SimpleNamespace(block_size=128)),
)


class Card(PlainDevice):
    torch_device = torch.device("npu", 0)


CARD, HOST = Card(SETTINGS, 0), PlainDevice(SETTINGS, 0)


@pytest.fixture(autouse=True)
def kernels():
    install_kernels(
        [
            *_kernels.linear.kernels(True, None),
            *_kernels.experts.kernels(True, False),
            *_kernels.int8.kernels(True, _kernels.shared_mixers()),
            *_kernels.latent.kernels(CARD, True),
            *_kernels.sparse.KERNELS,
        ]
    )
    torch.manual_seed(0)
    yield
    install_kernels([])


def assert_close(result, expected):
    assert (result.cpu().float() - expected.float()).abs().max() < 0.02 * expected.abs().max()


def int8_weights(*shape):
    """The same one, plain on the host and packed on the card."""
    codes, scales = w8a8.quantized(torch.randn(shape), 1)
    plain, moved = (
        w8a8.Int8Weight(codes.to(device), scales.to(device), *shape[-2:], torch.bfloat16)
        for device in ("cpu", "npu")
    )
    return plain, w8a8.pack_int8(moved, False)


# Experts of 1,408 channels, as DeepSeek V2 Lite's, leave each of 16 ranks 88.
@pytest.mark.parametrize(
    ("rows", "columns", "floats", "codes"),
    [(176, 64, NZ, ND), (64, 88, ND, ND), (96, 48, NZ, NZ)],
)
def test_experts_get_nz_only_in_whole_tiles(rows, columns, floats, codes):
    x, counts = noise(HOST, 5, columns), torch.tensor([2, 3])
    stack = noise(HOST, 2, rows, columns)
    packed = pack_experts(stack.to("npu"))
    assert torch_npu.get_npu_format(packed.data) == floats
    expected = torch.cat([x[:2] @ stack[0].T, x[2:] @ stack[1].T])
    assert_close(grouped_linear(x.to("npu"), packed, counts.to("npu")), expected)

    plain, packed = int8_weights(2, rows, columns)
    assert torch_npu.get_npu_format(packed.codes.matrices) == codes
    expected = w8a8.int8_grouped_linear.portable(x, plain, counts)
    assert_close(w8a8.int8_grouped_linear(x.to("npu"), packed, counts.to("npu")), expected)


# The gate of Qwen's shared expert has one row.
@pytest.mark.parametrize(("rows", "stored_as"), [(1, ND), (2, NZ)])
def test_a_single_row_stays_out_of_nz(rows, stored_as):
    x, matrix = noise(HOST, 5, 64), noise(HOST, rows, 64)
    packed = pack_weight(matrix.to("npu"), False)
    assert torch_npu.get_npu_format(packed.data) == stored_as
    assert_close(linear(x.to("npu"), packed, None, x.dtype), x @ matrix.T)

    plain, packed = int8_weights(rows, 64)
    assert torch_npu.get_npu_format(packed.codes.matrices) == stored_as
    expected = w8a8.int8_linear.portable(x, plain, None, x.dtype)
    assert_close(w8a8.int8_linear(x.to("npu"), packed, None, x.dtype), expected)


def test_a_slice_is_cast_without_the_rest_of_its_storage(monkeypatch):
    sizes, cast = [], torch_npu.npu_format_cast

    def watched(tensor, code):
        sizes.append(tensor.untyped_storage().nbytes())
        return cast(tensor, code)

    monkeypatch.setattr(torch_npu, "npu_format_cast", watched)
    half = noise(CARD, 32, 16)[16:]
    pack_weight(half, False)
    assert sizes == [half.nbytes]


def test_internal_formats_are_allowed_only_during_a_cast():
    matrix = noise(HOST, 16, 32)
    packed = pack_weight(matrix.to("npu"), False)
    assert not torch_npu.npu.config.allow_internal_format
    restore = park([packed.data])
    assert packed.data.numel() == 0
    restore()
    assert not torch_npu.npu.config.allow_internal_format
    assert torch_npu.get_npu_format(packed.data) == NZ
    assert packed.data.cpu().equal(matrix)


def selected(device, heads, rate):
    torch.manual_seed(0)
    cache, tokens = filled_cache(device, MIXED, 128, rate=rate)
    query, weights = noise(device, tokens, heads, 128), noise(device, tokens, heads)
    out = query.new_empty(tokens, 24, dtype=torch.int32)
    run = select_entries if device is CARD else select_entries.portable
    run(query, weights, cache, None, out)
    return out.cpu().sort().values


@pytest.mark.parametrize(("heads", "rate"), [(32, 1), (64, 4)])
def test_the_indexer_takes_32_heads_and_tables_of_any_size(monkeypatch, heads, rate):
    monkeypatch.setattr(_kernels.sparse, "_LARGEST_TABLE", 100)
    assert selected(CARD, heads, rate).equal(selected(HOST, heads, rate))
    assert kernel_calls()["select_entries"] == {"ascend": 1}


def test_the_indexers_running_total_stays_on_the_vector_cores():
    totals = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if operator.overloadpacket is torch.ops.aten.cumsum and args[0].device.type == "npu":
                totals.append(result.dtype)
            return result

    with Watch():
        selected(CARD, 64, 1)
    assert totals == [torch.int32]


def projections(scale_dtype=torch.bfloat16):
    def ones(*shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype, device="npu")

    return mla.Projections(
        *(ones(1536, 6144), ones(1536, dtype=scale_dtype), ones(192, 1536), ones(576, 6144)),
        *(ones(512, dtype=scale_dtype), ones(1, 128, 512), ones(163840, 64), 1e-6),
    )


def test_mlapo_adds_nothing_once_the_plain_matrices_are_gone():
    plain = projections()
    angles, before = plain.angles, torch_npu.npu.memory_reserved()
    fused = mla.fuse_projections(plain)
    del plain
    assert torch_npu.npu.memory_reserved() <= before
    assert fused.angles is angles


def test_mlapo_leaves_norms_in_fp32_alone():
    assert mla.fuse_projections(projections(torch.float32)) is None


def test_a_profile_that_cannot_be_written_does_not_start(tmp_path):
    (file := tmp_path / "taken").touch()
    config = ProfilerConfig(profiler="torch", torch_profiler_dir=str(file))
    settings = SimpleNamespace(vllm_config=SimpleNamespace(profiler_config=config))
    with pytest.raises(OSError, match="taken"):
        AscendDevice.start_profile(SimpleNamespace(settings=settings), "rank0")()
