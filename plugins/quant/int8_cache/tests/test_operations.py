"""The definitions and the CPU's kernels against the formats' formulas, in fp64."""

import attrs
import pytest
import torch

from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import CacheShape
from vllm_cairn.checks import row_over
from vllm_cairn.indexes import PageIndex
from vllm_cairn.step import Batch
from vllm_cairn_cpu._kernels.attention import cache_layout
from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_int8_cache.examples import noisy_cache
from vllm_cairn_mla.ops import latent_attention
from vllm_cairn_paged.ops import cache_write, paged_attention
from vllm_cairn_sparse.caches import SparseCache, TokenIndex
from vllm_cairn_sparse.entries import store_entries
from vllm_cairn_sparse.ops import Source, select_entries, sparse_attention
from vllm_cairn_testkit.devices import plain_device

LENGTH, NEW = 300, 7
DTYPES = [(torch.float32, 2e-5), (torch.float16, 4e-3), (torch.bfloat16, 3e-2)]
pytestmark = pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def _implementation(request):
    torch.manual_seed(0)
    with running_only(request.param):
        yield


def cache_for(content, shape, scales="by token"):
    device = plain_device(2, LENGTH, LENGTH)
    device.cache_layout = cache_layout
    index = TokenIndex if isinstance(shape, SparseCache) else PageIndex
    return noisy_cache(device, content, shape, scales, index)


def move_to(cache, start):
    cache.index.update(Batch((row_over([5, 2, 4], start, LENGTH - start),)))


def peak_rounded(x, scale_dtype=torch.float32):
    step = x.float().abs().amax(-1, keepdim=True) / 127
    return (x / step).nan_to_num().round().double() * step.to(scale_dtype)


def attended(query, keys, values, scale, window=LENGTH, cap=None):
    scores = torch.einsum("qhw,khw->hqk", query.double(), keys) * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    behind = torch.arange(LENGTH - NEW, LENGTH)[:, None] - torch.arange(LENGTH)
    scores = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf)
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1), values), scores.logsumexp(-1).T


def assert_close(found, wanted, tolerance):
    torch.testing.assert_close(found.double(), wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(("window", "cap"), [(None, None), (21, 3.0)])
@pytest.mark.parametrize("scales", ["by token", "stored with offsets"])
def test_attention_over_keys_and_values(dtype, tolerance, scales, window, cap):
    cache = cache_for("heads", CacheShape(2, 48, 32, dtype), scales)
    key, value = (2 * torch.randn(LENGTH, 2, width).to(dtype) for width in (48, 32))
    key[9] = value[9] = 0
    move_to(cache, 0)
    cache_write(key, value, cache)

    def rounded(x, stored):
        if scales == "by token":
            return peak_rounded(x)
        codes = (x / stored.scales + stored.offsets).round()
        assert codes.abs().max() > 128, "nothing is clipped"
        return (codes.clip(-128, 127).double() - stored.offsets) * stored.scales

    held = rounded(key, cache.key_scales), rounded(value, cache.value_scales)
    query, lse = torch.randn(NEW, 6, 48).to(dtype), torch.empty(NEW, 6)
    move_to(cache, LENGTH - NEW)
    shape = AttentionShape(6, 2, 48, 32, 0.1, dtype, window, cap)
    paged_attention(cache, shape, query, out := query.new_empty(NEW, 6, 32), lse)
    grouped = (each.repeat_interleave(3, 1) for each in held)
    wanted, sums = attended(query, *grouped, 0.1, window or LENGTH, cap)
    assert_close(out, wanted, tolerance)
    assert_close(lse, sums, 2e-5)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("scales", ["by token", "stored"])
def test_attention_over_latents(dtype, tolerance, scales, is_sparse):
    shape = (SparseCache if is_sparse else CacheShape)(1, 256, 16, dtype)
    cache = cache_for("latents", shape, scales)
    latent, key = (torch.randn(LENGTH, 1, width).to(dtype) for width in (256, 16))
    latent[..., :128] *= 3
    move_to(cache, 0)
    cache_write(latent, key, cache)
    if stored := cache.calibration:
        held = (latent / stored.scales).round().clip(-128, 127).double() * stored.scales
    else:
        held = peak_rounded(latent.unflatten(2, (2, 128))).flatten(2)

    query, rotary = (torch.randn(NEW, 3, width).to(dtype) for width in (256, 16))
    move_to(cache, LENGTH - NEW)
    out = torch.empty_like(query)
    if is_sparse:
        sparse_attention([Source(cache)], 0.03, None, query, rotary, out)
    else:
        latent_attention(cache, 0.03, query, rotary, out, None)
    keys = torch.cat([held, key], dim=2).expand(-1, 3, -1)
    wanted, _ = attended(torch.cat([query, rotary], dim=2), keys, held.expand(-1, 3, -1), 0.03)
    assert_close(out, wanted, tolerance)


@pytest.mark.parametrize("rate", [1, 4])
def test_the_indexer_keeps_the_best_of_the_rounded_keys(dtype, tolerance, rate):
    shape = attrs.evolve(SparseCache(1, 32, 0, dtype), compress_ratio=rate)
    cache = cache_for("index keys", shape)
    key = (torch.randn(LENGTH, 1, 32) * torch.rand(LENGTH, 1, 1)).to(dtype)
    move_to(cache, 0)
    store_entries(key, cache)
    query, weights = torch.randn(NEW, 20, 32).to(dtype), torch.randn(NEW, 20).to(dtype)
    move_to(cache, LENGTH - NEW)
    select_entries(query, weights, cache, None, out := torch.empty(NEW, 9, dtype=torch.int32))

    held = peak_rounded(key[rate - 1 :: rate, 0], torch.float16)
    scores = ((query.double() @ held.T).relu() * weights[..., None]).sum(1)
    for token, (own, chosen) in enumerate(zip(scores, out, strict=True)):
        visible = own[: (LENGTH - NEW + token + 1) // rate]
        assert set(chosen.tolist()) == set(visible.topk(9).indices.tolist())
