"""Changing a model as the options say."""

from functools import partial

from torch import nn

from vllm_cairn.collectives import tensor_group
from vllm_cairn.loading import ModelEdit
from vllm_cairn.settings import Settings
from vllm_cairn_sp._blocks import Blocks
from vllm_cairn_sp._linear import (
    Gathering,
    Regrouping,
    Scattering,
    Summing,
    Trading,
    install,
    keep_whole,
)
from vllm_cairn_sp._options import in_force, without_shards
from vllm_cairn_sp._shards import Shards


class SequenceEdit(ModelEdit):
    # Last, so that the exchanges go around all else that a layer is made to do.
    order = 1000

    def __init__(self, settings: Settings) -> None:
        self._options, self._remedy = in_force(settings), without_shards(settings)
        self._batched: bool = settings.vllm_config.model_config.using_transformers_backend()
        self._group = tensor_group()
        size = self._options.enable_flashcomm2_parallel_size
        self._regrouping = Regrouping.of(self._group, size) if size else None

    def built(self, model: nn.Module) -> None:
        self._blocks = Blocks.of(model)
        if self._options.enable_flashcomm1:
            self._blocks.refuse_obstacles(self._remedy)
        if self._options.enable_shared_expert_dp:
            for layer in self._blocks.shared:
                keep_whole(layer)
            self._blocks = Blocks.of(model)  # They are split no longer, and so need no exchange.
        if self._regrouping:
            for layer in self._blocks.outputs:
                self._regrouping.make_room(layer)

    def loaded(self, model: nn.Module) -> None:
        blocks, group, sharded = self._blocks, self._group, self._options.enable_flashcomm1
        row_parallel = (
            blocks.row_parallel if self._regrouping else blocks.row_parallel + blocks.outputs
        )
        if self._regrouping:
            trading = partial(Trading, group=group, regrouping=self._regrouping, sharded=sharded)
            for layer in blocks.outputs:
                install(layer, trading, self._batched)
        if sharded:
            Shards(group, axis=int(self._batched)).attach(model, blocks)
            for layer in blocks.column_parallel:
                install(layer, partial(Gathering, group=group), self._batched)
            for layer in row_parallel:
                install(layer, partial(Scattering, group=group), self._batched)
        elif self._options.enable_matmul_allreduce:
            for layer in (layer for layer in row_parallel if layer.reduce_results):
                install(layer, partial(Summing, group=group), self._batched)
