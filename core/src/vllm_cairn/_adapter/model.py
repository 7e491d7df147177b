"""Building, loading and calling one of vLLM's model classes."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_cairn._adapter.attention import attach_attention
from vllm_cairn._adapter.boundaries import Inlet, packed
from vllm_cairn._adapter.strict_loading import load_strictly
from vllm_cairn._compose import composition
from vllm_cairn._engine import layers
from vllm_cairn.caches import PagedLayer
from vllm_cairn.device import Device
from vllm_cairn.errors import StartupError
from vllm_cairn.loading import ModelEdit, Tensors, WeightLoader
from vllm_cairn.runner import Model
from vllm_cairn.settings import Settings
from vllm_cairn.states import RecurrentLayer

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


def _replace_layers(settings: Settings) -> list[type]:
    by_name = composition.current().roles("cairn_layers", "layer '{}'", settings=settings)
    # What `register_oot` fills. It takes a name only once, and a process may start many engines.
    op_registry_oot.update(by_name)
    return list(by_name.values())


def _build(device: Device) -> Any:
    try:
        with device.torch_device:
            return initialize_model(device.settings.vllm_config)
    except (NotImplementedError, ValueError) as error:  # How vLLM's classes decline.
        _log.debug("Building the model failed.", exc_info=True)
        cause = " ".join(str(error).split()).rstrip(".")
        raise StartupError(
            f"vLLM's class cannot build this model here: {cause}.",
            "Serve another model, or install a plugin that provides this one.",
        ) from error


class VllmModel(Model):
    module: Any

    def __init__(self, device: Device, loader: WeightLoader, edits: Sequence[ModelEdit]) -> None:
        # vLLM's own load_model() cannot be used: it calls torch.accelerator.empty_cache(),
        # which raises in a CPU build of torch.
        self._config = device.settings.vllm_config
        model_config = self._config.model_config
        replacements = _replace_layers(device.settings)
        with set_default_torch_dtype(device.settings.dtype):
            self.module = _build(device)
            self.cached_layers: dict[str, PagedLayer | RecurrentLayer] = {
                name: layer
                for name, layer in self.module.named_modules()
                if isinstance(layer, PagedLayer | RecurrentLayer)
            }
            self.cached_layers |= attach_attention(device.settings, replacements)
            for edit in edits:
                edit.built(self.module)
            load_strictly(loader, self.module, self._read_checkpoint, self._config)
            process_weights_after_loading(self.module, model_config, device.torch_device)
        self.module.eval()
        # vLLM reads the head's matrix directly when it is to be applied in another dtype.
        layers.pack_float_weights(self.module, model_config.head_dtype == model_config.dtype)
        for edit in edits:
            edit.loaded(self.module)
        self.indexes = ()
        self.has_head = get_pp_group().is_last_rank
        self._inlet = None if get_pp_group().is_first_rank else Inlet(self.module, device)
        self.inlet = self._inlet.buffer if self._inlet else None
        reserved = getattr(model_config, "masked_token_ids", None)  # New in vLLM 0.35.
        self._reserved = device.upload(np.array(reserved, np.int64)) if reserved else None

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        received = self._inlet.unpacked(len(tokens)) if self._inlet else None
        with (
            # Given the token count, vLLM would exchange it with the other engines once more.
            set_forward_context(None, self._config),
            torch.compiler.set_stance("force_eager"),  # vLLM marks a few helpers for Inductor.
        ):
            outputs = self.module(
                input_ids=tokens,
                positions=positions,
                intermediate_tensors=received,
                inputs_embeds=None,
            )
        hidden: torch.Tensor = outputs if self.has_head else packed(outputs)
        return hidden

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.module.compute_logits(hidden)
        return logits.float()

    def hide_reserved(self, logits: torch.Tensor) -> None:
        if self._reserved is not None:
            logits.index_fill_(1, self._reserved, -torch.inf)

    def _read_checkpoint(self) -> Tensors:
        reader = get_model_loader(self._config.load_config)
        tensors: Tensors = reader.get_all_weights(self._config.model_config, self.module)
        return tensors
