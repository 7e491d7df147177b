"""Spans of a prompt whose tokens see each other.

A layer first attends causally. What a token sees ahead of itself is causal attention too, over the
span read backwards, and the two results are merged. So a window hides only what lies behind.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from vllm_cairn import StartupError
from vllm_cairn.attention import AttentionShape
from vllm_cairn.caches import PagedCache
from vllm_cairn.indexes import RowIndex
from vllm_cairn.ledger import Request
from vllm_cairn.step import Kind
from vllm_cairn_paged.ops import attention_with_lse
from vllm_cairn_variants._span_settings import spans_whole_prompts
from vllm_cairn_variants.ops import capped_attention

_IMAGES, _PROMPTS = "use_mm_prefix", "PrefillPrefixLMAttention"
SPANS = frozenset({_IMAGES, _PROMPTS})

_found: WeakKeyDictionary[Request, list[tuple[int, int]]] = WeakKeyDictionary()


def spans_of(request: Request, whole: bool) -> list[tuple[int, int]]:
    if whole:
        return [(0, request.prompt_length)]
    if request not in _found:
        seen = (each for each in request.attached.media if each.modality in ("image", "video"))
        runs = (run for item in seen for run in item.mm_position.extract_embeds_range())
        _found[request] = [(first, last + 1) for first, last in runs]
    return _found[request]


class Spans:
    def __init__(self, shape: AttentionShape) -> None:
        config = get_current_vllm_config()
        if config.parallel_config.prefill_context_parallel_size > 1:
            raise StartupError(
                "The model lets tokens of a prompt see later ones, so ranks cannot split it.",
                "The nearest that works is --prefill-context-parallel-size 1.",
            )
        self._scale, self._cap = shape.scale, shape.soft_cap
        self.whole = _PROMPTS in shape.extras or spans_whole_prompts(config.model_config)
        if self.whole and config.kv_transfer_config:
            raise StartupError(
                "The model's cache of a token depends on the whole prompt, and a connector goes "
                "by the prefix.",
                "Start without --kv-transfer-config.",
            )

    @staticmethod
    def may_be_in(index: RowIndex) -> bool:
        """Whether this step may have any, or a step that its graph will serve."""
        return index.view.extent.prompts and index.longest_row > 1

    def look_ahead(self, cache: PagedCache, query: Tensor, out: Tensor, lse: Tensor) -> None:
        """Add to causal attention's `out` and `lse`. It reads host values."""
        view = cache.index.view
        for number, row in enumerate(view.rows):
            if row.kind is not Kind.PREFILL or row.request is None:
                continue
            shift = cache.index.host_query_starts[number] - row.start
            for start, stop in spans_of(row.request, self.whole):
                start = max(start, row.start)  # A prefix hit may end inside.
                if start >= stop - 1 or stop > row.stop:  # `FailingCutSpans` sees to a cut one.
                    continue
                own = slice(start + shift, stop - 1 + shift)
                tensors = query[own], *cache.held(number, start + 1, stop)
                # Ascend's vector cores cannot `flip` bfloat16.
                order = torch.arange(stop - start - 2, -1, -1, device=query.device)
                backwards = self._attend(*(x.index_select(0, order) for x in tensors))
                ahead, ahead_lse = (x.index_select(0, order) for x in backwards)
                share = (ahead_lse - lse[own]).sigmoid()[..., None]
                out[own] = out[own].float().lerp(ahead.float(), share)
                lse[own] = lse[own].logaddexp(ahead_lse)

    def _attend(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = tensors
        if self._cap:
            return capped_attention(query, key, value, self._scale, self._cap)
        return attention_with_lse(query, key, value, self._scale, True)
