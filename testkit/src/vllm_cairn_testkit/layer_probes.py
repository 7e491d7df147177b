"""Giving inputs of one's own to an engine's linear layers and experts."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import LLM

__all__: list[str] = []


class Product(NamedTuple):
    """`run` takes inputs on the host, and gives fp32 there. Experts' outputs are side by side."""

    name: str
    is_quantized: bool
    columns: int
    run: Callable[[Tensor], Tensor]


def products(worker: Any) -> Iterator[Product]:
    """One for each linear layer of a worker's model, and two for each layer of experts."""
    from vllm.model_executor.layers.linear import LinearBase

    model = worker.get_model()
    device, dtype = next(model.parameters()).device, worker.vllm_config.model_config.dtype

    def dense(method: Any, layer: Any, x: Tensor) -> Tensor:
        y: Tensor = method.apply(layer, x.to(dtype).to(device), None)
        return y.float().cpu()

    def grouped(product: Any, experts: int, x: Tensor) -> Tensor:
        counts = torch.full((experts,), len(x)).to(device)
        y: Tensor = product(x.repeat(experts, 1).to(dtype).to(device), counts)
        return y.float().cpu().view(experts, len(x), -1).transpose(0, 1).flatten(1)

    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase):
            method = layer.quant_method
            for inner in "_format", "_plain":  # Within an exchange of tokens, and any adapters.
                method = getattr(method, inner, method)
            columns = getattr(layer, "input_size_per_partition", layer.input_size)
            yield Product(name, _is_quantized(method), columns, partial(dense, method, layer))
        for stack, form in getattr(layer, "_formats", {}).items():
            product = layer._widen if stack == "w13" else layer._narrow
            run = partial(grouped, product, len(layer.placement.held))
            yield Product(f"{name}.{stack}", _is_quantized(form), layer._sizes[stack][1], run)


def _is_quantized(format: object) -> bool:
    return not any(word in type(format).__name__ for word in ("Float", "Unquantized"))


def layer_outputs(llm: LLM) -> dict[str, tuple[bool, Tensor]]:
    """For each rank's linear layers and experts: whether it is quantized, and its outputs.

    Each token's inputs are whole numbers up to 127, of which int8 loses nothing unless it mixes.
    """
    ranks: list[dict[str, tuple[bool, Any]]] = llm.collective_rpc(_outputs)
    return {
        f"{rank}:{name}": (is_quantized, torch.from_numpy(values))
        for rank, own in enumerate(ranks)
        for name, (is_quantized, values) in own.items()
    }


def layer_errors(
    got: Mapping[str, tuple[bool, Tensor]], wanted: Mapping[str, tuple[bool, Tensor]]
) -> dict[str, float]:
    """For the quantized layers in `layer_outputs`: the worst output's error as a share of all's."""
    errors = {}
    for name, (is_quantized, outputs) in got.items():
        if is_quantized:
            floats = wanted[name][1]
            errors[name] = float((outputs - floats).norm(dim=0).max() / floats.norm(dim=0).mean())
    return errors


@torch.inference_mode()
def _outputs(worker: Any) -> dict[str, tuple[bool, Any]]:
    found = {}
    for each in products(worker):
        whole = torch.randint(-127, 128, (24, each.columns), generator=torch.manual_seed(0))
        whole[:, 0] = 127
        found[each.name] = each.is_quantized, each.run(whole / 128).numpy()
    return found
