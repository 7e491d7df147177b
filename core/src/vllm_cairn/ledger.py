"""The ledger: every request that a worker knows, each in a row of its own."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Container, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
import torch

if TYPE_CHECKING:
    from vllm import PoolingParams, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem

    from vllm_cairn.device import Device

__all__ = [
    "Attachments",
    "BlockIds",
    "Ledger",
    "MediaOrders",
    "NewRequest",
    "Request",
    "RequestUpdate",
    "Schedule",
    "StepResult",
    "TransferOrders",
]

BlockIds = Sequence[Sequence[int]]
"""Scheduler blocks, for each cache group."""


@attrs.frozen
class Attachments:
    """What a request brings besides tokens and sampling parameters."""

    pooling: PoolingParams | None = None
    adapter: LoRARequest | None = None
    media: list[MultiModalFeatureSpec] = attrs.Factory(list)
    embeddings: torch.Tensor | None = None
    """On the host, in place of the prompt's tokens, except where `keeps_token` is true."""
    keeps_token: Sequence[bool] | None = None
    cache_salt: str | None = None
    """Requests that differ in it may share nothing."""


@attrs.frozen
class MediaOrders:
    """The scheduler's decisions about encoded media. An item is an index into a request's."""

    encode: Mapping[str, Sequence[int]] = attrs.Factory(dict)
    forget: Sequence[str] = ()
    """By their identifiers."""
    payloads: Mapping[str, Mapping[int, MultiModalKwargsItem | None]] = attrs.Factory(dict)
    """New `data` for items."""


@attrs.frozen
class TransferOrders:
    """The scheduler's decisions about caches that a KV connector loads or saves."""

    metadata: Any
    """From the scheduler's side of the KV connector to the worker's."""
    finished: set[str]
    loads_first: bool
    """Whether this very step reads something that is yet to be loaded."""
    loading: Set[str] = frozenset()
    """The requests that wait for a load in the background."""


@attrs.frozen
class NewRequest:
    """A request that is new to the worker, or that is back after preemption."""

    id: str
    params: SamplingParams
    tokens: Sequence[int]
    prompt_length: int
    computed: int
    blocks: BlockIds
    attached: Attachments = attrs.Factory(Attachments)


@attrs.frozen
class RequestUpdate:
    """Where a known request goes on from if no draft in flight fails, and its new blocks."""

    id: str
    computed: int
    new_blocks: BlockIds | None


@attrs.frozen
class Schedule:
    """The scheduler's decisions for one step. `counts` has the tokens to compute, by request."""

    counts: Mapping[str, int]
    arrivals: Sequence[NewRequest] = ()
    progress: Sequence[RequestUpdate] = ()
    departures: Sequence[str] = ()

    drafts: Mapping[str, int] = attrs.Factory(dict)
    """How much of each count is room for drafts. A request may have fewer."""

    next_drafts: int = 0
    """The most that each request should get for its next step."""

    media: MediaOrders = MediaOrders()
    transfers: TransferOrders | None = None


@attrs.define(eq=False)
class Request:
    """A request that the worker is running. Only the ledger changes it.

    After preemption it comes back as a new object, so state that is kept in a `WeakKeyDictionary`
    by request needs no cleaning up.
    """

    id: str
    row: int
    """Its row of `Ledger.tokens`, which it keeps until it finishes or is preempted."""
    params: SamplingParams
    seed: int
    prompt_length: int
    arrival_length: int
    """Tokens that it arrived with: the prompt, and any output from before a preemption."""
    length: int
    """Tokens in its row of `Ledger.tokens`."""
    computed: int
    """Tokens in the cache when the current step starts."""
    blocks: list[np.ndarray]
    """For each cache group, its scheduler blocks in the order of its tokens."""
    drafted: int = 0
    """How many draft tokens follow its `length` tokens in the ledger."""
    arrival_tokens: Sequence[int] = ()
    """Its first `arrival_length` tokens, on the host."""
    attached: Attachments = attrs.Factory(Attachments)
    has_failed: bool = False


@attrs.frozen
class StepResult:
    """The tokens that one step adds to its requests."""

    requests: Sequence[Request]
    tokens: torch.Tensor | None
    """A token for each request, or with `counts` a row. None if `Ledger.write` has stored them."""
    waits: Sequence[Callable[[], object]] = ()
    """Called just before `tokens` is read. It must hold its values once they return."""
    counts: Callable[[], Sequence[Sequence[int]]] | None = None
    """Returns for each request how many tokens its row begins with, and how many drafts follow."""


class Ledger:
    """A worker's requests and their tokens. Lengths change only in `admit` and through `commit`."""

    tokens: torch.Tensor
    """int32 [rows + 1, length]: each request's prompt and output. What follows may be written."""

    spare_row: int
    """A row that no request owns, for padding to read."""

    def __init__(self, device: Device) -> None:
        settings = device.settings
        self._device = device
        self.spare_row = settings.max_requests
        shape = (self.spare_row + 1, settings.max_length + 1 + 2 * settings.max_drafts)
        self.tokens = device.allocate(4 * shape[0] * shape[1]).view(torch.int32).view(shape)
        self._flat = self.tokens.view(-1)  # One index is cheaper than two, on every device.
        self._width = shape[1]
        self._free_rows = list(reversed(range(settings.max_requests)))
        self._requests: dict[str, Request] = {}
        self._uncommitted: deque[StepResult] = deque()
        self._failures: dict[str, str] = {}
        self._in_flight: int = settings.vllm_config.max_concurrent_batches
        config = settings.vllm_config
        self._vocabulary: int = config.model_config.get_vocab_size()
        # For requests without a seed: alike on an engine's ranks, and not on another engine's.
        engine = config.parallel_config.data_parallel_index
        self._seeds = random.Random(f"{config.model_config.seed} {engine}")

    def __getitem__(self, request_id: str) -> Request:
        return self._requests[request_id]

    def get(self, request_id: str) -> Request | None:
        return self._requests.get(request_id)

    def __contains__(self, request: Request) -> bool:
        """False once the request has finished or been preempted."""
        return self._requests.get(request.id) is request

    def __len__(self) -> int:
        return len(self._requests)

    def admit(self, schedule: Schedule) -> None:
        """Bring the ledger up to the start of the step that `schedule` describes."""
        for request_id in (*schedule.departures, *(each.id for each in schedule.arrivals)):
            # A request that was aborted while it waited never had a row.
            if request := self._requests.pop(request_id, None):
                self._free_rows.append(request.row)
        self.settle(schedule.counts)
        for arrival in schedule.arrivals:
            self._requests[arrival.id] = self._seat(arrival)
        for progress in schedule.progress:
            request = self._requests[progress.id]
            request.computed = min(progress.computed, request.length - 1)
            for group, gained in enumerate(progress.new_blocks or ()):
                request.blocks[group] = np.append(request.blocks[group], np.array(gained, np.int32))

    def commit(self, result: StepResult) -> None:
        """Queue `result`. A request gets its tokens before it runs again, unless it has left."""
        self._uncommitted.append(result)

    def fail(self, request: Request, reason: str) -> None:
        """End a request of the current step with an error, and keep its blocks from any other.

        Call it on every rank. The request may still run for a step or two, whose results are lost.
        """
        self._failures.setdefault(request.id, reason)
        request.has_failed = True

    def take_failures(self) -> dict[str, str]:
        """For the worker: the reasons since it last asked, by request."""
        failures, self._failures = self._failures, {}
        return failures

    def read(self, rows: np.ndarray, positions: np.ndarray) -> torch.Tensor:
        """The int32 token at each pair of a row and a position, on the device."""
        return self._flat.index_select(0, self._device.upload(rows * self._width + positions))

    def read_into(self, rows: np.ndarray, positions: np.ndarray, into: torch.Tensor) -> None:
        """Fill `into` with what `read` would return."""
        self._device.gather(self._flat, rows * self._width + positions, into)

    def write(self, rows: np.ndarray, positions: np.ndarray, tokens: torch.Tensor) -> None:
        """Store `tokens` at these pairs of a row and a position, beyond the requests' lengths."""
        self._device.scatter(self._flat, rows * self._width + positions, tokens)

    def settle(self, running: Container[str]) -> None:
        """Apply committed results, oldest first, until none is pending for the `running` ids."""
        queue = self._uncommitted
        while len(queue) > self._in_flight or any(
            request.id in running and request in self
            for result in queue
            for request in result.requests
        ):
            self._append(queue.popleft())

    def _append(self, result: StepResult) -> None:
        for wait in result.waits:
            wait()
        requests, tokens = result.requests, result.tokens
        counts = result.counts() if result.counts else [(1, 0)] * len(requests)
        starts = [self.spare_row * self._width] * len(requests)
        for number, (request, (gained, drafted)) in enumerate(zip(requests, counts, strict=True)):
            if request in self:
                starts[number] = request.row * self._width + request.length
                request.length += gained
                request.drafted = drafted
        if tokens is None:
            return
        places = np.array(starts)
        if result.counts:
            places, tokens = np.add.outer(places, range(tokens.shape[1])).ravel(), tokens.flatten()
        self._device.scatter(self._flat, places, tokens)

    def _seat(self, arrival: NewRequest) -> Request:
        row, length, seed = self._free_rows.pop(), len(arrival.tokens), arrival.params.seed
        tokens = np.array(arrival.tokens, np.int64)
        # A kernel would embed another token. The server may not know this model's vocabulary.
        if self._vocabulary and (unknown := (tokens < 0) | (tokens >= self._vocabulary)).any():
            self._failures[arrival.id] = (
                f"The prompt has the token {tokens[unknown][0]}, which the model has no embedding "
                f"for. Use tokens below {self._vocabulary}."
            )
            tokens[unknown] = 0
        self._device.upload(tokens.astype(np.int32), self.tokens[row])
        return Request(
            id=arrival.id,
            row=row,
            params=arrival.params,
            seed=self._seeds.getrandbits(64) if seed is None else seed,
            prompt_length=arrival.prompt_length,
            arrival_length=length,
            length=length,
            computed=arrival.computed,
            blocks=[np.array(blocks, np.int32) for blocks in arrival.blocks],
            arrival_tokens=tuple(arrival.tokens),
            attached=arrival.attached,
        )
