"""Layers without an indexer, which attend to what the last layer with one selected."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.distributed import get_pp_group

from vllm_cairn import StartupError
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.loading import ModelEdit, Tensors, WeightTransform
from vllm_cairn_sparse._latent import IndexedAttention

_SELECTION = "selection"


class PassOverIdleIndexers(WeightTransform):
    """A checkpoint may have an indexer for such a layer, which vLLM's class drops."""

    order = -990

    def load(
        self,
        model: nn.Module,
        read_checkpoint: Callable[[], Tensors],
        proceed: Callable[[Callable[[], Tensors]], None],
    ) -> None:
        idle = tuple(
            f"{name}.indexer."
            for name, module in model.named_modules()
            if getattr(module, "indexer", module) is None
        )

        def read() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in read_checkpoint():
                if name.startswith(idle):
                    tensor.detach()  # Core refuses an untouched tensor in a layer that is in use.
                else:
                    yield name, tensor

        proceed(read)


class CarrySelection(ModelEdit):
    """If a pipeline stage starts with such a layer, the selection goes with its inputs."""

    order = 2000  # Its hooks must lie outside those that shard the tokens.

    def loaded(self, model: nn.Module) -> None:
        layers, stage = _indexed(model), get_pp_group()
        wanted = from_every_rank(bool(layers) and not layers[0].has_indexer, stage)
        if wanted[0]:
            raise StartupError(
                "The model's first layer has no indexer, and so no tokens to attend to.",
                "Check indexer_types, index_topk_pattern and index_skip_topk_offset in its "
                "config.json and in --hf-overrides.",
            )
        if wanted[stage.rank_in_group]:
            chosen, declare = layers[0].chosen, model.make_empty_intermediate_tensors
            vars(model)["make_empty_intermediate_tensors"] = partial(_declare, chosen, declare)
            model.register_forward_pre_hook(
                partial(_receive, chosen), with_kwargs=True, prepend=True
            )
        if [*wanted, False][stage.rank_in_group + 1]:
            model.register_forward_hook(partial(_send, layers[-1].chosen))


def _indexed(model: nn.Module) -> list[IndexedAttention]:
    return [each for each in model.modules() if isinstance(each, IndexedAttention)]


def _declare(chosen: Tensor, declare: Any, tokens: int, dtype: torch.dtype, device: Any) -> Any:
    inputs = declare(tokens, dtype, device)
    inputs[_SELECTION] = torch.zeros_like(chosen[:tokens]).view(dtype)
    return inputs


def _receive(chosen: Tensor, _: nn.Module, __: Any, arguments: dict[str, Any]) -> None:
    bits = arguments["intermediate_tensors"].tensors.pop(_SELECTION)
    chosen[: len(bits)].view(bits.dtype).copy_(bits)


def _send(chosen: Tensor, _: nn.Module, __: Any, output: Any) -> None:
    own = output[0] if isinstance(output, tuple) else output  # Taps may follow it.
    hidden = own["hidden_states"]
    own[_SELECTION] = chosen[: len(hidden)].view(hidden.dtype)
