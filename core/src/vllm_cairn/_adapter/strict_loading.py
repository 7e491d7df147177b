"""Holding a checkpoint against the model that it fills.

vLLM's model classes let much pass: a missing matrix or expert stays random, an oversized tensor is
cut to fit, and a stray bias is dropped. Each class maps names in its own way, so this watches the
copies that loading makes instead.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os.path import commonprefix
from typing import Any

import torch
from safetensors import safe_open
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import VllmConfig
from vllm.distributed import GroupCoordinator, get_ep_group, get_tp_group
from vllm.model_executor.models.utils import PPMissingLayer

from vllm_cairn._adapter import damage
from vllm_cairn.checkpoints import checkpoint_folder, stored_tensors
from vllm_cairn.collectives import from_every_rank
from vllm_cairn.errors import StartupError
from vllm_cairn.loading import Tensors

_MISFITS = AssertionError, AttributeError, LookupError, RuntimeError, ValueError
_FILLS = torch.ops.aten.fill_, torch.ops.aten.zero_
_SUCCESSORS = torch.ops.aten.empty_like, torch.ops.aten.new_empty
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# Checkpoints carry these, and they follow from the config or serve training or a quantized cache.
_DISPENSABLE = re.compile(
    r"(^t2d|inv_freq|(cos|sin)_cached|(attn|attention)\.(masked_)?bias|\.(k|v|q|kv|prob)_scale)$"
)


def load_strictly(
    load: Callable[..., None],
    model: torch.nn.Module,
    read: Callable[[], Tensors],
    config: VllmConfig,
) -> None:
    """Run `load` on what `read` gives, and refuse a tensor that is missing, extra or misshapen."""
    watch = _Watch(model)
    remedy = "Check that the files are whole, and that config.json belongs to them."
    if method := config.model_config.quantization:
        remedy += f" If so, '{method}' does not cover all that they quantize."

    def refuse(name: str, fault: str) -> StartupError:
        shape = list(watch.shapes[name])
        return StartupError(f"{name} {shape} in {_files(config, name)} {fault}.", remedy)

    parallel = config.parallel_config
    spread = parallel.enable_expert_parallel or parallel.data_parallel_size > 1
    sharing = get_ep_group() if spread else get_tp_group()
    with _failing_together(sharing):
        try:
            with watch:
                load(lambda: watch.one_by_one(_once_each(read(), config)))
        except Exception as error:
            with suppress(OSError, ValueError):  # The weights may not come from a folder.
                StartupError.raise_all(damage.in_weights(checkpoint_folder(config)))
            is_misfit = isinstance(error, _MISFITS) and watch.current is not None
            if not is_misfit or isinstance(error, StartupError | torch.OutOfMemoryError):
                raise
            assert watch.current
            cause = " ".join(str(error).split()).split(". ")[0][:200] or "its shape is wrong"
            fault = f"does not fit the model: {cause.rstrip('.')}"
            raise refuse(watch.current[0], fault) from error
    if not watch.shapes:
        return  # The weights came from elsewhere, as with --load-format dummy.

    read_by_all: Counter[str] = sum(from_every_rank(watch.read, sharing), Counter())
    used: set[str] = set().union(*from_every_rank(watch.used, sharing))
    # A class may leave out whole parts, such as a draft layer or another stage's layers.
    # Some reshape a tensor before they see that its layer is another stage's.
    elsewhere = {_number_of(n) for n, m in model.named_modules() if isinstance(m, PPMissingLayer)}
    used_parts = {_part_of(name) for name in used if _number_of(name) not in elsewhere - {None}}
    for name, shape in watch.shapes.items():
        if 0 < read_by_all[name] < shape.numel():
            raise refuse(name, "is larger than its place in the model")
        is_needed = name not in watch.idle and not _DISPENSABLE.search(name)
        if name not in used and _part_of(name) in used_parts and is_needed:
            raise refuse(name, "has no place in the model")
    if unfilled := watch.unfilled():
        if missing := [name for each in unfilled for name in watch.lacking(each, unfilled)]:
            more = f" and {len(missing) - 3} more" * (len(missing) > 3)
            names = ", ".join(missing[:3]) + more
            raise StartupError(f"{_files(config, missing[0])} lacks {names}.", remedy)
        smallest = min(watch.sources[unfilled[0]], key=lambda name: watch.shapes[name].numel())
        raise refuse(smallest, f"and the tensors beside it leave part of {unfilled[0]} empty")


def _once_each(tensors: Tensors, config: VllmConfig) -> Iterator[tuple[str, torch.Tensor]]:
    """Shards may repeat a tensor. If its values differ, the order of the files would decide."""
    seen = set()
    for name, tensor in tensors:
        if name not in seen:
            seen.add(name)
            yield name, tensor
            continue
        copies = {}
        for file in sorted(checkpoint_folder(config).glob("*.safetensors")):
            with safe_open(file, "pt") as opened:
                if name in set(opened.keys()):
                    copies[str(file)] = opened.get_tensor(name)
        if len(copies) < 2:
            raise StartupError(f"The weights have {name} twice.", "Keep one of the two.")
        if not all(each.dtype is tensor.dtype and each.equal(tensor) for each in copies.values()):
            raise StartupError(
                f"{' and '.join(copies)} hold different values for {name}.",
                "Move the file that does not belong to the model out of its folder.",
            )


@contextmanager
def _failing_together(group: GroupCoordinator) -> Iterator[None]:
    """A tensor may fit one rank's share and not another's, which would then wait for it."""
    fault = None
    try:
        yield
    except Exception as error:
        fault = error
        raise
    finally:
        ours = fault if isinstance(fault, StartupError | None) else RuntimeError(repr(fault))
        faults = from_every_rank(ours, group)
    if any(faults):
        raise next(filter(None, faults))


class _Watch(TorchDispatchMode):
    """Counts the elements that each tensor gives, and that each parameter gets."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model = model
        self._parameters = dict(model.named_parameters())
        self._names = {_storage(each): name for name, each in self._parameters.items()}
        # By offset, shape and strides, so that a part that is written twice hides no other.
        self._written: defaultdict[str, dict[object, int]] = defaultdict(dict)
        self._by_address: dict[int, str] = {}
        self.used: set[str] = set()
        self.idle: set[str] = set()
        self.current: tuple[str, torch.Tensor] | None = None
        self.shapes: dict[str, torch.Size] = {}
        self.read: Counter[str] = Counter()
        self.sources: defaultdict[str, set[str]] = defaultdict(set)

    def one_by_one(self, tensors: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            self.current, self.shapes[name] = (name, tensor), tensor.shape
            if name.endswith(".bias") and not tensor.any():  # GPTQ's packers give each layer one.
                self.idle.add(name)
            self._by_address[tensor.data_ptr()] = name
            yield name, tensor
            self.current = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in tree_leaves(args):
            if isinstance(each, torch.Tensor) and each.data_ptr() in self._by_address:
                self.used.add(self._by_address[each.data_ptr()])
        copies = func is torch.ops.aten.copy_.default
        if func.overloadpacket in _SUCCESSORS and (parameter := self._name_of(args[0])):
            # A weight format may put this in the parameter's place, once it sees the dtype.
            successor = func(*args, **(kwargs or {}))
            self._names[_storage(successor)] = parameter
            return successor
        if (copies or func.overloadpacket in _FILLS) and (parameter := self._name_of(args[0])):
            part = args[0]
            self._written[parameter][part.storage_offset(), part.shape, part.stride()] = (
                part.numel()
            )
            if copies and self.current:
                name, tensor = self.current
                self.sources[parameter].add(name)
                if 0 <= args[1].data_ptr() - tensor.data_ptr() < tensor.nbytes:
                    self.read[name] += args[1].numel()
        return func(*args, **(kwargs or {}))

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        name = self._names.get(_storage(tensor))
        return name if name and _storage(self._parameters[name]) == _storage(tensor) else None

    def unfilled(self) -> list[str]:
        """A parameter that was given unrelated memory counts as filled."""
        return [
            name
            for name, each in self._model.named_parameters()
            if self._names.get(_storage(each)) == name
            and sum(self._written[name].values()) < each.numel()
        ]

    def lacking(self, parameter: str, unfilled: list[str]) -> list[str]:
        """The checkpoint's names for what `parameter` lacks, going by a layer that has it all."""
        layer = _LAYER_NUMBER.search(parameter)
        for peer, names in self.sources.items() if layer else ():
            if layer and peer not in unfilled and _LAYER_NUMBER.sub(layer[0], peer, 1) == parameter:
                wanted = {_LAYER_NUMBER.sub(layer[0], name, 1) for name in names}
                return sorted(wanted - set(self.shapes))
        return [] if self.sources[parameter] else [parameter]


def _part_of(tensor: str) -> str:
    """Its numbered layer, or else its module."""
    layer = _LAYER_NUMBER.search(tensor)
    return tensor[: layer.end()] if layer else tensor.rpartition(".")[0]


def _number_of(name: str) -> str | None:
    layer = _LAYER_NUMBER.search(f"{name}.")
    return layer[0] if layer else None


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _files(config: VllmConfig, tensor: str) -> str:
    """The file that has `tensor`. If none does, the one with the names most like it."""
    folder = checkpoint_folder(config)
    tensors = stored_tensors(folder)
    # RUF071 takes these for paths.
    likest = max(tensors, key=lambda name: len(commonprefix([tensor, name])), default=None)  # noqa: RUF071
    return str(tensors[tensor if tensor in tensors else likest].file if likest else folder)
