"""An Ascend card, as the emulator's dry run, and the work of torch_npu's operators."""

import math
import os
from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import attrs
import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_cairn.device import Device
from vllm_cairn_ascend_emulator import counters, dry_run
from vllm_cairn_planner._cards import Card, Use, aten
from vllm_cairn_planner._cards.aten import attended, bytes_in
from vllm_cairn_planner._lines import calling_line
from vllm_cairn_planner._meter import Meter, Work

# What torch_npu reports as the total of a card of 64 GiB.
_USABLE_GIB = 60.96
_BAND = 4


class AscendCard(Card):
    def __init__(self, meter: Meter, config: VllmConfig, engines_here: int) -> None:
        self._meter = meter
        self.size = int(float(os.environ.get("CAIRN_EMULATOR_GIB", _USABLE_GIB)) * 2**30)
        options: Any = config.additional_config
        options.update(kernel_trial=False, enable_cpu_binding=False)  # Both need a real card.
        meter.waits = lambda: sum(counters()["waits"].values())
        meter.card_seconds = dry_run.own_seconds
        dry_run.start(self.size, self._observe, calling_line if meter.profiles else str)

    def start(self, device: Device) -> None:
        """The dry run began before the device measured the card."""

    def memory(self) -> Use:
        return Use(*attrs.astuple(dry_run.memory()))

    def reset_peak(self) -> None:
        torch.npu.reset_peak_memory_stats()  # type: ignore[attr-defined]

    def backend(self, rank: int, size: int) -> Any:
        return dry_run.AbsentHccl(rank, size)

    def _observe(self, launch: dry_run.Launch) -> None:
        if not launch.name.endswith("_get_max_workspace"):  # The host answers that.
            self._meter.launch(partial(self._work_of, launch), launch.name, launch.line)

    def _work_of(self, launch: dry_run.Launch) -> Work:
        namespace, _, name = launch.name.partition("::")
        if namespace == "aten":
            work = aten.work_of(name, launch.args, launch.result)
        elif launch.declared:
            declared = launch.declared(**self._likely_counts(launch.kwargs))
            work = Work(declared["bytes"], declared["flops"])
        elif rule := getattr(self, f"_{name}", None):
            work = rule(launch.result, *launch.args, **launch.kwargs)
        else:
            work = Work(bytes_in(launch.args, launch.kwargs, launch.result))
        copies = 0 if name == "copy_" else 2 * launch.copied_bytes
        return attrs.evolve(work, memory_bytes=work.memory_bytes + copies)

    def _likely_counts(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """For a kernel with `expert_counts` and `rows`: the expected ones, which are fractions."""
        if (counts := arguments.get("expert_counts")) is None:
            return {}
        rows, matrices = self._meter.grouped(arguments["rows"], len(counts))
        shares = (matrices - torch.arange(len(counts), device="cpu")).clamp(0, 1)
        return {"expert_counts": shares + (shares == 1) * (rows - matrices) / max(1, int(matrices))}

    # An operator that is not listed reads its arguments whole, and has no products.

    def _npu_quant_matmul(self, out: Tensor, x: Tensor, *weights: Tensor, **_: Any) -> Work:
        """With int4 weights it makes two products of int4, which take as long as one of int8."""
        sums = 2 * out.numel() * x.shape[1]
        return Work(bytes_in(out, x, weights), sums, x.dtype is torch.int8)

    _npu_weight_quant_batchmatmul = _npu_quant_matmul

    def _npu_transpose_batchmatmul(self, out: Tensor, x: Tensor, weight: Tensor, **_: Any) -> Work:
        return Work(bytes_in(out, x, weight), 2 * out.numel() * weight.shape[1])

    def _npu_mla_prolog_v3(self, outs: Any, x: Tensor, *inputs: Tensor, **_: Any) -> Work:
        matrices = inputs[:4]
        return Work(bytes_in(outs, x, matrices), 2 * len(x) * sum(map(torch.numel, matrices)))

    def _npu_mrope(self, outs: Any, positions: Tensor, *given: Any, **_: Any) -> Work:
        query, key, table = given[:3]
        return Work(bytes_in(outs, positions, query, key) + len(positions) * table[0].nbytes)

    def _npu_grouped_matmul(self, outs: Any, xs: Any, stacks: Any, **given: Any) -> Work:
        (out,), (x,), (stack,) = outs, xs, stacks
        rows, matrices = self._meter.grouped(len(x), len(stack))
        stored = bytes_in(stack, *map(given.get, ("scale", "antiquant_scale", "antiquant_offset")))
        moved = bytes_in(x, out) * rows / len(x) + stored * matrices / len(stack)
        return Work(moved, 2 * rows * x.shape[1] * out.shape[1], x.dtype is torch.int8)

    def _npu_clipped_swiglu(self, out: Tensor, x: Tensor, **given: Any) -> Work:
        counts = given.get("group_index")
        rows = len(x) if counts is None else self._meter.grouped(len(x), len(counts))[0]
        return Work(bytes_in(x, out) * rows / len(x))

    def _npu_scatter_pa_kv_cache(
        self, _: None, key: Tensor, value: Tensor, *a: Any, **k: Any
    ) -> Work:
        return Work(2 * bytes_in(key, value))

    def _npu_fused_infer_attention_score(
        self, outs: Any, query: Tensor, key: Tensor, value: Tensor, **given: Any
    ) -> Work:
        if key.dtype is torch.int8:  # One query in each row, which reads all its keys.
            keys, has_scales = sum(given["actual_seq_lengths_kv"]), given.get("key_antiquant_mode")
            entry = 2 * key.shape[2] + 8 * given["num_key_value_heads"] * bool(has_scales)
            return Work(bytes_in(outs, query) + keys * entry, 4 * keys * query[0].numel())
        ends, lengths = given["actual_seq_lengths"], given["actual_seq_lengths_kv"]
        rotary, paged = given.get("key_rope"), given.get("block_table") is not None
        if not paged:
            lengths = [end - start for start, end in pairwise([0, *lengths])]
        mode = given.get("sparse_mode", 0)
        keys, pairs = attended(ends, lengths, given["pre_tokens"] if mode == _BAND else math.inf)
        if not mode:
            pairs = sum(
                (b - a) * n for (a, b), n in zip(pairwise([0, *ends]), lengths, strict=True)
            )
        stored = (key, value if rotary is None else rotary)  # A latent's values are its keys.
        entry = sum(math.prod(x.shape[1 + paged :]) for x in stored) * key.itemsize
        width = query.shape[2] + outs[0].shape[2] + (0 if rotary is None else rotary.shape[-1])
        return Work(bytes_in(outs, query) + keys * entry, 2 * pairs * query.shape[1] * width)

    def _npu_fused_infer_attention_score_v2(self, *tensors: Any, **given: Any) -> Work:
        given["actual_seq_lengths"] = given["actual_seq_qlen"]
        given["actual_seq_lengths_kv"] = given["actual_seq_kvlen"]
        return self._npu_fused_infer_attention_score(*tensors, **given)

    def _npu_lightning_indexer(
        self, outs: Any, query: Tensor, key: Tensor, *_: Any, **given: Any
    ) -> Work:
        rows = given["actual_seq_lengths_query"].tolist(), given["actual_seq_lengths_key"].tolist()
        keys, pairs = attended(*rows, math.inf)
        moved = bytes_in(outs, query) + keys * key.shape[3] * key.itemsize
        return Work(moved, 2 * pairs * math.prod(query.shape[1:]), key.dtype is torch.int8)

    _npu_quant_lightning_indexer = _npu_lightning_indexer

    def _npu_kv_quant_sparse_flash_attention(
        self, out: Tensor, query: Tensor, key: Tensor, *args: Any, **given: Any
    ) -> Work:
        rows = given["actual_seq_lengths_query"].tolist(), given["actual_seq_lengths_kv"].tolist()
        _, pairs = attended(*rows, args[1].shape[2] * given.get("sparse_block_size", 1))
        sums = 2 * pairs * query.shape[1] * (query.shape[2] + out.shape[2])
        return Work(bytes_in(out, query) + pairs * key.shape[3], sums)

    def _npu_sparse_flash_attention(
        self, outs: Any, query: Tensor, *args: Any, **given: Any
    ) -> Work:
        rows = given["actual_seq_lengths_query"].tolist(), given["actual_seq_lengths_kv"].tolist()
        _, pairs = attended(*rows, args[2].shape[2])
        (_, heads, width), rotary = query.shape, given["key_rope"].shape[-1]
        moved = bytes_in(outs, query) + pairs * (width + rotary) * query.itemsize
        return Work(moved, 2 * pairs * heads * (2 * width + rotary))

    def _npu_recurrent_gated_delta_rule(self, out: Tensor, *inputs: Tensor, **_: Any) -> Work:
        *tokens, states = inputs
        return Work(bytes_in(out, tokens) + 2 * len(out) * states[0].nbytes)

    def _npu_chunk_gated_delta_rule(self, outs: Any, *inputs: Tensor, **given: Any) -> Work:
        # Each token takes part in three products with its state, and about as much within a chunk.
        state = math.prod(given["initial_state"].shape[1:])
        return Work(bytes_in(outs, inputs), 12 * len(inputs[0]) * state)

    def _npu_prefetch(self, *_: Any, **__: Any) -> Work:
        return Work(0)

    def _npu_moe_distribute_dispatch_v2(
        self, _: Any, x: Tensor, chosen: Tensor, group: str, *a: Any, **k: Any
    ) -> Work:
        return self._exchanging(x.nbytes * chosen.shape[1], group)

    def _npu_moe_distribute_combine_v2(
        self, out: Tensor, _: Tensor, chosen: Tensor, *args: Any, **k: Any
    ) -> Work:
        return self._exchanging(out.nbytes * chosen.shape[1], args[3])

    def _npu_mm_all_reduce_base(self, out: Tensor, x: Tensor, weight: Tensor, group: str) -> Work:
        self._exchanging(2 * out.nbytes, group)
        return Work(bytes_in(out, x, weight), 2 * x.numel() * weight.shape[1])

    def _npu_mm_reduce_scatter_base(
        self, out: Tensor, x: Tensor, weight: Tensor, group: str, size: int, **_: Any
    ) -> Work:
        self._exchanging((size - 1) * out.nbytes, group)
        return Work(bytes_in(out, x, weight), 2 * x.numel() * weight.shape[1])

    def _exchanging(self, size: int, group: str) -> Work:
        self._meter.exchange(size, self._meter.links[dry_run.AbsentHccl.named(group)])
        return Work(2 * size)
