"""Gathering the tensors of each quantized matrix on their way to the model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import checkpoint_folder, stored_tensors
from vllm_cairn.loading import Tensors, WeightTransform, towers
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints.methods import quantized_layers
from vllm_cairn_quant_layers._linear import MatrixLinear
from vllm_cairn_quant_layers._stored import StoredMatrix, refusing
from vllm_cairn_quant_layers.schemes import Headers, MatrixScheme


class ReceiveMatrices(WeightTransform):
    order = -900  # So that other transforms see matrices, and need not know their formats.

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def load(
        self,
        model: nn.Module,
        read_checkpoint: Callable[[], Tensors],
        proceed: Callable[[Callable[[], Tensors]], None],
    ) -> None:
        form = self._settings.vllm_config.load_config.load_format
        in_towers = {layer for tower in towers(model) for layer in tower.modules()}
        layer: Any
        with ExitStack() as loading:
            for name, layer in model.named_modules():
                if not isinstance(method := getattr(layer, "quant_method", None), MatrixLinear):
                    continue
                # Such a layer's matrix is used in other ways than by calling it.
                if getattr(layer, "requires_unquantized_input", False):
                    method.keep_floats(layer)
                elif form in ("auto", "hf", "safetensors"):
                    loading.enter_context(method.receiving(layer))
                elif form != "dummy":
                    cause = f"Quantized layers cannot load through --load-format {form}."
                    raise StartupError(cause, "Start without that flag.")
                elif layer in in_towers and not method.quantizer:  # As checkpoints leave them.
                    method.keep_floats(layer)
                else:
                    with refusing(name):
                        method.expect(layer)
            proceed(lambda: self._gathered(read_checkpoint()))

    def _gathered(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        """A matrix's tensors may lie in two files. Being mapped, they cost nothing to hold."""
        config = self._settings.vllm_config
        layers = {
            name: (choice.scheme, choice.format)
            for name, choice in quantized_layers(config).items()
            if isinstance(choice.scheme, MatrixScheme)
        }
        stored = stored_tensors(checkpoint_folder(config)) if layers else {}
        headers = {n: Headers(n, scheme.endings(f), stored) for n, (scheme, f) in layers.items()}
        owners = {name + end: (name, end) for name, own in headers.items() for end in own}
        held: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors:
            if name not in owners:
                yield name, tensor
                continue
            layer, ending = owners[name]
            held[layer][ending] = tensor
            if len(held[layer]) == len(own := headers[layer]):
                scheme, format = layers[layer]
                shape, where = scheme.shape(format, own), f"{layer} in {own[ending].file}"
                decode, dtype = partial(scheme.matrix, format), self._settings.dtype
                matrix = StoredMatrix.of(held.pop(layer), decode, shape, dtype, where)
                yield layer if len(shape) == 3 else f"{layer}.weight", matrix
