"""Telling a cross-encoder which of a pair's two texts each token is from."""

import inspect

import numpy as np
import torch
from torch import Tensor

from vllm_cairn.device import Device
from vllm_cairn.model import Model
from vllm_cairn.services import Service
from vllm_cairn.step import Batch

_ARGUMENT = "token_type_ids"


class Segments(Service):
    def __init__(self, device: Device) -> None:
        self._upload = device.upload
        size = device.settings.max_tokens
        self._types = torch.zeros(size, dtype=torch.int64, device=device.torch_device)

    def attach(self, model: Model) -> None:
        self._wanted = _ARGUMENT in inspect.signature(model.module.forward).parameters

    def feed(self, view: Batch, inputs: dict[str, Tensor]) -> None:
        if not self._wanted:
            return
        spans = np.zeros((len(view.rows), 2), np.int64)
        for span, row in zip(spans, view.rows, strict=True):
            if row.request and (params := row.request.attached.pooling):
                span[:] = (params.extra_kwargs or {}).get("compressed_token_type_ids") or 0
        starts, stops = spans[view.token_rows].T
        second = (starts <= view.positions) & (view.positions < stops)
        inputs[_ARGUMENT] = self._upload(second.astype(np.int64), self._types)[: view.size]
