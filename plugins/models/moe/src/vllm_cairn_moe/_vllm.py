"""What takes the place of vLLM's expert layers.

These subclass vLLM's only so that its registry takes them: its constructors choose CUDA kernels.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

from vllm_cairn import StartupError, deferred
from vllm_cairn.collectives import tensor_group
from vllm_cairn.ops import act_and_mul
from vllm_cairn_moe import ops
from vllm_cairn_moe.experts import Experts
from vllm_cairn_moe.placement import Shared

_UNGATED: dict[str, Callable[[Tensor], Tensor]] = {
    "relu2_no_mul": lambda x: x.relu().square(),
    "silu_no_mul": functional.silu,
    "gelu_no_mul": functional.gelu,
}
_PASSING = "identity"
_ROUTERS = {
    *("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter"),
    *("CustomRoutingRouter", "ZeroExpertRouter"),
}


class _Gate(GateLinear):
    """Scores experts in fp32: rounded to 16 bits, close scores tie."""

    requires_unquantized_input = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["params_dtype"] = torch.float32
        super().__init__(*arguments, **options)

    def forward(self, x: Tensor) -> Any:
        return super(GateLinear, self).forward(x)


class Routed(Experts, RoutedExperts):
    shared_expert_online_loader = None

    def __init__(
        self, prefix: str, dtype: torch.dtype, config: Any, quant_config: Any, **options: Any
    ) -> None:
        name, scoring = config.activation.value, options["scoring_func"]
        activation, ranks = _activation(name, options), tensor_group().size
        _refuse(
            {
                f"the activation {name}": activation is None,
                f"{scoring} scores": scoring not in ("softmax", "sigmoid"),
                "a parallel layout of their own": config.tp_size * config.ep_size < ranks,
                "weights on the inputs of several": options["apply_router_weight_on_input"]
                and config.experts_per_token > 1,
                "routing by token id": options.get("hash_indices_table") is not None,
            }
        )
        assert activation
        gate_name, up_name, down_name = (
            options[f"ckpt_{each}_proj_name"] for each in ("gate", "up", "down")
        )
        super().__init__(
            config.num_experts,
            config.hidden_dim,
            config.intermediate_size,
            activation,
            (gate_name, up_name, down_name),
            quant_config,
            prefix,
            config.has_bias,
        )
        self.layer_name, self.weighs_inputs = prefix, options["apply_router_weight_on_input"]
        self.transposed |= bool(options.get("is_fused_checkpoint_transposed"))
        grouped = options["use_grouped_topk"]
        self.routing = ops.Routing(
            top_k=config.experts_per_token,
            scoring=scoring,
            renormalize=bool(options["renormalize"]),
            scale=options["routed_scaling_factor"],
            bias=options["e_score_correction_bias"],
            groups=options["num_expert_group"] if grouped else 1,
            top_groups=options["topk_group"] if grouped else 1,
        )


class Unsliced(Routed, GptOssRoutedExperts):
    """Its model's class would slice the stacks for vLLM's kernels, so they bypass that class."""

    interleaved = transposed = True


def _activation(name: str, options: Mapping[str, Any]) -> Callable[[Tensor], Tensor] | None:
    limit, alpha, beta = (options.get(f"swiglu_{each}") for each in ("limit", "alpha", "beta"))
    if name in ("swigluoai", "swigluoai_uninterleave"):
        beta = 1.0 if beta is None else beta
        return lambda x: ops.clipped_gate(x, limit or 7.0, alpha or 1.702, beta)
    if name in _UNGATED:
        return _UNGATED[name]
    if limit:
        return (lambda x: ops.clipped_gate(x, limit, 1.0, 0.0)) if name == "silu" else None
    if name == "silu":
        return _SiluGate()
    return (lambda x: act_and_mul(x, "gelu_tanh")) if name == "gelu_tanh" else None


class _SiluGate:
    def __call__(self, x: Tensor) -> Tensor:
        return deferred.silu_gate(self, x)


class Layer(MoERunner):
    expert_map = None  # A model class sends every expert, and each rank takes its own.

    def __init__(
        self,
        layer_name: str,
        moe_config: Any,
        router: Any,
        routed_experts: Routed,
        gate: nn.Module | None,
        shared_experts: nn.Module | None,
        routed_scaling_factor: float,
        **options: Any,
    ) -> None:
        nn.Module.__init__(self)
        self._narrow = options["routed_input_transform"]
        self._widen = options["routed_output_transform"]
        # The router may score more experts than there are. Those pass their input on.
        self._passes = getattr(router, "zero_expert_type", None) == _PASSING
        self._has_spares = hasattr(router, "zero_expert_type")
        _refuse(
            {
                type(router).__name__: type(router).__name__ not in _ROUTERS,
                "an all-reduce of their own, with sharded tokens": moe_config.skip_final_all_reduce
                and routed_experts.placement.shards.size > 1,
                "a fused shared expert": options["shared_expert_gate"],
                "an all-reduce of their own, with a projection": moe_config.skip_final_all_reduce
                and self._widen,
            }
        )
        self.layer_name, self.moe_config = layer_name, moe_config
        self.routed_experts, self.gate, self._shared = routed_experts, gate, shared_experts
        self.e_score_correction_bias = routed_experts.routing.bias  # A model may not keep it.
        self._routed_scale, self._shared_scale = routed_scaling_factor, 1.0
        self._own_routing = getattr(router, "custom_routing_function", None)
        self._finishes = not moe_config.skip_final_all_reduce
        # To stay in range, such a model keeps its whole fp16 residual divided by the factor.
        is_guarded = options.get("routed_scale_mode") is RoutedScaleMode.OUTPUT_FP16_GUARD
        if is_guarded and moe_config.in_dtype is torch.float16:
            self._routed_scale, self._shared_scale = 1.0, 1 / routed_scaling_factor

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        experts = cast(Routed, self.routed_experts)
        for name, tensor in weights:
            if name == "e_score_correction_bias" and experts.routing.bias is not None:
                experts.routing.bias.data.copy_(tensor)
                yield name
            else:
                yield from (f"routed_experts.{x}" for x in experts.load_weights([(name, tensor)]))

    def process_weights_after_loading(self) -> None:
        routing = cast(Routed, self.routed_experts).routing
        self._routing = attrs.evolve(
            routing,
            scale=routing.scale * self._routed_scale,
            bias=None if routing.bias is None else routing.bias.data.float(),
        )

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        x = hidden_states
        shared = ops.start_shared(partial(self._run_shared, x)) if self._shared else None
        logits = router_logits if self.gate is None else self.gate(x)[0]
        weights, chosen = self._route(x, logits)
        if not self._has_spares:
            return self._answer(x, weights, chosen, shared)
        placement = cast(Routed, self.routed_experts).placement
        is_real = chosen < placement.count
        # Spares go to real experts, without weight. For an exchange, a token's must all differ.
        is_spread = placement.held != range(placement.count)
        chosen = _with_stand_ins(chosen, is_real) if is_spread else chosen * is_real
        answer = self._answer(x, weights * is_real, chosen, shared)
        passed = (weights * ~is_real).sum(1, keepdim=True) * x if self._passes else 0
        return (answer + passed).to(x.dtype)

    def _answer(self, x: Tensor, weights: Tensor, chosen: Tensor, shared: Shared) -> Tensor:
        experts = cast(Routed, self.routed_experts)
        if self._narrow:
            x = _output_of(self._narrow(x))
        if experts.weighs_inputs:
            x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
        if self._widen:  # It need not be linear, so it takes the whole sum.
            wide = _output_of(self._widen(experts.finished(experts.answer(x, weights, chosen))))
            return wide + experts.finished(shared()) if shared else wide
        answer = experts.answer(x, weights, chosen, shared)
        return experts.finished(answer) if self._finishes else answer

    def _route(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        if self._own_routing is None:
            return ops.route(logits, self._routing)
        routing = self._routing
        weights, chosen = self._own_routing(
            hidden_states=x,
            gating_output=logits,
            topk=routing.top_k,
            renormalize=routing.renormalize,
        )
        return weights.float() * self._routed_scale, chosen.int()

    def _run_shared(self, x: Tensor) -> Tensor:
        assert self._shared is not None
        answer: Tensor = self._shared(x)
        return answer if self._shared_scale == 1 else answer * self._shared_scale


def _with_stand_ins(chosen: Tensor, is_real: Tensor) -> Tensor:
    """A token's nth spare becomes the nth expert that the token has not chosen."""
    int32 = torch.int32
    numbers = torch.arange(chosen.shape[1], dtype=int32, device=chosen.device)
    is_free = 1 - (chosen[:, None] == numbers[:, None]).sum(2, dtype=int32)
    before = is_free.cumsum(1, dtype=int32)[:, None] < (~is_real).cumsum(1, dtype=int32)[..., None]
    return torch.where(is_real, chosen, before.sum(2, dtype=int32))


def _output_of(result: Any) -> Tensor:
    """vLLM's linear layers return their bias too."""
    return cast(Tensor, result[0] if isinstance(result, tuple) else result)


def _refuse(uses: Mapping[str, object]) -> None:
    for what, used in uses.items():
        if used:
            raise StartupError(
                f"The model's experts use {what}, which vllm-cairn-moe does not implement.",
                "Serve another model.",
            )


REPLACEMENTS: dict[str, type] = {
    "GateLinear": _Gate,
    "GptOssRoutedExperts": Unsliced,
    "MoERunner": Layer,
    "RoutedExperts": Routed,
}
