"""Latent attention's projections: by head, or all of them in one operator (MLAPO)."""

from functools import partial
from typing import Any

import attrs
import torch
import torch_npu
from torch import Tensor

from vllm_cairn.caches import PagedCache
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_ascend._kernels import _objections
from vllm_cairn_ascend._kernels._nz import to_nz

_WIDEST_TOKEN = 65535
_HIDDEN_SIZES = 6144, 7168, 7680
_QUERY_RANK, _PLAIN, _LATENT, _ROTARY = 1536, 128, 512, 64


def kernels(device: Device, fuse: bool) -> list[Kernel]:
    made = [
        Kernel("vllm_cairn_mla.ops:pack_heads", "ascend", _pack_heads, _takes_heads),
        Kernel(
            "vllm_cairn_mla.ops:per_head",
            "ascend",
            _per_head,
            lambda x, weight, out: weight.format != "plain",
        ),
    ]
    if fuse:
        objection = partial(_objection_to_fusing, device)
        made += [
            Kernel(
                "vllm_cairn_mla.ops:fuse_projections",
                "ascend",
                _fuse,
                _takes_projections,
                objection,
            ),
            Kernel(
                "vllm_cairn_mla.ops:preprocess",
                "ascend",
                _preprocess,
                lambda x, at, p, _: p.format != "plain",
            ),
        ]
    return made


def _pack_heads(stack: Tensor) -> Weight:
    return Weight(stack.mT.contiguous(), stack.shape[1], stack.shape[2], stack.dtype, "by_input")


def _takes_heads(stack: Tensor) -> bool:
    heads, rows, columns = stack.shape
    return heads * columns <= _WIDEST_TOKEN and rows % 16 == columns % 16 == 0


def _per_head(x: Tensor, weight: Weight, out: Tensor) -> None:
    product = torch_npu.npu_transpose_batchmatmul(
        x.contiguous(), weight.data, perm_x1=[1, 0, 2], perm_x2=[0, 1, 2], perm_y=[1, 0, 2]
    )
    out.copy_(product)


def _fuse(plain: Any) -> Any:
    """Stored as [inputs, outputs], and viewed as they came, so that `linear` takes them too."""
    return attrs.evolve(
        plain,
        query_down=to_nz(plain.query_down.T).T,
        query_up=to_nz(plain.query_up.T).T,
        latent_down=to_nz(plain.latent_down.T).T,
        key_up=plain.key_up.contiguous(),
        format="nz",
    )


def _takes_projections(plain: Any) -> bool:
    heads, *widths = plain.key_up.shape
    rank, hidden = plain.query_down.shape
    matrices = plain.query_down, plain.query_up, plain.latent_down, plain.key_up
    return (
        len({x.dtype for x in (*matrices, plain.query_scale, plain.latent_scale)}) == 1
        and hidden in _HIDDEN_SIZES
        and (rank, *widths, plain.angles.shape[1]) == (_QUERY_RANK, _PLAIN, _LATENT, _ROTARY)
        and 128 % heads == 0
    )


def _objection_to_fusing(device: Device, plain: Any) -> str | None:
    block = device.settings.vllm_config.cache_config.block_size
    to_dtype = _objections.to_dtype(plain.query_down.dtype, torch.bfloat16)
    return to_dtype or _objections.to_block_size(block)


def _preprocess(
    hidden: Tensor, positions: Tensor, fused: Any, cache: PagedCache
) -> tuple[Tensor, Tensor]:
    # The operator wants each angle once for each half. All layers share the table, so not there.
    angles = fused.angles.index_select(0, positions).to(hidden.dtype)
    cos, sin = angles.unflatten(1, (2, 1, -1)).transpose(0, 1).expand(-1, -1, 2, -1).flatten(2)
    query, rotary, *_ = torch_npu.npu_mla_prolog_v3(
        hidden.contiguous(),
        *(fused.query_down.T, fused.query_up.T, fused.key_up, fused.latent_down.T),
        *(fused.query_scale, fused.latent_scale, sin, cos, cache.keys, cache.values),
        # Its manual allows no negative slot, so padding writes to block 0.
        cache_index=cache.index.slots[: len(hidden)].long().clamp(min=0),
        rmsnorm_epsilon_cq=fused.epsilon,
        rmsnorm_epsilon_ckv=fused.epsilon,
        cache_mode="PA_BSND",
    )
    return query, rotary
