"""vLLM's entry points into Cairn. They run while vLLM is still being imported."""

import os
from functools import partial
from pkgutil import resolve_name

from vllm_cairn import startup
from vllm_cairn._adapter import versions
from vllm_cairn.errors import StartupError

_PLATFORM = "vllm_cairn._adapter.platform"


def detect_platform() -> str | None:
    """The name of Cairn's platform class, or None to leave the host to vLLM's own support."""
    if not os.environ.get("CAIRN_DEVICE") and _vllm_has_an_accelerator():
        return None
    # vLLM reduces an exception here to a warning, so the platform finds any fault itself, later.
    # On an unknown vLLM the platform may not even import, and only an exit gets through.
    if error := versions.mismatch():
        raise SystemExit(f"Cairn cannot start: {error}")
    return f"{_PLATFORM}.CairnPlatform"


def _vllm_has_an_accelerator() -> bool:
    try:
        from vllm.platforms import builtin_platform_plugins
    except ImportError:  # An unknown vLLM, which is refused next.
        return False

    for name, detect in builtin_platform_plugins.items():
        try:
            if name != "cpu" and detect():
                return True
        except Exception:  # vLLM also takes a detection that fails for an absent device.
            continue
    return False


def register_models() -> None:
    if versions.mismatch():
        return  # The host is left to vLLM's own support, and the imports below might fail.

    from vllm import ModelRegistry
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.platforms import current_platform

    from vllm_cairn._adapter.speculation import register_methods

    if type(current_platform).__module__ != _PLATFORM:
        return
    try:
        plugins = startup.compose()
        models = plugins.classes("cairn_models")
        methods = plugins.classes("cairn_quantizations")
        drafters = plugins.classes("cairn_drafters")
        connectors = plugins.classes("cairn_connectors")
    except StartupError:
        return  # The platform raises it when an engine is asked for; `vllm --help` still works.
    for architecture, model_class in models.items():
        ModelRegistry.register_model(architecture, model_class)
    for method, config_class in methods.items():
        register_quantization_config(method)(resolve_name(config_class))
    register_methods(drafters)
    KVConnectorFactory._registry |= {n: partial(resolve_name, c) for n, c in connectors.items()}
