"""What the two sides tell each other, and what a scheduler tells its workers."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

Port = Annotated[int, Meta(ge=1, le=65535)]
# A name would have to be looked up, which holds up every other conversation.
Host = Annotated[str, Meta(pattern=r"^([0-9.]{7,15}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)$")]
Address = tuple[str, int]
Tables = list[list[int]]

RENEWAL_SECONDS = 3.0
"""A decoder renews a lease this often, or thrice in one that is short."""


class Handle(Struct, frozen=True):
    """The `kv_transfer_params` that a prefiller answers with."""

    remote_host: Host
    remote_port: Port
    remote_engine_id: str
    """New with each start."""
    remote_request_id: str
    """The lease's ticket, which nobody can guess."""
    remote_num_tokens: Annotated[int, Meta(ge=0)]
    remote_prompt: str
    """A digest."""
    remote_setup: dict[str, str]
    remote_lease_seconds: Annotated[float, Meta(ge=1)]

    @property
    def address(self) -> Address:
        return self.remote_host, self.remote_port


class Callback(Struct, frozen=True):
    """The `kv_transfer_params` of a decoder that had the request first."""

    decoder_host: Host
    decoder_port: Port
    decoder_ticket: str


class Form(Struct, frozen=True):
    """A `Plane`, without its place in memory."""

    dtype: str
    shape: tuple[int, int, int]
    """A kernel block's entries, heads and width."""
    strides: tuple[int, int, int]
    bytes: int
    """Of a kernel block."""
    stride: int
    """The bytes from one kernel block to the next."""
    parts: int
    """The kernel blocks in one of the scheduler's."""
    group: int
    tokens: int
    is_state: bool
    forgets: bool
    sections: tuple[int, ...]
    shards: int
    """The ranks among which its tokens are dealt out."""


class Rank(Struct):
    number: int
    address: bytes
    regions: list[int]
    """Where each piece of its registered memory starts, in order. No read may span two."""
    tensor_rank: int
    tensor_size: int
    sharers: list[int]
    """The ranks that deal a request's tokens out with it, in order."""
    run: int
    """How many tokens each is dealt at a time."""
    planes: dict[str, list[tuple[int, Form]]]
    """Each layer's, with their addresses."""


class Message(Struct, tag=True):
    ticket: str


class Describe(Message):
    """Is answered with the `Rank`s, or None for a lease that has ended."""


class Ask(Message):
    """Is answered with a `Status` that is not the one `seen`, or after a second, or with None."""

    seen: int = -1


class Renew(Message):
    pass


class Release(Message):
    is_shared: bool = False
    """Whether the call has other choices, which other engines may still want it for."""


class Written(Message):
    """From a prefiller's rank: these of its layers now hold so many tokens."""

    attempt: int
    rank: int
    layers: list[str]
    tokens: int


class Offer(Message):
    """To a decoder, under the ticket of its `Callback`."""

    handle: Handle


Messages = Describe | Ask | Renew | Release | Written | Offer


class Status(Struct):
    version: int = 0
    attempt: int = 0
    """It counts preemptions, each of which voids what has been read."""
    tables: Tables = []
    written: dict[str, int] = {}
    """The tokens that each layer holds on all ranks, until it `is_complete`."""
    is_complete: bool = False
    reloads: int = 0


@dataclass
class Load:
    handle: Handle
    tables: Tables
    start: int
    """The tokens that the decoder has already."""


@dataclass
class Orders(KVConnectorMetadata):
    loads: dict[str, Load] = field(default_factory=dict)
    abandoned: set[str] = field(default_factory=set)
    """Loads whose requests have left."""
    returned: set[str] = field(default_factory=set)
    """Requests whose leases have ended."""
    watched: dict[str, tuple[str, int]] = field(default_factory=dict)
    """This step's requests that are read while they are computed: their ticket and attempt."""
    desk: Address = "", 0


@dataclass
class Reloads(KVConnectorWorkerMetadata):
    count: int

    def aggregate(self, other: KVConnectorWorkerMetadata) -> KVConnectorWorkerMetadata:
        return self


@dataclass
class Ranks(KVConnectorHandshakeMetadata):
    encoded: bytes
