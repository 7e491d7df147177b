"""The portable definitions of an expert layer's steps."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import attrs
import torch
from torch.nn import functional

from vllm_cairn.capture import outside_graph
from vllm_cairn.kernels import Composite, Operation
from vllm_cairn.ops import Weight, act_and_mul

__all__ = [
    "Routing",
    "add_by_expert",
    "answer_held",
    "biased_product",
    "clipped_gate",
    "combine",
    "dispatch",
    "grouped_linear",
    "multiply_by_expert",
    "pack_experts",
    "route",
    "start_shared",
]


@attrs.frozen
class Routing:
    """How a token gets its `top_k` experts.

    They are ranked by score plus `bias` (fp32), within the `top_groups` best of `groups` equal runs
    of experts. A group counts as its best expert, or with a bias as the sum of its two best. The
    weights are the scores alone, made to sum to 1 if `renormalize`, times `scale`.

    If the int32 [tokens, top_k] experts are `given`, nothing is ranked.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    renormalize: bool
    scale: float = 1.0
    bias: torch.Tensor | None = None
    groups: int = 1
    top_groups: int = 1
    given: torch.Tensor | None = None


_SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


@Operation
def route(logits: torch.Tensor, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's fp32 weights and int32 experts, the best first."""
    scores = _SCORES[routing.scoring](logits.float())
    ranks = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        counted = 1 if routing.bias is None else min(2, grouped.shape[2])
        merits = grouped.topk(counted).values.sum(-1)
        barred = merits.topk(routing.groups - routing.top_groups, largest=False).indices
        penalties = torch.zeros_like(merits).scatter(1, barred, -torch.inf)
        ranks = (grouped + penalties[..., None]).flatten(1)
    chosen = ranks.topk(routing.top_k).indices if routing.given is None else routing.given.long()
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * routing.scale, chosen.int()


@Operation
def dispatch(
    x: torch.Tensor, chosen: torch.Tensor, experts: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Copy each token once for each choice, in the order of the experts and then of the tokens.

    Returns those rows, the int32 row of each choice, and the int64 number of rows of each expert.
    """
    choices = chosen.flatten().long()
    # Ascend sorts integers, and scatters int64, on a slower unit.
    order = choices.float().argsort(stable=True)
    numbers = torch.arange(len(order), dtype=torch.int32, device=x.device)
    places = torch.empty_like(numbers).scatter(0, order, numbers)
    counts = numbers.new_zeros(experts).scatter_add(0, choices, torch.ones_like(numbers))
    return x[order // chosen.shape[1]], places, counts.long()


@Operation
def pack_experts(stack: torch.Tensor) -> Weight:
    """Store loaded [experts, rows, columns] matrices for `grouped_linear`."""
    return Weight(stack, stack.shape[1], stack.shape[2], stack.dtype)


@Operation
def grouped_linear(x: torch.Tensor, weight: Weight, counts: torch.Tensor) -> torch.Tensor:
    """Multiply each expert's rows of `x` by its matrix. Any rows after theirs get junk."""
    out = x.new_empty(len(x), weight.rows)
    outside_graph(multiply_by_expert, x, weight.data.__getitem__, counts, out)
    return out


def multiply_by_expert(
    x: torch.Tensor,
    matrix_of: Callable[[int], torch.Tensor],
    counts: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """The portable product of any weight format. It waits for the device once, for the counts."""
    for expert, rows in _spans(counts.tolist()):
        out[rows] = functional.linear(x[rows], matrix_of(expert))


def _spans(counts: list[int]) -> Iterator[tuple[int, slice]]:
    start = 0
    for expert, count in enumerate(counts):
        if count:
            yield expert, slice(start, start := start + count)


@Operation
def add_by_expert(x: torch.Tensor, biases: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Add its row of `biases` to each expert's rows of `x`. Any rows after theirs get junk."""
    rows = torch.arange(len(x), dtype=torch.float32, device=x.device)
    experts = (rows[:, None] >= counts.float().cumsum(0)[:-1]).sum(1)
    return x + biases.index_select(0, experts)


@Composite
def biased_product(
    x: torch.Tensor,
    product: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    biases: torch.Tensor,
    counts: torch.Tensor,
) -> torch.Tensor:
    """A grouped `product` in any format, and then `add_by_expert`."""
    return add_by_expert(product(x, counts), biases, counts)


@Composite
def clipped_gate(x: torch.Tensor, limit: float, alpha: float, beta: float) -> torch.Tensor:
    """control * sigmoid(`alpha` * control) * (value + `beta`), of the two halves of `x`.

    The control is at most `limit`, and the value is within it either way.
    """
    if (alpha, beta) == (1, 0):  # Clipping alone needs no copies in fp32.
        control, value = x.clamp(max=limit).chunk(2, dim=-1)
        return act_and_mul(torch.cat([control, value.clamp(min=-limit)], dim=-1), "silu")
    control, value = x.float().clamp(max=limit).chunk(2, dim=-1)
    halves = alpha * control, (value.clamp(min=-limit) + beta) / alpha
    return act_and_mul(torch.cat(halves, dim=-1), "silu").to(x.dtype)


@Operation
def combine(
    rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor, shared: torch.Tensor | None
) -> torch.Tensor:
    """The weighted sum of each token's rows, plus `shared`."""
    answers = rows[places.long()].view(*weights.shape, -1)
    total = (answers.float() * weights[..., None]).sum(1)
    return (total if shared is None else total + shared).to(rows.dtype)


@Composite
def answer_held(
    choices: Sequence[torch.Tensor],
    run: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    held: range,
    experts: int,
    shared: Callable[[], torch.Tensor] | None,
) -> torch.Tensor:
    """`dispatch`, `run` and `combine`, with only the `held` ones of the `experts`.

    `choices` has the tokens, their weights and their experts, of which padding's is `experts`.
    """
    (x, weights, chosen), count = choices, len(held)
    # The others count as one more, whose rows are left out and give zeros.
    local = chosen - held.start
    local = local.masked_fill((local < 0) | (local >= count), count)
    rows, places, counts = dispatch(x, local, count + 1)
    left_out = torch.arange(len(rows), 0, -1, device=x.device) <= counts[count:]
    rows = run(rows, counts[:count]).masked_fill(left_out[:, None], 0)
    return combine(rows, places, weights, shared() if shared else None)


@Composite
def start_shared(work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Start the shared experts' `work`. The function returned gives its result.

    A device may run it beside whatever comes before that call.
    """
    return work
