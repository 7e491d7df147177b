"""Building a drafter's model, and its passes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vllm_cairn._adapter import assembly
from vllm_cairn._adapter.borrowing import Loan
from vllm_cairn._adapter.model import CachedLayers, calling, load_module
from vllm_cairn._adapter.speculation import draft_settings
from vllm_cairn._compose import composition
from vllm_cairn.device import Device
from vllm_cairn.drafting import Borrowing, Workshop
from vllm_cairn.errors import StartupError
from vllm_cairn.ledger import Ledger
from vllm_cairn.model import Model
from vllm_cairn.passes import Pass
from vllm_cairn.sampling import Sampler
from vllm_cairn.settings import Settings
from vllm_cairn.states import RecurrentLayer


class DraftWorkshop(Workshop):
    def __init__(
        self,
        device: Device,
        ledger: Ledger,
        sampler: Sampler,
        target: nn.Module,
        newer: Mapping[str, Tensor],
    ) -> None:
        """The `newer` tensors take the place of their namesakes in the draft's checkpoint."""
        self.device, self.ledger, self.sampler = device, ledger, sampler
        self.settings = draft_settings(device.settings)
        self.cached_layers: CachedLayers = {}
        self.passes: list[Pass] = []
        self._target, self._newer = target, dict(newer)

    def load(self, borrowing: Borrowing) -> Any:
        device, settings = self.device, self.settings
        method = settings.vllm_config.model_config.quantization
        if method and method not in composition.current().quantizations():
            raise StartupError(
                f"The draft is quantized by '{method}', which no plugin in use provides.",
                "Use a float draft.",
            )
        assembly.set_up_slots(device, settings)
        loan = Loan(device, settings, self._target, borrowing)
        loader = assembly.weight_loader(device, settings)
        edits = loan, *assembly.model_edits(device, settings)
        self._module, self.cached_layers = load_module(
            device, settings, loader, edits, loan.leaves_out, newer=self._newer
        )
        self._newer = {}  # A drafter may keep its workshop.
        if any(isinstance(layer, RecurrentLayer) for layer in self.cached_layers.values()):
            raise StartupError(
                "The draft has recurrent layers, whose state could not be rolled back.",
                "Use a draft that has only attention.",
            )
        return self._module

    def new_pass(
        self,
        forward: Callable[[Tensor, Tensor, Tensor], Tensor],
        *,
        feature_width: int = 0,
        token_shift: int = 0,
        row_length: int | None = None,
    ) -> Pass:
        device, settings = self.device, self.settings
        shape = settings.max_tokens, feature_width
        inlet = torch.zeros(shape, dtype=settings.dtype, device=device.torch_device)
        model = _DraftModel(settings, self._module, forward, inlet)
        model.token_shift, model.row_length = token_shift, row_length
        stages = assembly.stages(device, settings, model)
        self.passes.append(Pass(device, self.ledger, model, stages))
        return self.passes[-1]


class _DraftModel(Model):
    module: Any
    inlet: Tensor

    def __init__(
        self, settings: Settings, module: nn.Module, call: Callable[..., Tensor], inlet: Tensor
    ) -> None:
        self.module, self.inlet, self.indexes = module, inlet, ()
        self._config = settings.vllm_config
        self._call = call

    def forward(self, tokens: Tensor, positions: Tensor, **others: Tensor) -> Tensor:
        with calling(self._config):
            return self._call(tokens, positions, self.inlet[: len(tokens)])

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.module.compute_logits(hidden)
        return logits.float()
