"""Giving experts their whole stacks, where the model's class would slice them first."""

from collections.abc import Callable

from torch import nn

from vllm_cairn.loading import Tensors, WeightTransform
from vllm_cairn_moe._vllm import Unsliced


class DeliverStacks(WeightTransform):
    order = 900  # So that other transforms see these tensors too.

    def load(
        self,
        model: nn.Module,
        read_checkpoint: Callable[[], Tensors],
        proceed: Callable[[Callable[[], Tensors]], None],
    ) -> None:
        layers = {each.layer_name: each for each in model.modules() if isinstance(each, Unsliced)}

        def rest() -> Tensors:
            for name, tensor in read_checkpoint():
                parent, mark, own = name.partition(".experts.")
                if layer := layers.get(parent + mark[:-1]):
                    list(layer.load_weights([(own, tensor)]))
                else:
                    yield name, tensor

        proceed(rest if layers else read_checkpoint)
