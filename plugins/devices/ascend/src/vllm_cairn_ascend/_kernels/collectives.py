"""HCCL's collectives, and the operators that hold one. An ACL graph takes them like any other."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import attrs
import torch.distributed as dist
import torch_npu
from torch import Tensor

from vllm_cairn.collectives import Group
from vllm_cairn.device import Device
from vllm_cairn.kernels import Kernel
from vllm_cairn.ops import Weight
from vllm_cairn_ascend import _hccl
from vllm_cairn_ascend._kernels import _objections

_FUSED_CARDS = 2, 4, 8
_FUSED_DEPTHS = range(256, 65535)
# Huawei advises against the fused all-reduce in decode steps, which have no more tokens than this.
_MOST_DECODE_TOKENS = 256


def kernels(device: Device) -> list[Kernel]:
    a3, settings = _hccl.is_a3(), device.settings
    # The fused products need direct links between their cards.
    on_host = settings.vllm_config.parallel_config.local_world_size

    def to_product(x: Tensor, weight: Weight, group: Group) -> str | None:
        if group.size not in _FUSED_CARDS or group.size > on_host:
            return "the fused product needs --tensor-parallel-size 2, 4 or 8, within one host"
        if weight.format != "plain":
            return "the weight is in the NZ format, and the fused product needs weight_nz_mode 1"
        return _objections.to_dtype(x.dtype)

    def takes_sum(x: Tensor, weight: Weight, group: Group) -> bool:
        # It writes a product into the buffer if that would fit HCCL_BUFFSIZE, which is MC2's.
        fits = 2 * len(x) * weight.rows < _hccl.DEFAULT_MIB * _hccl.MIB
        pays = len(x) > _MOST_DECODE_TOKENS and fits
        return _takes_product(x, weight, group) and (pays or never_sums is not None)

    never_sums = None
    if a3:
        never_sums = "enable_matmul_allreduce has no effect, as only an A2 has the operator"
    elif settings.max_tokens <= _MOST_DECODE_TOKENS:
        never_sums = (
            f"enable_matmul_allreduce needs --max-num-batched-tokens above {_MOST_DECODE_TOKENS}"
        )

    def to_sum(x: Tensor, weight: Weight, group: Group) -> str | None:
        return never_sums or to_product(x, weight, group)

    def takes(x: Tensor, group: Group, *_: Tensor) -> bool:
        return _held(group)

    width = settings.vllm_config.model_config.get_hidden_size()
    mc2 = _Mc2Exchange(a3, _hccl.decode_tokens(settings), width)
    return [
        Kernel("all_reduce", "ascend", _all_reduce, takes),
        Kernel("all_gather", "ascend", partial(_into, dist.all_gather_into_tensor), takes),
        Kernel("reduce_scatter", "ascend", partial(_into, dist.reduce_scatter_tensor), takes),
        Kernel("all_to_all", "ascend", partial(_into, dist.all_to_all_single), takes),
        Kernel(
            "vllm_cairn_sp.ops:linear_scatter",
            "ascend",
            _linear_scatter,
            _takes_product,
            to_product,
        ),
        Kernel("vllm_cairn_sp.ops:linear_sum", "ascend", _linear_sum, takes_sum, to_sum),
        Kernel(
            "vllm_cairn_ep.ops:exchange_on_device", "ascend", mc2.run, mc2.accepts, mc2.objection
        ),
    ]


@cache
def _held(group: Group) -> bool:
    """For `accepts`, which sees a new group before it exchanges, with a kernel or without."""
    if group.size > 1:
        _hccl.hold_to_default(group.handle)
    return True


def _takes_product(x: Tensor, weight: Weight, group: Group) -> bool:
    fits = x.dim() == 2 and x.dtype is weight.dtype and weight.columns in _FUSED_DEPTHS
    return _held(group) and fits


def _all_reduce(x: Tensor, group: Group) -> None:
    dist.all_reduce(x, group=group.handle)


def _into(collective: Callable[..., object], x: Tensor, group: Group, out: Tensor) -> None:
    collective(out, x, group=group.handle)


@cache
def _mc2_name(group: Group) -> str:
    _hccl.release(group.handle)  # Asking for the name makes the communicator.
    return _name(group)


def _name(group: Group) -> str:
    return str(_hccl.backend_of(group.handle).get_hccl_comm_name(group.rank))


def _linear_scatter(x: Tensor, weight: Weight, group: Group) -> Tensor:
    # By default it would exchange on the AICPU, which Huawei offers for training alone.
    product: Tensor = torch_npu.npu_mm_reduce_scatter_base(
        x.contiguous(), weight.data.T, _name(group), group.size, comm_mode="aiv"
    )
    return product


def _linear_sum(x: Tensor, weight: Weight, group: Group) -> Tensor:
    product: Tensor = torch_npu.npu_mm_all_reduce_base(x.contiguous(), weight.data.T, _name(group))
    return product


class _Mc2Exchange:
    def __init__(self, a3: bool, decode_tokens: int, width: int) -> None:
        self._a3, self._decode_tokens, self._width = a3, decode_tokens, width

    def run(
        self,
        choices: Sequence[Tensor],
        run: Callable[[Tensor, Tensor], Tensor],
        experts: int,
        most: int,
        group: Group,
    ) -> Tensor:
        x, weights, chosen = (each.contiguous() for each in choices)
        algorithm = self._limits(choices, experts, group).algorithm
        world = _mc2_name(group), group.size, group.rank, experts
        shared = {"global_bs": most * group.size, "comm_alg": algorithm}
        # The hierarchy adds up within a host first, so the weights travel with the tokens.
        weighs = algorithm == "hierarchy"
        rows, _, way_back, counts, arrivals, _, scales = torch_npu.npu_moe_distribute_dispatch_v2(
            x, chosen, *world, expert_scales=weights if weighs else None, **shared
        )
        total: Tensor = torch_npu.npu_moe_distribute_combine_v2(
            *(run(rows, counts), chosen, way_back, arrivals, weights, *world),
            expand_scales=scales if weighs else None,
            **shared,
        )
        return total

    def accepts(
        self, choices: Sequence[Tensor], _: object, experts: int, most: int, group: Group
    ) -> bool:
        """A step with prompts may well outgrow the buffer, and then takes another exchange."""
        limits = self._limits(choices, experts, group)
        wanted = most <= self._decode_tokens or limits.needed_mib(most) <= _hccl.buffer_mib()
        unwidened = attrs.evolve(limits, width=min(limits.width, self._width))
        return most <= (limits.most_tokens or unwidened.most_tokens) and wanted

    def objection(
        self, choices: Sequence[Tensor], _: object, experts: int, most: int, group: Group
    ) -> str | None:
        limits = self._limits(choices, experts, group)
        if not limits.most_tokens:
            return (
                f"adapters for experts widen a token from {self._width} to {limits.width}, which "
                "the kernel cannot send, so it needs --lora-target-modules without experts"
            )
        if limits.needed_mib(most) <= (size := _hccl.buffer_mib()):
            return _objections.to_dtype(choices[0].dtype)
        needed = limits.needed_mib(min(self._decode_tokens, limits.most_tokens))
        return f"HCCL_BUFFSIZE is {size}, and the kernel needs {needed} for the largest decode step"

    def _limits(self, choices: Sequence[Tensor], experts: int, group: Group) -> _hccl.Mc2:
        x, _, chosen = choices
        return _hccl.Mc2(self._a3, group.size, experts, chosen.shape[1], x.shape[1])
