"""LoRA adapters that PEFT makes, with PEFT as their oracle."""

from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM
from vllm.lora.request import LoRARequest

from vllm_cairn_testkit.reference import Reference


def tiny_adapter(
    folder: Path, model: str, number: int, **config: Any
) -> tuple[LoRARequest, Reference]:
    """Save one that is seeded by its `number`, for every projection unless `config` differs."""
    base = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    with torch.random.fork_rng([]):
        torch.manual_seed(number)
        adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **config))
    adapted.save_pretrained(str(folder))
    return LoRARequest(f"adapter{number}", number, str(folder)), Reference(adapted.eval())
