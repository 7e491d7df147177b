"""The portable sampling operations, against transformers and against the exact distribution."""

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from vllm_cairn import ops
from vllm_cairn._sampling_ops import _shifted
from vllm_cairn.ops import noise_keys
from vllm_cairn_testkit.reference import fit_of


@pytest.mark.parametrize(
    ("temperature", "min_p", "top_k", "top_p"),
    [(0.5, 0, 0, 1), (1, 0.1, 0, 1), (1, 0, 7, 1), (1, 0, 0, 0.6), (1.5, 0.02, 30, 0.9)],
)
def test_truncation_matches_transformers(temperature, min_p, top_k, top_p):
    logits = 2 * torch.randn(16, 200, generator=torch.Generator().manual_seed(0))
    expected = logits.clone()
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        MinPLogitsWarper(min_p),
        TopKLogitsWarper(top_k or 200),
        TopPLogitsWarper(top_p),
    ):
        expected = warper(None, expected)
    floats = np.ones(16, np.float32)
    cutoffs = ops.Cutoffs(temperature * floats, min_p * floats, np.full(16, top_k), top_p * floats)
    ops.top_k_top_p.portable(logits, cutoffs)
    torch.testing.assert_close(logits, expected)


def test_the_shift_without_a_shift_is_exact():
    bits = torch.cat([torch.randint(2**32, (100_000,)), torch.tensor([0, 2**31, 2**32 - 1])])
    for places in 15, 16:
        assert torch.equal(_shifted(bits, places), bits >> places)


def draws(logits, keys):
    return ops.gumbel_sample.portable(logits.expand(len(keys), -1), torch.tensor(keys))


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(varying):
    logits = torch.linspace(0, 6, 40)
    keys = [noise_keys(*((n, 3) if varying == "seed" else (3, n))) for n in range(100_000)]
    tokens = draws(logits, keys)
    assert fit_of(tokens, logits.softmax(0)) > 1e-3
    assert fit_of(tokens, (1.05 * logits).softmax(0)) < 1e-6  # The test can tell.


def test_draws_are_independent_across_positions_and_neighbouring_seeds():
    logits = torch.linspace(0, 1, 6)
    joint = torch.outer(logits.softmax(0), logits.softmax(0)).flatten()
    first = draws(logits, [noise_keys(n, 5) for n in range(30_000)])
    for seed_step, position in (0, 6), (1, 5), (1, 4):
        second = draws(logits, [noise_keys(n + seed_step, position) for n in range(30_000)])
        assert fit_of(6 * first + second, joint) > 1e-3
