"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from vllm_cairn.checks import Example, Scenario, Trial, noise, row_over, sized
from vllm_cairn.device import Device
from vllm_cairn.step import Batch
from vllm_cairn_mamba import ops
from vllm_cairn_mamba.states import StateIndex

_HEADS, _WIDTH = 4, 128
_STEPS = {"decode": (1, 1, 1), "mixed": (1, 2, 100)}
_STEP_OF = {"recur_tokens": "decode", "recur_rows": "mixed"}


def _index(device: Device, counts: Sequence[int]) -> StateIndex:
    """Rows that go on from the states in their blocks, and then one of padding."""
    rows = (row_over([block], 5, count) for block, count in zip((3, 1, 4), counts, strict=True))
    index = StateIndex(device, 0, 512, [])
    index.update(Batch(tuple(rows)).padded([1]))
    return index


def _with_states(
    step: Callable[[torch.Tensor], torch.Tensor], before: torch.Tensor
) -> torch.Tensor:
    """The real rows' results, and all the states after the step."""
    states = before.clone()
    return torch.cat([step(states)[:-1].flatten(), states.flatten()])


def _convolve(counts: Sequence[int], silu: bool, device: Device) -> Callable[[], torch.Tensor]:
    x, windows = noise(device, sum(counts) + 1, 640), noise(device, 5, 3, 576)
    taps, bias = noise(device, 4, 576).float(), noise(device, 576).float()
    index = _index(device, counts)
    return partial(
        _with_states, lambda w: ops.causal_conv1d(x[:, :576], taps, bias, w, index, silu), windows
    )


def _recur(
    device: Device,
    step: str,
    decays: int = 1,
    corrects: bool = True,
    skips: bool = False,
    key_heads: int = _HEADS // 2,
    state: Sequence[int] = (_HEADS, _WIDTH, _WIDTH),
    stored_as: torch.dtype | None = None,
) -> Callable[[], torch.Tensor]:
    counts, dtype, (heads, value_width, key_width) = _STEPS[step], device.settings.dtype, state
    tokens = sum(counts) + 1
    units = functional.normalize(torch.randn(2, tokens, key_heads, key_width), dim=-1)
    query, key = units.to(dtype).to(device.torch_device)
    value, before = noise(device, tokens, heads, value_width), noise(device, 5, *state)
    log_decay = -0.1 * noise(device, tokens, heads, decays).float().abs()
    log_decay[1::3, 0] = -20  # Real models forget this fast, and a sum of such may overflow.
    strength = noise(device, tokens, heads).float().sigmoid()
    skip = noise(device, heads).float() if skips else None
    inputs, index = (query, key, value, log_decay, strength), _index(device, counts)
    return partial(
        _with_states,
        lambda s: ops.recur(*inputs, corrects, skip, s, index),
        before.to(stored_as or dtype),
    )


def _recur_like(
    operation: str, corrects: bool, skip: torch.Tensor | None, states: torch.Tensor, *others: Any
) -> list[Example]:
    _, key, value, log_decay, _ = others[-5:]
    rule = {"decays": log_decay.shape[2], "corrects": corrects, "skips": skip is not None}
    sizes = {"key_heads": key.shape[1], "state": tuple(states.shape[1:]), "stored_as": states.dtype}
    return [sized(operation, _recur, value.dtype, step=_STEP_OF[operation], **rule, **sizes)]


def _gates(floor: float | None, device: Device) -> Callable[[], torch.Tensor]:
    rate, bias = noise(device, 2, _HEADS * _WIDTH).float()
    forget, write = 4 * noise(device, 9, _HEADS * _WIDTH), noise(device, 9, _HEADS)
    forgetting = ops.Forgetting(rate.exp(), bias, floor)
    return lambda: torch.cat(ops.gates(forget, forgetting, write, 1.0), dim=1)


def _norm(gating: ops.Gating, device: Device) -> Callable[[], torch.Tensor]:
    x, gate = noise(device, 2, 9, _HEADS, _WIDTH)
    return partial(ops.gated_norm, x, gate, noise(device, 1, _WIDTH).float(), 1e-6, gating)


_RULES: dict[str, dict[str, Any]] = {
    "Gated DeltaNet": {},
    "Gated DeltaNet in fp32": {"stored_as": torch.float32},
    "KDA": {"decays": _WIDTH},
    "Mamba2": {"corrects": False, "skips": True},
}

EXAMPLES = [
    *(
        Example("causal_conv1d", step + ", plain" * (not silu), partial(_convolve, counts, silu))
        for step, counts in _STEPS.items()
        for silu in (True, False)
    ),
    Example("gates", "by softplus", partial(_gates, None)),
    Example("gates", "with a floor", partial(_gates, -5.0)),
    *(
        Example("recur", f"{step}, {name}", partial(_recur, step=step, **rule))
        for step in _STEPS
        for name, rule in _RULES.items()
    ),
    Example("gated_norm", "gate last", partial(_norm, "silu")),
    Example("gated_norm", "gate first", partial(_norm, "silu_first")),
]

TRIALS = [Trial(getattr(ops, operation), partial(_recur_like, operation)) for operation in _STEP_OF]

SCENARIO = Scenario(
    "hybrid",
    evidence="causal_conv1d",
    model_type="qwen3_next",  # Qwen3.5 has the same layers, but vLLM's needs torchvision.
    needs=("moe",),
    config={
        **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 256},
        **{"linear_num_key_heads": 1, "linear_num_value_heads": 2, "mamba_ssm_dtype": "float32"},
        **{"num_experts": 2, "num_experts_per_tok": 2},
    },
    arguments=lambda folder: {"enable_prefix_caching": True},
)
