"""A worker extension that tells what Cairn's counters do not."""

from typing import Any

import torch

from vllm_cairn_testkit.layer_probes import products


class Probe:
    def matrix_state(self: Any) -> dict[str, int]:
        statistics, config = self.cairn_statistics(), self.vllm_config
        state = {f"graph_mode:{config.compilation_config.cudagraph_mode.name}": 1}
        # Calls that were captured into a graph are counted only then, so these are totals.
        for operation, calls in statistics["kernels"].items():
            state[f"operation:{operation}"] = sum(calls.values())
            state |= {f"kernel:{kernel}": 1 for kernel in calls}
        if here := statistics.get("experts_here"):
            state["experts_elsewhere"] = config.model_config.get_num_experts() - here
        state["split_layers"] = sum(
            layer.output_size_per_partition < layer.output_size
            for layer in self.get_model().modules()
            if hasattr(layer, "output_size_per_partition")
        )
        return state

    def matrix_counters(self: Any) -> dict[str, int]:
        return {name: n for name, n in self.cairn_statistics().items() if name != "kernels"}

    def matrix_weights(self: Any) -> dict[str, int]:
        return {"weights": sum(each.numel() for each in self.get_model().parameters())}

    @torch.inference_mode()
    def matrix_shares(self: Any) -> dict[str, list[list[float]]]:
        """The quantized matrices, from inputs with a single one each, which int8 holds exactly."""
        return {
            each.name: each.run(torch.eye(each.columns)).T.tolist()
            for each in products(self)
            if each.is_quantized
        }
