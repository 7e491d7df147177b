"""Loading int8 layers through the model's own mapping of names."""

from collections.abc import Callable

from torch import nn

from vllm_cairn import StartupError
from vllm_cairn.loading import Tensors, WeightTransform
from vllm_cairn.settings import Settings
from vllm_cairn_w8a8._layers import Int8Linear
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
        receivers = {
            name: Receiver(layer)
            for name, layer in model.named_modules()
            if isinstance(getattr(layer, "quant_method", None), Int8Linear)
        }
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
            receiver.finish()
