"""The activations of towers, for which vLLM uses torch's own layer."""

from torch import Tensor, nn

from vllm_cairn import ops
from vllm_cairn.loading import ModelEdit


class _Gelu(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return ops.gelu_tanh(input)


class OfferActivations(ModelEdit):
    """Lets a device's kernel take each GELU that is approximated by tanh."""

    def built(self, model: nn.Module) -> None:
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if type(child) is nn.GELU and child.approximate == "tanh":
                    setattr(parent, name, _Gelu("tanh"))
