"""Expert load balancing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_cairn import Series, hookimpl
from vllm_cairn_eplb._options import BalanceOptions, is_balanced, settle

if TYPE_CHECKING:
    from vllm_cairn.device import Device
    from vllm_cairn.loading import ModelEdit
    from vllm_cairn.model import Model
    from vllm_cairn.settings import Settings
    from vllm_cairn.step import Stage


@hookimpl
def cairn_features() -> list[str]:
    return ["eplb"]


@hookimpl
def cairn_options() -> list[type]:
    return [BalanceOptions]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    settle(settings)


@hookimpl
def cairn_slots(settings: Settings, device: Device) -> dict[type, Callable[..., object]]:
    if not is_balanced(settings):
        return {}
    from vllm_cairn_ep.placement import SpreadExperts
    from vllm_cairn_eplb._placement import MappedExperts, Tokens

    config = settings.vllm_config.parallel_config.eplb_config
    own = config.draft_num_redundant_experts if settings.is_draft else None
    spares, tokens = config.num_redundant_experts if own is None else own, Tokens(device)
    return {SpreadExperts: lambda count, ranks: MappedExperts(count, ranks, spares, tokens)}


@hookimpl
def cairn_model_edits(settings: Settings, device: Device) -> list[ModelEdit]:
    if not is_balanced(settings):
        return []
    from vllm_cairn_eplb._edit import BalanceEdit

    return [BalanceEdit(settings, device)]


@hookimpl
def cairn_stages(settings: Settings, model: Model) -> list[Stage]:
    if not is_balanced(settings):
        return []
    from vllm_cairn_eplb._edit import stages_of

    return stages_of(model.module)


@hookimpl
def cairn_series() -> list[Series]:
    return [
        Series(
            "expert_choices",
            "Choices of experts by tokens, in the windows that balancing counts.",
            key="counted_choices",
        ),
        Series(
            "expert_busiest_rank_choices",
            "Those that went to the busiest rank of each layer.",
            key="busiest_rank_choices",
        ),
        Series("expert_ranks", "Ranks that the experts are balanced over.", is_gauge=True),
        Series("experts_moved", "Experts that balancing copied to another place."),
    ]
