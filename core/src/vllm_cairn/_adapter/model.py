"""Building, loading and calling one of vLLM's model classes."""

import copy
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_cairn._adapter.attention import attach_attention
from vllm_cairn._adapter.boundaries import Inlet, columns_of
from vllm_cairn._adapter.position_tables import cover_context
from vllm_cairn._adapter.strict_loading import load_strictly
from vllm_cairn._adapter.taps import attach_taps
from vllm_cairn._compose import composition
from vllm_cairn._engine import layers
from vllm_cairn.caches import PagedLayer
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.device import Device
from vllm_cairn.drafting import Taps
from vllm_cairn.errors import StartupError
from vllm_cairn.loading import ModelEdit, Tensors, WeightLoader
from vllm_cairn.model import Model
from vllm_cairn.settings import Settings
from vllm_cairn.states import RecurrentLayer

_log = logging.getLogger("vllm.cairn")

CachedLayers = dict[str, PagedLayer | RecurrentLayer]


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


def _replace_layers(settings: Settings) -> list[type]:
    by_name = composition.current().roles("cairn_layers", "layer '{}'", settings=settings)
    # What `register_oot` fills. It takes a name only once, and a process may start many engines.
    op_registry_oot.update(by_name)
    return list(by_name.values())


def _build(device: Device, settings: Settings) -> Any:
    config, spec = settings.vllm_config, settings.vllm_config.speculative_config
    if settings.is_draft and spec and spec.method == "mtp":
        config = copy.copy(config)  # vLLM's MTP classes make their layers from the target's sizes.
        config.model_config = device.settings.vllm_config.model_config
    # vLLM would share rotary tables with an earlier model, which may have given up its memory.
    rotary_embedding._ROPE_DICT.clear()
    try:
        with device.torch_device:
            module = initialize_model(config, model_config=settings.vllm_config.model_config)
    except (NotImplementedError, ValueError) as error:  # How vLLM's classes decline.
        _log.debug("Building the model failed.", exc_info=True)
        cause = " ".join(str(error).split()).rstrip(".")
        raise StartupError(
            f"vLLM's class cannot build this model here: {cause}.",
            "Serve another model.",
        ) from error
    # For vLLM's own way of reloading. It would keep any layer alive that a weight loader names.
    LAYERWISE_INFO.clear()
    return module


def read_checkpoint(settings: Settings, module: torch.nn.Module) -> Tensors:
    config = settings.vllm_config
    tensors: Tensors = get_model_loader(config.load_config).get_all_weights(
        config.model_config, module
    )
    return tensors


@torch.no_grad()
def load_module(
    device: Device,
    settings: Settings,
    loader: WeightLoader,
    edits: Sequence[ModelEdit],
    leaves_out: Callable[[str], bool] = lambda name: False,
    weights: Tensors | None = None,
    newer: Mapping[str, torch.Tensor] | None = None,
) -> tuple[Any, CachedLayers]:
    """`weights` take the checkpoint's place, and `newer` ones that of their namesakes in it."""
    # vLLM's own load_model() cannot be used: it calls torch.accelerator.empty_cache(),
    # which raises in a CPU build of torch.
    config, model_config = settings.vllm_config, settings.vllm_config.model_config
    replacements = _replace_layers(settings)

    def read() -> Tensors:
        tensors = read_checkpoint(settings, module) if weights is None else weights
        if newer:
            tensors = ((name, newer.get(name, tensor)) for name, tensor in tensors)
        return (each for each in tensors if not leaves_out(each[0]))

    with set_current_vllm_config(config):
        with set_default_torch_dtype(settings.dtype):
            module = _build(device, settings)
            cover_context(module, settings)
            cached: CachedLayers = {
                name: layer
                for name, layer in module.named_modules()
                if isinstance(layer, PagedLayer | RecurrentLayer)
            }
            cached |= attach_attention(settings, replacements)
            for edit in edits:
                edit.built(module)
            load_strictly(loader, module, read, config)
            process_weights_after_loading(module, model_config, device.torch_device)
        module.eval()
        # vLLM reads the head's matrix directly when it is to be applied in another dtype.
        layers.pack_float_weights(module, model_config.head_dtype == model_config.dtype)
        for edit in edits:
            edit.loaded(module)
    return module, cached


@contextmanager
def calling(config: VllmConfig) -> Iterator[None]:
    """Around a forward pass."""
    with (
        # Given the token count, vLLM would exchange it with the other engines once more.
        set_forward_context(None, config),
        torch.compiler.set_stance("force_eager"),  # vLLM marks a few helpers for Inductor.
    ):
        yield


class VllmModel(Model):
    module: Any

    def __init__(self, device: Device, module: Any, taps: Taps) -> None:
        self._config = device.settings.vllm_config
        model_config, stage = self._config.model_config, get_pp_group()
        self.module = module
        self.indexes = ()
        self.has_head = stage.is_last_rank

        # Taps follow a stage's own output, and each stage passes on those that it was given.
        self._tap_width = len(taps.layers) * model_config.get_hidden_size()
        given = 0
        if taps.layers:
            own = attach_taps(module, taps, model_config.get_total_num_hidden_layers())
            given = sum(from_every_rank(own, stage)[: stage.rank_in_group])
        self._inlet = None
        if not stage.is_first_rank:
            self._inlet = Inlet(module, device, given * model_config.get_hidden_size())
            self.inlet = self._inlet.buffer
        reserved = model_config.masked_token_ids
        self._reserved = device.upload(np.array(reserved, np.int64)) if reserved else None

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, **others: torch.Tensor
    ) -> torch.Tensor:
        received, given = self._inlet.unpacked(len(tokens)) if self._inlet else (None, [])
        embedded = others.pop("inputs_embeds", None)
        raw = embedded is None or self._config.model_config.requires_raw_input_tokens
        with calling(self._config):
            outputs = self.module(
                input_ids=tokens if raw else None,
                positions=positions,
                intermediate_tensors=received,
                inputs_embeds=embedded,
                **others,
            )
        own, *taps = outputs if self._tap_width else (outputs,)
        parts = [own, *given, *taps] if self.has_head else [*columns_of(own), *given, *taps]
        hidden: torch.Tensor = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        final = hidden[:, : -self._tap_width] if self._tap_width else hidden
        logits: torch.Tensor = self.module.compute_logits(final)
        return logits.float()

    def features(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden[:, -self._tap_width :] if self._tap_width else hidden

    def hide_reserved(self, logits: torch.Tensor) -> None:
        if self._reserved is not None:
            logits.index_fill_(1, self._reserved, -torch.inf)
