"""Sharing cores among cards."""

import subprocess
import sys

from vllm_cairn_ascend._binding import share_of

TOPOLOGY = """
           NPU0       NPU1       NPU2       CPU Affinity
NPU0       X          HCCS       HCCS       8-11,20-23
NPU1       HCCS       X          HCCS       0-3
NPU2       HCCS       HCCS       X          8-11,20-23

Legend:
  X    = Self
"""


def shares(allowed, topology):
    return [share_of(card, [0, 1, 2], allowed, topology) for card in range(3)]


def test_cards_split_the_cores_near_them():
    assert shares(range(24), TOPOLOGY) == [[8, 9, 10, 11], [0, 1, 2, 3], [20, 21, 22, 23]]


def test_only_allowed_cores_are_used():
    assert shares({1, 9, 21}, TOPOLOGY) == [[9], [1], [21]]


def test_without_a_topology_all_cores_are_split():
    assert shares(range(7), "") == [[0, 1], [2, 3], [4, 5]]
    assert shares({5}, "") == [[5]] * 3


def test_the_process_is_bound_to_the_share_of_its_visible_card(monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")
    program = """
import os
from vllm_cairn_ascend import _binding, _installation
_installation.cards, _binding._topology = lambda: [4, 5], str
cores = sorted(os.sched_getaffinity(0))
half = len(cores) // 2
_binding.bind_to_card(0)
assert sorted(os.sched_getaffinity(0)) == (cores[half : 2 * half] or cores)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
