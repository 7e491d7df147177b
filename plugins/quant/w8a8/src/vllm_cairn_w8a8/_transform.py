"""Loading int8 layers through the model's own mapping of names."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from vllm_cairn import StartupError
from vllm_cairn.loading import Tensors, WeightTransform
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints.methods import quantized_layers
from vllm_cairn_w8a8._layers import Int8Head, Int8Linear
from vllm_cairn_w8a8._methods import Int8Scheme
from vllm_cairn_w8a8._receiver import Receiver


class ReceiveInt8(WeightTransform):
    order = 900

    def __init__(self, settings: Settings) -> None:
        self._config = settings.vllm_config

    def load(
        self,
        model: nn.Module,
        read_checkpoint: Callable[[], Tensors],
        proceed: Callable[[Callable[[], Tensors]], None],
    ) -> None:
        receivers = {name: Receiver(layer, method) for name, layer, method in self._layers(model)}
        form = self._config.load_config.load_format
        if receivers and form not in ("auto", "hf", "safetensors"):
            cause = f"W8A8 cannot load through --load-format {form}."
            raise StartupError(cause, "Start without that flag.")
        proceed(read_checkpoint)
        for name, receiver in receivers.items():
            if not receiver.is_uniform():
                raise StartupError(
                    f"The parts of {name} are quantized in different ways in "
                    f"{self._config.model_config.model}, but vLLM multiplies them as one matrix.",
                    "Quantize all of them alike.",
                )
            try:
                receiver.finish()
            except ValueError as error:
                raise StartupError(
                    f"{name} in {self._config.model_config.model} cannot load: {error}.",
                    "Quantize the model with symmetric smoothing, or with none.",
                ) from None
        self._review_heads(model)

    def _layers(self, model: nn.Module) -> Iterator[tuple[str, Any, Int8Linear]]:
        """Heads are built for floats, because many model classes do not offer them to a scheme."""
        formats = {
            name: choice.format
            for name, choice in quantized_layers(self._config).items()
            if isinstance(choice.scheme, Int8Scheme)
        }
        likeliest = max(formats, key=lambda name: name.endswith("head"), default=None)
        layer: Any
        for name, layer in model.named_modules():
            if isinstance(method := getattr(layer, "quant_method", None), Int8Linear):
                yield name, layer, method
            elif likeliest and isinstance(layer, ParallelLMHead) and _is_own(layer, model):
                yield name, layer, Int8Head(formats[likeliest])

    def _review_heads(self, model: nn.Module) -> None:
        config = self._config.model_config
        methods = (getattr(layer, "quant_method", None) for layer in model.modules())
        if config.head_dtype != config.dtype and any(isinstance(m, Int8Head) for m in methods):
            raise StartupError(
                f"The head of {config.model} is int8, so it cannot run in {config.head_dtype}.",
                "Start without head_dtype.",
            )


def _is_own(head: Any, model: nn.Module) -> bool:
    """Whether it has a matrix to load, which no embedding shares."""
    sharing = (each is head.weight for _, each in model.named_parameters(remove_duplicate=False))
    return not head.weight.is_meta and sum(sharing) == 1
