"""What every engine would import anew, were it not imported before the fork."""

from importlib import import_module

from vllm.utils.system_utils import get_mp_context

_MODULES = (
    "matrix.engine.serving",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.qwen3_5",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.v1.executor.multiproc_executor",
    "xgrammar",
)

for _name in _MODULES:
    import_module(_name)

# This ends any OpenMP threads that the imports started. A fork would wait for them for ever.
get_mp_context()
