"""Settling between `--quantization`, config.json and the files beside it."""

import logging
from typing import Any

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints._modelslim import dissent
from vllm_cairn_checkpoints._words import beside
from vllm_cairn_checkpoints.descriptions import DESCRIPTION, description_file
from vllm_cairn_checkpoints.methods import Described, ModelSlim
from vllm_cairn_checkpoints.names import registered

_log = logging.getLogger("vllm.cairn")


def review(settings: Settings) -> None:
    config: Any = settings.vllm_config
    spec, asked = config.speculative_config, config.model_config.quantization
    provided = settings.plugins.classes("cairn_quantizations")
    for model in config.model_config, *([spec.draft_model_config] if spec else []):
        method = model.quantization = _method_of(model)
        # For a float checkpoint, vLLM would put a GPU's quantizer in the place of these.
        is_replaced = any(
            method == name and provided.get(name) == ours
            for name, ours in registered("fp8", "mxfp4").items()
        )
        if is_replaced and not model.model_arch_config.quantization_config:
            raise StartupError(
                f"{model.model}/config.json does not declare '{method}'.",
                "To quantize a float checkpoint while loading, give --quantization w8a8 or w4a8.",
            )
    method = config.model_config.quantization
    if method in provided and (method != asked or config.quant_config is None):
        config.quant_config = config.get_quantization_config(
            config.model_config, config.load_config
        )
    if isinstance(config.quant_config, Described):
        config.quant_config.reader(settings)


def _method_of(model: Any) -> str | None:
    asked: str | None = model.quantization
    declared = (model.model_arch_config.quantization_config or {}).get("quant_method")
    if file := description_file(model):
        if asked and not declared and asked != ModelSlim.name:
            raise StartupError(
                f"{model.model} is quantized already, as its {file} says.",
                "Start without --quantization, or with --quantization ascend.",
            )
        # ModelSlim copies config.json from the model that it starts from, often one in FP8.
        if other := dissent(model):
            _log.warning("config.json %s, but %s outranks it.", other, file)
        return ModelSlim.name
    if asked == ModelSlim.name:
        if not declared or declared == asked:
            raise StartupError(
                f"--quantization ascend needs {DESCRIPTION}, which {model.model} lacks."
                if not declared
                else f"{model.model}/config.json declares 'ascend', but there is no {DESCRIPTION}.",
                "For a float checkpoint, leave that out, or give --quantization w8a8 or w4a8.",
            )
        _log.info("There is no %s, so config.json's '%s' holds.", DESCRIPTION, declared)
        return str(declared)
    return asked or next((method for method, _, _ in beside(model)), None)
