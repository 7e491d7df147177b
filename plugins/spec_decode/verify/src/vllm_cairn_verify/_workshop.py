"""Building a drafter's model, and its passes."""

import copy
import logging
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed.parallel_state import single_pp_stage
from vllm.model_executor.layers.quantization import get_quantization_config

from vllm_cairn import StartupError
from vllm_cairn.adapted import forward_context, load_model, read_checkpoint
from vllm_cairn.device import Device
from vllm_cairn.drafting import Borrowing, Drafter, Workshop
from vllm_cairn.loading import Tensors
from vllm_cairn.model import Model
from vllm_cairn.passes import Pass
from vllm_cairn.runner import RunnerParts
from vllm_cairn.settings import Settings
from vllm_cairn.states import RecurrentLayer
from vllm_cairn_verify._basis import AcrossRotation, Bridge, Change
from vllm_cairn_verify._embeddings import SharedEmbeddings
from vllm_cairn_verify._options import DraftOptions

_log = logging.getLogger("vllm.cairn.verify")

_LEAST_QUANTIZED_WIDTH = 512  # A narrower model's pass is mostly Python.


def drafter_class(settings: Settings) -> type[Drafter]:
    spec: Any = settings.vllm_config.speculative_config
    names = settings.plugins.classes("cairn_drafters")
    found: type[Drafter] = resolve_name(names[spec.custom_method or spec.method])
    return found


def with_drafter(parts: RunnerParts, weights: Tensors | None) -> RunnerParts:
    if quantization := _faster_quantization(parts.device):
        try:
            built = _with_drafter(parts, weights, quantization)
        except StartupError as refusal:
            cause = refusal.cause
        else:
            _log.info("The draft is quantized to %s, which cannot change the text.", quantization)
            return built
    built = _with_drafter(parts, weights, None)
    if quantization:  # Only now is it known that the format was at fault.
        _log.info("The draft stays in floats, as %s is refused: %s", quantization, cause)
    return built


def _faster_quantization(device: Device) -> str | None:
    """For a float model of its own. Other drafts are small, and share the target's tables."""
    settings = device.settings
    spec: Any = settings.vllm_config.speculative_config
    if spec.method != "draft_model" or not settings.options(DraftOptions).quantize_draft:
        return None
    draft = spec.draft_model_config
    if draft.quantization or draft.get_hidden_size() < _LEAST_QUANTIZED_WIDTH:
        return None
    provided = settings.plugins.classes("cairn_quantizations")
    return next((method for method in device.fast_quantizations if method in provided), None)


def _with_drafter(parts: RunnerParts, weights: Tensors | None, method: str | None) -> RunnerParts:
    workshop = _DraftWorkshop(parts, _draft_settings(parts.device.settings, method), weights)
    drafter = drafter_class(parts.device.settings)(workshop)
    if change := workshop.change_of_features():
        drafter = AcrossRotation(drafter, change)
    workshop.newer = {}  # A drafter may keep its workshop.
    workshop.bridge.forget_matrices()
    return attrs.evolve(parts, drafter=drafter, draft_passes=workshop.passes)


def _draft_settings(settings: Settings, quantization: str | None) -> Settings:
    config: Any = copy.copy(settings.vllm_config)
    spec = config.speculative_config
    # It reads every token of the target, so its tables must be as long.
    config.model_config = copy.copy(spec.draft_model_config)
    config.model_config.max_model_len = settings.max_length
    config.load_config = spec.draft_load_config or config.load_config
    if quantization:  # vLLM's way would ask the hub for files that a float draft does without.
        config.model_config.quantization = quantization
        config.quant_config = get_quantization_config(quantization).from_config({})
    else:
        config.quant_config = VllmConfig.get_quantization_config(
            config.model_config, config.load_config
        )
    parallel = config.parallel_config = copy.copy(config.parallel_config)
    parallel.pipeline_parallel_size = 1
    parallel.enable_expert_parallel &= config.model_config.is_moe
    compilation = config.compilation_config = copy.copy(config.compilation_config)
    compilation.static_forward_context, compilation.static_all_moe_layers = {}, []
    if spec.enforce_eager:
        compilation.cudagraph_mode = CUDAGraphMode.NONE
    return attrs.evolve(settings, vllm_config=config, is_draft=True)


class _DraftWorkshop(Workshop):
    def __init__(self, parts: RunnerParts, settings: Settings, weights: Tensors | None) -> None:
        self.device, self.ledger, self.sampler = parts.device, parts.ledger, parts.sampler
        self.settings = settings
        self.passes: list[Pass] = []
        self._target = parts.target.model.module
        self.bridge = Bridge(self.device, self.settings, self._target)
        self._has_taps = bool(drafter_class(self.settings).taps(self.device.settings).layers)
        self._borrows = False
        # A draft that lies in the target's checkpoint, as an MTP layer does, is reloaded with it.
        target = parts.device.settings.vllm_config.model_config
        is_shared = self.settings.vllm_config.model_config.model == target.model
        self.newer = dict(weights or ()) if is_shared else {}

    def load(self, borrowing: Borrowing) -> Any:
        device, settings = self.device, self.settings
        method = settings.vllm_config.model_config.quantization
        provided = settings.plugins.classes("cairn_quantizations")
        if method and method not in provided:
            raise StartupError(
                f"The draft is quantized by '{method}', which no plugin in use provides.",
                "Use a float draft.",
            )
        shared = SharedEmbeddings(device, settings, self._target, borrowing, self.bridge)
        self._borrows = borrowing != "nothing"

        def read(settings: Settings, module: nn.Module) -> Tensors:
            for name, tensor in read_checkpoint(settings, module):
                if not shared.leaves_out(name):
                    yield name, self.newer.get(name, tensor)

        with single_pp_stage():  # Or vLLM's classes would build only this stage's share of it.
            self._module = load_model(device, settings, [shared], read)
        if any(isinstance(layer, RecurrentLayer) for layer in self._module.modules()):
            raise StartupError(
                "The draft has recurrent layers, whose state could not be rolled back.",
                "Use a draft that has only attention.",
            )
        return self._module

    def change_of_features(self) -> Change:
        """A draft model that borrows nothing and has no taps reads only tokens."""
        if self._has_taps:
            return self.bridge.out_of_layers
        return self.bridge.out_of_model() if self._borrows else None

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
        input_buffer = torch.zeros(shape, dtype=settings.dtype, device=device.torch_device)
        change = self.bridge.into_each_pass() if feature_width and not self._has_taps else None
        model = _DraftModel(settings, self._module, forward, input_buffer, change)
        model.token_shift, model.row_length = token_shift, row_length
        stages = settings.plugins.ordered(
            "cairn_stages", settings=settings, device=device, model=model
        )
        self.passes.append(Pass(device, self.ledger, model, stages))
        return self.passes[-1]


class _DraftModel(Model):
    module: Any
    input_buffer: Tensor

    def __init__(
        self,
        settings: Settings,
        module: nn.Module,
        call: Callable[..., Tensor],
        input_buffer: Tensor,
        change: Change,
    ) -> None:
        self.module, self.input_buffer, self.indexes = module, input_buffer, ()
        self._config = settings.vllm_config
        self._call, self._change = call, change

    def forward(self, tokens: Tensor, positions: Tensor, **others: Tensor) -> Tensor:
        features = self.input_buffer[: len(tokens)]
        with forward_context(self._config), single_pp_stage():
            return self._call(
                tokens, positions, self._change(features) if self._change else features
            )

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.module.compute_logits(hidden)
        return logits.float()
