"""A family's tiny model with its adapter, its drafts, and its quantized copies."""

import json
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import load_file
from transformers import AutoConfig

from matrix.families import Family
from matrix.runs import Run
from vllm_cairn_testkit import quantized_checkpoints as formats
from vllm_cairn_testkit.adapters import adapter_by_names
from vllm_cairn_testkit.architectures import ARCHITECTURES, tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.dequantizing import dequantized_copy
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.images import tiny_seeing
from vllm_cairn_testkit.reference import Reference

# Projections that are split among ranks, so that every layout takes an adapter for them.
_ADAPTED = r"[qvo]_proj|q_b_proj|attn\.wq_b|wo_b|in_proj|out_proj"
# The test kit's other DFlash has a sliding window, which would rule DCP out.
_KINDS = {"dflash": "dflash_zlab"}
_FORMATS = {
    "w4a8": formats.modelslim_w4a8(),
    "w4a16": formats.compressed(symmetric=False),
    "fp8": formats.fp8(),
    "mxfp4": formats.mxfp4(),
}


def in_format(run: Run, model: str, folder: Path) -> str:
    """The checkpoint to serve: `model`, or a copy in `folder` with the run's format of weights."""
    if not (format := next((_FORMATS[name] for name in run if name in _FORMATS), None)):
        return model
    tensors = load_file(Path(model, "model.safetensors"))

    def format_of(layer: str) -> formats.Format | None:
        has_whole_groups = tensors[f"{layer}.weight"].shape[1] % 64 == 0  # On two ranks.
        return format if has_whole_groups and "vis" not in layer else None

    return formats.quantized_copy(model, folder, format, format_of)


def make(family: Family, what: str, model: Path, folder: Path) -> None:
    """`what` is "model", or the speculative method of a draft for `model`.

    After a "+" may follow the format of weights whose answers the draft is to learn.
    """
    if what == "model":
        _model(family, folder)
        adapter_by_names(folder / "adapter", folder, _ADAPTED)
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


def _draft(family: Family, what: str, model: Path, folder: Path) -> None:
    text, (method, _, format) = Path(tempfile.mkdtemp()), what.partition("+")
    if not family.tower:
        reference = _language_model(family, text)
    elif family.name in ARCHITECTURES:  # The test kit trains on a language model alone.
        size = json.loads((model / "config.json").read_text())["text_config"]["vocab_size"]
        reference = _language_model(family, text, vocab_size=size)
    else:
        reference = Reference(str(model))
        shutil.copy(model / "model.safetensors", text)
        AutoConfig.from_pretrained(model).get_text_config().save_pretrained(text)
    if format:
        rounded = in_format(frozenset([format]), str(text), Path(tempfile.mkdtemp()))
        reference = Reference(dequantized_copy(rounded, Path(tempfile.mkdtemp())))
    # With one KV head, tensor-parallel ranks can share the draft's cache out.
    tiny_draft(folder, _KINDS.get(method, method), str(text), reference, num_key_value_heads=1)
    if family.tower and method == "mtp":
        _put_the_tower_back(model, folder)


def _put_the_tower_back(model: Path, folder: Path) -> None:
    """`folder` has every tensor, but the configuration of the language model alone."""
    config = json.loads((model / "config.json").read_text())
    config["text_config"] = json.loads((folder / "config.json").read_text())
    others = shutil.ignore_patterns("*.safetensors", "adapter")
    shutil.copytree(model, folder, ignore=others, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
