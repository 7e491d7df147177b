"""Running a batch through a model, inside its stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from vllm_cairn._service import Service
from vllm_cairn.device import Device
from vllm_cairn.ledger import Ledger, Request
from vllm_cairn.model import Model
from vllm_cairn.step import Batch, Stage

__all__ = ["Pass"]


class Pass:
    """A model inside its `stages`, outermost first. It reads a batch's tokens from the ledger."""

    def __init__(
        self,
        device: Device,
        ledger: Ledger,
        model: Model,
        stages: Sequence[Stage],
        services: Sequence[Service] = (),
    ) -> None:
        self.model = model
        self.stages = stages
        self._services = services
        self._device = device
        self._ledger = ledger
        shape = 2, device.settings.max_tokens
        buffers = torch.zeros(shape, dtype=torch.int64, device=device.torch_device)
        self._inputs = cache(lambda size: buffers[:, :size].unbind())

    def run(self, batch: Batch, features: Tensor | None = None) -> Tensor:
        """Return the model's output as [tokens, width]. It is valid until the next run.

        `features` has a row for each token, for the model's `input_buffer`.
        """
        run: Callable[[Batch], Tensor] = partial(self._forward, features)
        for stage in reversed(self.stages):
            run = partial(stage.lay_out, proceed=run)
        return run(batch)

    def logits(self, hidden: Tensor, requests: Sequence[Request]) -> Tensor:
        """The model's `logits` for rows of its output, each of which has its request."""
        compute: Callable[[], Tensor] = partial(self.model.logits, hidden)
        for service in reversed(self._services):
            compute = partial(service.logits, requests, compute)
        return compute()

    def idle(self) -> None:
        """Run one row of padding, with all the exchanges of a real step."""
        self.run(Batch().padded([self.model.row_length or 1]))

    def warm_up(self) -> None:
        self.idle()
        for stage in self.stages:
            stage.warm_up(self.run)

    def rehearse_largest(self) -> Tensor:
        """Run the largest step, all of padding, so that its memory can be measured."""
        settings = self._device.settings
        full_rows, rest = divmod(settings.max_tokens, self.model.row_length or settings.max_length)
        counts = [self.model.row_length or settings.max_length] * full_rows
        if rest and not self.model.row_length:
            counts.append(rest)
        return self.run(Batch().padded(counts[: settings.max_requests]))

    def _forward(self, features: Tensor | None, view: Batch) -> Tensor:
        model, ledger = self.model, self._ledger
        tokens, positions = self._inputs(view.size)
        self._device.upload(view.positions, positions)
        rows = view.ledger_rows(ledger.spare_row)
        ledger.read_into(rows, view.positions + model.token_shift, tokens)
        if features is not None and model.input_buffer is not None:
            own = view.split.own(features) if view.split else features
            model.input_buffer[: len(own)] = own
        for index in model.indexes:
            index.update(view)
        inputs = {"tokens": tokens, "positions": positions}
        for service in self._services:
            service.feed(view, inputs)

        forward: Callable[[], Tensor] = partial(model.forward, **inputs)
        for stage in reversed(self.stages):
            forward = partial(stage.forward, view, forward)
        return forward()
