"""What a value of `--weights` stands for."""

import re
from collections.abc import Callable
from typing import Any

import attrs
from vllm.config import ModelConfig

FLOATS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

_GROUP = 128
_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "fp8": {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "awq": {"bits": 4, "group_size": _GROUP, "zero_point": True},
    "gptq": {"bits": 4, "group_size": _GROUP, "desc_act": False, "sym": True},
}
_INTEGERS = re.compile(r"w(\d+)a(\d+)(c8)?(?:[-_](static|dynamic))?")
_COMPRESSED = "compressed-tensors"


@attrs.frozen
class Declaration:
    """A checkpoint's words for its format, or else the flags that give floats that format."""

    dtype: str | None = None
    quantization_config: dict[str, Any] | None = None
    description: dict[str, str] | None = None
    """ModelSlim's."""
    flags: dict[str, str] = attrs.Factory(dict)


@attrs.frozen
class _Integers:
    weights: int
    inputs: int
    has_int8_cache: bool
    is_static: bool


def declaration_of(
    weights: str, method: str | None, model: Callable[[], ModelConfig]
) -> Declaration:
    """`method` is the user's --quantization, and `model` is the model in floats."""
    if weights in FLOATS:
        return Declaration(dtype=FLOATS[weights])
    if not (found := _INTEGERS.fullmatch(weights)):
        declared = {"quant_method": weights, **_AS_PUBLISHED.get(weights, {})}
        return Declaration(quantization_config=declared)
    form = _Integers(int(found[1]), int(found[2]), bool(found[3]), found[4] == "static")
    bits = form.weights, form.inputs
    if method == _COMPRESSED or (bits == (4, 16) and method is None):
        return Declaration(quantization_config=_compressed_tensors(form))
    # ModelSlim's recipes give four bits only to experts.
    if bits == (4, 8) and method in (None, "ascend") and not model().is_moe:
        cache = {"kv_cache_dtype": "int8"} if form.has_int8_cache else {}
        return Declaration(flags={"quantization": "w4a8", **cache})
    return Declaration(description=_modelslim(form, model))


def _modelslim(form: _Integers, model: Callable[[], ModelConfig]) -> dict[str, str]:
    """A layer that is not listed takes the commonest label among experts, or among the rest."""

    def label(weights: int, is_static: bool = False) -> str:
        return f"W{weights}A{form.inputs}" + "_DYNAMIC" * (form.inputs != 16 and not is_static)

    is_mixed = (form.weights, form.inputs) == (4, 8)
    entries = {"layers.*.weight": label(8 if is_mixed else form.weights, form.is_static)}
    if is_mixed:
        # The layers that follow the model's own are for MTP, which the recipes do not give 4 bits.
        own = model().get_total_num_hidden_layers()
        extra = getattr(model().hf_text_config, "num_nextn_predict_layers", None) or 0
        for layer in range(own + extra):
            entries[f"model.layers.{layer}.mlp.experts.*.weight"] = label(4 if layer < own else 8)
    elif form.is_static:
        entries["layers.*.experts.*.weight"] = label(form.weights)
    return entries | (_int8_cache(model()) if form.has_int8_cache else {})


def _int8_cache(model: ModelConfig) -> dict[str, str]:
    if getattr(model.hf_text_config, "index_topk", None):
        return {"indexer_quant_type": "INT8_DYNAMIC"}
    return {"fa_quant_type": "FAKQuant"} if model.use_mla else {"kv_cache_type": "C8"}


def _compressed_tensors(form: _Integers) -> dict[str, Any]:
    sharing = {"strategy": "group", "group_size": _GROUP}
    weights = {
        "num_bits": form.weights,
        **(sharing if form.weights < 8 else {"strategy": "channel"}),
    }

    def group(target: str, is_static: bool) -> dict[str, Any]:
        scaling = {"strategy": "tensor" if is_static else "token", "dynamic": not is_static}
        inputs = None if form.inputs == 16 else {"num_bits": form.inputs, **scaling}
        return {"targets": [target], "weights": weights, "input_activations": inputs}

    groups = {"0": group("Linear", form.is_static), "1": group(r"re:.*\.experts\.", False)}
    return {
        "quant_method": _COMPRESSED,
        "format": "int-quantized" if form.weights == 8 else "pack-quantized",
        "config_groups": groups,
        "kv_cache_scheme": {"num_bits": 8, "type": "int"} if form.has_int8_cache else None,
    }
