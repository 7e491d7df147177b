"""Every hook that a plugin can implement.

A plugin is a module named by an entry point in the group `vllm_cairn`. It marks functions with
`hookimpl`, and each declares only those of the hook's arguments that it needs. The module must not
import torch or vLLM at the top level, so import them inside the hooks.

Hooks run at start-up, never per token, and the order of plugins has no effect. Where only one
plugin may supply something, its result replaces core's, and a second plugin's is an error. Kernels,
attention and weight formats can have several *providers*. Each says what it accepts, and the one
with the highest `priority` that accepts is used. The default is 0, and a tie between packages is an
error.

`hookimpl(optionalhook=True)` marks a hook that an older core may lack. Hook wrappers are refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import attrs
import pluggy

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

    from vllm_cairn.attention import Attention, AttentionShape
    from vllm_cairn.cache_kinds import CacheKind
    from vllm_cairn.checks import Example, Scenario, Trial
    from vllm_cairn.device import Device
    from vllm_cairn.kernels import Kernel
    from vllm_cairn.ledger import Ledger
    from vllm_cairn.loading import ModelEdit, Tensors, WeightLoader, WeightTransform
    from vllm_cairn.model import Model
    from vllm_cairn.quantization import QuantScheme
    from vllm_cairn.runner import Runner, RunnerParts
    from vllm_cairn.sampling import LogitsFilter, Sampler
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings
    from vllm_cairn.step import Stage

__all__ = ["Command", "DeviceOffer", "Finding", "Series", "hookimpl"]

hookimpl = pluggy.HookimplMarker("cairn")
_hookspec = pluggy.HookspecMarker("cairn")


@attrs.frozen
class DeviceOffer:
    """A device that can be chosen without importing it.

    `CAIRN_DEVICE` picks by `name`. Otherwise the highest `priority` that is `present` wins.
    `load` runs in the middle of vLLM's own imports, so it must import nothing of vLLM.
    """

    name: str
    load: Callable[[], type[Device]]
    priority: int = 0
    present: Callable[[], bool] = lambda: True


@attrs.frozen
class Finding:
    """A line of `cairn doctor`. It is a problem if it has a `remedy`."""

    subject: str
    found: str
    remedy: str | None = None


@attrs.frozen
class Command:
    """A subcommand of `cairn`. `run` takes the parsed arguments, and returns the exit status.

    A `name` such as "doctor --upstream" adds that flag to another command, and runs in its place.
    """

    name: str
    help: str
    run: Callable[[Namespace], int]
    add_arguments: Callable[[ArgumentParser], object] = lambda parser: None


@attrs.frozen
class Series:
    """A Prometheus series for a value that a runner's, stage's or service's `statistics` returns.

    It is exported as `cairn_NAME_total`, or as `cairn_NAME` if it `is_gauge`. The value is the
    statistic `key`, which is `name` by default, times `scale`. It is 0 where a worker has none.
    """

    name: str = attrs.field(validator=attrs.validators.matches_re(r"[a-zA-Z0-9_]+"))
    help: str
    is_gauge: bool = False
    key: str = attrs.Factory(lambda self: self.name, takes_self=True)
    scale: float = 1


# Called in every process.


@_hookspec
def cairn_devices() -> Iterable[DeviceOffer]:
    """The devices that this plugin supports. Only one plugin may use each name."""


@_hookspec
def cairn_features() -> Iterable[str]:
    """Names of the vLLM features that this plugin provides, from `features.FEATURES`.

    A configuration that asks for a feature which no plugin names is refused. Only one plugin may
    name each feature. A name that is not in that table causes a warning.
    """


@_hookspec
def cairn_options() -> Iterable[type]:
    """attrs classes whose fields are keys of `--additional-config`.

    Only one plugin may define each key, and every field must have a default. Values are checked
    against the annotations and the validators. A field that is itself an attrs class takes a JSON
    object. Read the values with `Settings.options`. A field's `metadata={"variable": NAME}` names
    an environment variable, which the key overrides. With `metadata={"parent": KEY}` the key may
    also be given inside the object `KEY`, where it overrides the one at the top level.
    """


@_hookspec
def cairn_models() -> Mapping[str, str]:
    """Model classes as {architecture: "module:Class"}, for vLLM's registry.

    Only one plugin may supply each architecture.
    """


@_hookspec
def cairn_quantizations() -> Mapping[str, str]:
    """`quantization.Quantization` classes as {method: "module:Class"}.

    Only one plugin may supply each method. A model with a method that none supplies is refused.
    """


@_hookspec
def cairn_connectors() -> Mapping[str, str]:
    """KV connectors as {name: "module:Class"}, for `--kv-transfer-config`.

    Only one plugin may use each name. A connector replaces vLLM's connector of the same name.
    """


@_hookspec
def cairn_quant_schemes() -> Iterable[QuantScheme]:
    """Providers of one layer's weight format, for checkpoints that describe their layers.

    The plugin that reads such a description asks for a scheme for each layer, so one checkpoint
    may mix the schemes of several packages.
    """


@_hookspec
def cairn_drafters() -> Mapping[str, str]:
    """`Drafter` classes as {method of --speculative-config: "module:Class"}.

    Only one plugin may supply each method. A method that vLLM does not know has no draft model, and
    may take `speculator_options`.
    """


# Called once, while vLLM builds its configuration.


@_hookspec
def cairn_configure(settings: Settings, device_class: type[Device]) -> None:
    """Fill in defaults in `settings.vllm_config`, or refuse it with a `StartupError`.

    It runs before vLLM's own defaults, so what the user left out is still None. Change only
    what belongs to a feature of this plugin.
    """


@_hookspec
def cairn_scheduler_mixins(settings: Settings, device_class: type[Device]) -> Iterable[str]:
    """Subclasses of vLLM's `Scheduler` as "module:Class", to mix into the engine's scheduler.

    Each extends a few methods, and calls `super()`. To end a request with an error, it stores the
    reason in the dictionary `self.failures` under the request's id.
    """


# Called in each worker. Those about a model are called again for a draft model, with its settings,
# and whenever the weights are reloaded.


@_hookspec
def cairn_kernels(settings: Settings, device: Device) -> Iterable[Kernel]:
    """Providers of operations. Return none for a device that you do not support.

    Each call goes to the kernel of the highest priority that accepts it. Those of one plugin and
    priority are tried in the order given. An unknown operation is an error, unless its package is
    not in use.
    """


@_hookspec
def cairn_slots(settings: Settings, device: Device) -> Mapping[type, Callable[..., object]]:
    """Replacements for slot classes, which take the same arguments as the class that they replace.

    Only one plugin may replace each slot. This runs after the process groups are created and before
    the model is built. Core's slots are `PageIndex` and `TokenShards`. To make a class of your own
    a slot, instantiate it through `slots.filled`.
    """


@_hookspec
def cairn_layers(settings: Settings) -> Mapping[str, type]:
    """Subclasses that replace vLLM's pluggable layers, by class name.

    Only one plugin may replace each layer. Any module of a model gets a cache if it is a
    `caches.CachedLayer`. If it has a `process_weights_after_loading()`, that runs before the
    weights are packed.
    """


@_hookspec
def cairn_attention() -> Mapping[str, Callable[[AttentionShape], Attention]]:
    """Providers of attention by vLLM's attention type, such as "decoder" for causal attention.

    Each is an `Attention` class, or a function that makes one. One is chosen for each layer.
    """


@_hookspec
def cairn_caches() -> Mapping[type, type[CacheKind]]:
    """Cache kinds, by the class of what a layer declares as its `cache_spec`.

    Only one plugin may supply the kind for each class. A subclass without a kind of its own gets
    that of its nearest base. Core supplies the kind for `CacheShape`.
    """


@_hookspec
def cairn_model_edits(settings: Settings, device: Device) -> Iterable[ModelEdit]:
    """Changes to the model, before and after its weights load. They run by `ModelEdit.order`."""


@_hookspec
def cairn_weight_loader(settings: Settings, device: Device) -> WeightLoader | None:
    """The weight loader, or None to leave that to others. Only one plugin may return one."""


@_hookspec
def cairn_weight_transforms(settings: Settings, device: Device) -> Iterable[WeightTransform]:
    """Wrappers around the weight loader. They nest by `WeightTransform.order`."""


@_hookspec
def cairn_logits_filters(
    settings: Settings, device: Device, ledger: Ledger
) -> Iterable[LogitsFilter]:
    """Changes to the logits before a token is sampled. They run by `LogitsFilter.order`."""


@_hookspec
def cairn_sampler(
    settings: Settings, device: Device, filters: tuple[LogitsFilter, ...]
) -> Sampler | None:
    """The sampler, or None to leave that to others. Only one plugin may return one."""


@_hookspec
def cairn_stages(settings: Settings, device: Device, model: Model) -> Iterable[Stage]:
    """Wrappers around the layout and the forward pass of `model`. They nest by `Stage.order`."""


@_hookspec
def cairn_draft_parts(parts: RunnerParts, weights: Tensors | None) -> RunnerParts | None:
    """`parts` with a drafter and its passes added, or None if this rank has none.

    Only one plugin may return parts. During a reload, `weights` are the new tensors, if the draft
    model is in the target's checkpoint. Core finds the caches of the passes' models, and gives them
    the target's block tables.
    """


@_hookspec
def cairn_runner(parts: RunnerParts) -> Runner | None:
    """The model runner, or None to leave that to others. Only one plugin may return one."""


@_hookspec
def cairn_services(settings: Settings, worker: Worker) -> Iterable[Service]:
    """Objects that handle vLLM's calls to the worker, and observe its steps.

    Only one service may handle each call.
    """


@_hookspec
def cairn_trials() -> Iterable[Trial]:
    """Tests for the kernels of this plugin's operations, for a device that runs them at start-up.

    Only one plugin may supply each operation's trial. Without one, its kernels are used untested.
    """


# Called in the API server.


@_hookspec
def cairn_middleware() -> Iterable[str]:
    """ASGI middleware classes as "module:Class", to wrap around vLLM's routes."""


@_hookspec
def cairn_series() -> Iterable[Series]:
    """Statistics of this plugin that the `metrics` plugin exports.

    Only one plugin may use each name.
    """


# Called by the `cairn` command.


@_hookspec
def cairn_commands() -> Iterable[Command]:
    """Subcommands of `cairn`, and flags of them. Only one plugin may use each name.

    Every installed plugin is asked, unless `CAIRN_PLUGINS` excludes it with a minus sign.
    """


@_hookspec
def cairn_findings() -> Iterable[Finding]:
    """What `cairn doctor` should say about this host. It must work where torch cannot import."""


@_hookspec
def cairn_examples() -> Iterable[Example]:
    """Calls of this plugin's operations, which `cairn check` runs with and without kernels.

    With `--cards`, each rank asks again, and runs the exchanges among `collectives.tensor_group()`.
    """


@_hookspec
def cairn_scenarios(cards: int) -> Iterable[Scenario]:
    """Engines with this plugin's features, which `cairn check` starts with `cards` ranks.

    It asks for 1 card, and again for the number that `--cards` gives.
    """
