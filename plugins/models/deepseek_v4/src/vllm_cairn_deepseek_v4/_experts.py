"""The mixture of experts."""

from functools import partial
from math import inf
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear

from vllm_cairn import StartupError
from vllm_cairn.parts import Linears, vector
from vllm_cairn_deepseek_v4._config import DeepseekConfig, LayerPlan
from vllm_cairn_deepseek_v4.ops import limited_gate, limited_gate_of_experts
from vllm_cairn_moe.experts import Experts
from vllm_cairn_moe.ops import Routing, start_shared


class _Shared(nn.Module):
    def __init__(self, make: Linears, hidden: int, width: int, limit: float) -> None:
        super().__init__()
        self.w13 = make.merged("w13", hidden, [width, width])
        self.w2 = make.row_parallel("w2", width, hidden, reduce_results=False)
        self._limit = limit

    def forward(self, x: Tensor) -> Any:
        return self.w2(limited_gate(self.w13(x)[0], self._limit))[0]


class _Routed(Experts):
    limit: float

    def activate(self, rows: Tensor, counts: Tensor) -> Tensor:
        return limited_gate_of_experts(rows, self.limit, counts)


class Mixture(nn.Module):
    def __init__(
        self, config: DeepseekConfig, plan: LayerPlan, engine: VllmConfig, prefix: str
    ) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_intermediate_size
        limit = float(config.get("swiglu_limit") or inf)
        self._plan, self._prefix = plan, prefix
        self._is_dummy = engine.load_config.load_format == "dummy"
        self.gate = ReplicatedLinear(hidden, plan.experts, bias=False, params_dtype=torch.float32)
        self.by_token = self.preference = None
        if plan.routes_by_token:
            table = torch.empty(config.vocab_size, plan.top_k, dtype=torch.int32)
            self.by_token = nn.Parameter(table, requires_grad=False)
        else:
            self.preference = vector(plan.experts)
        self._routing = Routing(
            top_k=plan.top_k,
            scoring="sqrtsoftplus",
            renormalize=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            bias=None if self.preference is None else self.preference.data,
        )
        self.experts = _Routed(
            *(plan.experts, hidden, inner, lambda x: limited_gate(x, limit)),
            *(("w1", "w3", "w2"), engine.quant_config, f"{prefix}.experts"),
        )
        self.experts.limit = limit
        make = Linears(engine, f"{prefix}.shared_experts")
        self.shared_experts = _Shared(make, hidden, inner * config.n_shared_experts, limit)

    def process_weights_after_loading(self) -> None:
        if (table := self.by_token) is None:
            return
        if self._is_dummy:
            table.copy_(torch.arange(table.numel()).view(table.shape) % self._plan.experts)
        if table.min() < 0 or table.max() >= self._plan.experts:
            raise StartupError(
                f"{self._prefix}.gate.tid2eid names experts that the model lacks.",
                "Check that the files are whole, and that config.json belongs to them.",
            )

    def forward(self, x: Tensor, tokens: Tensor) -> Any:
        shared, routing = start_shared(partial(self.shared_experts, x)), self._routing
        if self.by_token is not None:
            routing = attrs.evolve(routing, given=self.by_token.index_select(0, tokens))
        return self.experts.finished(self.experts(x, self.gate(x)[0], routing, shared))
