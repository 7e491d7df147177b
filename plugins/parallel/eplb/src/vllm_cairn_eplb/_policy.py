"""Where experts should lie, and where each rank gets those that it lacks."""

from collections import Counter

import numpy as np
import torch
from vllm.distributed.eplb.policy.abstract import EplbStats
from vllm.distributed.eplb.policy.default import DefaultEplbPolicy

# The policy shuffles experts over any difference in their counts, and moving takes time.
_LEAST_GAIN = 1.02


def better_layout(layout: np.ndarray, loads: np.ndarray, ranks: int) -> np.ndarray:
    """By the `loads` of each place. It is the same `layout` if the busiest rank would not gain."""
    demand = np.bincount(layout, loads)

    def busiest(candidate: np.ndarray) -> float:
        shares = (demand / np.bincount(candidate))[candidate]
        return float(shares.reshape(ranks, -1).sum(1).max())

    stats = EplbStats(
        torch.from_numpy(demand)[None], len(layout), num_groups=1, num_nodes=1, num_gpus=ranks
    )
    old = torch.from_numpy(layout)[None]
    new: np.ndarray = DefaultEplbPolicy().rebalance_experts(stats, old)[0].numpy()
    return new if busiest(new) * _LEAST_GAIN < busiest(layout) else layout


def transfers(old: np.ndarray, new: np.ndarray, ranks: int) -> list[tuple[int, int]]:
    """A source for each place that changes: on its own rank, or else on the least busy one."""
    each, sent, pairs = len(old) // ranks, Counter[int](), []
    for place in np.flatnonzero(old != new).tolist():
        holders = np.flatnonzero(old == new[place]).tolist()
        *_, source = min((at // each != place // each, sent[at // each], at) for at in holders)
        sent[source // each] += 1
        pairs.append((source, place))
    return pairs
