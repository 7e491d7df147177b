"""What every engine would import anew, were it not imported before the fork."""

from importlib import import_module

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
