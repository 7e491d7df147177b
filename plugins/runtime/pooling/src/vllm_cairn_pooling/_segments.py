"""Telling a cross-encoder which of a pair's two texts each token is from."""

import inspect
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from vllm_cairn.ledger import Request, Schedule
from vllm_cairn.model import Model
from vllm_cairn.services import Service, Worker
from vllm_cairn.step import Batch

_ARGUMENT = "token_type_ids"
_NO_SECOND = "The model has no embedding for these token types. Use its own tokenizer."


class Segments(Service):
    def __init__(self, worker: Worker) -> None:
        self._ledger, device = worker.ledger, worker.device
        self._upload = device.upload
        size, model = device.settings.max_tokens, device.settings.vllm_config.model_config
        self._types = torch.zeros(size, dtype=torch.int64, device=device.torch_device)
        self._has_second = getattr(model.hf_text_config, "type_vocab_size", 2) > 1
        self._spans: WeakKeyDictionary[Request, tuple[int, int]] = WeakKeyDictionary()

    def attach(self, model: Model) -> None:
        self._wanted = _ARGUMENT in inspect.signature(model.module.forward).parameters

    def begin(self, schedule: Schedule) -> None:
        for arrival in schedule.arrivals if self._wanted else ():
            request, params = self._ledger[arrival.id], arrival.attached.pooling
            match ((params and params.extra_kwargs) or {}).get("compressed_token_type_ids"):
                case None:
                    pass
                case [int(start), int(stop)] if self._has_second or start >= stop:
                    self._spans[request] = start, stop
                case _:
                    self._ledger.fail(request, _NO_SECOND)

    def feed(self, view: Batch, inputs: dict[str, Tensor]) -> None:
        if not self._wanted:
            return
        spans = np.zeros((len(view.rows), 2), np.int64)
        for span, row in zip(spans, view.rows, strict=True):
            if row.request:
                span[:] = self._spans.get(row.request, 0)
        starts, stops = spans[view.token_rows].T
        second = (starts <= view.positions) & (view.positions < stops)
        inputs[_ARGUMENT] = self._upload(second.astype(np.int64), self._types)[: view.size]
