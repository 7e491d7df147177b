"""Placing a model's experts before they load, and making sure that they can move."""

from typing import Any

from torch import nn
from vllm.distributed import get_ep_group, get_pp_group

from vllm_cairn import StartupError
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.device import Device
from vllm_cairn.loading import ModelEdit
from vllm_cairn.settings import Settings
from vllm_cairn.step import Stage
from vllm_cairn_eplb._maps import ExpertMap, misfit, starting_map
from vllm_cairn_eplb._options import BalanceOptions
from vllm_cairn_eplb._placement import MappedExperts
from vllm_cairn_eplb._recording import Recorder
from vllm_cairn_eplb._stage import BalanceStage, Layer, MappingStage
from vllm_cairn_moe.experts import Experts

_STAGE = "expert_balancing"
_FIXED = "Start without --enable-eplb and dynamic_eplb. A map in expert_map_path still works."


def stages_of(model: nn.Module) -> list[Stage]:
    """All passes of a model have the same one."""
    return [vars(model)[_STAGE]] if _STAGE in vars(model) else []


class BalanceEdit(ModelEdit):
    def __init__(self, settings: Settings, device: Device) -> None:
        self._settings, self._device = settings, device
        self._options = settings.options(BalanceOptions).eplb_config

    def built(self, model: nn.Module) -> None:
        self._layers = [
            (layer, layer.placement)
            for layer in model.modules()
            if isinstance(layer, Experts) and isinstance(layer.placement, MappedExperts)
        ]
        own = [placement.places for _, placement in self._layers]
        self._places: list[list[int]] = from_every_rank(own, get_pp_group())
        if not self._settings.is_draft and (start := starting_map(self._settings)):
            self._follow(start)

    def loaded(self, model: nn.Module) -> None:
        placements = [placement for _, placement in self._layers]
        _require_alike(
            [placement.layout.tolist() for placement in placements],
            "The ranks have read different expert maps.",
            "Copy one file to all hosts.",
        )
        if self._options.dynamic_eplb and any(self._places):
            vars(model)[_STAGE] = self._balancing()
        elif placements:
            vars(model)[_STAGE] = MappingStage(placements[0].tokens)

    def _follow(self, start: ExpertMap) -> None:
        model: Any = self._settings.vllm_config.model_config
        text, needed = model.hf_text_config, sum(map(len, self._places))
        # vllm-ascend records those of an MTP draft too.
        keys = "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"
        if not 0 <= len(start.layers) - needed <= max(getattr(text, key, 0) or 0 for key in keys):
            fault = f"it has {len(start.layers)} layers, and the model has experts in {needed}"
            raise misfit(start.path, fault)
        first = sum(map(len, self._places[: get_pp_group().rank_in_group]))
        for (_, placement), layout in zip(self._layers, start.layers[first:], strict=False):
            if (len(layout), layout.max() + 1) != (placement.places, placement.count):
                raise misfit(start.path, f"the model has a layer of {placement.count} experts")
            placement.adopt(layout)

    def _balancing(self) -> BalanceStage:
        held = [layer.movable() for layer, _ in self._layers]
        _require_alike(
            [[(x.shape, x.dtype) for x in each or ()] for each in held],
            "The ranks have packed their experts differently, so none can move to another.",
            _FIXED,
        )
        if None in held:
            raise StartupError("The format of the experts' weights does not let them move.", _FIXED)
        layers = [
            Layer(placement, tensors or [])
            for (_, placement), tensors in zip(self._layers, held, strict=True)
        ]
        path, ranks, recorder = self._options.expert_map_record_path, get_ep_group(), None
        if path and ranks.is_first_rank and not self._settings.is_draft:
            recorder = Recorder(path, self._places, ranks.world_size)
        depth = max(map(len, self._places))
        return BalanceStage(self._settings, self._device, layers, depth, recorder)


def _require_alike(value: object, cause: str, remedy: str) -> None:
    if any(each != value for each in from_every_rank(value, get_ep_group())):
        raise StartupError(cause, remedy)
