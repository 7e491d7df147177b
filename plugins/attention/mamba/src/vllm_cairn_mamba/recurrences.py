"""The stateful middle of a recurrent layer: a short convolution, and then the recurrence."""

from __future__ import annotations

import attrs
import torch
from torch import Tensor, nn

from vllm_cairn.states import RecurrentLayer, StatePart
from vllm_cairn_mamba import ops
from vllm_cairn_mamba.states import StateIndex, States

__all__ = ["Convolution", "DeltaRule", "RecurrenceShape", "SelectiveScan"]


@attrs.frozen
class RecurrenceShape:
    """Each run of `heads // key_heads` heads shares a query and a key."""

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    convolution_width: int
    window_dtype: torch.dtype
    state_dtype: torch.dtype


class _Windowed(nn.Module, RecurrentLayer):
    """The last part of its state is the convolution's window."""

    def _take_filters(self, filters: Tensor, bias: Tensor | None) -> None:
        self._taps = filters.flatten(1).float().T.contiguous()
        self._bias = None if bias is None else bias.float()

    def _convolve(self, x: Tensor, silu: bool = True) -> Tensor:
        states = self.states
        return ops.causal_conv1d(x, self._taps, self._bias, states.parts[-1], states.index, silu)


class Convolution(_Windowed):
    """A short causal convolution of each channel, without an activation or a recurrence.

    `is_split` says that tensor-parallel ranks have equal runs of the channels.
    """

    def __init__(
        self, channels: int, width: int, dtype: torch.dtype, is_split: bool = False
    ) -> None:
        super().__init__()
        self.state_parts = (StatePart((width - 1, channels), dtype, 1 if is_split else None),)

    def take_weights(self, filters: Tensor, bias: Tensor | None) -> None:
        """Call it once they are loaded. `filters` is [channels, 1, width]."""
        self._take_filters(filters, bias)

    def forward(self, x: Tensor) -> Tensor:
        index: StateIndex = self.states.index
        return index.own(self._convolve(index.joined(x)[0], silu=False))


class _Recurrence(_Windowed):
    _values_come_first = False

    def __init__(self, shape: RecurrenceShape) -> None:
        super().__init__()
        self._shape = shape
        keys, values = shape.key_heads * shape.key_width, shape.heads * shape.value_width
        inputs = (keys, keys, values)[:: -1 if self._values_come_first else 1]
        self.state_parts = (
            StatePart((shape.heads, shape.value_width, shape.key_width), shape.state_dtype, 0),
            StatePart((shape.convolution_width - 1, sum(inputs)), shape.window_dtype, 1, inputs),
        )

    def _vectors(self, x: Tensor) -> list[Tensor]:
        """The convolved queries, keys and values, each as [tokens, heads, width]."""
        shape, order = self._shape, -1 if self._values_come_first else 1
        parts = self._convolve(x).split(list(self.state_parts[-1].sections), dim=1)[::order]
        heads = shape.key_heads, shape.key_heads, shape.heads
        return [part.unflatten(1, (count, -1)) for part, count in zip(parts, heads, strict=True)]


class DeltaRule(_Recurrence):
    """Gated DeltaNet, or KDA if there is a decay for each key channel."""

    def take_weights(
        self, filters: Tensor, forgetting: ops.Forgetting, write_scale: float = 1.0
    ) -> None:
        """Call it once they are loaded. `filters` is the convolution's [channels, 1, width]."""
        self._take_filters(filters, None)
        self._forgetting, self._write_scale = forgetting, write_scale
        self._query_scale, self._key_scale = ops.unit_scales(self._shape.key_width, filters.device)

    def forward(self, x: Tensor, forget: Tensor, write: Tensor) -> Tensor:
        """`x` has the queries, keys and values side by side. Returns [tokens, heads, width]."""
        states: States = self.states
        x, forget, write = states.index.joined(x, forget, write)
        query, key, value = self._vectors(x)
        rule = self._forgetting, self._write_scale, (self._query_scale, self._key_scale)
        out = ops.delta_rule(query, key, value, forget, write, *rule, states.parts[0], states.index)
        return states.index.own(out)


class SelectiveScan(_Recurrence):
    """Mamba2. Its C, B and x are the queries, keys and values here, and its D the skip."""

    _values_come_first = True

    def take_weights(
        self, filters: Tensor, bias: Tensor | None, forgetting: ops.Forgetting, skip: Tensor
    ) -> None:
        """Call it once they are loaded. `filters` is the convolution's [channels, 1, width]."""
        self._take_filters(filters, bias)
        self._forgetting, self._skip = forgetting, skip.float()

    def forward(self, x: Tensor, step: Tensor) -> Tensor:
        """`x` has the values, keys and queries side by side. Returns [tokens, heads, width]."""
        states: States = self.states
        x, step = states.index.joined(x, step)
        query, key, value = self._vectors(x)
        rule = self._forgetting, self._skip
        out = ops.selective_scan(query, key, value, step, *rule, states.parts[0], states.index)
        return states.index.own(out)
