"""Holding ModelSlim's description file against the weights beside it."""

import json
from collections.abc import Mapping
from pathlib import Path

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn_w8a8._stored import INCOMPLETE, check_layer

DESCRIPTION = "quant_model_description.json"

_FLOAT = "FLOAT"
_NEEDED = {
    "W8A8": ("deq_scale", "quant_bias", "input_scale", "input_offset"),
    "W8A8_DYNAMIC": ("weight_scale",),
}
_OTHER_QUANTIZATION = "kv_cache_type", "kv_quant_type", "fa_quant_type"
_REQUANTIZE = f"Quantize the model as {' or '.join(_NEEDED)}."


def check(file: Path, tensors: Mapping[str, StoredTensor]) -> None:
    schemes = _schemes(file)
    for name, scheme in schemes.items():
        if scheme != _FLOAT and scheme not in _NEEDED:
            raise StartupError(f"{file} says that {name} is {scheme}: not supported.", _REQUANTIZE)
    for name, scheme in schemes.items():
        layer, _, last = name.rpartition(".")
        if scheme != _FLOAT and last == "weight":
            if name not in tensors:
                raise StartupError(f"{file} lists {name}, which no weights file has.", INCOMPLETE)
            check_layer(tensors, layer, _NEEDED[scheme])
    for name, tensor in tensors.items():
        scheme = schemes.get(name, "not listed")
        narrow = tensor.dtype.startswith(("I8", "F8")) and name.endswith(".weight")
        if narrow and scheme not in _NEEDED:
            raise StartupError(
                f"{name} is {tensor.dtype} in {tensor.file}, but {scheme} in {file}.", INCOMPLETE
            )


def _schemes(file: Path) -> dict[str, str]:
    """By tensor. The other keys have no dot."""
    try:
        entries = json.loads(file.read_bytes())  # Given bytes, it skips a byte-order mark.
    except (OSError, ValueError) as error:
        raise StartupError(f"{file} cannot be read as JSON: {error}.", INCOMPLETE) from None
    if not isinstance(entries, dict):
        raise StartupError(f"{file} is not a JSON object of tensors and schemes.", INCOMPLETE)
    for key in _OTHER_QUANTIZATION:
        if entries.get(key):
            raise StartupError(
                f"{file} sets {key} to {entries[key]}, but only linear layers can be quantized.",
                "Quantize the model without its attention and its KV cache.",
            )
    return {name: str(scheme) for name, scheme in entries.items() if "." in name}
