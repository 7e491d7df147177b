"""The experts' MXFP4 format."""

from collections.abc import Mapping

import torch

from vllm_cairn import StartupError
from vllm_cairn_kimi_k3 import ops
from vllm_cairn_moe.experts import ExpertFormat
from vllm_cairn_moe.placement import GroupedProduct


class Mxfp4Format(ExpertFormat):
    def tensors(self, columns: int) -> Mapping[str, tuple[int, torch.dtype]]:
        if columns % 32:
            raise StartupError(
                f"MXFP4 has groups of 32 columns, but an expert's matrix has {columns}.",
                "Check that config.json belongs to the checkpoint.",
            )
        return {
            "weight_packed": (columns // 2, torch.uint8),
            "weight_scale": (columns // 32, torch.uint8),
        }

    def pack(self, stacks: Mapping[str, torch.Tensor]) -> GroupedProduct:
        codes, scales = stacks["weight_packed"], stacks["weight_scale"]
        weight = ops.pack_mxfp4(ops.Mxfp4(codes, scales, codes.shape[1], 2 * codes.shape[2]))
        return lambda x, counts: ops.grouped_mxfp4(x, weight, counts)
