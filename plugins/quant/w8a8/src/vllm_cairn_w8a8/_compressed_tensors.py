"""What is supported of compressed-tensors, the format that llmcompressor writes."""

from collections.abc import Mapping
from typing import Any

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn_w8a8._stored import check_layer

_WEIGHTS = {"int8 symmetric by channel", "int8 symmetric by tensor"}
_STATIC = {"int8 symmetric by tensor", "int8 asymmetric by tensor"}
_INPUTS = {"int8 symmetric by token", *_STATIC}
_REMEDY = "Quantize the model with llmcompressor's scheme W8A8."


def check_config(config: Mapping[str, Any], model: str) -> None:
    file = f"{model}/config.json"
    if not config.get("config_groups"):
        raise StartupError(f"{file} has no config_groups in a quantization_config.", _REMEDY)
    for key in "kv_cache_scheme", "transform_config", "sparsity_config":
        if config.get(key) and config[key].get("format") != "dense":
            raise StartupError(f"{file} has a {key}, which is not supported.", _REMEDY)
    for group in config["config_groups"].values():
        for part, supported in (
            ("weights", _WEIGHTS),
            ("input_activations", _INPUTS),
            ("output_activations", {"unquantized"}),
        ):
            if (scheme := _in_words(group.get(part))) not in supported:
                layers = ", ".join(group.get("targets", [])[:3])
                raise StartupError(
                    f"{file} says that the {part} of {layers} are {scheme}: not supported.", _REMEDY
                )


def check(config: Mapping[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
    inputs = {_in_words(group["input_activations"]) for group in config["config_groups"].values()}
    needed = ["weight_scale"]
    if inputs <= _STATIC:
        needed.append("input_scale")
    if inputs == {"int8 asymmetric by tensor"}:
        needed.append("input_zero_point")
    for name, tensor in tensors.items():
        layer, _, last = name.rpartition(".")
        if last == "weight" and (tensor.dtype == "I8" or f"{layer}.weight_scale" in tensors):
            check_layer(tensors, layer, needed)


def _in_words(scheme: Mapping[str, Any] | None) -> str:
    if not scheme:
        return "unquantized"
    symmetry = "symmetric" if scheme.get("symmetric", True) else "asymmetric"
    strategy = scheme.get("strategy") or "tensor"
    changing = ", dynamically" if scheme.get("dynamic") and strategy != "token" else ""
    number = f"{scheme.get('type', 'int')}{scheme.get('num_bits', 8)}"
    return f"{number} {symmetry} by {strategy}{changing}"
