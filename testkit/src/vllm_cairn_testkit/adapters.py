"""Tiny LoRA adapters."""

import json
import re
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from vllm.lora.request import LoRARequest

from vllm_cairn_testkit.reference import Reference

__all__: list[str] = []


def tiny_adapter(
    folder: Path, model: str, number: int, **config: Any
) -> tuple[LoRARequest, Reference]:
    """One from PEFT, its oracle. `number` seeds it, and `config` may name fewer projections."""
    base = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    config = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config
    with torch.random.fork_rng([]):
        torch.manual_seed(number)
        adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **config))
        for name, table in adapted.named_parameters():
            if "lora_embedding" in name:  # They would dwarf a tiny model's embedding.
                table.data *= 0.2
    adapted.save_pretrained(str(folder))
    return LoRARequest(f"adapter{number}", number, str(folder)), Reference(adapted.eval())


def adapter_by_names(folder: Path, model: Path, layers: str) -> dict[str, torch.Tensor]:
    """For a model that PEFT cannot load: adapt the matrices whose names end in `layers`, a regex.

    Returns the checkpoint's tensors with the adapter added in.
    """
    tensors, rank = load_file(model / "model.safetensors"), 4
    halves: dict[str, torch.Tensor] = {}
    generator, targets = torch.Generator().manual_seed(0), set()
    for name, weight in sorted(tensors.items()):
        if layer := re.match(rf".*\.({layers})(?=\.weight$)", name):
            (rows, columns), prefix = weight.shape, f"base_model.model.{layer[0]}"
            down = torch.randn(rank, columns, generator=generator) / columns**0.5
            up = 0.2 * torch.randn(rows, rank, generator=generator)
            halves |= {f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}
            tensors[name] = weight + up @ down
            targets.add(layer[0].rpartition(".")[2])
    folder.mkdir(exist_ok=True)
    save_file(halves, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return tensors
