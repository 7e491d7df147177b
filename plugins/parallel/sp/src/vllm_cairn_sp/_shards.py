"""Running a model on a shard of the tokens, with hooks that show its blocks all of them."""

from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from vllm.sequence import IntermediateTensors

from vllm_cairn.collectives import Group, padded
from vllm_cairn_sp._blocks import Blocks

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Shards:
    """The model's own code sees only a smaller batch, so its norms and sums need no change.

    Inside the model, tokens lie along `axis`. All ranks' shards are equal, and may end in padding.
    """

    def __init__(self, group: Group, axis: int) -> None:
        self._group = group
        self._axis = axis
        self._tokens = self._each = 0
        self._inputs: list[tuple[Tensor, Tensor]] = []

    def attach(self, model: nn.Module, blocks: Blocks) -> None:
        model.register_forward_pre_hook(self._enter, with_kwargs=True)
        model.register_forward_hook(self._leave)
        for block in *blocks.mixers, *blocks.embeddings:
            block.register_forward_pre_hook(self._join_arguments, with_kwargs=True)
        for table in blocks.embeddings:
            table.register_forward_hook(self._share_rows_out)

    def _enter(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Arguments:
        self._tokens = kwargs["positions"].shape[-1]
        self._each = -(-self._tokens // self._group.size)
        shards = _each_tensor(self._own, kwargs | {"positions": None})
        shards["positions"] = self._own(kwargs["positions"], -1)  # M-RoPE's have a row per axis.
        given = (name for name in ("input_ids", "positions") if kwargs[name] is not None)
        self._inputs = [(shards[name], kwargs[name]) for name in given]
        return args, shards

    def _share_rows_out(self, _: nn.Module, __: Any, rows: Tensor) -> Tensor:
        return self._own(rows, self._axis) if self._inputs else rows

    def _leave(self, _: nn.Module, __: Any, outputs: Any) -> Any:
        self._inputs = []
        return _each_tensor(lambda x: self._group.all_gather(x)[: self._tokens], outputs)

    def _join_arguments(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Arguments:
        if not self._inputs:  # Tokens are embedded before the model is called, to mix in media.
            return args, kwargs
        joined: Arguments = tree_map_only(Tensor, self._joined, (args, kwargs))
        return joined

    def _joined(self, x: Tensor) -> Tensor:
        for shard, whole in self._inputs:  # Every rank has these already.
            if (x.data_ptr(), x.numel()) == (shard.data_ptr(), shard.numel()):
                return whole.view(*x.shape[:-1], -1)
        if x.dim() <= self._axis or x.shape[self._axis] != self._each:
            return x
        return self._group.all_gather(x, self._axis).narrow(self._axis, 0, self._tokens)

    def _own(self, x: Tensor, axis: int = 0) -> Tensor:
        rows = x.movedim(axis, 0)[self._group.rank * self._each :][: self._each]
        return padded(rows, self._each).movedim(0, axis)


def _each_tensor(change: Any, values: Any) -> Any:
    def apply(value: Tensor | IntermediateTensors) -> Any:
        if isinstance(value, Tensor):
            return change(value)
        return IntermediateTensors({name: change(each) for name, each in value.items()})

    return tree_map_only((Tensor, IntermediateTensors), apply, values)
