"""Files that say which expert is in each place: vllm-ascend's JSON, and vLLM's plans."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from pydantic import BaseModel, ValidationError
from vllm.config import EPLBConfig

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings
from vllm_cairn_eplb._options import BalanceOptions, ranks_of


class _Device(BaseModel):
    device_id: int
    device_expert: list[int]


class _Layer(BaseModel):
    layer_id: int
    device_count: int
    device_list: list[_Device]


class _File(BaseModel):
    moe_layer_count: int
    layer_list: list[_Layer]


@attrs.frozen
class ExpertMap:
    path: str
    layers: Sequence[np.ndarray]
    """For each layer that has experts, the one in each place. A rank has a run of places."""


def misfit(path: str, fault: str) -> StartupError:
    return StartupError(
        f"The expert map {path} cannot be used: {fault}.",
        "Record one for this model and these ranks with expert_map_record_path.",
    )


def starting_map(settings: Settings) -> ExpertMap | None:
    config: Any = settings.vllm_config
    if plan := _vllms_plan(config.parallel_config.eplb_config):
        return plan
    if path := settings.options(BalanceOptions).eplb_config.expert_map_path:
        return read(path, config.model_config.get_num_experts(), ranks_of(config.parallel_config))
    return None


def _vllms_plan(given: EPLBConfig) -> ExpertMap | None:
    if not hasattr(EPLBConfig, "initial_placement"):  # It came with vLLM 0.36.
        return None
    from vllm.distributed.eplb import initial_placement

    if not (path := given.initial_placement):
        return None
    plan = initial_placement.load(initial_placement.resolve(path))  # vLLM has checked it.
    return ExpertMap(path, [plan.layers[number] for number in sorted(plan.layers)])


def read(path: str, experts: int, ranks: int) -> ExpertMap:
    try:
        return ExpertMap(path, _layers(json.loads(Path(path).read_bytes()), experts, ranks))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its top level"
        said = "it should be an object" if first["type"] == "model_type" else first["msg"].lower()
        raise misfit(path, f"at {place}, {said}") from None
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise misfit(path, f"it is not JSON ({error})") from None
    except OSError as error:
        raise misfit(path, str(error.strerror).lower()) from None
    except ValueError as error:
        raise misfit(path, str(error)) from None


def write(path: str, layers: Sequence[np.ndarray], ranks: int) -> None:
    """A reader finds the old file or the new one, and never a part."""
    listed = [
        _Layer(
            layer_id=number,
            device_count=ranks,
            device_list=[
                _Device(device_id=rank, device_expert=own)
                for rank, own in enumerate(layer.reshape(ranks, -1).tolist())
            ],
        )
        for number, layer in enumerate(layers)
    ]
    (draft := Path(f"{path}.part")).parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(_File(moe_layer_count=len(listed), layer_list=listed).model_dump_json())
    draft.replace(path)


def _layers(parsed: object, experts: int, ranks: int) -> list[np.ndarray]:
    file = _File.model_validate(parsed)
    if not (listed := sorted(file.layer_list, key=lambda layer: layer.layer_id)):
        raise ValueError("it has no layers")
    if not file.moe_layer_count == len(listed) == len({layer.layer_id for layer in listed}):
        raise ValueError(f"its layer_list does not have {file.moe_layer_count} different layers")
    layers = [_places(layer, experts, ranks) for layer in listed]
    if len(set(map(len, layers))) > 1:
        raise ValueError("its layers differ in their number of redundant experts")
    return layers


def _places(layer: _Layer, experts: int, ranks: int) -> np.ndarray:
    name = f"layer {layer.layer_id}"
    devices = sorted(layer.device_list, key=lambda device: device.device_id)
    if layer.device_count != ranks:
        raise ValueError(f"{name} is for {layer.device_count} ranks, and the experts have {ranks}")
    if [device.device_id for device in devices] != list(range(ranks)):
        raise ValueError(f"{name} does not list each of the devices 0 to {ranks - 1} once")
    if len({len(device.device_expert) for device in devices}) > 1:
        raise ValueError(f"the devices of {name} hold different numbers of experts")
    places = [expert for device in devices for expert in device.device_expert]
    if strays := set(places) - set(range(experts)):
        raise ValueError(f"{name} has expert {min(strays)}, and the model has 0 to {experts - 1}")
    if missing := set(range(experts)) - set(places):
        raise ValueError(f"no device of {name} holds expert {min(missing)}")
    return np.array(places)
