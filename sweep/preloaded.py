"""What every trial would import anew, were it not imported before the fork."""

import gc
from importlib import import_module

from vllm.utils.system_utils import get_mp_context

_MODULES = (
    "sweep.trials",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.model_executor.models.qwen3_5",
    "vllm.model_executor.models.transformers",
    "vllm.v1.engine.core",
    "vllm_cairn._adapter.worker",
)

for _name in _MODULES:
    import_module(_name)

# This ends any OpenMP threads that the imports started. A fork would wait for them for ever.
get_mp_context()
gc.freeze()
