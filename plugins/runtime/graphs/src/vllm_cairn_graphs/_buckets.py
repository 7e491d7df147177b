"""Which graphs exist, and which of them serves a batch."""

from __future__ import annotations

from collections.abc import Iterable

import attrs
from vllm.config import CUDAGraphMode

from vllm_cairn import StartupError
from vllm_cairn.device import Device
from vllm_cairn.settings import Settings
from vllm_cairn.step import Batch, Extent

_SIZE_SETTINGS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "decode_cudagraph_capture_request_sizes",
    "max_prefill_cudagraph_capture_tokens",
    "max_decode_cudagraph_capture_requests",
)


def choose_defaults(settings: Settings, device_class: type[Device]) -> None:
    device_sizes = device_class.graph_sizes
    compilation = settings.vllm_config.compilation_config
    if settings.vllm_config.model_config.enforce_eager:
        return
    if compilation.cudagraph_mode is None:
        wanted = device_sizes and settings.vllm_config.optimization_level > 0
        compilation.cudagraph_mode = CUDAGraphMode[device_class.graph_mode if wanted else "NONE"]
    if compilation.cudagraph_mode is CUDAGraphMode.NONE:
        return
    if not device_sizes:
        raise StartupError(
            f"cudagraph_mode is {compilation.cudagraph_mode.name}, but the device cannot capture.",
            "Start with --enforce-eager.",
        )
    if all(getattr(compilation, name) is None for name in _SIZE_SETTINGS):

        def up_to(limit: int) -> list[int]:
            return sorted({min(size, limit) for size in device_sizes})

        compilation.prefill_cudagraph_capture_token_sizes = up_to(settings.max_tokens)
        compilation.decode_cudagraph_capture_request_sizes = up_to(settings.max_requests)


@attrs.frozen
class Bucket:
    """One graph of `size` tokens. With a `longest_row`, it is for steps without prompts."""

    size: int
    longest_row: int | None
    piecewise: bool

    def fill(self, batch: Batch) -> Batch:
        missing = self.size - batch.size
        if not missing:
            return batch
        length = self.longest_row or missing
        return batch.padded(min(length, missing - done) for done in range(0, missing, length))

    def takes(self, extent: Extent) -> bool:
        if self.longest_row and (extent.prompts or extent.longest_row > self.longest_row):
            return False
        return extent.tokens <= self.size


@attrs.frozen
class Buckets:
    """Both lists are sorted by size."""

    decode: tuple[Bucket, ...]
    mixed: tuple[Bucket, ...]

    @classmethod
    def configured(cls, settings: Settings, row_length: int | None) -> Buckets:
        """`row_length` is the model's."""
        compilation = settings.vllm_config.compilation_config
        mode = compilation.cudagraph_mode
        decode = compilation.decode_cudagraph_capture_request_sizes or []
        mixed = compilation.prefill_cudagraph_capture_token_sizes or []

        def make(counts: Iterable[int], kind: CUDAGraphMode, row: int | None) -> tuple[Bucket, ...]:
            """They count rows of that length, or else tokens."""
            if kind is CUDAGraphMode.NONE:
                return ()
            tokens = settings.max_tokens
            limit = min(settings.max_requests, tokens // row) if row else tokens
            sizes = sorted({min(count, limit) * (row or 1) for count in counts} - {0})
            return tuple(Bucket(size, row, kind is CUDAGraphMode.PIECEWISE) for size in sizes)

        if row_length:
            return cls(make(decode, mode.decode_mode(), row_length), ())
        if mode.separate_routine():
            longest = 1 + settings.max_drafts
            return cls(
                make(decode, mode.decode_mode(), longest), make(mixed, mode.mixed_mode(), None)
            )
        return cls((), make([*decode, *mixed], mode, None))

    def all(self) -> list[Bucket]:
        """Largest first, so that each graph fits into the scratch memory of those before it."""
        return sorted((*self.decode, *self.mixed), key=lambda bucket: -bucket.size)

    def choose(self, batch: Batch) -> Bucket | None:
        """The smallest graph that can take `batch`. It also is the choice for the batch filled."""
        extent = batch.extent
        if extent.split:
            return None
        return next((each for each in (*self.decode, *self.mixed) if each.takes(extent)), None)
