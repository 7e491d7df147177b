"""compressed-tensors' `quantization_config`, which llmcompressor writes."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.quantization import LayerFormat, NumberFormat
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints._schemes import Choice, Reader

METHOD = "compressed-tensors"

_REMEDY = "Quantize only the weights and inputs of linear layers, with llmcompressor."
_NARROW = "I8", "F8_E4M3", "F8_E5M2"


class Groups(Reader):
    """A target is a layer's name, a pattern after "re:", or the name of a class."""

    def __init__(self, settings: Settings, config: Mapping[str, Any]) -> None:
        super().__init__(settings)
        groups, cache = config.get("config_groups") or {}, _numbers(config.get("kv_cache_scheme"))
        if not (groups or cache):
            cause = f"{self.file} has no config_groups in a quantization_config."
            raise StartupError(cause, _REMEDY)
        for key in "transform_config", "sparsity_config":
            if config.get(key) and config[key].get("format") != "dense":
                raise StartupError(f"{self.file} has a {key}, which is not supported.", _REMEDY)
        # The scales of an FP8 cache are for GPUs. Without them the cache is only more exact.
        if cache and cache.type != "float" and "kv_quantization" not in settings.plugins.features():
            cause = f"{self.file} has a kv_cache_scheme of {cache}, which no plugin in use takes."
            hint = settings.plugins.hint("features", "kv_quantization")
            raise StartupError(cause, hint or _REMEDY)
        self._ignored, self._by_target = config.get("ignore") or [], dict[str, Choice]()
        for group in groups.values():
            weights, inputs, outputs = (
                _numbers(group.get(part))
                for part in ("weights", "input_activations", "output_activations")
            )
            storage, names = group.get("format") or config.get("format"), group.get("targets") or []
            format = LayerFormat(weights, inputs, METHOD, str(storage)) if weights else None
            claim = (
                f"{', '.join(names[:3])}: weights that are {weights or 'floats'}, stored as "
                f"{storage}, inputs that are {inputs or 'floats'}, and outputs that are "
                f"{outputs or 'floats'}"
            )
            choice = self.choose(None if outputs else format, claim)
            self._by_target |= dict.fromkeys(names or [""], choice)

    def declared(self, layer: str) -> Choice | None:
        if _naming(layer, self._ignored):
            return None
        return self._by_target.get(_naming(layer, self._by_target) or "Linear")

    def by_layer(self, tensors: Mapping[str, StoredTensor]) -> dict[str, Choice]:
        """Its tensors show whether a layer is quantized, whatever `ignore` says."""
        found: dict[str, Choice] = {}
        if not (by_target := self._by_target):  # Only the cache is quantized.
            return found
        by_class = "Linear" if "Linear" in by_target else next(iter(by_target))
        for name, tensor in tensors.items():
            layer, _, last = name.rpartition(".")
            is_narrow = last == "weight" and tensor.dtype in _NARROW
            if is_narrow or last in ("weight_scale", "weight_packed"):
                found[layer] = by_target[_naming(layer, by_target) or by_class]
        return found


def _naming(layer: str, targets: Iterable[str]) -> str | None:
    """As in compressed-tensors, a name goes before a pattern."""
    patterns = (t for t in sorted(targets) if t.startswith("re:") and re.match(t[3:], layer))
    return layer if layer in targets else next(patterns, None)


def _numbers(given: Mapping[str, Any] | None) -> NumberFormat | None:
    if not given:
        return None
    group, block = max(given.get("group_size") or 0, 0), given.get("block_structure")
    if isinstance(block, str):  # Such as "128x128".
        block = [int(size) for size in block.split("x")]
    return NumberFormat(
        bits=given.get("num_bits", 8),
        type=given.get("type", "int"),
        granularity=given.get("strategy") or ("group" if group else "tensor"),
        group_size=group or None,
        symmetric=given.get("symmetric", True),
        dynamic=bool(given.get("dynamic")),
        block=(block[0], block[1]) if block else None,
    )
