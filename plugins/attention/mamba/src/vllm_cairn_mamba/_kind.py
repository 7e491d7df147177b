"""The cache kind of recurrent states.

vLLM gives each block number to one group of layers at a time, and the groups overlay the same
memory. So block b of any layer must lie in the same bytes, although a device may want all keys
contiguous and all values too. A state's page therefore begins with the attention's regions. Its
first part lies in the first of them, and each other part has a region of its own.
"""

from collections.abc import Iterator, Mapping
from itertools import chain

from vllm_cairn import StartupError
from vllm_cairn.cache_kinds import Allocation, CacheKind, Census, Page
from vllm_cairn.caches import CachedLayer
from vllm_cairn.indexes import RowIndex
from vllm_cairn.planes import Plane
from vllm_cairn.states import StateShape
from vllm_cairn_mamba.states import StateIndex, States

_ALIGNMENT = 64


class StateKind(CacheKind):
    def regions(self, spec: StateShape, block_size: int) -> tuple[int, ...]:
        return tuple(part.bytes + -part.bytes % _ALIGNMENT for part in spec.parts)

    def fit(self, census: Census, block_size: int) -> tuple[int, int]:
        """Grow the block by multiples until the state fits over the attention."""
        step, (spec, *different) = block_size, set(chain(*census.stages))
        if different or len({kind.regions(other, step) for kind, other in census.others}) > 1:
            raise StartupError(
                "The model has recurrent layers, and its layers of one kind differ in cache size.",
                "Cairn cannot lay such caches over each other: serve another model.",
            )
        while self._overlaid(spec, census, block_size)[0] < spec.parts[0].bytes:
            block_size += step
        return block_size, sum(self._overlaid(spec, census, block_size))

    def pages(
        self, layers: Mapping[str, CachedLayer], census: Census, block_size: int
    ) -> dict[str, Page]:
        spec = next(chain(*census.stages))
        regions = self._overlaid(spec, census, block_size)
        if not layers and census.stage == 0:
            # The scheduler ends chunks where states are cached only if the first stage has any.
            return {"stand_in": Page(spec, [], block_size, regions)}
        return {name: Page(spec, [layer], block_size, regions) for name, layer in layers.items()}

    def bind(self, allocation: Allocation) -> StateIndex:
        parts, regions = allocation.pages[0].spec.parts, allocation.regions
        homes = regions[0], *regions[len(regions) - len(parts) + 1 :]
        views = [
            home[..., : part.bytes].view(part.dtype).unflatten(2, part.shape).transpose(0, 1)
            for part, home in zip(parts, homes, strict=True)
        ]
        index = StateIndex(self.device, allocation.group, allocation.block_size, views)
        for number, page in enumerate(allocation.pages):
            for layer in page.layers:
                layer.cache = States(tuple(view[:, number] for view in views), index)
        return index

    def planes(
        self, allocation: Allocation, index: RowIndex
    ) -> Iterator[tuple[CachedLayer, Plane]]:
        place = allocation.group, index, allocation.block_size
        for page in allocation.pages:
            for layer in page.layers:
                for part, data in zip(page.spec.parts, layer.cache.parts, strict=True):
                    axis = part.axis
                    heads = data[:, None] if axis is None else data.movedim(1 + axis, 1)
                    view = heads.view(len(data), 1, heads.shape[1], -1)
                    yield layer, Plane(view, *place, is_state=True, sections=part.sections)

    def _overlaid(self, spec: StateShape, census: Census, block_size: int) -> tuple[int, ...]:
        first, *rest = self.regions(spec, block_size)
        attention = (kind.regions(other, block_size) for kind, other in census.others)
        return *next(attention, [first]), *rest
