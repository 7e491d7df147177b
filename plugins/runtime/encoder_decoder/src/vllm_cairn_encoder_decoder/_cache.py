"""The cache of an encoder's output, which a request's first step writes and every step reads."""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs

from vllm_cairn.cache_kinds import PagedKind
from vllm_cairn.caches import CacheShape
from vllm_cairn.indexes import PageIndex
from vllm_cairn.ledger import Request
from vllm_cairn.step import Batch, Kind, Row


@attrs.frozen
class CrossCache(CacheShape):
    holds_encoder_output: ClassVar[bool] = True


def encoded_length(request: Request | None) -> int:
    media = request.attached.media if request else ()
    return sum(item.mm_position.get_num_embeds() for item in media)


class CrossIndex(PageIndex):
    """Its rows are the decoder's queries, and their lengths those of the encoder's outputs."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.for_writing = PageIndex(*arguments)

    def expect(self, requests: Sequence[Request]) -> None:
        """This step writes their encoder outputs, one after another."""
        rows = (Row(Kind.PREFILL, each, 0, encoded_length(each)) for each in requests)
        self.for_writing.update(Batch(tuple(rows)))

    def rows_held(self, view: Batch) -> Batch:
        rows = (
            Row(row.kind, row.request, encoded_length(row.request) - row.count, row.count)
            for row in view.rows
        )
        return Batch(tuple(rows))


class CrossKind(PagedKind):
    index_class = CrossIndex
    transferable = False
