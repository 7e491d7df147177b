"""Building one of vLLM's model classes, and loading its weights."""

import copy
import logging
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_cairn._adapter.absent_towers import ReadableIntegers
from vllm_cairn._adapter.attention import attach_attention
from vllm_cairn._adapter.model_faults import refusal_for, require_split_heads
from vllm_cairn._adapter.position_tables import cover_context
from vllm_cairn._adapter.strict_loading import load_strictly
from vllm_cairn._adapter.windows import require_declared_windows
from vllm_cairn._builtin.layers import pack_float_weights
from vllm_cairn.caches import CachedLayer
from vllm_cairn.device import Device
from vllm_cairn.errors import StartupError
from vllm_cairn.loading import ModelEdit, Tensors, WeightLoader
from vllm_cairn.quantization import Quantization
from vllm_cairn.settings import Settings
from vllm_cairn.slots import install_slots

_log = logging.getLogger("vllm.cairn")


class VllmWeightLoader(WeightLoader):
    """Loads as `--load-format` says."""

    def __init__(self, settings: Settings) -> None:
        self._config = settings.vllm_config

    def load(self, model: torch.nn.Module, read_checkpoint: Callable[[], Tensors]) -> None:
        loader = get_model_loader(self._config.load_config)
        if type(loader) is DefaultModelLoader:
            model.load_weights(read_checkpoint())  # type: ignore[operator]
        else:
            loader.load_weights(model, self._config.model_config)


def _shown_to_models(config: Any) -> Any:
    """Told of balancing, a model's class would place replicas in its own way, or refuse."""
    if config.parallel_config.enable_eplb:
        config = copy.copy(config)
        parallel = config.parallel_config = copy.copy(config.parallel_config)
        parallel.enable_eplb = False
        parallel.eplb_config = type(parallel.eplb_config)(num_redundant_experts=0)
    return config


def _build(device: Device, settings: Settings) -> Any:
    config, spec = _shown_to_models(settings.vllm_config), settings.vllm_config.speculative_config
    if settings.is_draft and spec and spec.method == "mtp":
        config = copy.copy(config)  # vLLM's MTP classes make their layers from the target's sizes.
        config.model_config = device.settings.vllm_config.model_config
    # vLLM would share rotary tables with an earlier model, which may have given up its memory.
    rotary_embedding._ROPE_DICT.clear()
    try:
        with device.torch_device, ReadableIntegers():
            module = initialize_model(config, model_config=settings.vllm_config.model_config)
    except (
        AssertionError,
        NotImplementedError,
        ValueError,
    ) as error:  # How vLLM's classes decline.
        _log.debug("Building the model failed.", exc_info=True)
        if refusal := refusal_for(error):
            raise refusal from error
        said = str(error) or f"`{traceback.extract_tb(error.__traceback__)[-1].line}` fails"
        cause = " ".join(said.split()).rstrip(".")
        raise StartupError(
            f"vLLM's class cannot build this model here: {cause}.",
            "Try a layout with fewer ranks, or other stages in VLLM_PP_LAYER_PARTITION."
            if config.parallel_config.world_size > 1
            else "Serve another model.",
        ) from error
    # For vLLM's own way of reloading. It would keep any layer alive that a weight loader names.
    LAYERWISE_INFO.clear()
    return module


def read_checkpoint(settings: Settings, module: torch.nn.Module) -> Tensors:
    """Yield the tensors of the checkpoint that `settings` name, as they are in its files."""
    config = settings.vllm_config
    tensors: Tensors = get_model_loader(config.load_config).get_all_weights(
        config.model_config, module
    )
    return tensors


@torch.no_grad()
def load_model(
    device: Device,
    settings: Settings,
    edits: Sequence[ModelEdit] = (),
    read: Callable[[Settings, torch.nn.Module], Tensors] = read_checkpoint,
) -> Any:
    """Build and load the model that `settings` name, with all plugins' hooks. Return the module.

    The `edits` run before the plugins' own. Its layers get their caches once it is in a `Pass` of
    the worker's `RunnerParts`. Every tensor-parallel rank must call this.
    """
    # vLLM's own load_model() calls torch.accelerator.empty_cache(), which raises in a CPU build.
    config, model_config = settings.vllm_config, settings.vllm_config.model_config
    plugins, site = settings.plugins, {"settings": settings, "device": device}
    install_slots(plugins.roles("cairn_slots", "slot '{.__name__}'", dict, **site))
    loader = plugins.one("cairn_weight_loader", "weight loader", **site)
    transforms = plugins.ordered("cairn_weight_transforms", **site)
    edits = *edits, *plugins.ordered("cairn_model_edits", **site)
    replacements = plugins.roles("cairn_layers", "layer '{}'", settings=settings)
    # What `register_oot` fills. It takes a name only once, and a process may start many engines.
    op_registry_oot.update(replacements)
    if isinstance(config.quant_config, Quantization):
        config.quant_config.prepare(settings)

    with set_current_vllm_config(_shown_to_models(config)):
        with set_default_torch_dtype(settings.dtype):
            module = _build(device, settings)
            cover_context(module, settings)
            require_declared_windows(module, settings)
            require_split_heads(module)
            attach_attention(settings, replacements)
            for edit in edits:
                edit.built(module)
            load = partial(loader.load, module)
            for transform in reversed(transforms):
                load = partial(transform.load, module, proceed=load)
            load_strictly(load, module, partial(read, settings, module), config)
            process_weights_after_loading(module, model_config, device.torch_device)
        module.eval()
        # vLLM reads the head's matrix directly when it is to be applied in another dtype.
        pack_float_weights(module, model_config.head_dtype == model_config.dtype)
        for edit in edits:
            edit.loaded(module)
    return module


def cached_layers(model: torch.nn.Module) -> dict[str, CachedLayer]:
    """Its modules and attentions that have declared a cache, by name."""
    found = {}
    for name, module in model.named_modules():
        layer = getattr(getattr(module, "impl", None), "attention", module)
        if isinstance(layer, CachedLayer) and layer.cache_spec is not None:
            found[name if layer is module else str(module.layer_name)] = layer
    return found
