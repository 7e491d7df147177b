"""ModelSlim's description file."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.quantization import LayerFormat, NumberFormat
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints._schemes import INCOMPLETE, Choice, choose

METHOD = "ascend"
DESCRIPTION = "quant_model_description.json"

_FLOAT = "FLOAT"
_NAME = re.compile(r"W(?P<weights>\d+)A(?P<inputs>\d+)(?P<rest>_\w+)?")
_OTHER_QUANTIZATION = "kv_cache_type", "kv_quant_type", "fa_quant_type"


def choices(
    settings: Settings, file: Path, tensors: Mapping[str, StoredTensor] | None
) -> dict[str, Choice]:
    """By layer. Without `tensors`, as for dummy weights, the description is believed."""
    labels, group_size = _labels(file)
    by_label: dict[str, Choice] = {}
    by_layer = {}
    for name, label in ((name, label) for name, label in labels.items() if label != _FLOAT):
        if label not in by_label:
            claim = f"{file} says that {name} is {label}"
            by_label[label] = choose(settings, _format(label, group_size), claim)
        layer, _, last = name.rpartition(".")
        if last == "weight":
            if tensors is not None and name not in tensors:
                raise StartupError(f"{file} lists {name}, which no weights file has.", INCOMPLETE)
            by_layer[layer] = by_label[label]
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


def _labels(file: Path) -> tuple[dict[str, str], int | None]:
    """Each tensor's, and the size of a group. Only the keys of tensors have a dot."""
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
    labels = {name: str(label) for name, label in entries.items() if "." in name}
    return labels, entries.get("group_size") or None
