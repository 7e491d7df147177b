"""What PEFT saves in an adapter's folder."""

import json
from collections import defaultdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from vllm.lora.peft_helper import PEFTHelper

from vllm_cairn.checkpoints import checkpoint_folder, stored_tensors
from vllm_cairn.settings import Settings

_PREFIX = "base_model.model."
_HALVES = {".lora_A.weight": 0, ".lora_B.weight": 1, ".lora_embedding_A": 0, ".lora_embedding_B": 1}
_COPY = ".base_layer.weight"
_ROWS_AT_ONCE = 4096


def config_in(folder: Path) -> PEFTHelper:
    file = folder / "adapter_config.json"
    try:
        fields = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file.name} is not JSON: {error}") from None
    if not isinstance(fields, dict) or fields.get("peft_type", "LORA") != "LORA":
        raise ValueError(f"{file.name} does not describe a LoRA adapter")
    config: PEFTHelper = PEFTHelper.from_dict(fields)
    return config


def pairs_in(folder: Path, settings: Settings) -> dict[str, tuple[Tensor, Tensor]]:
    """By module: [rank, inputs] and [outputs, rank]."""
    file, older = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    if older.exists() and not file.exists():
        tensors = torch.load(older, "cpu", weights_only=True)
    else:
        tensors = load_file(file)
    halves: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if ending := next(filter(key.endswith, _HALVES), None):
            halves[key.removeprefix(_PREFIX).removesuffix(ending)][_HALVES[ending]] = tensor
        elif not key.endswith(_COPY):
            raise ValueError(f"it has {key}, which is not one of a layer's two matrices")
        elif not _is_in_checkpoint(tensor, settings):
            raise ValueError(
                f"it would replace a matrix by {key}, which differs from the checkpoint's. If that "
                "was not trained, save the adapter with save_embedding_layers=False"
            )
    for name, found in halves.items():
        if len(found) != 2:
            raise ValueError(f"it has only one of the two matrices for {name}")
    if not halves:
        raise ValueError("it has no matrices")
    return {name: (found[0], found[1]) for name, found in halves.items()}


def _is_in_checkpoint(copy: Tensor, settings: Settings) -> bool:
    """PEFT saves an adapted embedding or head too. A tied one is stored under another name."""
    for name, stored in stored_tensors(checkpoint_folder(settings.vllm_config)).items():
        if stored.shape == copy.shape:
            with safe_open(stored.file, "pt") as opened:
                runs = (each.split(_ROWS_AT_ONCE) for each in (copy, opened.get_tensor(name)))
                # Either may have been rounded to 16 bits.
                pairs = zip(*runs, strict=True)
                if all(a.float().allclose(b.float(), 2**-7, 2**-23) for a, b in pairs):
                    return True
    return False
