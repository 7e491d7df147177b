"""What ModelSlim does to a float checkpoint before it rounds it. The model's answers stay."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from vllm_cairn_testkit.int8_checkpoints import DESCRIPTION, modelslim_copy

__all__: list[str] = []

ROTATION = "optional/quarot.safetensors"

# The matrices that take each norm's output, by their names within its layer.
_READERS = {
    "input_layernorm": r"self_attn\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa)",
    "post_attention_layernorm": r"mlp\.(.*(gate|up)_proj|gate)",
    "self_attn.q_a_layernorm": r"self_attn\.q_b_proj",
    "shared_head.norm": r"shared_head\.head",
}
_STREAM_READERS = {
    "attn_norm": r"attn\.(wq_a|wkv|(indexer\.)?compressor\.w(gate|kv)|indexer\.weights_proj)",
    "ffn_norm": r"ffn\.(gate|.*\.w[13])",
    "norm": "head",
    "enorm": "e_proj",
    "hnorm": "h_proj",
}


def shifted_copy(source: str, folder: Path) -> str:
    """Each norm gets a bias, which biases of the layers after it take out. Experts have none."""
    tensors, draws = _copied(source, folder), torch.Generator().manual_seed(0)
    for norm, readers in _norms(tensors).items():
        if not readers or any(".experts." in each or "head" in each for each in readers):
            continue
        shift = tensors[f"{norm}.bias"] = torch.randn(
            len(tensors[f"{norm}.weight"]), generator=draws
        )
        for layer in readers:
            own = tensors.get(f"{layer}.bias", 0)
            tensors[f"{layer}.bias"] = own - tensors[f"{layer}.weight"] @ shift
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def rotated_copy(source: str, folder: Path, final_norm: bool = False) -> str:
    """A ModelSlim checkpoint in floats. With `final_norm`, it keeps that as `rot.weight`."""
    tensors = _copied(source, scratch := folder / "float")
    head = tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"].clone())
    width, last = head.shape[1], tensors["model.norm.weight"]
    turn = _rotation(width)
    for name in [name for name in tensors if name.endswith("shared_head.norm.weight")]:
        tensors[name.replace(".norm.", ".head.")] = head.clone()

    for norm, readers in (_norms(tensors) | {"model.norm": ["lm_head"]}).items():
        for layer in readers if "q_a_layernorm" not in norm else ():
            tensors[f"{layer}.weight"] = (
                tensors[f"{layer}.weight"] * tensors[f"{norm}.weight"] @ turn
            )
        if "q_a_layernorm" not in norm:
            tensors[f"{norm}.weight"] = torch.ones(width)
    for name, tensor in list(tensors.items()):
        if name.endswith("embed_tokens.weight"):
            tensors[name] = tensor @ turn
        elif re.search(r"\.(o|down)_proj\.", name):
            tensors[name] = turn.T @ tensor
        elif name.endswith("eh_proj.weight"):
            norms = [name.replace("eh_proj", each) for each in ("enorm", "hnorm")]
            folded = tensor * torch.cat([tensors[each] for each in norms])
            tensors[name] = turn.T @ folded @ torch.block_diag(turn, turn)
            tensors |= {each: torch.ones(width) for each in norms}
    _describe(tensors, scratch, folder)
    if final_norm:
        save_file({"rot.weight": turn.T * last @ turn}, folder / "rot.safetensors")
    return declare_rotation(folder, turn, is_rot_used=final_norm)


def rotated_streams_copy(source: str, folder: Path) -> str:
    """The same for DeepSeek V4 and V4.1. An MTP layer gets both tables, as ModelSlim gives it."""
    tensors = _copied(source, scratch := folder / "float")
    turn = _rotation(width := tensors["head.weight"].shape[1])
    if "mtp.0.enorm.weight" in tensors:
        tensors["mtp.0.head.weight"] = tensors["head.weight"].clone()
        tensors["mtp.0.emb.tok_emb.weight"] = tensors["embed.weight"].clone()
    for norm in list(tensors):
        home, last = re.findall(r"(.*?)(\w*)(?:\.weight)?$", norm)[0]
        if last in _STREAM_READERS and re.fullmatch(r"(\w+\.\d+\.)?", home):
            readers = re.compile(rf"{re.escape(home)}({_STREAM_READERS[last]})\.weight")
            for name in filter(readers.fullmatch, tensors):
                tensors[name] = tensors[name] * tensors[norm] @ turn
            tensors[norm] = torch.ones(width)
    for name, tensor in tensors.items():
        if re.search(r"^embed\.|tok_emb|_fn$", name):
            tensors[name] = (tensor.unflatten(1, (-1, width)) @ turn).flatten(1)
        elif re.search(r"\.(wo_b|w2|[eh]_proj)\.", name):
            tensors[name] = turn.T @ tensor
        elif name.endswith("engram.wkv.weight"):  # Its last rows give the value.
            tensor[-width:] = turn.T @ tensor[-width:]
    _describe(tensors, scratch, folder)
    return declare_rotation(folder, turn)


def declare_rotation(folder: Path, matrix: Tensor, **others: Any) -> str:
    (folder / ROTATION).parent.mkdir()
    save_file({"global_rotation": matrix.contiguous()}, folder / ROTATION)
    entries = json.loads((folder / DESCRIPTION).read_text())
    entries["optional"] = {"quarot": {"rotation_map": {"global_rotation": ROTATION}}}
    (folder / DESCRIPTION).write_text(json.dumps(entries | others))
    return str(folder)


def _rotation(width: int) -> Any:
    return torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(0))).Q


def _describe(tensors: dict[str, Tensor], scratch: Path, folder: Path) -> None:
    save_file({k: v.contiguous() for k, v in tensors.items()}, scratch / "model.safetensors")
    modelslim_copy(str(scratch), folder, lambda _: "FLOAT")


def _copied(source: str, folder: Path) -> dict[str, Tensor]:
    shutil.copytree(source, folder, dirs_exist_ok=True)
    return load_file(Path(source) / "model.safetensors")


def _norms(tensors: dict[str, Tensor]) -> dict[str, list[str]]:
    layers = [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]
    return {
        norm: list(
            filter(re.compile(re.escape(norm.removesuffix(end)) + readers).fullmatch, layers)
        )
        for norm in layers
        for end, readers in _READERS.items()
        if norm.endswith(f".{end}")
    }
