"""A cache that holds only the current step, and only until the next layer runs."""

from collections.abc import Mapping

import attrs
import numpy as np

from vllm_cairn.cache_kinds import Census, Page, PagedKind
from vllm_cairn.caches import CachedLayer, CacheShape
from vllm_cairn.indexes import PageIndex
from vllm_cairn.step import Batch


@attrs.frozen
class ScratchCache(CacheShape):
    """Its rows must be whole prompts."""


class _ScratchIndex(PageIndex):
    """The step's rows take the blocks in turn."""

    def _owned(self, batch: Batch) -> np.ndarray:
        needed = np.array([-(-row.stop // self._scheduler_block) for row in batch.rows])
        columns = np.arange(max(needed))
        needed *= [row.request is not None for row in batch.rows]
        firsts = 1 + np.cumsum(needed) - needed
        return np.where(columns < needed[:, None], firsts[:, None] + columns, 0).astype(np.int32)


class ScratchKind(PagedKind):
    """All layers of one shape share an area, which the planner does not see."""

    index_class = _ScratchIndex

    def pages(
        self, layers: Mapping[str, CachedLayer], census: Census, block_size: int
    ) -> dict[str, Page]:
        settings, size = self.device.settings, self.device.block_size
        blocks = settings.max_tokens // size + settings.max_requests + 1
        return {
            f"scratch.{number}": Page(
                spec,
                [layer for layer in layers.values() if layer.cache_spec == spec],
                size,
                self.regions(spec, size),
                own_blocks=blocks,
            )
            for number, spec in enumerate(dict.fromkeys(census.stages[census.stage]))
        }
