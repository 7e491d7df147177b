"""The runner whose steps end in the model's pooler."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from vllm import PoolingParams, SamplingParams
from vllm.v1.pool.metadata import PoolingMetadata, PoolingStates

from vllm_cairn.ledger import Attachments, Request
from vllm_cairn.outputs import Outcome, StepOutput
from vllm_cairn.runner import Runner, RunnerParts
from vllm_cairn.step import Batch, Kind, Row

_TASKS = {"embed", "classify", "token_embed", "token_classify", "embed&token_classify"}


class PoolingRunner(Runner):
    def __init__(self, parts: RunnerParts) -> None:
        super().__init__(parts)
        self._pooler: Any = parts.target.model.module.pooler
        self._kept: WeakKeyDictionary[Request, tuple[PoolingParams, PoolingStates]]
        self._kept = WeakKeyDictionary()

    def tasks(self) -> list[str]:
        return sorted(_TASKS & self._pooler.get_supported_tasks())

    def sample(self, batch: Batch, hidden: Tensor, grammars: Mapping[str, np.ndarray]) -> Outcome:
        if not self.parts.target.model.has_head:
            return Outcome()
        rows = {row.request: row for row in batch.rows if row.request}
        results = zip(rows.items(), self._pool(batch, hidden.clone()), strict=True)
        done = {r.id: result.float() for (r, row), result in results if row.stop == r.prompt_length}
        # One copy from the device, whatever the number of requests and their shapes.
        flat = [torch.cat([result.flatten() for result in done.values()])] if done else []
        download = self.parts.device.download(*flat)

        def wait() -> StepOutput:
            pooled, start = {}, 0
            values = download()
            for name, result in done.items():
                pooled[name] = (
                    values[0][start : start + result.numel()].reshape(result.shape).copy()
                )
                start += result.numel()
            return StepOutput({request.id: [] for request in rows}, None, pooled=pooled)

        return Outcome(wait)

    def rehearse_sample(self, hidden: Tensor) -> None:
        settings, count = self.parts.device.settings, len(hidden)
        for task in self.tasks():
            params = PoolingParams(task=task)  # type: ignore[arg-type]
            params.verify(settings.vllm_config.model_config)
            nobody = Request("", 0, SamplingParams(), 0, count, count, count, 0, [])
            nobody.attached = Attachments(params)
            self._pool(Batch((Row(Kind.PREFILL, nobody, 0, count),)), hidden.clone())

    def _pool(self, batch: Batch, hidden: Tensor) -> Sequence[Any]:
        """A result for each row. That of an incomplete prompt means nothing."""
        device, requests = self.parts.device, [row.request for row in batch.rows if row.request]
        params, states = zip(*map(self._kept_for, requests), strict=True)
        lengths = np.array([request.prompt_length for request in requests])
        tokens = None
        if any(each.requires_token_ids for each in params):
            tokens = torch.zeros(len(requests), max(lengths), dtype=torch.int64)
            for row, request in zip(tokens, requests, strict=True):
                row[: len(request.arrival_tokens)] = torch.tensor(request.arrival_tokens)
        metadata = PoolingMetadata(
            torch.from_numpy(lengths), None, tokens, list(params), list(states)
        )
        metadata.build_pooling_cursor(
            np.diff(batch.query_starts),
            torch.tensor([row.stop for row in batch.rows]),
            hidden.device,
            device.upload(batch.query_starts),
        )
        return list(self._pooler(hidden, metadata))

    def _kept_for(self, request: Request) -> tuple[PoolingParams, PoolingStates]:
        if request not in self._kept:
            params = copy.copy(request.attached.pooling)
            assert params is not None
            self._pooler.get_pooling_updates(params.task).apply(params)
            self._kept[request] = params, PoolingStates()
        return self._kept[request]
