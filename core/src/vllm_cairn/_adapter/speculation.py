"""vLLM's speculative methods."""

from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any, get_args

from vllm.config.speculative import SpeculativeMethod
from vllm.v1.worker.gpu.spec_decode import speculator_config

from vllm_cairn._adapter import damage, layouts
from vllm_cairn.errors import StartupError
from vllm_cairn.settings import Settings


class PluginMethod(speculator_config.SpeculatorConfig):
    speculator_class = "vllm_cairn.drafting.Drafter"  # Only vLLM's own runner would build it.
    supported_options = frozenset({"speculator_options"})


def register_methods(names: Iterable[str]) -> None:
    for name in set(names) - set(get_args(SpeculativeMethod)):
        speculator_config.register_speculative_method(name, PluginMethod)


def method_config(method: str) -> Any:
    """What vLLM wants as the `speculator_config_class` of a draft model's class."""
    return resolve_name(speculator_config._CONFIG_BY_METHOD[method])


def review(settings: Settings) -> None:
    """Refuse a draft that nothing can run."""
    spec: Any = settings.vllm_config.speculative_config
    # Of the methods without a model, some name the target here, and others nothing.
    spec.draft_model_config = spec.draft_model_config or spec.target_model_config
    drafters = settings.plugins.classes("cairn_drafters")
    if (method := spec.custom_method or spec.method) not in drafters:
        raise StartupError(
            f"--speculative-config has the method '{method}', which no plugin in use provides.",
            settings.plugins.hint("drafters", method)
            or f"Choose from: {', '.join(sorted(drafters)) or 'none'}.",
        )
    if spec.draft_model_config is spec.target_model_config:
        return
    damage.review(spec.draft_model_config)
    try:
        layouts.refuse_misfit(spec.draft_model_config, settings.vllm_config.parallel_config)
    except StartupError as misfit:
        raise StartupError(f"The draft model does not fit. {misfit.cause}", misfit.remedy) from None
