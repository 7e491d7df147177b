"""HCCL's buffers, and which steps MC2's dispatch and combine can exchange through theirs.

MC2 lays its buffer out by `HCCL_BUFFSIZE`, whatever its communicator really has. So that variable
is MC2's, and every other communicator is held to HCCL's default.
"""

import os
from typing import Any

import attrs
import torch
import torch.distributed as dist
import torch_npu

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings

MIB = 1 << 20
DEFAULT_MIB = 200

_BUFFER = "hccl_buffer_size"
_MOST_CHOICES, _MOST_EXPERTS = 16, 1024
_MOST_EXPERTS_ON_AN_A2 = 24


def is_a3() -> bool:
    return "910_93" in torch_npu.npu.get_device_name(torch_npu.npu.current_device())


def buffer_mib() -> int:
    given = os.environ.get("HCCL_BUFFSIZE", "").strip() or str(DEFAULT_MIB)
    if not (given.isascii() and given.isdigit() and int(given)):
        raise StartupError(
            f"HCCL_BUFFSIZE is '{given}', which is no positive whole number of megabytes.",
            "Unset it, and Cairn chooses the size.",
        )
    return int(given)


@attrs.frozen
class Mc2:
    """The limits and sizes are those of Huawei's page on `npu_moe_distribute_dispatch_v2`."""

    a3: bool
    ranks: int
    experts: int
    choices: int
    width: int

    @property
    def algorithm(self) -> str:
        """Its `comm_alg`. An A2 gets the hierarchical one where HCCL's variables ask for it."""
        if self.a3:
            return ""
        return "hierarchy" if _wants_hierarchy() and self.ranks <= 64 else "fullmesh"

    @property
    def most_tokens(self) -> int:
        """On one card, given a buffer that is large enough. It is 0 if MC2 cannot serve."""
        if (
            self.choices > _MOST_CHOICES
            or self.experts > _MOST_EXPERTS
            or self.experts % self.ranks
        ):
            return 0
        if self.a3:
            return 512 if 2 <= self.ranks <= 768 and 1024 <= self.width <= 8192 else 0
        # Within one host an A2 would send by RDMA, for which it may have no switch.
        spread = self.ranks in (16, 32, 64, 128, 256)
        few = self.experts <= _MOST_EXPERTS_ON_AN_A2 * self.ranks
        return 256 if spread and few and self.width <= 7168 and self.width % 32 == 0 else 0

    def needed_mib(self, tokens: int) -> int:
        """The buffer for steps of this many tokens on each card."""
        row = 2 * self.width
        if self.a3:
            sent = self.experts * _up(_up(row, 32) + 64, 512)
            needed = 2 * tokens * (sent + (self.choices + 1) * _up(row, 512))
        elif self.algorithm == "fullmesh":
            arriving = self.ranks * min(self.experts // self.ranks, self.choices)
            needed = 2 * (tokens * arriving * row + 2 * MIB)
        else:  # Earlier releases of CANN keep 104 MB to themselves, and later ones 8.
            each = _up(tokens * (row + 16 * _up(self.choices, 8)), 512)
            needed = (self.experts + self.ranks // 4) * each + 104 * MIB
        return -(-needed // MIB)


def decode_tokens(settings: Settings) -> int:
    """The most that one card sends to experts in a step without prompts."""
    config = settings.vllm_config
    tokens = min(settings.max_tokens, settings.max_requests * (1 + settings.max_drafts))
    tokens = max(tokens, config.compilation_config.max_cudagraph_capture_size or 0)
    return -(-tokens // int(config.parallel_config.tensor_parallel_size))


def keep_to_loopback(settings: Settings) -> None:
    """HCCL's ranks meet on a host's interface, and would take any other before loopback."""
    config = settings.vllm_config
    has_peers = config.parallel_config.world_size_across_dp > 1
    # A connector may reach other hosts through HCCL.
    if has_peers and settings.on_one_host and not config.kv_transfer_config:
        os.environ.setdefault("HCCL_SOCKET_IFNAME", "lo")  # HCCL_IF_IP outranks it.


def choose_buffer(settings: Settings) -> None:
    """Make room for MC2 in every decode step, unless the user gave a size. HCCL reads it once."""
    if (mc2 := _mc2_of(settings)) and not os.environ.get("HCCL_BUFFSIZE", "").strip():
        tokens = min(decode_tokens(settings), mc2.most_tokens)
        os.environ["HCCL_BUFFSIZE"] = str(max(DEFAULT_MIB, mc2.needed_mib(tokens)))


def prepare_groups(settings: Settings) -> None:
    """Before any of vLLM's groups has exchanged anything, which is when it gets its buffer."""
    # Not at the top: importing these makes vLLM choose its platform, which imports this module.
    from vllm.distributed import get_world_group

    from vllm_cairn.collectives import from_every_rank

    hold_every_group()
    if mc2 := _mc2_of(settings):
        world = get_world_group()
        sizes, algorithms = zip(*from_every_rank((buffer_mib(), mc2.algorithm), world), strict=True)
        if len(set(sizes)) > 1:
            raise StartupError(
                f"The ranks differ in HCCL_BUFFSIZE: {sorted(set(sizes))}.",
                "Unset it on every host, or give all the same value.",
            )
        if len(set(algorithms)) > 1:
            raise StartupError(
                "The ranks differ in HCCL_INTRA_PCIE_ENABLE or HCCL_INTRA_ROCE_ENABLE.",
                "Give every host the same values.",
            )


def hold_every_group() -> None:
    for handle in dist.distributed_c10d._world.pg_map:  # torch has no public list of them.
        if "hccl" in dist.get_backend(handle):
            hold_to_default(handle)


def hold_to_default(handle: Any) -> None:
    """Keep the buffer of a process group that is yet to be used from growing with MC2's."""
    if buffer_mib() > DEFAULT_MIB:
        options = backend_of(handle).options
        options.hccl_config = options.hccl_config | {_BUFFER: DEFAULT_MIB}


def release(handle: Any) -> None:
    """Undo `hold_to_default`, for a process group that MC2 is about to use."""
    options = backend_of(handle).options
    options.hccl_config = {key: each for key, each in options.hccl_config.items() if key != _BUFFER}


def backend_of(handle: Any) -> Any:
    return handle._get_backend(torch.device("npu"))


def _mc2_of(settings: Settings) -> Mc2 | None:
    """As far as the configuration tells, and if it can serve at all."""
    model, parallel = settings.vllm_config.model_config, settings.vllm_config.parallel_config
    if not (model.is_moe and parallel.enable_expert_parallel):
        return None
    ranks = parallel.world_size_across_dp // parallel.pipeline_parallel_size
    choices = getattr(model.hf_text_config, "num_experts_per_tok", None) or _MOST_CHOICES
    experts = model.get_num_experts() + (parallel.eplb_config.num_redundant_experts or 0)
    mc2 = Mc2(is_a3(), ranks, experts, choices, model.get_hidden_size())
    return mc2 if mc2.most_tokens else None


def _wants_hierarchy() -> bool:
    links = (os.environ.get(f"HCCL_INTRA_{link}_ENABLE") for link in ("PCIE", "ROCE"))
    return tuple(links) == ("1", "0")


def _up(size: int, step: int) -> int:
    return size + -size % step
