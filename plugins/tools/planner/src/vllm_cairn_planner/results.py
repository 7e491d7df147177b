"""What a plan is asked, and what it answers. `cairn plan --json` prints a `Plan`."""

from collections.abc import Mapping, Sequence

import attrs

__all__ = ["Cache", "Launch", "Memory", "Plan", "Share", "Step", "Workload"]

GB = 10**9


@attrs.frozen
class Workload:
    """`requests` on each data-parallel engine, with `tokens` of context or of prompt each."""

    kind: str
    """Either "decode" or "prefill"."""
    requests: int
    tokens: int


@attrs.frozen
class Launch:
    """The `words` that would follow `vllm serve`, on a `card`, with these variables added."""

    words: Sequence[str]
    card: str
    weights: str | None = None
    """The format of a checkpoint that stands in for the model's own."""
    environment: Mapping[str, str] = attrs.Factory(dict)
    workloads: Sequence[Workload] | None = None
    """By default one request and a full batch decode, and one prompt is read."""
    profile: bool = False
    """Whether each step gets its `profile`."""


@attrs.frozen
class Memory:
    """Bytes on the fullest card of a pipeline stage."""

    weights: int
    activations: int
    graphs: int
    communication: int
    other: int
    cache: int
    card: int
    """All that it has."""


@attrs.frozen
class Cache:
    """What each data-parallel engine can hold."""

    blocks: int
    block_size: int
    tokens: int
    max_model_len: int
    requests: float
    """Of that length."""


@attrs.frozen
class Share:
    """What one source `line` launches of one `operator` in a step."""

    operator: str
    line: str
    launches: int
    memory_bytes: int


@attrs.frozen
class Step:
    """A workload, counted on one card of each pipeline stage, and summed over those."""

    kind: str
    requests: int
    tokens: int
    launches: int
    graph_replays: int
    exchanges: int
    host_waits: int
    memory_bytes: int
    exchanged_bytes: int
    arithmetic: int
    estimated_seconds: float
    """No card has confirmed this."""
    launches_per_layer: float
    least_bytes: int
    """The weights, caches and states that it must read, whatever the kernels."""
    state_bytes: int
    """What it must write back of recurrent states."""
    host_seconds: float | None
    """Measured of Cairn's own code, for a decode step on Ascend."""
    profile: Sequence[Share] = ()


@attrs.define
class Plan:
    """What is known of a start. The parts that follow a refusal are empty."""

    starts: bool = False
    refusals: list[str] = attrs.Factory(list)
    portable: list[str] = attrs.Factory(list)
    """The operations that lack a kernel, and take more than a single aten call."""
    why_portable: dict[str, str] = attrs.Factory(dict)
    no_effect: list[str] = attrs.Factory(list)
    warnings: list[str] = attrs.Factory(list)
    assumptions: list[str] = attrs.Factory(list)
    card: str = ""
    cards: int = 0
    engines: int = 0
    has_experts: bool = False
    memory: list[Memory] = attrs.Factory(list)
    """By pipeline stage."""
    shortfall_gb: float = 0.0
    """On the fullest card, for one request of full length."""
    layout_that_fits: str | None = None
    cache: Cache | None = None
    kernels: dict[str, list[str]] = attrs.Factory(dict)
    """The names of those that ran, or "portable", by operation."""
    steps: list[Step] = attrs.Factory(list)
