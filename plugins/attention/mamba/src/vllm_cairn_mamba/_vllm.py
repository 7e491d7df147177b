"""vLLM's recurrent layers, with their own weights and projections around Cairn's recurrences."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import (
    OlmoHybridGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from vllm_cairn import StartupError
from vllm_cairn_mamba import ops
from vllm_cairn_mamba.recurrences import Convolution, DeltaRule, RecurrenceShape, SelectiveScan


class _GatedDeltaNet(QwenGatedDeltaNetAttention):
    conv1d: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _require_silu(self.activation)
        heads = self.num_v_heads // self.tp_size, self.num_k_heads // self.tp_size
        widths = self.head_k_dim, self.head_v_dim, self.conv_kernel_size
        self.recurrence = DeltaRule(RecurrenceShape(*heads, *widths, *self.get_state_dtype()[:2]))

    def process_weights_after_loading(self) -> None:
        forgetting = ops.Forgetting(self.A_log.float().exp(), self.dt_bias.float())
        self.recurrence.take_weights(self.conv1d.weight, forgetting, getattr(self, "beta_scale", 1))
        self._scale = self.norm.weight.float()[None]
        del self.conv1d  # It poses as a linear layer, and must not be packed as one.

    def forward(self, hidden_states: Tensor) -> Any:
        mixed, gate, write, forget = self._project(hidden_states)
        heads = self.recurrence(mixed, forget, write)
        gating: ops.Gating = "sigmoid" if self.norm.activation == "sigmoid" else "silu"
        gated = ops.gated_norm(heads, gate.view(heads.shape), self._scale, self.norm.eps, gating)
        return self.out_proj(gated.flatten(1))[0]

    def _project(self, x: Tensor) -> tuple[Tensor, ...]:
        vectors, gates = self.in_proj_qkvz(x)[0], self.in_proj_ba(x)[0]
        if not self.gqa_interleaved_layout:
            widths = [self.conv_dim // self.tp_size, self.value_dim // self.tp_size]
            return *vectors.split(widths, dim=1), *gates.chunk(2, dim=1)
        # Qwen3-Next keeps together all that belongs to one key head.
        *mixed, gate, write, forget = self.fix_query_key_value_ordering(vectors, gates)
        return torch.cat([each.flatten(1) for each in mixed], dim=1), gate, write, forget


class _OlmoDeltaNet(_GatedDeltaNet, OlmoHybridGatedDeltaNetAttention):
    pass


class _ShortConvolution(ShortConv):
    conv: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        channels, dtype = len(self.conv.weight), self.get_state_dtype()[0]
        self.window = Convolution(channels, self.L_cache, dtype, is_split=True)

    def process_weights_after_loading(self) -> None:
        self.window.take_weights(self.conv.weight, self.conv.bias)
        del self.conv  # It poses as a linear layer, and must not be packed as one.

    def forward(self, hidden_states: Tensor, output: Tensor) -> None:
        before, after, x = self.in_proj(hidden_states)[0].chunk(3, dim=1)
        output.copy_(self.out_proj(after * self.window(before * x))[0])


class _Mamba2(MambaMixer2):
    conv1d: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _require_silu(self.activation)
        self._groups = self.n_groups // self.tp_size
        heads = self.num_heads // self.tp_size, self._groups
        widths = self.ssm_state_size, self.head_dim, self.conv_kernel_size
        shape = RecurrenceShape(*heads, *widths, *self.get_state_dtype()[:2])
        self.recurrence = SelectiveScan(shape)

    def process_weights_after_loading(self) -> None:
        assert self.model_config is not None
        config = self.model_config.hf_text_config
        least, most = getattr(config, "time_step_limit", None) or (0, torch.inf)
        limits = float(least), float(most)
        forgetting = ops.Forgetting(-self.A, self.dt_bias.float(), step_limits=limits)
        self.recurrence.take_weights(self.conv1d.weight, self.conv1d.bias, forgetting, self.D)
        if self.use_rms_norm:
            self._scale = self.norm.weight.float().view(self._groups, -1)
        del self.conv1d  # It poses as a linear layer, and must not be packed as one.

    def forward(self, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Any:
        projected = self.in_proj(hidden_states)[0]
        if mup_vector is not None:
            projected = projected * mup_vector
        gate, mixed, step = projected.split(
            [self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size], 1
        )
        out = self.recurrence(mixed, step).flatten(1)
        # A model's only group is on every rank, and its norm then spans them.
        if not self.use_rms_norm or self.norm.n_groups < self.tp_size:
            return self.out_proj(self.norm(out, gate))[0]
        out, gate = (each.unflatten(1, (self._groups, -1)) for each in (out, gate))
        gated = ops.gated_norm(out, gate, self._scale, self.norm.variance_epsilon, "silu_first")
        return self.out_proj(gated.flatten(1))[0]


def _require_silu(activation: str) -> None:
    if activation not in ("silu", "swish"):
        raise StartupError(
            f"The model's recurrent layers use {activation}, and vllm-cairn-mamba has only SiLU.",
            "Serve another model.",
        )


REPLACEMENTS: dict[str, type] = {
    "QwenGatedDeltaNetAttention": _GatedDeltaNet,
    "OlmoHybridGatedDeltaNetAttention": _OlmoDeltaNet,
    "MambaMixer2": _Mamba2,
    "ShortConv": _ShortConvolution,
}
