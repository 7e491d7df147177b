"""The layer, by its definitions and by the CPU's kernels, against torch's own attention."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from vllm_cairn.caches import PagedCache, lay_out_pages
from vllm_cairn.checks import row_over
from vllm_cairn.indexes import PageIndex
from vllm_cairn.kernels import kernel_calls
from vllm_cairn.step import Batch
from vllm_cairn_cpu._kernels.attention import cache_layout
from vllm_cairn_cpu._testing import IMPLEMENTATIONS, running_only
from vllm_cairn_mla.attention import LatentAttention, LatentShape
from vllm_cairn_testkit.devices import plain_device

BLOCK, BLOCKS_EACH = 32, 80
DTYPES = [(torch.float32, 1e-4), (torch.float16, 0.01), (torch.bfloat16, 0.08)]


@pytest.fixture(params=IMPLEMENTATIONS, autouse=True)
def _implementation(request):
    torch.manual_seed(0)
    with running_only(request.param), torch.inference_mode():
        yield


class Expand(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.contiguous()), None


def poisoned_layer(shape, dtype):
    """Anything read that was not written shows as NaN."""
    expand = Expand(
        shape.latent_width, shape.heads * (shape.plain_width + shape.value_width), False
    )
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    layer = LatentAttention(shape, expand.to(dtype))
    torch.set_default_dtype(previous)
    layer.process_weights_after_loading()

    layout, size = cache_layout(layer.cache_shape, BLOCK), BLOCK * layer.cache_shape.token_bytes
    pages = torch.full((3 * BLOCKS_EACH + 1, size), 255, dtype=torch.uint8)
    index = PageIndex(plain_device(3, 4096, BLOCK * BLOCKS_EACH), 0, BLOCK, layout.block_size)
    layer.cache = PagedCache(*lay_out_pages(pages, layer.cache_shape, layout, BLOCK), index)
    return layer, expand.weight.double()


def expected(shape, expand, query, rotary, latent, key):
    both = (latent[:, 0].double() @ expand.T).unflatten(1, (shape.heads, -1))
    plain, values = both.split([shape.plain_width, shape.value_width], -1)
    keys = torch.cat([plain, key.double().expand(-1, shape.heads, -1)], -1)
    by_head = (x.transpose(0, 1) for x in (torch.cat([query, rotary], -1).double(), keys, values))
    return scaled_dot_product_attention(*by_head, is_causal=True, scale=shape.scale).transpose(0, 1)


def check(shape, dtype, tolerance, steps):
    """`steps` has each request's token count in each step."""
    layer, expand = poisoned_layer(shape, dtype)
    sizes = (shape.heads, shape.plain_width), (shape.heads, shape.rotary_width)
    sizes += (1, shape.latent_width), (1, shape.rotary_width)
    totals = [sum(counts) for counts in zip(*steps, strict=True)]
    texts = [[torch.randn(total, *size).to(dtype) for size in sizes] for total in totals]
    wanted = [expected(shape, expand, *text) for text in texts]
    blocks = (torch.randperm(3 * BLOCKS_EACH) + 1).view(3, -1).tolist()
    done = [0] * len(texts)
    for counts in steps:
        spans = [slice(start, start + n) for start, n in zip(done, counts, strict=True)]
        rows = tuple(row_over(blocks[r], done[r], count) for r, count in enumerate(counts))
        layer.cache.index.update(Batch(rows).padded([1]))
        inputs = (
            torch.cat([*(text[part][span] for text, span in zip(texts, spans, strict=True)), zero])
            for part, zero in enumerate(torch.zeros(1, *size, dtype=dtype) for size in sizes)
        )
        result = layer(*inputs)
        right = torch.cat([whole[span] for whole, span in zip(wanted, spans, strict=True)])
        torch.testing.assert_close(result[:-1].double(), right, atol=tolerance, rtol=0)
        assert result[-1].isfinite().all()
        done = [span.stop for span in spans]


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES)
@pytest.mark.parametrize("heads", [1, 5, 20])
def test_absorbed_and_expanded_rows_in_any_mix(dtype, tolerance, heads):
    steps = [(1, 16, 17), (3, 40, 70), (1, 1, 1), (33, 1, 2), (16, 2, 1), (1, 1, 31)]
    check(LatentShape(heads, 48, 32, 16, 16, 0.3), dtype, tolerance, steps)
    assert {"latent_attention", "attention_with_lse", "per_head"} <= set(kernel_calls())


def test_a_chunk_over_several_spans_of_cached_context():
    check(LatentShape(2, 32, 16, 16, 32, 0.5), torch.float32, 1e-4, [(2100,), (20,), (1,)])
    assert sum(kernel_calls()["attention_with_lse"].values()) >= 1 + 1 + 3
