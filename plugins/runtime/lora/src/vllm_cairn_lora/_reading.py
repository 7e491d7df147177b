"""Reading an adapter's folder, and holding it against the model."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from vllm_cairn.collectives import from_every_rank
from vllm_cairn.settings import Settings
from vllm_cairn_lora._experts import AdaptedExperts
from vllm_cairn_lora._files import config_in, pairs_in
from vllm_cairn_lora._layers import NUMBERED_LAYER
from vllm_cairn_lora._slices import AGAIN, LoraSlice, LoraSlices

Pair = tuple[Tensor, Tensor]
Matrices = dict[str, list[Pair]]
"""By module, each of its slices' `down` and `up`, on the host."""

# PEFT adapts a stack of all experts, or one expert's projection.
_OF_EXPERTS = re.compile(r"(.*\.experts)(?:(\.base_layer)|\.(\d+)\.(\w+))?")
_HINTS = {
    r"embed_tokens|lm_head": "The embedding and the head need --enable-lora-embedding-modules",
    r"\.experts\b": 'Experts need a single engine, and "experts" among any --lora-target-modules',
}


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
        fault += "".join(f". {_HINTS[part]}" for part in _HINTS if re.search(part, min(nowhere)))
    if fault:
        raise ValueError(
            f"The adapter '{request.lora_name}' in {request.lora_path} is refused: {fault}. Use a "
            f"PEFT adapter for {settings.vllm_config.model_config.model}."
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
    config = config_in(folder)
    config.validate_legal(limits)
    mapper: Any = getattr(model, "hf_to_vllm_mapper", None)
    rename = mapper.get_rename_mapper().apply_list if mapper else list
    places = LoraSlices.of(model)
    matrices: Matrices = {}
    by_expert: defaultdict[tuple[str, str], dict[int, Pair]] = defaultdict(dict)
    strays = set()
    for name, pair in pairs_in(folder, settings).items():
        own_name = rename([f"{name}.weight"])[0].rpartition(".")[0]
        layer = numbered[0] if (numbered := NUMBERED_LAYER.match(own_name)) else ""
        if (parts := _OF_EXPERTS.fullmatch(name)) and layer in places.experts:
            for projection, expert, own in _of_experts(places.experts[layer], parts, pair, config):
                by_expert[layer, projection][expert] = own
        elif own_name in places.by_module:
            for use in places.by_module.keys() & {own_name, own_name + AGAIN}:
                matrices[use] = _shares(name, pair, places.by_module[use], config)
        else:
            strays.add(name)
    for (layer, projection), pairs in by_expert.items():
        nothing = tuple(half[:0] for half in next(iter(pairs.values())))
        downs, ups = zip(*(pairs.get(n, nothing) for n in places.experts[layer].held), strict=True)
        stacks = pad_sequence(list(downs), True), pad_sequence(list(ups), True)
        matrices[f"{layer}*.{projection}"] = [stacks]
    return matrices, strays


def _of_experts(
    layer: AdaptedExperts, parts: re.Match[str], pair: Pair, config: PEFTHelper
) -> list[tuple[str, int, Pair]]:
    """This rank's share of each projection of each expert that a pair adapts."""
    name, (stacks, inner, expert, projection) = parts[0], parts.groups()
    if expert is None:
        stack, pieces = layer.unstacked(bool(inner), *pair)
        name = f"{stacks}.{stack}"
    elif int(expert) < layer.count and projection in layer.slices:
        pieces = iter([(projection, int(expert), *pair)])
    else:
        raise ValueError(f"it adapts {name}, which the model does not have")
    return [
        (projection, number, _shares(name, (down, up), [layer.slices[projection]], config)[0])
        for projection, number, down, up in pieces
    ]


def _shares(name: str, pair: Pair, slices: Sequence[LoraSlice], config: PEFTHelper) -> list[Pair]:
    (down, up), (rank, scale), first = pair, config.get_rank_and_scaling(name), slices[0]
    sizes = [piece.shape[0] for piece in slices]
    found = [list(down.shape), list(up.shape)]
    if found != (fitting := [[rank, first.shape[1]], [sum(sizes), rank]]):
        raise ValueError(f"its matrices for {name} are {found}, but must be {fitting}")
    if rank > first.up.shape[-2]:
        raise ValueError(f"its rank for {name} is {rank}, which is above --max-expert-lora-rank")
    down, up = down.to(first.down.dtype), (up.float() * scale).to(first.up.dtype)
    if not (down.isfinite().all() and up.isfinite().all()):
        raise ValueError(f"its matrices for {name} are not finite in {up.dtype}")
    return [
        (down[:, piece.inputs].clone(), part[piece.outputs].T.contiguous())
        for piece, part in zip(slices, up.split(sizes), strict=True)
    ]
