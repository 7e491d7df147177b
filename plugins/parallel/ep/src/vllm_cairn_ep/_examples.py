"""What `cairn check --cards` and a start-up trial run."""

from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from vllm_cairn.checks import Example, Scenario, Trial, noise
from vllm_cairn.collectives import Group, sibling, tensor_group
from vllm_cairn.device import Device
from vllm_cairn_ep.ops import exchange_on_device

_MOST_TOKENS = 2


def _factor(expert: Tensor) -> Tensor:
    return 1 + expert.cos()  # Never negative: terms that cancel would leave only their roundings.


def _example(
    group: Group, experts: int, top_k: int, width: int, dtype: torch.dtype | None = None
) -> Example:
    """Each expert multiplies by a factor of its own."""
    held = experts // group.size

    def choices(device: Device) -> list[Tensor]:
        shape, count = (group.size, _MOST_TOKENS), _MOST_TOKENS - group.rank % 2
        chosen = torch.rand(*shape, experts).topk(top_k).indices.int()
        everyones = noise(device, *shape, width), torch.rand(*shape, top_k) ** 4, chosen
        return [part[group.rank, :count].to(device.torch_device) for part in everyones]

    def answer(rows: Tensor, counts: Tensor) -> Tensor:
        places = torch.arange(len(rows), device=rows.device)
        local = (places[:, None] >= counts.float().cumsum(0)).float().sum(1, keepdim=True)
        return (rows * _factor(local + group.rank * held)).to(rows.dtype)

    def work_out(x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        return x * (weights * _factor(chosen.float())).sum(1, keepdim=True)

    def prepare(device: Device) -> Callable[[], Tensor]:
        own = choices(device)

        def run() -> Tensor:
            total = exchange_on_device(own, answer, experts, _MOST_TOKENS, group)
            return work_out(*own) if total is None else total

        return run

    def alone(device: Device) -> Callable[[], Tensor]:
        own = choices(device)
        return lambda: work_out(*own)

    case = f"{group.size} ranks, {top_k} of {experts} experts, width {width}"
    case += f", {dtype}".replace("torch.", "") if dtype else ""
    return Example("exchange_on_device", case, prepare, dtype=dtype, group=group, alone=alone)


def _like(
    choices: Sequence[Tensor], run: object, experts: int, most_tokens: int, group: Group
) -> list[Example]:
    x, _, chosen = choices
    return [_example(group, experts, chosen.shape[1], x.shape[1], x.dtype)]


def examples() -> list[Example]:
    if (group := tensor_group()).size == 1:
        return []
    spare = attrs.evolve(group, handle=sibling(get_tp_group(), "cairn_experts"))
    return [_example(spare, 8 * group.size, 8, 7168)]


TRIALS = [Trial(exchange_on_device, _like)]


def scenario(cards: int) -> Scenario:
    count = cards * max(1, 16 // cards)  # All are chosen, or rounding could tip a choice.
    experts = {"num_experts": count, "num_experts_per_tok": count, "moe_intermediate_size": 64}
    return Scenario(
        "experts",
        evidence="experts_here",
        needs=("sp",),  # Or every rank would have all the tokens, and send none.
        model_type="qwen3_moe",
        config=experts | {"hidden_size": 1024, "norm_topk_prob": True},
        arguments=lambda folder: {
            "enable_expert_parallel": True,
            "additional_config": {"enable_flashcomm1": True},
        },
    )
