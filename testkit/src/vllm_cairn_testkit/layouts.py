"""Short names for parallel layouts."""

import re
from typing import Any

__all__ = ["arguments_for"]

_SIZES = {
    "TP": "tensor_parallel_size",
    "PP": "pipeline_parallel_size",
    "DP": "data_parallel_size",
    "PCP": "prefill_context_parallel_size",
    "DCP": "decode_context_parallel_size",
}
_OPTIONS: dict[str, dict[str, object]] = {
    "SP": {"enable_flashcomm1": True},
    "FC": {"enable_flashcomm2_parallel_size": 1},
    "A2A": {"expert_exchange": "all_to_all"},
}


def arguments_for(layout: str, graph_mode: str = "FULL") -> dict[str, Any]:
    """Engine arguments for a layout such as "PP2+TP2+SP+EP"."""
    # Few, because a capture on several ranks is slow. Each kind of step still has one.
    graphs: dict[str, Any] = {"decode_cudagraph_capture_request_sizes": [1, 4, 8]}
    graphs |= {"cudagraph_mode": graph_mode, "prefill_cudagraph_capture_token_sizes": [24]}
    arguments: dict[str, Any] = {"additional_config": {}, "compilation_config": graphs}
    for part in layout.split("+"):
        if sized := re.fullmatch(r"(\D+)(\d+)", part):
            arguments[_SIZES[sized[1]]] = int(sized[2])
        elif part == "EP":
            arguments["enable_expert_parallel"] = True
        else:
            arguments["additional_config"] |= _OPTIONS[part]
    return arguments
