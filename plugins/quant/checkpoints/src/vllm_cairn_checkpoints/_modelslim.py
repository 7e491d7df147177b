"""ModelSlim's description file."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.quantization import LayerFormat, NumberFormat
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints._schemes import INCOMPLETE, Choice, choose
from vllm_cairn_checkpoints.descriptions import DESCRIPTION as DESCRIPTION
from vllm_cairn_checkpoints.descriptions import description_in

METHOD = "ascend"

_FLOAT = "FLOAT"
_NAME = re.compile(r"W(?P<weights>\d+)A(?P<inputs>\d+)(?P<rest>_\w+)?")
_OF_THE_CACHE = "kv_cache_type", "kv_quant_type", "fa_quant_type"
_CACHE_FEATURE = "kv_quantization"


def choices(
    settings: Settings, file: Path, tensors: Mapping[str, StoredTensor] | None
) -> dict[str, Choice]:
    """By layer. Without `tensors`, as for dummy weights, the description is believed."""
    entries = description_in(file)
    _require_cache_plugin(settings, file, entries)
    labels = {name: str(label) for name, label in entries.items() if name.endswith(".weight")}
    by_label: dict[str, Choice] = {}
    by_layer = {}
    for name, label in ((name, label) for name, label in labels.items() if label != _FLOAT):
        if label not in by_label:
            format = _format(label, entries.get("group_size") or None)
            by_label[label] = choose(settings, format, f"{file} says that {name} is {label}")
        if tensors is not None and name not in tensors:
            raise StartupError(f"{file} lists {name}, which no weights file has.", INCOMPLETE)
        by_layer[name.removesuffix(".weight")] = by_label[label]
    for name, tensor in (tensors or {}).items():
        label = labels.get(name, "not listed")
        narrow = tensor.dtype.startswith(("I8", "F8")) and name.endswith(".weight")
        if narrow and label not in by_label:
            raise StartupError(
                f"{name} is {tensor.dtype} in {tensor.file}, but {label} in {file}.", INCOMPLETE
            )
    return by_layer


def _format(label: str, group_size: int | None) -> LayerFormat | None:
    """A label does not say all. A scheme should therefore go by the label too."""
    if not (found := _NAME.fullmatch(label)):
        return None
    rest, weights, inputs = found["rest"] or "", int(found["weights"]), int(found["inputs"])
    number, group_size = "float" if "FP" in rest else "int", group_size if weights < 8 else None
    by_token = NumberFormat(inputs, number, "token", dynamic=True)
    static = NumberFormat(inputs, number, "tensor", symmetric=False)
    return LayerFormat(
        NumberFormat(weights, number, "group" if group_size else "channel", group_size),
        None if inputs == 16 else by_token if "DYNAMIC" in rest else static,
        METHOD,
        label,
    )


def _require_cache_plugin(settings: Settings, file: Path, entries: Mapping[str, Any]) -> None:
    for key in _OF_THE_CACHE:
        if entries.get(key) and _CACHE_FEATURE not in settings.plugins.features():
            raise StartupError(
                f"{file} sets {key} to {entries[key]}, which needs the feature "
                f"'{_CACHE_FEATURE}'. No plugin in use provides it.",
                settings.plugins.hint("features", _CACHE_FEATURE)
                or "Quantize the model without its attention and its KV cache.",
            )
