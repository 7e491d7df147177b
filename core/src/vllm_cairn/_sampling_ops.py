"""The operations behind core's sampler. `ops` exports them."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import numpy as np
import torch

from vllm_cairn.kernels import Composite, Operation

# Testing against these spares a shift for each token, which not every vector unit can do.
_SINGLE_BITS = (1 << np.arange(32, dtype=np.uint32)).view(np.int32)


@Operation
def mask_tokens(
    logits: torch.Tensor,
    rows: np.ndarray,
    words: np.ndarray,
    upload: Callable[[np.ndarray], torch.Tensor],
) -> None:
    """In the int64 `rows` of fp32 `logits`, mask each token whose bit in int32 `words` is clear."""
    bits, bound = upload(words)[:, :, None] & upload(_SINGLE_BITS), upload(rows)
    barred = (bits == 0).flatten(1)[:, : logits.shape[1]]
    logits[bound] = logits[bound].masked_fill_(barred, -torch.inf)


@attrs.frozen
class Penalties:
    """On the host, a row for each row of logits that has any. `upload` is the device's."""

    places: np.ndarray
    """int64: its row of the logits, its row of the tokens, its prompt's length, and its length."""
    factors: np.ndarray
    """fp32: for repetition, frequency and presence."""
    upload: Callable[[np.ndarray], torch.Tensor] = torch.from_numpy


@Operation
def penalize(logits: torch.Tensor, tokens: torch.Tensor, penalties: Penalties) -> None:
    """Lower fp32 `logits` in place, for the tokens of the int32 texts.

    Repetition comes first and counts the prompt too. Frequency and presence count only the output.
    """
    upload, (indexes, rows, prompts, lengths) = penalties.upload, penalties.places.T

    def history(starts: np.ndarray) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """For each token from `starts` on: its row's factors, and its cell of the logits."""
        owners = upload(np.repeat(np.arange(len(starts)), lengths - starts))
        positions = upload(np.concatenate(list(map(np.arange, starts, lengths))))
        own, text = upload(np.column_stack([indexes, rows]))[owners].unbind(1)
        return upload(penalties.factors)[owners].T, (own, tokens[text, positions].long())

    # A token that occurs twice names its cell twice. Assignment then writes the same value
    # twice, which is right for repetition and presence; frequency accumulates.
    if (repeats := penalties.factors[:, 0] != 1).any():
        factors, cells = history(np.where(repeats, 0, lengths))
        seen = logits[cells]
        logits[cells] = torch.where(seen > 0, seen / factors[0], seen * factors[0])
    factors, cells = history(prompts)
    logits.index_put_(cells, -factors[1], accumulate=True)
    logits[cells] = logits[cells] - factors[2]


@attrs.frozen
class Cutoffs:
    """Each row's sampling limits. They are on the host, so that a kernel can choose by them.

    `top_k` is int64, at most the vocabulary, and the rest are fp32. 0 turns min-p and top-k off,
    and 1 turns top-p off. `upload` is the device's.
    """

    temperature: np.ndarray
    min_p: np.ndarray
    top_k: np.ndarray
    top_p: np.ndarray
    upload: Callable[[np.ndarray], torch.Tensor] = torch.from_numpy


@Operation
def top_k_top_p(logits: torch.Tensor, cutoffs: Cutoffs) -> None:
    """Divide fp32 `logits` by the temperature, then apply min-p, top-k and top-p, in place.

    Tokens that tie with one that is kept are kept.
    """
    logits /= cutoffs.upload(cutoffs.temperature)[:, None]
    if not (cutoffs.min_p.any() or cutoffs.top_k.any() or (cutoffs.top_p < 1).any()):
        return
    min_p, top_k, top_p = map(cutoffs.upload, (cutoffs.min_p, cutoffs.top_k, cutoffs.top_p))
    ranked = logits.sort(dim=-1, descending=True).values
    count = torch.where(top_k > 0, top_k, logits.shape[1])
    floor = torch.maximum(
        ranked[:, :1] + min_p[:, None].log(), ranked.gather(1, count[:, None] - 1)
    )
    shares = ranked.masked_fill(ranked < floor, -torch.inf).softmax(dim=-1)
    needed = (shares.cumsum(dim=-1) < top_p[:, None]).sum(dim=-1, keepdim=True)
    nucleus = ranked.gather(1, needed.clamp(max=logits.shape[1] - 1))
    floor = torch.where(top_p[:, None] < 1, torch.maximum(floor, nucleus), floor)
    logits.masked_fill_(logits < floor, -torch.inf)


@Operation
def gumbel_sample(logits: torch.Tensor, keys: torch.Tensor | None) -> torch.Tensor:
    """An int64 token for each row of fp32 `logits`: the best after Gumbel noise is added.

    The noise is a function of the token and of the row's two `keys` (int64, below 2**32), and of
    nothing else. There is none for a row whose keys are negative, or if there are no keys.
    """
    if keys is None:
        return logits.argmax(dim=-1)
    tokens = torch.arange(logits.shape[1], device=logits.device)
    bits = _scramble(_scramble((tokens + keys[:, :1]) & _LOW_32) ^ keys[:, 1:])
    # Small uniforms make the large noise, and fp32 is finest near zero: hence log1p.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    noise = -torch.log(-torch.log1p(-uniform))
    return torch.where(keys[:, :1] < 0, logits, logits + noise).argmax(dim=-1)


@Composite
def highest_logits(logits: torch.Tensor) -> torch.Tensor:
    """The highest of each row of fp32 `logits`. It is NaN if any is."""
    return logits.amax(1)


@Composite
def draw_checks(logits: torch.Tensor, tokens: torch.Tensor, highest: torch.Tensor) -> torch.Tensor:
    """[2, rows]: `highest`, and then each row's logit for its int64 token."""
    return torch.stack([highest, logits.gather(1, tokens[:, None])[:, 0]])


_LOW_32 = 0xFFFFFFFF


def _scramble(bits: torch.Tensor) -> torch.Tensor:
    """A bijection of 32-bit values. Its multipliers are below 2**31, so int64 cannot overflow."""
    bits = ((bits ^ _shifted(bits, 16)) * 0x21F0AAAD) & _LOW_32
    bits = ((bits ^ _shifted(bits, 15)) * 0x735A2D97) & _LOW_32
    return bits ^ _shifted(bits, 15)


def _shifted(bits: torch.Tensor, places: int) -> torch.Tensor:
    """`bits >> places`, which not every vector unit can do. What remains fits fp32 exactly."""
    return (bits & -(1 << places)).float().mul(2.0**-places).long()


def noise_keys(seed: int, position: int) -> tuple[int, int]:
    """The keys of `gumbel_sample` for one position of one request."""
    return divmod(_splitmix64(_splitmix64(seed) + position), 2**32)


def _splitmix64(state: int) -> int:
    state = (state + 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB % 2**64
    return state ^ (state >> 31)
