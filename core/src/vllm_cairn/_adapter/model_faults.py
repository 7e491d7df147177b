"""Why one of vLLM's model classes failed as it was built or first run."""

import re
import traceback
from pathlib import Path

import vllm

from vllm_cairn.errors import StartupError

_VLLM = Path(vllm.__file__).parent
_LIBRARIES = r"^<|/(torch|transformers)/"
_NO_GPU = r"NVIDIA driver|compiled with CUDA|No CUDA GPUs|dummy base class"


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
    if needed := _gpu_code(error, last):
        place = Path(last.filename).relative_to(_VLLM.parent)
        return StartupError(
            f"vLLM's class for this model needs {needed}, which only a GPU has ({place}).",
            "Serve another model, or install a plugin with a class for this one.",
        )
    return None


def _is_vllms(frame: traceback.FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(_VLLM)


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
