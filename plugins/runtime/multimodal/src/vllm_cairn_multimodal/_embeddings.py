"""Embedding a step's tokens, with media and given embeddings in their places."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.multimodal.utils import set_mm_embedding_modality

from vllm_cairn.ledger import Request, Schedule
from vllm_cairn.model import Model
from vllm_cairn.services import Service, Worker
from vllm_cairn.step import Batch, Row
from vllm_cairn_multimodal._deep_stack import DeepStack
from vllm_cairn_multimodal._encoder import Encoder


class Embeddings(Service):
    def __init__(self, worker: Worker, encoder: Encoder) -> None:
        self._ledger, self._device, self._encoder = worker.ledger, worker.device, encoder
        settings = worker.device.settings
        self._width: int = settings.vllm_config.model_config.get_inputs_embeds_size()
        self._is_first: bool = get_pp_group().is_first_rank
        shape = settings.max_tokens * self._is_first, self._width
        self._buffer = torch.zeros(shape, dtype=settings.dtype, device=worker.device.torch_device)

    def attach(self, model: Model) -> None:
        self._module: Any = model.module
        self._deep_stack = DeepStack(model.module)

    def begin(self, schedule: Schedule) -> None:
        for arrival in schedule.arrivals:
            given = arrival.attached.embeddings
            if given is not None and not (self._fits(given) and given.isfinite().all()):
                self._ledger.fail(
                    self._ledger[arrival.id],
                    f"prompt_embeds must be finite, with {self._width} values for each token.",
                )

    def feed(self, view: Batch, inputs: dict[str, Tensor]) -> None:
        if not self._is_first:
            return
        prompts = [
            (row.request, row, first - row.start)
            for row, first in zip(view.rows, view.query_starts.tolist(), strict=False)
            if row.request and row.start < row.request.prompt_length
        ]
        found, ready, is_media = {}, [], np.zeros(view.size, bool)
        for request, row, shift in prompts:
            for modality, positions, piece in self._media_of(request, row):
                if modality == "prompt_embeds":
                    ready.append((positions + shift, piece))
                    continue
                is_own = np.zeros(view.size, bool)
                is_own[positions + shift] = True
                is_media |= is_own
                # A model needs to be told which is which if a video's sound lies among its frames.
                place = 0, view.size, torch.from_numpy(is_own)
                found[positions[0] + shift] = set_mm_embedding_modality(piece, modality, place)
        pieces = [found[first] for first in sorted(found)]
        media = {"multimodal_embeddings": pieces, "is_multimodal": torch.from_numpy(is_media)}
        inputs |= self._deep_stack.emptied(view.size)
        embedded = inputs["inputs_embeds"] = self._buffer[: view.size]
        given_media: dict[str, Any] = media if pieces else {}
        with torch.compiler.set_stance("force_eager"):  # vLLM marks a shard's lookup for Inductor.
            embedded.copy_(self._module.embed_input_ids(inputs["tokens"], **given_media))

        for places, piece in ready:
            embedded[self._device.upload(places)] = piece.to(embedded.dtype)
        for request, row, shift in prompts:
            if (given := request.attached.embeddings) is not None and self._fits(given):
                positions = np.arange(row.start, min(row.stop, len(given)))
                if (keeps := request.attached.keeps_token) is not None:
                    positions = positions[~np.array(keeps[row.start : row.stop], bool)]
                values = self._device.upload(given[positions].float().numpy())
                embedded[self._device.upload(positions + shift)] = values.to(embedded.dtype)

    def _fits(self, given: Tensor) -> bool:
        return given.shape[1:] == (self._width,)

    def _media_of(self, request: Request, row: Row) -> Iterator[tuple[str, np.ndarray, Tensor]]:
        """Each item's modality, the positions in `row` that it fills, and with what."""
        for item in request.attached.media:
            place = item.mm_position
            if place.offset >= row.stop or place.offset + place.length <= row.start:
                continue
            offsets = np.arange(place.length)
            filled = place.offset + (
                offsets if place.is_embed is None else offsets[place.is_embed.numpy()]
            )
            start, stop = np.searchsorted(filled, [row.start, row.stop])
            if start < stop and not self._encoder.has_failed(item):
                piece = self._encoder.outputs[item.identifier][start:stop]
                yield item.modality, filled[start:stop], piece
