"""What takes the place of the parts of vLLM that would read weights or reach other servers."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import ModelConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from vllm_cairn_planner._checkpoint import is_quantized


def install(model: ModelConfig, note: Callable[[Any], None]) -> None:
    """`note` gets each model in place of its weights being read."""

    @register_model_loader("dummy")
    class NoWeights(BaseModelLoader):
        def download_model(self, model_config: Any) -> None:
            """There is nothing to fetch."""

        def load_weights(self, model: Any, model_config: Any) -> None:
            note(model)

    mock.patch.object(KVConnectorFactory, "create_connector", _idle_connector).start()
    # It would wait for the first rank of the stage, which is absent.
    mock.patch.object(kv_transfer_state, "_sync_engine_id_across_tp").start()
    if is_quantized(Path(model.model)):
        _keep_routers_in_floats()


def _keep_routers_in_floats() -> None:
    """Quantizers leave them so, which often shows only in the weights' files."""
    build = GateLinear.__init__

    def in_floats(self: GateLinear, *args: Any, **options: Any) -> None:
        options["quant_config"] = None
        build(self, *args, **options)

    mock.patch.object(GateLinear, "__init__", in_floats).start()


class SizesOnTheHost(TorchFunctionMode):
    """A class may work a layer's size out in floats, of which a planned card keeps no values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_size = func is torch.tensor and args and type(args[0]) is int
        if is_size and kwargs.get("dtype") is torch.float32:
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)


def _idle_connector(config: Any, role: Any, kv_cache_config: Any) -> Any:
    """It has the real one's name and overrides the same methods, but each does nothing."""
    real = KVConnectorFactory.get_connector_class(config.kv_transfer_config)
    overrides = {
        name: lambda *args, inherited=method, **kwargs: inherited(*args, **kwargs)
        for name, method in vars(KVConnectorBase_V1).items()
        if inspect.isfunction(method) and getattr(real, name) is not method
    }
    return type(real.__name__, (KVConnectorBase_V1,), overrides)(config, role, kv_cache_config)
