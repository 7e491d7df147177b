"""What `cairn check` and a start-up trial run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import torch
from torch.nn import functional

from vllm_cairn.checks import Example, Scenario, Trial, noise, row_over, sized
from vllm_cairn.device import Device
from vllm_cairn.step import Batch, Kind
from vllm_cairn_mamba import ops
from vllm_cairn_mamba.states import StateIndex, move_states

_HEADS, _WIDTH, _BLOCKS = 4, 128, 6
_STEPS = {"decode": (1, 1, 1), "mixed": (1, 2, 100), "drafts": (1, 3, 100)}
_STEP_OF = {"recur_tokens": "decode", "recur_rows": "mixed"}


def _index(device: Device, step: str) -> StateIndex:
    """Rows that go on from the states in their blocks, and then one of padding."""
    index, owned = StateIndex(device, 0, 512, []), ([3], [1, 5, 2], [4])
    rows = [row_over(blocks, 5, count) for blocks, count in zip(owned, _STEPS[step], strict=True)]
    if step == "drafts":
        index.short_limit, rows[1] = rows[1].count, attrs.evolve(rows[1], kind=Kind.VERIFY)
    index.update(Batch(tuple(rows)).padded([1]))
    return index


def _step_like(index: StateIndex) -> str:
    """One that has all the kinds of row that the engine's may have."""
    return "drafts" if index.short_limit > 1 else "mixed"


def _with_states(
    step: Callable[[torch.Tensor], torch.Tensor], before: torch.Tensor
) -> torch.Tensor:
    """The real rows' results, and all the states after the step."""
    states = before.clone()
    return torch.cat([step(states)[:-1].flatten(), states.flatten()])


def _convolve(
    device: Device,
    step: str,
    silu: bool = True,
    biased: bool = True,
    filters: Sequence[int] = (4, 2304),
    stored_as: torch.dtype | None = None,
) -> Callable[[], torch.Tensor]:
    (width, channels), index = filters, _index(device, step)
    x = noise(device, sum(_STEPS[step]) + 1, channels + 64)[:, :channels]
    windows = noise(device, _BLOCKS, width - 1, channels).to(stored_as or x.dtype)
    taps, bias = (
        noise(device, *filters).float(),
        noise(device, channels).float() if biased else None,
    )
    return partial(
        _with_states, lambda w: ops.causal_conv1d(x, taps, bias, w, index, silu), windows
    )


def _convolve_like(x: torch.Tensor, taps: torch.Tensor, *others: Any) -> list[Example]:
    bias, windows, index, silu = others
    form = {"step": _step_like(index), "silu": silu, "biased": bias is not None}
    sizes = {"filters": tuple(taps.shape), "stored_as": windows.dtype}
    return [sized("causal_conv1d", _convolve, x.dtype, **form, **sizes)]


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
    value, before = noise(device, tokens, heads, value_width), noise(device, _BLOCKS, *state)
    log_decay = -0.1 * noise(device, tokens, heads, decays).float().abs()
    log_decay[1::3, 0] = -20  # Real models forget this fast, and a sum of such may overflow.
    strength = noise(device, tokens, heads).float().sigmoid()
    skip = noise(device, heads).float() if skips else None
    inputs, index = (query, key, value, log_decay, strength), _index(device, step)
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


def _gated(
    device: Device,
    step: str,
    decays: int = 1,
    corrects: bool = True,
    floor: float | None = None,
    key_heads: int = _HEADS // 2,
    state: Sequence[int] = (_HEADS, _WIDTH, _WIDTH),
    stored_as: torch.dtype | None = None,
) -> Callable[[], torch.Tensor]:
    tokens, (heads, value_width, key_width) = sum(_STEPS[step]) + 1, state
    query, key = noise(device, 2, tokens, key_heads, key_width) / (1 if corrects else 4)
    value, write = noise(device, tokens, heads, value_width), noise(device, tokens, heads)
    forget = noise(device, tokens, heads * decays) - 3
    forget[1::3, 0] = 2  # Real models forget this fast, and a sum of such may overflow.
    rate, bias = 0.3 * noise(device, 2, heads * decays).float()
    forgetting = ops.Forgetting(rate.exp(), bias, floor)
    skip, scales = noise(device, heads).float(), ops.unit_scales(key_width, device.torch_device)
    index, before = _index(device, step), 0.3 * noise(device, _BLOCKS, *state)

    def run(states: torch.Tensor) -> torch.Tensor:
        if not corrects:
            return ops.selective_scan(query, key, value, forget, forgetting, skip, states, index)
        rule = forgetting, 1.0, scales
        # As large as the states, whose errors would otherwise hide theirs.
        return 8 * ops.delta_rule(query, key, value, forget, write, *rule, states, index)

    return partial(_with_states, run, before.to(stored_as or before.dtype))


def _gated_like(
    operation: str, _: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *others: Any
) -> list[Example]:
    corrects, (forget, *_rest, states, index) = operation == "delta_rule", others
    rule = {"decays": forget.shape[1] // value.shape[1], "floor": others[1 + corrects].floor}
    form = {"step": _step_like(index), "corrects": corrects, "key_heads": key.shape[1]}
    sizes = {"state": tuple(states.shape[1:]), "stored_as": states.dtype}
    return [sized(operation, _gated, value.dtype, **form, **rule, **sizes)]


def _move(
    device: Device, stored_as: Sequence[torch.dtype] = (torch.float32,)
) -> Callable[[], torch.Tensor]:
    before = [noise(device, 2, _BLOCKS, 20000).to(dtype) for dtype in stored_as]

    def run() -> torch.Tensor:
        memory = [part.clone() for part in before]
        move_states([part.transpose(0, 1) for part in memory], [(3, 1), (0, 4), (3, 2)], device)
        return torch.cat([part.float() for part in memory])

    return run


def _move_like(memory: Sequence[torch.Tensor], _: object, device: Device) -> list[Example]:
    stored_as = tuple(part.dtype for part in memory)
    return [sized("move_states", _move, device.settings.dtype, stored_as=stored_as)]


def _gates(floor: float | None, device: Device) -> Callable[[], torch.Tensor]:
    rate, bias = noise(device, 2, _HEADS * _WIDTH).float()
    forget, write = 4 * noise(device, 9, _HEADS * _WIDTH), noise(device, 9, _HEADS)
    forgetting = ops.Forgetting(rate.exp(), bias, floor)
    return lambda: torch.cat(ops.gates(forget, forgetting, write, 1.0), dim=1)


def _norm(
    device: Device, gating: ops.Gating, heads: int = _HEADS, scales: Sequence[int] = (1, _WIDTH)
) -> Callable[[], torch.Tensor]:
    x, gate = noise(device, 2, 9, heads, scales[1])
    return partial(ops.gated_norm, x, gate, noise(device, *scales).float(), 1e-6, gating)


def _norm_like(
    x: torch.Tensor, _: torch.Tensor, scale: torch.Tensor, *others: Any
) -> list[Example]:
    sizes = {"heads": x.shape[1], "scales": tuple(scale.shape)}
    return [sized("gated_norm", _norm, x.dtype, gating=others[1], **sizes)]


_RULES: dict[str, dict[str, Any]] = {
    "Gated DeltaNet": {},
    "Gated DeltaNet in fp32": {"stored_as": torch.float32},
    "KDA": {"decays": _WIDTH},
    "Mamba2": {"corrects": False, "skips": True},
}
_GATED_RULES: dict[tuple[str, str], dict[str, Any]] = {
    ("delta_rule", "Gated DeltaNet"): {},
    ("delta_rule", "Gated DeltaNet in fp32"): {"stored_as": torch.float32},
    ("delta_rule", "KDA"): {
        "decays": _WIDTH,
        "floor": -5.0,
        "key_heads": _HEADS,
        "stored_as": torch.float32,
    },
    ("selective_scan", "Mamba2"): {"corrects": False, "state": (_HEADS, 64, _WIDTH)},
}

EXAMPLES = [
    *(
        Example(
            "causal_conv1d", step + ", plain" * (not silu), partial(_convolve, step=step, silu=silu)
        )
        for step in _STEPS
        for silu in (True, False)
    ),
    *(
        Example(operation, f"{step}, {name}", partial(_gated, step=step, **rule))
        for step in ("decode", "drafts")
        for (operation, name), rule in _GATED_RULES.items()
    ),
    Example("move_states", "two copies and a new state", _move),
    Example("gates", "by softplus", partial(_gates, None)),
    Example("gates", "with a floor", partial(_gates, -5.0)),
    *(
        Example("recur", f"{step}, {name}", partial(_recur, step=step, **rule))
        for step in _STEP_OF.values()
        for name, rule in _RULES.items()
    ),
    Example("gated_norm", "gate last", partial(_norm, gating="silu")),
    Example("gated_norm", "gate first", partial(_norm, gating="silu_first", scales=(_HEADS, 1024))),
]

TRIALS = [
    *(Trial(op, partial(_recur_like, op.name)) for op in (ops.recur_tokens, ops.recur_rows)),
    *(Trial(op, partial(_gated_like, op.name)) for op in (ops.delta_rule, ops.selective_scan)),
    Trial(ops.causal_conv1d, _convolve_like),
    Trial(ops.gated_norm, _norm_like),
    Trial(move_states, _move_like),
]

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
