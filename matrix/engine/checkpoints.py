"""A family's tiny model with its adapter, and its drafts."""

import json
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from matrix.families import Family
from vllm_cairn_testkit.architectures import ARCHITECTURES, tiny_architecture
from vllm_cairn_testkit.checkpoints import SIZES, tiny_checkpoint
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.images import tiny_seeing
from vllm_cairn_testkit.reference import Reference

# Projections that are split among ranks, so that every layout takes an adapter for them.
_ADAPTED = re.compile(r".*\.([qvo]_proj|q_b_proj|wq_b|in_proj|out_proj)(?=\.weight$)")
_RANK = 4
# The test kit's other DFlash has a sliding window, which would rule DCP out.
_KINDS = {"dflash": "dflash_zlab"}


def make(family: Family, what: str, model: Path, folder: Path) -> None:
    """`what` is "model", or the speculative method of a draft for `model`."""
    if what == "model":
        _model(family, folder)
        _adapter(folder, folder / "adapter")
    else:
        _draft(family, what, model, folder)


def _model(family: Family, folder: Path) -> None:
    if family.tower:
        (folder / "placeholder.txt").write_text(tiny_seeing(folder, family.name).placeholder)
    else:
        _language_model(family, folder)


def _language_model(family: Family, folder: Path, **config: int) -> Reference:
    if family.name in ARCHITECTURES:
        return tiny_architecture(folder, family.name, **family.config, **config)[1]
    return Reference(tiny_checkpoint(folder, family.name, **family.config))


def _adapter(model: Path, folder: Path) -> None:
    """Made from the tensors' names, because PEFT cannot load every family."""
    torch.manual_seed(0)
    tensors, targets = {}, set()
    for name, weight in sorted(load_file(model / "model.safetensors").items()):
        if layer := _ADAPTED.match(name):
            (rows, columns), prefix = weight.shape, f"base_model.model.{layer[0]}"
            tensors[f"{prefix}.lora_A.weight"] = torch.randn(_RANK, columns) / columns**0.5
            tensors[f"{prefix}.lora_B.weight"] = 0.2 * torch.randn(rows, _RANK)
            targets.add(layer[1])
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": _RANK, "lora_alpha": _RANK, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"peft_type": "LORA"}))


def _draft(family: Family, method: str, model: Path, folder: Path) -> None:
    kind, text = _KINDS.get(method, method), Path(tempfile.mkdtemp())
    if not family.tower:
        tiny_draft(folder, kind, str(text), _language_model(family, text))
        return

    # The test kit trains on a language model alone, and for a vocabulary without image tokens.
    size = json.loads((model / "config.json").read_text())["text_config"]["vocab_size"]
    if family.name in ARCHITECTURES:
        reference = _language_model(family, text, vocab_size=size)
    else:
        reference = Reference(str(model))
        shutil.copy(model / "model.safetensors", text)
        AutoConfig.from_pretrained(model).get_text_config().save_pretrained(text)
    with (
        mock.patch("vllm_cairn_testkit._speculators.VOCABULARY", size),
        mock.patch.dict(SIZES, vocab_size=size),
    ):
        tiny_draft(folder, kind, str(text), reference)
    if method == "mtp":
        _put_the_tower_back(model, folder)


def _put_the_tower_back(model: Path, folder: Path) -> None:
    """`folder` has every tensor, but the configuration of the language model alone."""
    config = json.loads((model / "config.json").read_text())
    config["text_config"] = json.loads((folder / "config.json").read_text())
    others = shutil.ignore_patterns("*.safetensors", "adapter")
    shutil.copytree(model, folder, ignore=others, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
