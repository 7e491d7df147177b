import numpy as np
import pytest
import torch

from vllm_cairn import kernels, ops
from vllm_cairn_verify.ops import verify_drafts


@pytest.mark.parametrize(("rows", "vocabulary"), [(1, 1), (45, 257), (3, 2048), (3, 6145)])
def test_the_draw(agrees, rows, vocabulary):
    keys = torch.tensor([ops.noise_keys(7, position) for position in range(rows)])
    keys[1::3] = -1
    logits = torch.randn(rows, vocabulary).round()  # Rows without noise have ties.
    agrees(ops.gumbel_sample, logits.masked_fill(logits < -1, -torch.inf), keys)


def test_a_nan_is_drawn_so_that_its_request_fails(agrees):
    logits = torch.randn(1, 3000)
    logits[0, 2500] = torch.nan
    agrees(ops.gumbel_sample, logits, torch.tensor([[1, 2]]))


def test_the_noise_is_the_definitions_over_a_published_vocabulary(agrees):
    keys = torch.tensor([(2**32 - 1, 2**31), (0, 0), ops.noise_keys(0, 0)])
    agrees(ops.gumbel_sample, torch.zeros(3, 151936), keys)


@pytest.mark.parametrize("draws", [1, 41, 200])
def test_verification(agrees, draws):
    tokens, drawn = torch.randint(3, (9, 33)).int(), torch.randint(3, (draws,))
    agrees(verify_drafts, tokens, torch.randperm(9 * 33)[:draws], drawn)


@pytest.fixture
def upload(card):
    """To the card for a kernel, and to nowhere for a definition."""
    return lambda values: card.upload(values) if kernels._installed else torch.from_numpy(values)


@pytest.mark.parametrize(("vocabulary", "spare"), [(1, 0), (33, 0), (4096, 0), (9001, 200)])
def test_grammar_masks(agrees, upload, vocabulary, spare):
    words = torch.randint(-(2**31), 2**31, (3, -(-vocabulary // 32) + spare), dtype=torch.int32)
    agrees(ops.mask_tokens, torch.randn(5, vocabulary), np.array([4, 0, 2]), words.numpy(), upload)


@pytest.mark.parametrize("vocabulary", [1, 200, 4096, 8200])
def test_penalties(agrees, upload, vocabulary):
    tokens = torch.randint(vocabulary, (4, 65)).repeat(1, 3).int()
    tokens[0, 70], tokens[0, 3] = vocabulary - 1, 0
    logits = 3 * torch.randn(6, vocabulary)
    logits[:, 1::7] = -torch.inf
    places = np.array([(5, 0, 64, 195), (0, 0, 64, 128), (2, 3, 9, 9), (1, 1, 1, 2)])
    factors = np.array([(1.5, 0.5, -1), (1, -2, 2), (0.5, 1, 1), (2, 0, 0)], np.float32)
    agrees(ops.penalize, logits, tokens, ops.Penalties(places, factors, upload))
