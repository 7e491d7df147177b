"""For each operation, arguments that its kernel takes. Packing runs as part of making them."""

import attrs
import torch
from torch.nn import functional

from vllm_cairn import ops as core
from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache
from vllm_cairn.indexes import PageIndex
from vllm_cairn_deepseek_v4 import ops as deepseek
from vllm_cairn_int8_cache import ops as int8_cache
from vllm_cairn_kimi_k3 import ops as kimi
from vllm_cairn_lora import ops as lora
from vllm_cairn_mamba import ops as mamba
from vllm_cairn_mla import ops as mla
from vllm_cairn_moe import ops as moe
from vllm_cairn_mxfp4 import ops as mxfp4
from vllm_cairn_paged import ops as paged
from vllm_cairn_sparse import entries
from vllm_cairn_sparse import ops as sparse
from vllm_cairn_variants import ops as variants
from vllm_cairn_w4a8 import ops as w4a8
from vllm_cairn_w8a8 import ops as w8a8
from vllm_cairn_wna16 import ops as wna16

CASES = {}


def case(operation):
    return lambda make: CASES.setdefault(make.__name__, (operation, make))


@case(core.linear)
def linear(s):
    rows, columns = s.width(), s.width()
    weight = core.pack_weight(s.matrices(rows, columns), False)
    return s.strided(s.tokens, columns), weight, s.maybe(s.dense(rows)), s.dtype


@case(core.embed)
def embed(s):
    rows = s.width()
    return torch.randint(rows, (s.tokens,)), core.pack_weight(s.dense(rows, s.width()), True)


@case(core.rms_norm)
def rms_norm(s):
    width = s.width()
    return s.strided(s.tokens, *s.pick((), (3,)), width), s.maybe(s.dense(width)), 1e-5


@case(core.add_rms_norm)
def add_rms_norm(s):
    shape = s.tokens, s.width()
    return s.strided(*shape), s.dense(*shape), s.maybe(torch.randn(shape[1])), 1e-5


@case(core.rope)
def rotate(s):
    span, places = 2 * s.width(), s.few()
    x = s.strided(s.tokens, s.few(), span + s.pick(0, 3))
    return x, torch.randint(places, (s.tokens,)), s.dense(places, span), s.flag()


@case(core.act_and_mul)
def gate(s):
    return s.dense(s.tokens, 2 * s.width()), s.pick("silu", "gelu_tanh")


@case(core.gelu_tanh)
def gelu(s):
    return (s.dense(s.tokens, s.width()),)


@case(core.top_k_top_p)
def truncate(s):
    vocabulary, (heat, min_p, top_p) = s.width(), torch.rand(3, s.tokens).numpy()
    top_k = torch.randint(vocabulary + 1, (s.tokens,)).numpy()
    logits = torch.randn(s.tokens, vocabulary + 1)[:, 1:]
    return logits, core.Cutoffs(heat + 0.5, min_p * s.pick(0, 0.1), top_k, top_p)


@case(core.gumbel_sample)
def draw(s):
    return torch.randn(s.tokens, s.width()), s.maybe(torch.randint(2**32, (s.tokens, 2)))


@case(core.highest_logits)
def highest_logits(s):
    return (torch.randn(s.tokens, s.width()) - 5,)


@case(core.draw_checks)
def draw_checks(s):
    width = s.width()
    return torch.randn(s.tokens, width), torch.randint(width, (s.tokens,)), torch.randn(s.tokens)


def _int8(s, *stack, **more):
    """Whole inputs, because mixing any others could round to a neighbouring byte."""
    rows, columns = s.width(), s.width()
    codes = torch.randint(-127, 128, (*stack, rows, columns), dtype=torch.int8)
    scales = torch.rand(*stack, rows) / 1000
    plain = w8a8.Int8Weight(codes, scales, rows, columns, s.dtype, w8a8.mixing_for(columns), **more)
    return s.strided(s.tokens, columns).mul_(4).round_(), w8a8.pack_int8(plain, True)


@case(w8a8.int8_linear)
def int8_linear(s):
    x, weight = _int8(s, **s.pick({}, {"input_scale": 0.25, "input_offset": 2}))
    return x, weight, s.maybe(s.dense(weight.rows)), s.dtype


@case(w8a8.int8_grouped_linear)
def int8_grouped_linear(s):
    experts = s.few()
    return *_int8(s, experts), s.counts(experts)


@case(w8a8.int8_embed)
def int8_embed(s):
    _, weight = _int8(s)
    return torch.randint(weight.rows, (s.tokens,)), weight


def _in_groups(s, stack, bits):
    """Codes, scales, rows, columns and the size of a group."""
    rows, columns = s.width(), 2 * s.width()
    group = s.pick(32, 64, columns)
    codes = torch.randint(256, (*stack, rows, columns * bits // 8), dtype=torch.uint8)
    scales = torch.randn(*stack, rows, -(-columns // group)) / 2**bits / columns**0.5
    exact = s.pick(torch.float32, torch.bfloat16, torch.float16)
    return codes, scales.to(exact).float(), rows, columns, group


def _wna16(s, *stack, ordered=False):
    bits = s.pick(4, 8)
    codes, scales, rows, columns, group = _in_groups(s, stack, bits)
    zeros = s.maybe(torch.randint(2**bits, scales.shape, dtype=torch.uint8))
    inputs = s.width() if ordered else columns
    order = torch.randint(inputs, (*stack, columns), dtype=torch.int32) if ordered else None
    plain = wna16.GroupWeight(codes, scales, zeros, rows, columns, s.dtype, bits, group, order)
    return s.strided(s.tokens, inputs), wna16.pack_wna16(plain)


@case(wna16.wna16_linear)
def wna16_linear(s):
    x, weight = _wna16(s, ordered=s.flag())
    return x, weight, s.maybe(s.dense(weight.rows))


@case(wna16.wna16_grouped_linear)
def wna16_grouped_linear(s):
    experts = s.few()
    return *_wna16(s, experts, ordered=s.flag()), s.counts(experts)


def _int4(s, *stack):
    *stored, columns, group = _in_groups(s, stack, 4)
    plain = w4a8.Int4Weight(*stored, columns, s.dtype, group, w8a8.mixing_for(columns))
    return s.strided(s.tokens, columns).mul_(4).round_(), w4a8.pack_int4(plain)


@case(w4a8.round_to_int4)
def round_to_int4(s):
    blocks = s.pick(1, 2)
    return torch.randn(blocks, 64, s.tokens), torch.randn(blocks, 64, 64) / 16


@case(w4a8.int4_linear)
def int4_linear(s):
    x, weight = _int4(s)
    return x, weight, s.maybe(s.dense(weight.rows))


@case(w4a8.int4_grouped_linear)
def int4_grouped_linear(s):
    experts = s.few()
    return *_int4(s, experts), s.counts(experts)


def _mxfp4(s, *stack):
    rows, runs = s.width(), s.few()
    codes = torch.randint(256, (*stack, rows, 16 * runs), dtype=torch.uint8)
    scales = torch.randint(120, 124, (*stack, rows, runs), dtype=torch.uint8)
    weight = mxfp4.pack_mxfp4(mxfp4.Mxfp4(codes, scales, rows, 32 * runs, s.dtype))
    return s.strided(s.tokens, 32 * runs), weight


@case(mxfp4.mxfp4_linear)
def mxfp4_linear(s):
    x, weight = _mxfp4(s)
    return x, weight, s.maybe(s.dense(weight.rows))


@case(mxfp4.grouped_mxfp4)
def grouped_mxfp4(s):
    experts = s.few()
    return *_mxfp4(s, experts), s.counts(experts)


@case(lora.add_low_rank)
def add_low_rank(s):
    adapters, rank, inputs, outputs = s.few(), s.few(), s.width(), s.width()
    pair = s.matrices(adapters, rank, inputs), s.dense(adapters, rank, outputs) / rank
    slots = torch.randint(-1, adapters, (s.tokens,), dtype=torch.int32)
    return s.strided(s.tokens, inputs), *pair, slots, s.strided(s.tokens, outputs)


@case(moe.route)
def route(s):
    groups, size = s.few(), s.pick(1, 3, 17)
    top_groups, experts = s.pick(1, groups), groups * size
    top_k, scoring = s.pick(1, size), s.pick("softmax", "sigmoid", "sqrtsoftplus")
    given = s.maybe(torch.randint(experts, (s.tokens, top_k), dtype=torch.int32))
    bias = s.maybe(torch.randn(experts))
    routing = moe.Routing(top_k, scoring, s.flag(), 1.5, bias, groups, top_groups, given)
    return torch.randn(s.tokens, experts), routing


@case(moe.dispatch)
def dispatch(s):
    experts = s.width()
    chosen = torch.randint(experts, (s.tokens, s.few()), dtype=torch.int32)
    return s.strided(s.tokens, s.width()), chosen, experts


@case(moe.grouped_linear)
def grouped_linear(s):
    experts, columns = s.few(), s.width()
    weight = moe.pack_experts(s.matrices(experts, s.width(), columns))
    return s.strided(s.tokens, columns), weight, s.counts(experts)


@case(moe.combine)
def combine(s):
    top_k, width = s.few(), s.width()
    rows, places = s.strided(s.tokens * top_k, width), torch.randperm(s.tokens * top_k).int()
    return rows, places, torch.rand(s.tokens, top_k), s.maybe(s.strided(s.tokens, width))


@case(paged.cache_write)
def cache_write(s):
    heads, widths = s.few(), (s.strips(), s.strips())
    return *(s.strided(s.tokens, heads, width) for width in widths), s.paged(heads, *widths)


@case(paged.cache_write)
def gathered_cache_write(s):
    widths = s.width(), s.pick(0, 5)
    return *(s.strided(s.tokens, 1, width) for width in widths), s.gathered(*widths)


def _attention(s, make_cache):
    shared, widths = s.pick(1, 2), (s.strips(), s.strips())
    heads, causal = shared * s.few(), s.pick(True, True, False)
    window = s.pick(None, 1, 37)
    shape = AttentionShape(heads, shared, *widths, 0.2, s.dtype, window, s.maybe(2.0), causal)
    if causal:
        slopes = s.maybe(tuple(torch.rand(heads).tolist()))
        shape = attrs.evolve(shape, alibi_slopes=slopes, chunk=s.pick(None, 1, 37))
    query, out = (s.strided(s.tokens, heads, width) for width in widths)
    return make_cache(shared, *widths), shape, query, out, s.maybe(torch.zeros(s.tokens, heads))


@case(paged.paged_attention)
def paged_attention(s):
    return _attention(s, s.paged)


@case(variants.add_sinks)
def add_sinks(s):
    heads = s.few()
    sinks = torch.randn(heads).to(s.dtype)
    return s.strided(s.tokens, heads, s.strips()), torch.randn(s.tokens, heads), sinks


@case(paged.attention_with_lse)
def attention_with_lse(s):
    shared, width, keys = s.few(), s.pick(s.strips(), 72), s.tokens + s.width()
    key, value = s.strided(keys, shared, width), s.strided(keys, shared, s.pick(s.strips(), 5))
    return s.strided(s.tokens, shared * s.few(), width), key, value, 0.2, s.flag()


@case(variants.capped_attention)
def capped_attention(s):
    shared, width, tokens = s.few(), s.strips(), s.tokens or 1  # There is always a key.
    key, value = s.strided(tokens, shared, width), s.strided(tokens, shared, s.strips())
    return s.strided(s.tokens, shared * s.few(), width), key, value, 0.2, 3.0


@case(mla.per_head)
def per_head(s):
    heads, rows, columns = s.few(), s.width(), s.width()
    weight = mla.pack_heads(s.matrices(heads, rows, columns))
    return s.strided(s.tokens, heads, columns), weight, s.strided(s.tokens, heads, rows)


@case(mla.latent_attention)
def latent_attention(s):
    heads, width, turned = s.pick(1, 3, 17), s.strips(), s.strips()
    tensors = [s.strided(s.tokens, heads, each) for each in (width, turned, width)]
    return s.paged(1, width, turned), 0.2, *tensors, s.maybe(torch.zeros(s.tokens, heads))


@case(entries.store_entries)
def store_entries(s):
    width = s.width()
    return s.strided(s.tokens, 1, width), s.gathered(width, rate=s.pick(1, 3, 4))


@case(sparse.select_entries)
def select_entries(s):
    heads, width = s.pick(1, 3, 17), s.pick(15, 16, 33)
    cache, query = s.gathered(width, rate=s.pick(1, 4)), s.strided(s.tokens, heads, width)
    cache.keys.abs_(), query.abs_()  # Or else scores would tie at zero.
    runs = torch.tensor([0, 2, -1], dtype=torch.int32).repeat(s.tokens, 1)
    shortlist = s.maybe(sparse.Shortlist(runs, s.few(), s.flag()))
    if shortlist and not shortlist.made_here:
        runs[2 * shortlist.size >= cache.index.seen[: s.tokens] * cache.keys.shape[1] // 12, 1] = -1
    out = torch.zeros(s.tokens, s.few(), dtype=torch.int32)
    return query, s.strided(s.tokens, heads), cache, shortlist, out


@case(sparse.select_blocks)
def select_blocks(s):
    heads, width = s.pick(1, 3), s.pick(15, 16, 33)
    out = torch.zeros(heads, s.tokens, s.few(), dtype=torch.int32)
    return s.strided(s.tokens, heads, width), s.gathered(width), s.pick(1, 4, 7), out


@case(sparse.sparse_attention)
def sparse_attention(s):
    heads, width, turned = s.pick(1, 3, 17), s.strips(), s.pick(0, 5, 16)
    cache = s.gathered(width, turned)
    chosen = (torch.rand(s.tokens, s.width()) * cache.index.seen[: s.tokens, None]).int() - 1
    first = sparse.Source(cache, window=s.pick(None, 1, 20))
    sources = s.pick([first], [first, sparse.Source(cache, chosen)])
    query, rotary, out = (s.strided(s.tokens, heads, each) for each in (width, turned, width))
    sinks, lse = s.maybe(torch.randn(heads)), s.maybe(torch.zeros(s.tokens, heads))
    return sources, 0.2, sinks, query, rotary if turned else None, out, lse


@case(int8_cache.int8_cache_write)
def int8_cache_write(s):
    heads, widths = s.few(), (s.strips(), s.strips())
    return *(s.strided(s.tokens, heads, width) for width in widths), s.int8_heads(heads, *widths)


@case(int8_cache.int8_paged_attention)
def int8_paged_attention(s):
    return _attention(s, s.int8_heads)


@case(int8_cache.int8_store_entries)
def int8_store_entries(s):
    is_packed = s.flag()
    widths = s.pick(s.width(), 256), s.pick(0, 5, 16) * is_packed
    cache = s.int8_entries(*widths, is_packed, rate=s.pick(1, 3, 4))
    return *(s.strided(s.tokens, 1, width) for width in widths), cache


@case(int8_cache.int8_latent_attention)
def int8_latent_attention(s):
    heads, width, turned = s.pick(1, 3, 17), s.pick(16, 48, 256), s.pick(5, 16)
    tensors = [s.strided(s.tokens, heads, each) for each in (width, turned, width)]
    cache = s.int8_entries(width, turned, True, kind=PageIndex)
    return cache, 0.1, *tensors, s.maybe(torch.zeros(s.tokens, heads))


@case(int8_cache.int8_select_entries)
def int8_select_entries(s):
    heads, width = s.pick(1, 3, 17), s.pick(15, 16, 33)
    cache, query = s.int8_entries(width, rate=s.pick(1, 4)), s.strided(s.tokens, heads, width)
    cache.keys.bitwise_and_(127), query.abs_()  # Or else scores would tie at zero.
    out = torch.zeros(s.tokens, s.few(), dtype=torch.int32)
    return query, s.strided(s.tokens, heads), cache, None, out


@case(int8_cache.int8_sparse_attention)
def int8_sparse_attention(s):
    heads, width, turned = s.pick(1, 3, 17), s.pick(16, 48, 256), s.pick(0, 5, 16)
    cache = s.int8_entries(width, turned, bool(turned))
    chosen = (torch.rand(s.tokens, s.width()) * cache.index.seen[: s.tokens, None]).int() - 1
    floats = (s.dense(*cache.keys.shape[:3], each) for each in (width, turned))
    recent = sparse.Source(PagedCache(*floats, cache.index), window=20)
    sources = s.pick([sparse.Source(cache)], [recent, sparse.Source(cache, chosen)])
    query, rotary, out = (s.strided(s.tokens, heads, each) for each in (width, turned, width))
    return sources, 0.1, s.maybe(torch.randn(heads)), query, rotary if turned else None, out


@case(mamba.causal_conv1d)
def convolve(s):
    (index, blocks), taps, channels = s.states(), s.few(), s.pick(16, 48, 528)
    weights = torch.randn(taps, channels), s.maybe(torch.randn(channels))
    windows = s.dense(blocks, taps - 1, channels)
    return s.strided(s.tokens, channels), *weights, windows, index, s.pick(True, False)


@case(mamba.gates)
def gates(s):
    decays, write = s.width(), s.maybe(s.strided(s.tokens, s.width()))
    floor = None if write is None else s.maybe(-5.0)
    forgetting = mamba.Forgetting(torch.rand(decays), torch.randn(decays), floor)
    return s.strided(s.tokens, decays), forgetting, write, 2.0


@case(mamba.recur)
def recur(s):
    (index, blocks), shared, keys, values = s.states(), s.pick(1, 2), s.strips(), s.strips()
    heads, corrects = shared * s.pick(1, 3), s.flag()
    query, key = (functional.normalize(s.dense(s.tokens, shared, keys), dim=2) for _ in range(2))
    decays = s.pick(1, keys) if corrects else 1
    gating = -torch.rand(s.tokens, heads, decays), torch.rand(s.tokens, heads)
    states = torch.randn(blocks, heads, values, keys).to(s.pick(s.dtype, torch.float32))
    value, skip = s.strided(s.tokens, heads, values), s.maybe(torch.randn(heads))
    return query, key, value, *gating, corrects, skip, states, index


@case(mamba.gated_norm)
def gated_norm(s):
    shape = _, heads, width = s.tokens, s.few(), s.width()
    scale, gating = torch.randn(s.pick(1, heads), width), s.pick("silu", "sigmoid", "silu_first")
    return s.strided(*shape), s.strided(*shape), scale, 0.1, gating


@case(kimi.situ)
def situ(s):
    return s.strided(s.tokens, 2 * s.width()), 2.0, s.maybe(3.0)


@case(kimi.mix_residuals)
def mix_residuals(s):
    shape = s.tokens, s.width()
    sums = s.dense(s.pick(0, 1, 17), *shape), s.dense(*shape), s.maybe(s.dense(*shape))
    return *sums, torch.randn(shape[1]) / 4, 1e-5


@case(deepseek.stream_weights)
def stream_weights(s):
    count = s.few()
    weights = s.pick(count, count * (2 + count))
    mixing = deepseek.Mixing(torch.rand(weights), torch.randn(weights), s.few(), 0.1, 1e-6)
    return s.strided(s.tokens, count, s.width()), s.strided(s.tokens, weights), mixing


@case(deepseek.read_streams)
def read_streams(s):
    count = s.few()
    return s.strided(s.tokens, count, s.width()), torch.rand(s.tokens, count + s.pick(0, 3))


@case(deepseek.write_streams)
def write_streams(s):
    count, width = s.few(), s.width()
    weights = torch.rand(s.tokens, count * (2 + count))
    return s.strided(s.tokens, count, width), s.strided(s.tokens, width), weights


@case(deepseek.limited_gate)
def limited_gate(s):
    return s.strided(s.tokens, 2 * s.width()), 1.0


@case(deepseek.turn_ends)
def turn_ends(s):
    span, places = 2 * s.width(), s.few()
    x, positions = (
        s.strided(s.tokens, s.few(), span + s.pick(0, 3)),
        torch.randint(places, (s.tokens,)),
    )
    return x, positions, torch.rand(places, span), s.pick(0, 3), s.flag()


@case(deepseek.pool_states)
def pool_states(s):
    width, overlaps = s.width(), s.flag()
    wide = width * (1 + overlaps)
    return s.gathered(2 * wide), torch.randn(s.few(), wide), overlaps, s.dense(s.tokens, 1, width)
