"""The model families."""

from typing import Any

import attrs


@attrs.frozen
class Family:
    name: str
    """A model type that the test kit makes: in `architectures`, in `images`, or a dense one."""

    title: str
    attention: bool = True
    experts: bool = False
    mtp: bool = False
    """Whether it has a prediction layer, which the test kit's `tiny_draft` must then make."""

    dspark: bool = False
    """Whether that draft lies in its checkpoint too."""

    tower: bool = False
    config: dict[str, Any] = attrs.field(factory=dict)
    drafts_of: str | None = None
    """The family whose draft models it is given, if the test kit cannot train one on it."""


# So that two ranks have whole groups of quantized inputs.
_WIDE = {"intermediate_size": 128}
_WIDE_EXPERTS = _WIDE | {"moe_intermediate_size": 64}
_WINDOWS = {"num_hidden_layers": 4, "sliding_window": 21, "attn_logit_softcapping": 3.0}

# The plainest come first: a run takes the first that has what its features need.
FAMILIES = (
    Family("llama", "Llama", config=_WIDE | {"num_key_value_heads": 1}),
    Family("qwen3_moe", "Qwen3-MoE", experts=True, config=_WIDE_EXPERTS),
    Family("deepseek_v3", "DeepSeek V3", experts=True, mtp=True, config=_WIDE_EXPERTS),
    Family("gemma2", "Gemma 2", config=_WINDOWS),
    Family("mamba2", "Mamba2", attention=False, drafts_of="llama"),
    Family("qwen3_5", "Qwen3.5", mtp=True, tower=True),
    Family("qwen3_5_moe_text", "Qwen3.5-MoE", experts=True, mtp=True),
    Family("kimi_k3", "Kimi K3", experts=True, tower=True),
    Family("deepseek_v32", "DeepSeek V3.2", experts=True, mtp=True),
    Family("deepseek_v4", "DeepSeek V4", experts=True, mtp=True, dspark=True),
    Family("deepseek_v41", "DeepSeek V4.1", experts=True, dspark=True),
)

BY_NAME = {family.name: family for family in FAMILIES}


def family_of(run: frozenset[str]) -> Family:
    return next(family for family in FAMILIES if family.name in run)
