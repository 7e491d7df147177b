"""One row's recurrence as matrix products over chunks of its tokens, in fp32.

Within a chunk, a token's update is a linear function of the state before the chunk. Those
functions are found for many chunks at once, which leaves a few products for each chunk in turn.
"""

import torch
from torch import Tensor
from torch.nn import functional

# A decay for each key channel takes memory by chunk * key width for each token and head.
_CHUNK, _CHUNK_BY_CHANNEL = 64, 16
_TOKENS_AT_ONCE = 512


def scan(state: Tensor, *inputs: Tensor, corrects: bool) -> tuple[Tensor, Tensor]:
    """The results and the final state. `inputs` are the first five of `recur`, for every head."""
    query, key, value, log_decay, strength = inputs
    size = _CHUNK if log_decay.shape[2] == 1 else _CHUNK_BY_CHANNEL
    results = []
    columns = query, key, value, log_decay, strength[..., None]
    for span in zip(*(x.split(_TOKENS_AT_ONCE) for x in columns), strict=True):
        result, state = _scan_chunks(state, *(_chunked(x, size) for x in span), corrects=corrects)
        results.append(result)
    return torch.cat(results)[: len(value)], state


def _chunked(x: Tensor, size: int) -> Tensor:
    """As [chunks, heads, tokens, width]. A token of zeros leaves the state as it is."""
    padded = functional.pad(x, (0, 0, 0, 0, 0, -len(x) % size))
    return torch.unflatten(padded, 0, (-1, size)).transpose(1, 2)


def _scan_chunks(state: Tensor, *inputs: Tensor, corrects: bool) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, strength = inputs
    log_kept = log_decay.cumsum(2)
    kept = log_kept.exp()
    places = torch.arange(key.shape[2], device=key.device)
    # [token, earlier token, decay]. Masked before the exponential, which could overflow.
    between = log_kept[:, :, :, None] - log_kept[:, :, None]
    between = between.masked_fill((places > places[:, None])[..., None], -torch.inf).exp()

    def overlaps(x: Tensor) -> Tensor:
        if between.shape[-1] == 1:
            return (x @ key.mT) * between[..., 0]
        return (x[:, :, :, None] * key[:, :, None] * between).sum(-1)

    # A chunk's updates are `direct - recalling @ state.mT`.
    direct, recalling = strength * value, strength * key * kept
    if corrects:
        solver = _inverse(strength * overlaps(key), places)
        direct, recalling = solver @ direct, solver @ recalling
    reading, lasting = query * kept, key * between[:, :, -1]

    updates, carried = [], []
    for chunk in range(len(key)):
        update = direct[chunk] - recalling[chunk] @ state.mT if corrects else direct[chunk]
        updates.append(update)
        carried.append(reading[chunk] @ state.mT)
        state = state * kept[chunk, :, -1:] + update.mT @ lasting[chunk]
    results = torch.stack(carried) + overlaps(query) @ torch.stack(updates)
    return results.transpose(1, 2).flatten(0, 1), state


def _inverse(matrix: Tensor, places: Tensor) -> Tensor:
    """Of the identity plus what `matrix` has below its diagonal.

    Inverted blocks on the diagonal are joined in pairs. That needs only products, and unlike a
    power series it stays accurate when many keys are alike.
    """
    inverse = (places == places[:, None]).float()
    for level in range(len(places).bit_length() - 1):
        # Places in one pair of blocks differ in no higher bit. Ascend shifts on a slower unit.
        apart, bit = places[:, None] ^ places, 2**level
        joining = (apart >= bit) & (apart < 2 * bit) & (places[:, None] > places)
        inverse = inverse - inverse @ (matrix * joining) @ inverse
    return inverse
