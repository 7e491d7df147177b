"""A speculative method. Cairn imports this module before torch, so it stays light."""

from vllm_cairn import hookimpl

METHOD = "echo_pairs"


@hookimpl
def cairn_drafters() -> dict[str, str]:
    return {METHOD: f"{__name__}._drafter:PairDrafter"}
