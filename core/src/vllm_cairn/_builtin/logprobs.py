"""Reporting log-probabilities."""

import torch

from vllm_cairn.sampling import Logprobs


def scores(logits: torch.Tensor, mode: str) -> torch.Tensor:
    """A new tensor of what `--logprobs-mode` reports."""
    return logits.clone() if mode.endswith("logits") else logits.log_softmax(dim=-1)


def best_tokens(values: torch.Tensor, count: int) -> torch.Tensor:
    """Each row's `count` best tokens, or all of them for -1."""
    vocabulary = values.shape[1]
    return values.topk(vocabulary if count < 0 else min(count, vocabulary), dim=-1).indices


def report(values: torch.Tensor, chosen: torch.Tensor, alternatives: torch.Tensor) -> Logprobs:
    tokens = torch.cat([chosen[:, None], alternatives], dim=1)
    picked = values.gather(1, tokens)
    ranks = (values >= picked[:, :1]).sum(dim=-1)
    return Logprobs(tokens.to(torch.int32), picked, ranks.to(torch.int32))
