"""The exchange that a device may do by itself."""

from collections.abc import Sequence

from torch import Tensor

from vllm_cairn.collectives import Group
from vllm_cairn.kernels import Composite
from vllm_cairn_moe.placement import GroupedProduct

__all__ = ["exchange_on_device"]


@Composite
def exchange_on_device(
    choices: Sequence[Tensor], run: GroupedProduct, experts: int, most_tokens: int, group: Group
) -> Tensor | None:
    """Send tokens to their experts and add up the answers, with no wait for the host.

    `choices` has this rank's tokens, weights and experts. Each rank of the `group`, which nothing
    else uses, holds an equal run of the `experts`, and has 1 to `most_tokens` tokens. The result is
    None if no kernel does this, which must hold for all ranks or none.
    """
    return None
