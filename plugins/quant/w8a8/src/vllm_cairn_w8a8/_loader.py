"""Checking a checkpoint, and loading it through the model's own mapping of names."""

from collections.abc import Callable
from typing import Any

from torch import nn

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import checkpoint_folder, stored_tensors
from vllm_cairn.loading import Tensors, WeightLoader
from vllm_cairn.settings import Settings
from vllm_cairn_w8a8 import _compressed_tensors, _modelslim
from vllm_cairn_w8a8._layers import Int8Linear
from vllm_cairn_w8a8._methods import CompressedTensors, ModelSlim
from vllm_cairn_w8a8._receiver import Receiver


class Int8Loader(WeightLoader):
    def __init__(self, settings: Settings) -> None:
        self._config: Any = settings.vllm_config
        if (name := self._config.load_config.load_format) not in ("auto", "hf", "safetensors"):
            raise StartupError(
                f"W8A8 cannot load through --load-format {name}.", "Start without that flag."
            )

    def load(self, model: nn.Module, read_checkpoint: Callable[[], Tensors]) -> None:
        method, source = self._config.quant_config, self._config.model_config.model
        if isinstance(method, ModelSlim):
            folder = checkpoint_folder(self._config)
            _modelslim.check(folder / _modelslim.DESCRIPTION, stored_tensors(folder))
        elif isinstance(method, CompressedTensors):
            _compressed_tensors.check_config(method.config, source)
            _compressed_tensors.check(
                method.config, stored_tensors(checkpoint_folder(self._config))
            )
        receivers = {
            name: Receiver(layer)
            for name, layer in model.named_modules()
            if isinstance(getattr(layer, "quant_method", None), Int8Linear)
        }
        model.load_weights(read_checkpoint())  # type: ignore[operator]
        for name, receiver in receivers.items():
            if not receiver.is_uniform():
                raise StartupError(
                    f"The parts of {name} are quantized in different ways in {source}, but vLLM "
                    "multiplies them as one matrix.",
                    "Quantize all of them alike.",
                )
            receiver.finish()
