"""What ModelSlim's description says of the matrices."""

import re
from collections.abc import Mapping
from typing import Any

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.quantization import LayerFormat, NumberFormat
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints._schemes import INCOMPLETE, Choice, Choices, Reader
from vllm_cairn_checkpoints.descriptions import description, description_file, pasted

METHOD = "ascend"

WRAPPED_NORM = re.compile(r"\.module(?=\.(weight|bias)$)")
"""Older versions store a smoothed norm once more, with the label of the matrices after it."""

_FLOATS = "FLOAT", "W16A16S"  # The second has many zeros, which are stored.
_LABEL = re.compile(r"W(?P<weights>\d+)A(?P<inputs>\d+)(?P<rest>S|_\w+)?")
_OF_THE_CACHE = "kv_cache_type", "kv_quant_type", "fa_quant_type", "indexer_quant_type"
_CACHE_FEATURE = "kv_quantization"
# Names of the tensors by which the quantizer asks for more work in each step, and what that is.
_EXTRA_WORK = {
    # An indexer's two rotations undo each other, and serve only its int8 cache.
    r"\.(heads_rotation|kronecker_rotation_[mn]|(?<!indexer\.)[qk]_rot)$": "online rotation",
    r"\.(left|right)_trans$": "FlatQuant",
    r"\.div\.mul_scale$": "smoothing that is not folded into a layer",
    r"\.tp_list\.": "simulated tensor parallelism",
}


class Description(Reader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        model = settings.vllm_config.model_config
        self.file, entries = f"{model.model}/{description_file(model)}", description(model)
        _require_cache_plugin(settings, self.file, entries)
        _refuse_extra_work(dict.fromkeys(entries, self.file))
        self._labels = {
            name: str(label).strip().upper()  # People edit these by hand.
            for name, label in entries.items()
            if name.endswith(".weight") and not WRAPPED_NORM.search(name)
        }
        group_size = _group_size(self.file, entries.get("group_size"))
        self._by_layer = {
            name.removesuffix(".weight"): self.choose(
                _format(label, group_size), f"{name} the format {label}"
            )
            for name, label in self._labels.items()
            if label not in _FLOATS
        }

    def by_layer(self, tensors: Mapping[str, StoredTensor]) -> Mapping[str, Choice]:
        # The description leaves some of those tensors out.
        _refuse_extra_work({name: tensor.file for name, tensor in tensors.items()})
        for name in (f"{layer}.weight" for layer in self._by_layer):
            if name not in tensors:
                cause = f"{self.file} lists {name}, which no weights file has."
                raise StartupError(cause, INCOMPLETE)
        for name, tensor in tensors.items():
            layer, _, last = name.rpartition(".")
            is_narrow = last == "weight" and tensor.dtype.startswith(("I8", "F8"))
            if is_narrow and layer not in self._by_layer:
                label = self._labels.get(name, "not listed")
                cause = f"{name} is {tensor.dtype} in {tensor.file}, but {label} in {self.file}."
                raise StartupError(cause, INCOMPLETE)
        return self._by_layer

    def believed(self) -> Choices:
        return Choices(self._by_layer)


def dissent(model: Any) -> str | None:
    """What config.json does, if it does not agree with a description beside it."""
    if description_file(model) == "config.json":
        return None
    if copy := pasted(model):
        entries = description(model)
        differing = (name for name in copy if name in entries and copy[name] != entries[name])
        return next((f"has {copy[name]} for {name}" for name in differing), None)
    declared = (model.model_arch_config.quantization_config or {}).get("quant_method")
    return f"declares '{declared}'" if declared and declared != METHOD else None


def _group_size(file: str, given: object) -> int | None:
    if not isinstance(given, int | None):
        cause = f"{file} has a group_size of {given!r}."
        raise StartupError(cause, "Give a whole number without quotes, or 0 for no groups.")
    return given if given and given > 0 else None


def _format(label: str, group_size: int | None) -> LayerFormat | None:
    """A label does not say all. A scheme should therefore go by the label too."""
    if not (found := _LABEL.fullmatch(label)):
        return None
    rest, weights, inputs = found["rest"] or "", int(found["weights"]), int(found["inputs"])
    # The file has one size for all its groups, which may be another layer's.
    number, group_size = "float" if "FP" in rest else "int", group_size if weights < 8 else None
    # "MIX" has the tensors for either way. A token's own scale is the more exact.
    by_token = NumberFormat(inputs, number, "token", dynamic=True)
    static = NumberFormat(inputs, number, "tensor", symmetric=False)
    return LayerFormat(
        NumberFormat(weights, number, "group" if group_size else "channel", group_size),
        None if inputs == 16 else by_token if re.search(r"DYNAMIC|MIX|MXFP", rest) else static,
        METHOD,
        label,
    )


def _require_cache_plugin(settings: Settings, file: str, entries: Mapping[str, Any]) -> None:
    for key in _OF_THE_CACHE:
        if entries.get(key) and _CACHE_FEATURE not in settings.plugins.features():
            raise StartupError(
                f"{file} sets {key} to {entries[key]}, which needs the feature "
                f"'{_CACHE_FEATURE}'. No plugin in use provides it.",
                settings.plugins.hint("features", _CACHE_FEATURE)
                or "Quantize the model without its attention and its KV cache.",
            )


def _refuse_extra_work(files: Mapping[str, object]) -> None:
    for pattern, what in _EXTRA_WORK.items():
        if name := next(filter(re.compile(pattern).search, files), None):
            raise StartupError(
                f"{files[name]} has {name}, which is for {what}: not supported.",
                "Quantize the model by a recipe without that step.",
            )
