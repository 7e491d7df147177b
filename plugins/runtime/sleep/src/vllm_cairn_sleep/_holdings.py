"""Finding the tensors that models hold.

Packed and quantized weights are no parameters: they lie in formats and closures of any plugin. So
this follows references, as the garbage collector does.
"""

import gc
import logging
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import TypeGuard

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import GroupCoordinator

from vllm_cairn.device import Device
from vllm_cairn.ledger import Ledger
from vllm_cairn.services import Service, Worker

# These outlive a model, and through some of them everything in the process can be reached.
_SHARED = (
    Device,
    GroupCoordinator,
    Ledger,
    ModuleType,
    Service,
    VllmConfig,
    Worker,
    logging.Logger,
    type,
)


def held_by(models: Iterable[torch.nn.Module]) -> list[Tensor]:
    pending: list[object] = list(models)
    seen: dict[int, object] = {}
    while pending:
        # By type(), because isinstance() wakes lazy proxies.
        if id(value := pending.pop()) in seen or issubclass(type(value), _SHARED):
            continue
        seen[id(value)] = value
        if type(value) is FunctionType:
            pending += value.__closure__, value.__defaults__  # But not its globals.
        else:
            pending += gc.get_referents(value)
        if _is_tensor(value):
            pending.append(value._base)
    return [value for value in seen.values() if _is_tensor(value)]


def _is_tensor(value: object) -> TypeGuard[Tensor]:
    return issubclass(type(value), Tensor)
