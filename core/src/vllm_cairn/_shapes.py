"""What a paged cache holds, and how a device stores it. `caches` exports both."""

from typing import ClassVar

import attrs
import torch


@attrs.frozen
class CacheShape:
    """What a layer keeps per token: for each of `heads`, a key and a value.

    With a `window`, the layer reads only that many of the latest tokens, and the scheduler may
    free the blocks before them. Unless it is `causal`, all the tokens of a row see what its last
    one does. Such a layer attends by `PageIndex.attend_short`, in steps of equally long rows.
    """

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    window: int | None = None
    causal: bool = True

    contiguous_entries: ClassVar[bool] = False
    """Whether a device must keep each token's key, and its value, in one piece."""

    @property
    def token_bytes(self) -> int:
        """Bytes per cache entry: key and value, over all KV heads."""
        return self.heads * (self.key_width + self.value_width) * self.dtype.itemsize


@attrs.frozen
class CacheLayout:
    """How a device wants a cache in memory.

    `block_size` is the tokens per kernel block, and divides the scheduler's block size. The two
    orders name a block's dimensions, outermost first: t(oken), h(ead) and w(idth). With
    `separate_kv`, all keys are contiguous and so are all values. Otherwise each block's values
    follow its keys.
    """

    block_size: int
    key_order: str = "thw"
    value_order: str = "thw"
    separate_kv: bool = False
