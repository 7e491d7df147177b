"""Where each of a rank's cache entries lies on the prefiller. It is arithmetic alone."""

from collections.abc import Iterator, Sequence
from typing import Self

import attrs
import numpy as np

from vllm_cairn_kv_transfer.handover._messages import Form, Rank, Tables
from vllm_cairn_kv_transfer.handover._transport import TransferError


@attrs.frozen
class Pairing:
    """Planes that have one form here and one there, and lie on the same ranks."""

    own: Form
    theirs: Form
    holders: Sequence[Rank]
    names: list[tuple[str, int]] = attrs.Factory(list)
    """Each one's layer, and its number in that."""


def pairings(me: Rank, ranks: Sequence[Rank]) -> list[Pairing]:
    """A draft's layers are left out unless both sides have the same: they only make drafts good."""
    found: dict[object, Pairing] = {}
    for name, planes in me.planes.items():
        holders = [rank for rank in ranks if name in rank.planes]
        forms = [form for _, form in holders[0].planes[name]] if holders else []
        pairs = [(own, theirs) for (_, own), theirs in zip(planes, forms, strict=False)]
        sizes = me.tensor_size, ranks[0].tensor_size
        if len(forms) != len(planes) or not all(_match(*pair, *sizes) for pair in pairs):
            if name.startswith("draft."):
                continue
            raise TransferError(
                f"The two sides keep the cache of {name} in forms that do not match: "
                f"{_spelled(forms)} there, and {_spelled([form for _, form in planes])} here. "
                "Start both with the same model, cache options and --tensor-parallel-size."
            )
        for number, pair in enumerate(pairs):
            key = *pair, *(rank.number for rank in holders)
            found.setdefault(key, Pairing(*pair, holders)).names.append((name, number))
    return list(found.values())


def _spelled(forms: Sequence[Form]) -> str:
    return ", ".join(f"{form.dtype}{list(form.shape)}" for form in forms) or "nothing"


def _match(own: Form, theirs: Form, own_ranks: int, their_ranks: int) -> bool:
    def kind(form: Form) -> object:
        return form.dtype, form.shape[2], len(form.sections), form.is_state or -form.tokens

    return kind(own) == kind(theirs) and all(
        here == there or here * own_ranks == there * their_ranks or 1 in (here, there)
        for here, there in zip(own.sections, theirs.sections, strict=True)
    )


@attrs.frozen
class Route:
    """For some entries: their kernel blocks and places in them, here and there."""

    blocks: np.ndarray
    offsets: np.ndarray
    their_blocks: np.ndarray
    their_offsets: np.ndarray
    owners: np.ndarray
    """Which of the ranks that deal the tokens out has each."""

    def where(self, chosen: np.ndarray) -> Self:
        return type(self)(*(each[chosen] for each in attrs.astuple(self, recurse=False)))

    def whole_blocks(self) -> Self | None:
        """One entry of each block, if every block here is a copy of one there."""
        _, first, block = np.unique(self.blocks, return_index=True, return_inverse=True)
        pairs = (
            (self.offsets, self.their_offsets),
            *((each, each[first][block]) for each in (self.their_blocks, self.owners)),
        )
        return self.where(first) if all(np.array_equal(*pair) for pair in pairs) else None


def tokens_per_block(form: Form) -> int:
    """In one of the scheduler's."""
    return form.shards * form.parts * form.shape[0] * form.tokens


def route(pairing: Pairing, me: Rank, tables: tuple[Tables, Tables], span: range) -> Route:
    """For the tokens of `span` that this rank has a block for. `tables` are ours and theirs."""
    own, theirs = pairing.own, pairing.theirs
    if own.is_state:
        entries, their_entries = (np.array([span[-1] // each.tokens]) for each in (own, theirs))
    else:
        entries = their_entries = np.arange(span.start // own.tokens, span[-1] // own.tokens + 1)
    owners, blocks, offsets = _places(own, me.run, tables[0], entries)
    kept = (blocks >= own.parts) & (owners == me.sharers.index(me.number) % own.shards)
    owners, *there = _places(theirs, pairing.holders[0].run, tables[1], their_entries[kept])
    if (there[0] < theirs.parts).any():
        raise TransferError(
            f"The prefiller has freed a part of {pairing.names[0][0]} that is needed here. "
            "Start both with the same --block-size and the same hybrid cache manager."
        )
    return Route(blocks[kept], offsets[kept], there[0], there[1], owners)


def _places(form: Form, run: int, tables: Tables, entries: np.ndarray) -> Sequence[np.ndarray]:
    """Their shard, kernel block and offset. Those that a table lacks lie in its block 0."""
    turn, within = np.divmod(entries, run * form.shards)
    owners, places = within // run, turn * run + within % run
    part, offsets = np.divmod(places, form.shape[0])
    table = np.array([*tables[form.group], 0], np.int64)
    blocks = table[np.minimum(part // form.parts, len(table) - 1)]
    return owners, blocks * form.parts + part % form.parts, offsets


@attrs.frozen
class Source:
    """Some of this rank's heads, and where they are."""

    heads: np.ndarray
    their_heads: np.ndarray
    ranks: Sequence[Rank]
    """By `Route.owners`."""


def sources(pairing: Pairing, me: Rank, spread: float) -> Iterator[Source]:
    """Heads are found by their place among all ranks' heads, from 0 to 1.

    That holds too where ranks have copies of a head. `spread`, also from 0 to 1, picks among them.
    """
    size, before, ranks, heads = pairing.holders[0].tensor_size, 0, [], []
    for here, there in zip(pairing.own.sections, pairing.theirs.sections, strict=True):
        own = np.arange(here)
        within = np.full(here, spread) if here == there else (own + spread) / here
        rank, rest = np.divmod((me.tensor_rank + within) * size / me.tensor_size, 1)
        ranks.append(rank.astype(np.int64))
        heads.append(before + (own if here == there else (rest * there).astype(np.int64)))
        before += there
    tensor_ranks, their_heads = np.concatenate(ranks), np.concatenate(heads)
    by_number = {rank.number: rank for rank in pairing.holders}
    for tensor_rank in np.unique(tensor_ranks):
        copies = [rank for rank in pairing.holders if rank.tensor_rank == tensor_rank]
        copies = copies or list(pairing.holders)  # A layer that only some ranks have is whole.
        holder = copies[int(spread * len(copies))]
        shards = [by_number[n] for n in holder.sharers] if pairing.theirs.shards > 1 else [holder]
        (chosen,) = np.nonzero(tensor_ranks == tensor_rank)
        yield Source(chosen, their_heads[chosen], shards)


def merged(pieces: np.ndarray) -> np.ndarray:
    """Rows of (local address, remote address, bytes), with those joined that adjoin in both."""
    pieces = pieces[np.argsort(pieces[:, 0])]
    adjoins = (pieces[:-1, :2] + pieces[:-1, 2:] == pieces[1:, :2]).all(axis=1)
    (firsts,) = np.nonzero(np.append(True, ~adjoins))
    return np.column_stack([pieces[firsts, :2], np.add.reduceat(pieces[:, 2], firsts)])
