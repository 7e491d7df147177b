"""Writing out what transformers takes for granted of M-RoPE. vLLM goes by config.json alone."""

import logging
from importlib import import_module
from typing import Any

import torch
from transformers.models.auto.configuration_auto import model_type_to_module_name

_log = logging.getLogger("vllm.cairn.multimodal")


def spell_out_axes(model: Any) -> None:
    """Fill in `mrope_section` and `mrope_interleaved`, where the configuration lacks them."""
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if not rope or {"mrope_section", "mrope_interleaved"} <= rope.keys():
        return
    try:
        rotary = _rotary_of_axes(model)
        sections = getattr(rotary, "mrope_section", None)
        is_interleaved = isinstance(sections, list | tuple) and _interleaves(rotary, len(sections))
    except (AttributeError, ImportError, LookupError, RuntimeError, TypeError):
        _log.debug("transformers has no class that reads this configuration.", exc_info=True)
        return
    if isinstance(sections, dict):  # By the type of layer.
        for kind, own in sections.items():
            rope[kind].setdefault("mrope_section", own)
    elif sections and not model.uses_mrope:
        rope["mrope_section"] = list(sections)
    if is_interleaved:
        rope.setdefault("mrope_interleaved", True)


def _rotary_of_axes(model: Any) -> Any:
    family = model_type_to_module_name(model.hf_config.model_type)
    module = import_module(f"transformers.models.{family}.modeling_{family}")
    for name, maker in vars(module).items():
        if name.endswith("RotaryEmbedding") and "mrope_section" in maker.__init__.__code__.co_names:
            return maker(model.hf_text_config)
    return None


def _interleaves(rotary: Any, axes: int) -> bool:
    """Whether a step along the second axis turns the second channel, and neither beside it."""
    _, sines = rotary(torch.zeros(1), torch.eye(axes, dtype=torch.int64)[1].view(-1, 1, 1))
    return bool(sines.flatten()[:3].bool().tolist() == [False, True, False])
