"""Refusing a tensor-parallel size by which the model cannot be split."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn.errors import StartupError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Keys of config.json that count something which is shared out.
_SPLIT = (
    "num_attention_heads",
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_num_heads",
    "num_heads",
)


def refuse_uneven_split(config: VllmConfig) -> None:
    model, ranks = config.model_config, config.parallel_config.tensor_parallel_size
    counts = {key: getattr(model.hf_text_config, key, None) for key in _SPLIT}
    counts["num_key_value_heads"] = kv_heads = model.get_total_num_kv_heads()

    def obstacle(size: int) -> str | None:
        for key, count in counts.items():
            # Where there are fewer KV heads than ranks, some ranks keep the same one.
            shared = key == "num_key_value_heads" and kv_heads and size % kv_heads == 0
            if isinstance(count, int) and count % size and not shared:
                return key
        return None

    if key := obstacle(ranks):
        sizes = [size for size in range(1, 2 * ranks) if not obstacle(size)]
        nearest = min(sizes, key=lambda size: abs(size - ranks))
        raise StartupError(
            f"The model's {key} is {counts[key]}, which {ranks} ranks cannot share evenly.",
            f"The nearest that works is --tensor-parallel-size {nearest}.",
        )
