"""Handing the encoder's outputs to the decoder."""

from functools import cached_property
from typing import Any

from torch import nn

from vllm_cairn import StartupError
from vllm_cairn.collectives import TokenShards
from vllm_cairn.ledger import Request, Schedule
from vllm_cairn.loading import ModelEdit
from vllm_cairn.services import Service, Worker
from vllm_cairn.slots import filled
from vllm_cairn.step import Batch
from vllm_cairn_encoder_decoder._cache import CrossIndex, encoded_length
from vllm_cairn_multimodal.encoder import Encoder


class EncoderOutputs(Service):
    def __init__(self, worker: Worker) -> None:
        self._worker, self._ledger = worker, worker.ledger

    def begin(self, schedule: Schedule) -> None:
        for request in (self._ledger[arrival.id] for arrival in schedule.arrivals):
            if not encoded_length(request):
                reason = (
                    "The request has nothing for the model's encoder. Send a sound or an image."
                )
                self._ledger.fail(request, reason)

    def feed(self, view: Batch, inputs: dict[str, Any]) -> None:
        firsts = (row.request for row in view.rows if row.request and row.start == 0)
        if not (requests := list(filter(self._is_encoded, firsts))):
            return
        # No graph reads these: for such a model, vLLM allows graphs only of steps without prompts.
        items = (item for request in requests for item in request.attached.media)
        inputs["encoder_outputs"] = [self._encoder.outputs[item.identifier] for item in items]
        for index in self._worker.parts.target.model.indexes:
            if isinstance(index, CrossIndex):
                index.expect(requests)

    @cached_property
    def _encoder(self) -> Encoder:
        return next(each for each in self._worker.parts.services if isinstance(each, Encoder))

    def _is_encoded(self, request: Request) -> bool:
        """If not, it has failed, but is still in the step."""
        has_failed = any(map(self._encoder.has_failed, request.attached.media))
        return encoded_length(request) > 0 and not has_failed


class RequireWholeSteps(ModelEdit):
    def built(self, model: nn.Module) -> None:
        if filled(TokenShards)().size > 1:
            raise StartupError(
                "Sequence parallelism would take the encoder's output for tokens of the step.",
                "Start without enable_flashcomm1.",
            )
