"""vLLM's view of the device."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Set
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_cairn import startup
from vllm_cairn._adapter import config, older_flags, refusals, reporting, server_end
from vllm_cairn.errors import StartupError

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.kernel import IrOpPriorityConfig


def _hide_triton() -> None:
    """vLLM would run its kernels for GPUs, and cannot be imported beside an older Triton."""
    # Both hide every GPU, but with an empty list vLLM needs no driver.
    if not os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip():
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    with suppress(Exception):  # vLLM does without a Triton that is absent or broken.
        # Triton's own modules have the real table by now.
        vars(import_module("triton.backends"))["backends"] = {}


class CairnPlatform(Platform):
    _enum = PlatformEnum.OOT

    # What vLLM is told until a fault in the plugins can be raised.
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    # validate_request is not told the model, so this is the largest that the process has seen.
    _vocabulary = 0
    _features: Set[str] = frozenset()

    def __init__(self) -> None:
        _hide_triton()
        # torch's warning that it finds no CUDA, when a dependency of vLLM imports its build tools.
        logging.getLogger("torch.utils.cpp_extension").addFilter(
            lambda record: not record.getMessage().startswith("No CUDA runtime")
        )
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        try:
            device = startup.device_class(startup.compose())
        except StartupError:
            return  # pre_register_and_update raises it again.
        device.prepare_process()
        cls = type(self)  # vLLM reads these from class methods too.
        cls.device_name = cls.device_type = device.torch_type
        cls.dispatch_key = device.dispatch_key
        cls.dist_backend = device.collectives
        if variable := device.visibility_variable:
            cls.device_control_env_var = variable
            cls.ray_noset_device_env_vars = [f"RAY_EXPERIMENTAL_NOSET_{variable}"]
        cls.ray_device_key = device.ray_resource or ""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        # Cairn compiles nothing. Only with this set does vLLM keep the piecewise graph modes then.
        os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"
        os.environ.setdefault("VLLM_COMPUTE_NANS_IN_LOGITS", "1")  # For vllm:corrupted_requests.
        if parser is None:
            config.check_installation(startup.compose())
        else:
            reporting.print_startup_errors_plainly()
            server_end.add_to_server(parser)
            older_flags.add_to(parser)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        # vLLM also builds an empty configuration, to read defaults from.
        if vllm_config.model_config is not None:
            config.apply_defaults(vllm_config, plugins := startup.compose())
            cls._features = plugins.features()
            server_end.watch_the_server()
            cls._vocabulary = max(cls._vocabulary, vllm_config.model_config.get_vocab_size())

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        """Keep the block size: the device fits its kernel blocks to it."""

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm.exceptions import VLLMValidationError

        provided, vocabulary = cls._features, cls._vocabulary
        for parameter, why in refusals.objections(processed_inputs, params, vocabulary, provided):
            raise VLLMValidationError(why, parameter=parameter)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        return "vllm_cairn._adapter.attention.CairnBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_cairn._adapter.communicator.CairnCommunicator"

    @classmethod
    def get_kv_cache_config_builder_cls(cls, vllm_config: VllmConfig) -> str:
        return "vllm_cairn._adapter.cache_planning.CacheBuilder"

    @classmethod
    def import_kernels(cls) -> None:
        """Skip vLLM's CUDA extensions."""

    @classmethod
    def import_ir_kernels(cls) -> None:
        from vllm_cairn._builtin.layers import register_norms

        register_norms()

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: VllmConfig) -> IrOpPriorityConfig:
        from vllm.config.kernel import IrOpPriorityConfig

        ours = ["cairn", "native"]
        return IrOpPriorityConfig.with_default(["native"], rms_norm=ours, fused_add_rms_norm=ours)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return startup.device_offer(startup.compose()).name

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        startup.device_class(startup.compose()).select(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """None, or NIXL would confine the worker to one core of each node."""
        return []

    def is_xpu(self) -> bool:
        """Only to vLLM's list of the platforms that have experts without a gate."""
        return sys._getframe(1).f_code.co_qualname == "FusedMoEConfig.__post_init__"

    def is_sleep_mode_available(self) -> bool:
        return True  # If no plugin provides it, Cairn's own refusal says which does.

    @classmethod
    def supports_eplb(cls) -> bool:
        return True  # Likewise.

    @classmethod
    def check_and_update_eplb_config(cls, parallel_config: Any) -> None:
        """Leave it as the user gave it, for the plugin to judge."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def support_static_graph_mode(cls) -> bool:
        return True
