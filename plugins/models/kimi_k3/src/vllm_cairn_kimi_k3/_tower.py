"""K3's vision tower and its projector, for still images. Every rank has all of both."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.linear import ReplicatedLinear

from vllm_cairn import StartupError
from vllm_cairn.ops import rope
from vllm_cairn_paged.ops import attention_with_lse

_ROTARY_BASE = 10_000
_AS_PUBLISHED = {
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "pos_emb_type": "divided_fixed",
}


def _linear(inputs: int, outputs: int, bias: bool) -> Any:
    return ReplicatedLinear(inputs, outputs, bias=bias, return_bias=False, disable_tp=True)


class _Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        attending = config.qkv_hidden_size or width
        self._heads = config.num_attention_heads
        self.norm0, self.norm1 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.wqkv = _linear(width, 3 * attending, config.attn_bias)
        self.wo = _linear(attending, width, config.attn_bias)
        halves = (
            _linear(width, inner, config.linear_bias),
            _linear(inner, width, config.linear_bias),
        )
        self.mlp = nn.ModuleDict(dict(zip(("fc0", "fc1"), halves, strict=True)))

    def forward(self, x: Tensor, angles: Tensor) -> Any:
        query, key, value = self.wqkv(self.norm0(x)).unflatten(1, (3, self._heads, -1)).unbind(1)
        in_order = torch.arange(len(x), device=x.device)
        query, key = (rope(each, in_order, angles, True) for each in (query, key))
        attended, _ = attention_with_lse(query, key, value, query.shape[2] ** -0.5, False)
        x = x + self.wo(attended.flatten(1))
        return x + self.mlp["fc1"](
            functional.gelu(self.mlp["fc0"](self.norm1(x)), approximate="tanh")
        )


class _Patches(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self._mode = config.pos_emb_interpolation_mode
        width, bias = config.hidden_size, config.patch_embed_proj_bias
        self.proj = nn.Conv2d(3, width, config.patch_size, bias=bias)
        table = torch.empty(config.init_pos_emb_height, config.init_pos_emb_width, width)
        self.pos_emb = nn.ParameterDict({"weight": nn.Parameter(table, requires_grad=False)})

    def forward(self, patches: Tensor, grid: tuple[int, int]) -> Tensor:
        matrix, table = self.proj.weight.flatten(1), self.pos_emb["weight"].permute(2, 0, 1)
        places = functional.interpolate(table[None], grid, mode=self._mode)[0].flatten(1).T
        return (
            functional.linear(patches.flatten(1).to(matrix.dtype), matrix, self.proj.bias) + places
        )


class Tower(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        for key, value in _AS_PUBLISHED.items():
            if getattr(config, key) != value:
                raise StartupError(
                    f"The vision tower's {key} is '{getattr(config, key)}', and K3's is '{value}'.",
                    "Start with --language-model-only.",
                )
        self._merged = tuple(config.merge_kernel_size)
        self._head_width = (
            config.qkv_hidden_size or config.hidden_size
        ) // config.num_attention_heads
        self.patch_embed = _Patches(config)
        blocks = nn.ModuleList(_Block(config) for _ in range(config.num_hidden_layers))
        self.encoder: Any = nn.ModuleDict(
            {"blocks": blocks, "final_layernorm": nn.RMSNorm(config.hidden_size)}
        )

    def forward(self, patches: Tensor, grid: tuple[int, int]) -> Tensor:
        """From one image's patches, row by row: each square of neighbours, side by side."""
        x = self.patch_embed(patches, grid)
        angles = self._angles(*grid).to(x.dtype).to(x.device)
        for block in self.encoder.blocks:
            x = block(x, angles)
        (rows, columns), (high, wide) = grid, self._merged
        squares = self.encoder.final_layernorm(x).view(
            rows // high, high, columns // wide, wide, -1
        )
        merged: Tensor = squares.transpose(1, 2).flatten(2).flatten(0, 1)
        return merged

    def _angles(self, rows: int, columns: int) -> Tensor:
        """Pairs of channels turn with the column and with the row, alternately."""
        rates = _ROTARY_BASE ** -(torch.arange(0, self._head_width, 4) / self._head_width)
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        turns = (rates[:, None] * places[:, None]).flatten(1)
        return torch.cat([turns.cos(), turns.sin()], dim=1)


class Projector(nn.Module):
    def __init__(self, config: Any, width: int) -> None:
        super().__init__()
        high, wide = config.merge_kernel_size
        merged = config.mm_hidden_size * high * wide
        self.proj = nn.Sequential(
            _linear(merged, merged, False), nn.GELU(), _linear(merged, width, False)
        )
        self.post_norm = nn.RMSNorm(width, config.projector_ln_eps)

    def forward(self, x: Tensor) -> Any:
        return self.post_norm(self.proj(x))
