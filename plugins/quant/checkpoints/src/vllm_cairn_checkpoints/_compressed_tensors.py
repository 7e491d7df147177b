"""compressed-tensors' `quantization_config`, which llmcompressor writes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.quantization import LayerFormat, NumberFormat
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints._schemes import Choice, choose

METHOD = "compressed-tensors"

_REMEDY = "Quantize only the weights and inputs of linear layers, with llmcompressor."


def targets(settings: Settings, config: Mapping[str, Any], model: str) -> dict[str, Choice]:
    """By target, which is a layer's name, a pattern after "re:", or the name of a class."""
    file, found = f"{model}/config.json", dict[str, Choice]()
    if not config.get("config_groups"):
        raise StartupError(f"{file} has no config_groups in a quantization_config.", _REMEDY)
    for key in "kv_cache_scheme", "transform_config", "sparsity_config":
        if config.get(key) and config[key].get("format") != "dense":
            raise StartupError(f"{file} has a {key}, which is not supported.", _REMEDY)
    for group in config["config_groups"].values():
        weights, inputs, outputs = (
            _numbers(group.get(part))
            for part in ("weights", "input_activations", "output_activations")
        )
        storage, names = group.get("format") or config.get("format"), group.get("targets") or []
        format = LayerFormat(weights, inputs, METHOD, str(storage)) if weights else None
        claim = (
            f"{file} says that the weights of {', '.join(names[:3])} are {weights or 'floats'}, "
            f"their inputs {inputs or 'floats'}, and their outputs {outputs or 'floats'}"
        )
        found |= dict.fromkeys(names or [""], choose(settings, None if outputs else format, claim))
    return found


def choices(
    by_target: Mapping[str, Choice], tensors: Mapping[str, StoredTensor]
) -> dict[str, Choice]:
    """By layer. Its tensors show whether it is quantized, whatever `ignore` says."""
    found = {}
    for name, tensor in tensors.items():
        layer, _, last = name.rpartition(".")
        if last == "weight_scale" or (last == "weight" and tensor.dtype == "I8"):
            found[layer] = by_target[_target_of(layer, list(by_target))]
    return found


def _target_of(layer: str, candidates: Sequence[str]) -> str:
    """As in compressed-tensors, a name goes before a pattern, and that before a class."""
    patterns = (t for t in sorted(candidates) if t.startswith("re:") and re.match(t[3:], layer))
    by_class = "Linear" if "Linear" in candidates else candidates[0]
    return layer if layer in candidates else next(patterns, by_class)


def _numbers(given: Mapping[str, Any] | None) -> NumberFormat | None:
    if not given:
        return None
    return NumberFormat(
        bits=given.get("num_bits", 8),
        type=given.get("type", "int"),
        granularity=given.get("strategy") or ("group" if given.get("group_size") else "tensor"),
        group_size=given.get("group_size"),
        symmetric=given.get("symmetric", True),
        dynamic=bool(given.get("dynamic")),
    )
