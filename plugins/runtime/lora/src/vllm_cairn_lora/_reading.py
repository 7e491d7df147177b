"""Reading an adapter's folder, and holding it against the model."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from vllm_cairn.collectives import from_every_rank
from vllm_cairn.settings import Settings
from vllm_cairn_lora._slices import LoraSlices

Matrices = dict[str, list[tuple[Tensor, Tensor]]]
"""By module, each of its slices' `down` and `up`, on the host."""

_PREFIX = "base_model.model."
_ENDINGS = ".lora_A.weight", ".lora_B.weight"


def read_adapter(request: LoRARequest, model: nn.Module, settings: Settings) -> Matrices:
    """This rank's share. Every rank calls it, and all raise the same `ValueError` or none does."""
    matrices: Matrices = {}
    strays: set[str] = set()
    try:
        matrices, strays = _read(request.lora_path, model, settings)
        fault = None
    except Exception as error:  # Whatever the files hold, serving goes on.
        fault = " ".join(str(error).split()).rstrip(".") or repr(error)
    faults, unplaced = zip(*from_every_rank((fault, strays)), strict=True)
    fault = next(filter(None, faults), None)
    if not fault and (nowhere := set.intersection(*unplaced)):
        fault = f"it adapts {min(nowhere)}, for which this server has no place"
    if fault:
        raise ValueError(
            f"The adapter '{request.lora_name}' in {request.lora_path} is refused: {fault}. Use a "
            f"PEFT adapter for the attention and MLP projections of "
            f"{settings.vllm_config.model_config.model}."
        )
    return matrices


def version_of(request: LoRARequest) -> object:
    """It changes when the adapter's files do. Every rank calls it, and gets the same."""
    files = sorted(Path(get_adapter_absolute_path(request.lora_path)).glob("adapter_*"))
    stamps = []
    with suppress(OSError):  # They have just been read, and are being replaced again.
        stamps = [(each.st_mtime_ns, each.st_ino) for each in map(Path.stat, files)]
    return from_every_rank(stamps)


def _read(path: str, model: nn.Module, settings: Settings) -> tuple[Matrices, set[str]]:
    """Also gives the modules that this rank lacks, which another pipeline stage may have."""
    folder, limits = Path(get_adapter_absolute_path(path)), settings.vllm_config.lora_config
    assert limits is not None
    config = _config_of(folder / "adapter_config.json")
    config.validate_legal(limits)
    mapper: Any = getattr(model, "hf_to_vllm_mapper", None)
    by_module = LoraSlices.of(model).by_module
    matrices: Matrices = {}
    strays = set()
    for name, (down, up) in _pairs(folder).items():
        own_name = mapper.get_rename_mapper().apply_list([f"{name}."])[0][:-1] if mapper else name
        if (slices := by_module.get(own_name)) is None:
            strays.add(name)
            continue
        rank, scale = config.get_rank_and_scaling(name)
        sizes = [piece.shape[0] for piece in slices]
        found = [list(down.shape), list(up.shape)]
        if found != (fitting := [[rank, slices[0].shape[1]], [sum(sizes), rank]]):
            raise ValueError(f"its matrices for {name} are {found}, but must be {fitting}")
        down, up = down.to(settings.dtype), (up.float() * scale).to(settings.dtype)
        if not (down.isfinite().all() and up.isfinite().all()):
            raise ValueError(f"its matrices for {name} are not finite in {settings.dtype}")
        matrices[own_name] = [
            (down[:, piece.inputs].clone(), part[piece.outputs].T.contiguous())
            for piece, part in zip(slices, up.split(sizes), strict=True)
        ]
    return matrices, strays


def _config_of(file: Path) -> PEFTHelper:
    try:
        fields = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file.name} is not JSON: {error}") from None
    if not isinstance(fields, dict) or fields.get("peft_type", "LORA") != "LORA":
        raise ValueError(f"{file.name} does not describe a LoRA adapter")
    config: PEFTHelper = PEFTHelper.from_dict(fields)
    return config


def _pairs(folder: Path) -> dict[str, tuple[Tensor, Tensor]]:
    file, older = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    if older.exists() and not file.exists():
        tensors = torch.load(older, "cpu", weights_only=True)
    else:
        tensors = load_file(file)
    halves: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (ending := next(filter(key.endswith, _ENDINGS), None)):
            raise ValueError(f"it has {key}, which is not of a linear layer's two matrices")
        halves[key.removeprefix(_PREFIX).removesuffix(ending)][ending] = tensor
    for name, found in halves.items():
        if len(found) != len(_ENDINGS):
            raise ValueError(f"it has only one of the two matrices for {name}")
    if not halves:
        raise ValueError("it has no matrices")
    return {name: (found[_ENDINGS[0]], found[_ENDINGS[1]]) for name, found in halves.items()}
