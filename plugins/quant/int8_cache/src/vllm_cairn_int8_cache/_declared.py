"""What a checkpoint says of its cache."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from vllm_cairn_checkpoints.descriptions import description, description_file

Place = tuple[int, ...]
"""The numbers in a layer's name, which a checkpoint and a model class agree on."""

# By the format: the ends of the names of the scale and the offset, for keys and for values.
_ENDS = {
    "C8": (
        ("k_proj.kv_cache_scale", "k_proj.kv_cache_offset"),
        ("v_proj.kv_cache_scale", "v_proj.kv_cache_offset"),
    ),
    "FAKQuant": (("fa_k.scale", "fa_k.offset"), ("fa_v.scale", "fa_v.offset")),
    "compressed-tensors": (("k_scale", "k_zero_point"), ("v_scale", "v_zero_point")),
}
# Queries stay in floats, and an indexer's two rotations undo each other.
_OTHERS = "fa_q.scale", "fa_q.offset", "indexer.q_rot", "indexer.k_rot"
_TENSORS = tuple(
    f".{end}" for end in (*_OTHERS, *(e for two in _ENDS.values() for own in two for e in own))
)
_KNOWN = {"kv_cache_type": "C8", "fa_quant_type": "FAKQuant", "indexer_quant_type": "INT8_DYNAMIC"}
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


@attrs.frozen
class Declared:
    file: Path
    format: str | None = None
    """That of its stored scales, if it has any."""
    layers: frozenset[Place] | None = frozenset()
    """Those with an int8 cache. None stands for all."""
    indexers: frozenset[Place] | None = frozenset()
    """The same for indexers, whose scales are never stored."""
    unknown: str | None = None
    """What it declares that is not an int8 cache of a known form."""
    is_for_gpus: bool = False
    """Whether it declares FP8 or the like. The model's dtype holds all that this would."""

    @property
    def ends(self) -> tuple[tuple[str, str], ...]:
        return _ENDS[self.format] if self.format else ()


def is_for_the_cache(tensor: str) -> bool:
    return tensor.endswith(_TENSORS)


def place_of(name: str) -> Place:
    return tuple(map(int, _NUMBER.findall(name)))


def of_one_stack(names: Iterable[str], is_draft: bool = False) -> list[str]:
    """A draft's layers may be numbered anew, in a shorter stack than the model's."""
    stems = {name: _NUMBER.split(name)[0] for name in names}
    ranked = [stem for stem, _ in Counter(stems.values()).most_common()]
    return [name for name, stem in stems.items() if stem == ranked[-1 if is_draft else 0]]


def declared_by(model: Any) -> Declared | None:
    """For vLLM's `ModelConfig`."""
    config = model.model_arch_config.quantization_config or {}
    if scheme := config.get("kv_cache_scheme"):
        return _by_compressed_tensors(Path(model.model, "config.json"), scheme)
    return _by_modelslim(Path(model.model, description_file(model) or ""), description(model))


def _by_compressed_tensors(file: Path, scheme: Mapping[str, Any] | str) -> Declared:
    if isinstance(scheme, str) or scheme.get("type") == "float":  # AutoFP8 writes "static".
        return Declared(file, is_for_gpus=True)
    if scheme.get("num_bits") != 8:
        return Declared(file, unknown=f"a kv_cache_scheme of {scheme.get('num_bits')} bits")
    if scheme.get("strategy") in ("group", "tensor_group", "block") and not scheme.get("dynamic"):
        return Declared(file, unknown=f"a kv_cache_scheme by {scheme['strategy']}")
    return Declared(file, None if scheme.get("dynamic") else "compressed-tensors", None)


def _by_modelslim(file: Path, entries: Mapping[str, Any]) -> Declared | None:
    given = {key: entries[key] for key in _KNOWN if entries.get(key)}
    types = {name: str(each) for name, each in entries.items() if name.endswith(".quant_type")}
    if not (given or types or any(map(is_for_the_cache, entries))):
        return None
    for key, value in given.items():
        if value != _KNOWN[key]:
            return Declared(file, unknown=f"the {key} '{value}'")
    for name, value in types.items():
        if not re.fullmatch(r"(_?([QKVP]+_)?INT8(_DYNAMIC)?)+", value):
            layer = name.removesuffix(".quant_type")
            return Declared(file, unknown=f"the type '{value}' for the cache of {layer}")
    formats = [given[key] for key in ("kv_cache_type", "fa_quant_type") if key in given]
    if len(formats) > 1:
        return Declared(file, unknown="both a kv_cache_type and a fa_quant_type")
    format = formats[0] if formats else None
    ends = tuple(f".{end}" for own in _ENDS.get(format or "", ()) for end in own)
    # If it lists no layer, then each is expected to have scales, and a missing one is named.
    layers = _listed(name for name in entries if name.endswith(ends))
    indexers = _listed(name for name in types if name.endswith(".indexer.quant_type"))
    return Declared(
        file,
        format,
        layers or (None if format else layers),
        indexers or (None if "indexer_quant_type" in given else indexers),
    )


def _listed(names: Iterable[str]) -> frozenset[Place]:
    return frozenset(map(place_of, of_one_stack(names)))
