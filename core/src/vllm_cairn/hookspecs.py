"""Every hook that a plugin can implement.

A plugin is a module named by an entry point in the group `vllm_cairn`. It marks functions with
`hookimpl`, and each takes only those of the hook's arguments that it needs. The module imports
neither torch nor vLLM at its top: the hooks import what they hand over.

Hooks run at start-up, never per token, and the order of plugins has no effect. Where a hook fills
one role, a plugin's answer replaces core's, and two plugins that answer are an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import attrs
import pluggy

if TYPE_CHECKING:
    from vllm_cairn.attention import Attention, AttentionShape
    from vllm_cairn.checks import Example, Scenario, Trial
    from vllm_cairn.device import Device
    from vllm_cairn.kernels import Kernel
    from vllm_cairn.ledger import Ledger
    from vllm_cairn.loading import ModelEdit, WeightLoader
    from vllm_cairn.model import Model
    from vllm_cairn.runner import Runner, RunnerParts
    from vllm_cairn.sampling import LogitsFilter, Sampler
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings
    from vllm_cairn.step import Stage

__all__ = ["DeviceOffer", "Finding", "hookimpl"]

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


# Called in every process.


@_hookspec
def cairn_devices() -> Iterable[DeviceOffer]:
    """The devices that this plugin drives. One role per name."""


@_hookspec
def cairn_features() -> Iterable[str]:
    """Names of the vLLM features that this plugin provides, such as "graphs" or "lora".

    A configuration that asks for a feature which no plugin names is refused. One role per name.
    """


@_hookspec
def cairn_options() -> Iterable[type]:
    """attrs classes whose fields are keys of `--additional-config`. One role per key.

    Every field has a default. Values are checked against the annotations and the validators;
    a field that is itself an attrs class takes a JSON object. Read them with `Settings.options`.
    A field's `metadata={"variable": NAME}` names an environment variable, which the key outranks.
    """


@_hookspec
def cairn_models() -> Mapping[str, str]:
    """Model classes as {architecture: "module:Class"}, for vLLM's registry. One role per name."""


@_hookspec
def cairn_quantizations() -> Mapping[str, str]:
    """`quantization.Quantization` classes as {method: "module:Class"}. One role per method.

    A model that is quantized by any other method is refused.
    """


@_hookspec
def cairn_drafters() -> Mapping[str, str]:
    """`Drafter` classes as {method of --speculative-config: "module:Class"}. One role per method.

    A method that vLLM does not know has no draft model, and may take `speculator_options`.
    """


# Called once, while vLLM builds its configuration.


@_hookspec
def cairn_configure(settings: Settings, device_class: type[Device]) -> None:
    """Fill in defaults in `settings.vllm_config`, or refuse it with a `StartupError`.

    It runs before vLLM's own defaults, so what the user left out is still None. Change only
    what belongs to a feature of this plugin.
    """


# Called in each worker. Those about a model are called again for a draft model, with its settings,
# and whenever the weights are reloaded.


@_hookspec
def cairn_kernels(settings: Settings, device: Device) -> Iterable[Kernel]:
    """Faster implementations of operations. Return none for a device that is not yours.

    One role per operation. A plugin's kernels for one operation are tried in the order given.
    """


@_hookspec
def cairn_slots(settings: Settings, device: Device) -> Mapping[type, Callable[..., object]]:
    """What to build in place of classes that are slots, with the same arguments. One role per slot.

    The process groups exist by now, and the model does not. Core's slots are `PageIndex` and
    `TokenShards`, and a plugin makes a class of its own one by building it through `slots.filled`.
    """


@_hookspec
def cairn_layers(settings: Settings) -> Mapping[str, type]:
    """Subclasses that take the place of vLLM's pluggable layers, by class name. One role per name.

    Any module of a model gets a cache by being a `PagedLayer` or a `RecurrentLayer`. Its method
    `process_weights_after_loading()`, if it has one, runs while the weights are still plain.
    """


@_hookspec
def cairn_attention() -> Mapping[str, Callable[[AttentionShape], Attention]]:
    """Makers of attention by kind, such as "decoder" for causal attention. One role per kind."""


@_hookspec
def cairn_model_edits(settings: Settings, device: Device) -> Iterable[ModelEdit]:
    """Changes to the model, before and after its weights load. They run by `ModelEdit.order`."""


@_hookspec
def cairn_weight_loader(settings: Settings, device: Device) -> WeightLoader | None:
    """What fills the model with weights, or None to leave that to others. One role."""


@_hookspec
def cairn_logits_filters(
    settings: Settings, device: Device, ledger: Ledger
) -> Iterable[LogitsFilter]:
    """Changes to the logits before a token is drawn. They run by `LogitsFilter.order`."""


@_hookspec
def cairn_sampler(
    settings: Settings, device: Device, filters: tuple[LogitsFilter, ...]
) -> Sampler | None:
    """What turns logits into tokens, or None to leave that to others. One role."""


@_hookspec
def cairn_stages(settings: Settings, device: Device, model: Model) -> Iterable[Stage]:
    """Wrappers around the layout and the forward pass of `model`. They nest by `Stage.order`."""


@_hookspec
def cairn_runner(parts: RunnerParts) -> Runner | None:
    """What runs the steps, or None to leave that to others. One role."""


@_hookspec
def cairn_services(settings: Settings, worker: Worker) -> Iterable[Service]:
    """What answers vLLM's calls to the worker, and follows its steps. One role per call."""


@_hookspec
def cairn_trials() -> Iterable[Trial]:
    """How to try kernels of this plugin's operations, on a device that does so at start-up.

    One role per operation. The kernels of an operation that has no trial are used untried.
    """


# Called by the `cairn` command.


@_hookspec
def cairn_findings() -> Iterable[Finding]:
    """What `cairn doctor` should say about this host. It must work where torch cannot import."""


@_hookspec
def cairn_examples() -> Iterable[Example]:
    """Uses of this plugin's operations, which `cairn check` runs with and without kernels.

    With `--cards`, each rank asks again, and runs the exchanges among `collectives.tensor_group()`.
    """


@_hookspec
def cairn_scenarios(cards: int) -> Iterable[Scenario]:
    """Engines with this plugin's features, which `cairn check` starts with `cards` ranks.

    It asks for 1 card, and again for the number that `--cards` gives.
    """
