"""M-RoPE's positions, which count an image's tokens by frame, row and column."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from vllm_cairn.ledger import Request, Schedule
from vllm_cairn.model import Model
from vllm_cairn.services import Service, Worker
from vllm_cairn.step import Batch


class Positions(Service):
    order = -100  # Before the encoder lets go of the items that a prefix hit covers.

    def __init__(self, worker: Worker) -> None:
        self._ledger, device = worker.ledger, worker.device
        self._upload, self._length = device.upload, device.settings.max_length
        shape = device.settings.vllm_config.model_config.mrope_num_dims, device.settings.max_tokens
        self._buffer = torch.zeros(shape, dtype=torch.int64, device=device.torch_device)
        # Those of the tokens that a request arrived with, and how far later ones are from plain.
        self._known: WeakKeyDictionary[Request, tuple[np.ndarray, int]] = WeakKeyDictionary()

    def attach(self, model: Model) -> None:
        self._module: Any = model.module
        rotaries = (each for each in model.module.modules() if isinstance(each, MRotaryEmbedding))
        self._most = min((len(each.cos_sin_cache) for each in rotaries), default=math.inf)

    def begin(self, schedule: Schedule) -> None:
        for arrival in schedule.arrivals:
            media = [item for item in arrival.attached.media if item.modality != "prompt_embeds"]
            if not media:
                continue
            request = self._ledger[arrival.id]
            try:
                known, shift = self._module.get_mrope_input_positions(list(arrival.tokens), media)
                # A slow video's frames are many positions apart.
                if not 0 <= known.min() <= max(known.max(), self._length + shift - 1) < self._most:
                    raise ValueError(f"they reach beyond the model's {self._most:,}.")
                self._known[request] = known.numpy(), int(shift)
            except (AssertionError, LookupError, RuntimeError, ValueError) as error:
                self._ledger.fail(request, f"The prompt's media have no positions: {error}")

    def feed(self, view: Batch, inputs: dict[str, Tensor]) -> None:
        positions = np.tile(view.positions, (len(self._buffer), 1))
        for row, first in zip(view.rows, view.query_starts.tolist(), strict=False):
            if row.request and row.request in self._known:
                known, shift = self._known[row.request]
                own, early = positions[:, first : first + row.count], known[:, row.start : row.stop]
                own += shift
                own[:, : early.shape[1]] = early
        inputs["positions"] = self._upload(positions, self._buffer)[:, : view.size]
