"""Taking a cache's scales out of a checkpoint's tensors, and giving each rank its heads of them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import checkpoint_folder, stored_tensors
from vllm_cairn.collectives import tensor_group
from vllm_cairn.device import Device
from vllm_cairn.loading import Tensors, WeightTransform
from vllm_cairn.settings import Settings
from vllm_cairn_int8_cache._choice import BY_TOKEN
from vllm_cairn_int8_cache._codings import HeadsCoding, Int8Coding
from vllm_cairn_int8_cache._declared import (
    Declared,
    Place,
    is_for_the_cache,
    of_one_stack,
    place_of,
)
from vllm_cairn_int8_cache._edit import paged_layers
from vllm_cairn_int8_cache.caches import Calibration

_REMEDY = f"Download or quantize the model again, or start with --kv-cache-dtype {BY_TOKEN}."


class TakeScales(WeightTransform):
    """No model class has a place for them, so they are taken out even if the cache is in floats."""

    order = -1000

    def __init__(self, declared: Declared, settings: Settings, device: Device) -> None:
        self._declared, self._settings, self._device = declared, settings, device
        self._taken: dict[str, Tensor] = {}

    def load(
        self,
        model: nn.Module,
        read_checkpoint: Callable[[], Tensors],
        proceed: Callable[[Callable[[], Tensors]], None],
    ) -> None:
        withheld: dict[str, Tensor] = {}

        def others() -> Tensors:
            for name, tensor in read_checkpoint():
                if is_for_the_cache(name):
                    withheld[name] = tensor
                else:
                    yield name, tensor

        proceed(others)
        # Core takes a layer of which any tensor is read for one that this model must load whole.
        places = {place_of(name) for name, _ in paged_layers(model)}
        for name in of_one_stack(withheld, is_draft=self._settings.is_draft):
            if place_of(name) in places:
                self._taken[name] = withheld[name].to("cpu", torch.float32, copy=True)
        self._require_equal_rotations()
        for name, layer in paged_layers(model):
            coding, shape = getattr(layer, "coding", None), layer.cache_shape
            if isinstance(coding, Int8Coding) and coding.is_calibrated:
                by_head = isinstance(coding, HeadsCoding)
                widths = (shape.key_width, shape.value_width)[: 1 + by_head]
                coding.calibrations = tuple(
                    self._calibration(name, ends, (shape.heads, width), by_head)
                    for ends, width in zip(self._declared.ends, widths, strict=False)
                )
        self._taken.clear()

    def _calibration(
        self, layer: str, ends: tuple[str, str], size: tuple[int, int], by_head: bool
    ) -> Calibration:
        scales, offsets = torch.ones(size, device="cpu"), torch.zeros(size, device="cpu")
        if self._settings.vllm_config.load_config.load_format != "dummy":
            scale, offset = (self._name_of(place_of(layer), end) for end in ends)
            if scale is None:
                raise StartupError(
                    f"{self._declared.file} declares an int8 cache for {layer}, but the weights "
                    f"lack that layer's {ends[0]}.",
                    _REMEDY,
                )
            scales = self._share(scale, size, by_head)
            if not (scales.isfinite() & (scales > 0)).all():
                raise self._refusal(scale, "has a scale that is not a positive number")
            if offset is not None:
                offsets = self._share(offset, size, by_head)
                if not (offsets == offsets.round()).all() or not offsets.isfinite().all():
                    raise self._refusal(offset, "has an offset that is not a whole number")
                if not by_head and offsets.any():
                    raise self._refusal(offset, "is not zero, and latents have no offset")
        return Calibration.of(scales, offsets, self._settings.dtype, self._device.torch_device)

    def _name_of(self, place: Place, end: str) -> str | None:
        named = (name for name in self._taken if name.endswith(f".{end}"))
        return next((name for name in named if place_of(name) == place), None)

    def _share(self, name: str, size: tuple[int, int], by_head: bool) -> Tensor:
        """This rank's [heads, width] of a value for the whole layer, each head, or each channel."""
        (heads, width), stored, ranks = size, self._taken[name].flatten(), tensor_group()
        if len(stored) == 1:
            return stored.expand(size)
        if not by_head:
            raise self._refusal(name, "has several values, and latents have one")
        total = self._settings.vllm_config.model_config.get_total_num_kv_heads()
        total = heads * ranks.size if heads > 1 else total  # A lone head may be on several ranks.
        if len(stored) not in (total, total * width):
            raise self._refusal(name, f"does not fit {total} KV heads of size {width}")
        first = ranks.rank * total // ranks.size
        return stored.view(total, -1)[first : first + heads].expand(size)

    def _require_equal_rotations(self) -> None:
        for name, turn in self._taken.items():
            if name.endswith(".q_rot"):
                other = self._taken.get(name.removesuffix("q_rot") + "k_rot")
                if other is None or not other.equal(turn):
                    raise StartupError(
                        f"{self._located(name)} rotates an indexer's queries unlike its keys.",
                        "Download or quantize the model again.",
                    )

    def _refusal(self, name: str, fault: str) -> StartupError:
        return StartupError(f"{self._located(name)} {fault}.", _REMEDY)

    def _located(self, name: str) -> str:
        folder = checkpoint_folder(self._settings.vllm_config)
        stored = stored_tensors(folder).get(name)
        return f"{name} {list(self._taken[name].shape)} in {stored.file if stored else folder}"
