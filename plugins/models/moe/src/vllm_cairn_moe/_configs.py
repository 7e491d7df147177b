"""Where a config.json that transformers wrote says less than vLLM's DeepSeek class reads."""

from typing import Any

# transformers builds these into the format. vLLM would take their absence for softmax routing.
_DEEPSEEK_V3 = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_LIKE_V3 = "deepseek_v3", "deepseek_v32", "deepseek_mtp", "glm_moe_dsa"
_IMPLIED = dict.fromkeys(_LIKE_V3, _DEEPSEEK_V3)


def complete_routing(config: Any) -> None:
    for key, value in _IMPLIED.get(config.model_type, {}).items():
        setattr(config, key, getattr(config, key, value))
    # vLLM limits the choice to groups whatever the method.
    if getattr(config, "topk_method", None) == "greedy":
        config.n_group = config.topk_group = 1
