"""Why one of vLLM's model classes failed as it was built or first run."""

import re
import traceback
from pathlib import Path
from typing import Any

import vllm

from vllm_cairn.errors import StartupError

_VLLM = Path(vllm.__file__).parent
_LIBRARIES = r"^<|/(torch|transformers)/"
_NO_GPU = r"NVIDIA driver|compiled with CUDA|No CUDA GPUs|dummy base class"
_GPU_PACKAGES = r"(vllm|triton|cuda|cutlass|flashinfer|flash_\w+|deep_gemm|tilelang|aiter)\b"


def refusal_for(error: Exception) -> StartupError | None:
    """None if the fault is of no known kind, or arose in Cairn or a plugin."""
    frames = traceback.extract_tb(error.__traceback__)
    callers = (x for x in reversed(frames) if _is_vllms(x) or not re.search(_LIBRARIES, x.filename))
    if not (last := next(callers, None)) or not _is_vllms(last):
        return None
    if isinstance(error, AttributeError) and hasattr(error.obj, "model_type"):
        return StartupError(
            f"The model's config.json lacks '{error.name}', which vLLM's class for it reads.",
            "Add it there or with --hf-overrides, as the published checkpoint has it.",
        )
    place = Path(last.filename).relative_to(_VLLM.parent)
    if isinstance(error, ImportError) and not _is_for_gpus(error):
        said = " ".join(str(error).split()).rstrip(".")
        return StartupError(
            f"vLLM cannot import what it needs in {place}: {said}.",
            "Install that package, or do without the model or the flag that needs it.",
        )
    if needed := _gpu_code(error, last):
        return StartupError(
            f"vLLM's class for this model needs {needed}, which only a GPU has ({place}).",
            "Serve another model, or install a plugin with a class for this one.",
        )
    return None


def require_split_heads(model: Any) -> None:
    """A class may split a projection among the ranks, and forget the attention beside it."""
    for module in model.modules():
        parts = {type(each).__name__: each for each in module.children()}
        heads = getattr(parts.get("QKVParallelLinear"), "total_num_heads", None)
        if heads and heads != parts["QKVParallelLinear"].num_heads:
            attentions = (each for each in module.children() if hasattr(each, "impl"))
            if any(getattr(each, "num_heads", None) == heads for each in attentions):
                raise StartupError(
                    f"vLLM's {type(module).__name__} cannot share its heads among ranks.",
                    "The nearest that works is --tensor-parallel-size 1.",
                )


def _is_vllms(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(_VLLM)


def _is_for_gpus(error: ImportError) -> bool:
    return bool(re.match(_GPU_PACKAGES, error.name) if error.name else "CUDA" in str(error))


def _gpu_code(error: Exception, frame: traceback.FrameSummary) -> str | None:
    text = str(error)
    if isinstance(error, ImportError):
        missing = re.match(r"cannot import name '(\w+)'", text)
        return (
            missing[1]
            if missing
            else f"the package {error.name or Path(frame.filename).parent.name}"
        )
    # Without a GPU, vLLM leaves a Triton kernel a plain function, which takes no grid.
    if text == "'function' object is not subscriptable":
        kernel = re.search(r"[\w.]+(?=\[)", frame.line or "")
        return f"the Triton kernel {kernel[0] if kernel else f'in {frame.name}'}"
    if operator := re.match(
        r"'_OpNamespace' '(\w+)' .* '(\w+)'|Could not run '(\w+)::(\S+)'", text
    ):
        return "the operator " + "::".join(filter(None, operator.groups()))
    if re.search(_NO_GPU, text):
        return f"CUDA in {frame.name}"
    return "Triton" if re.match(r"module 'triton\b", text) else None
