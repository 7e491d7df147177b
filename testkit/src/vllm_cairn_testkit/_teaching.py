"""What the makers of tiny drafts have in common."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from vllm_cairn_testkit.reference import Reference

Oracle = Callable[[list[int], list[int]], Tensor]
_STEPS = 40


@attrs.frozen
class Lesson:
    """A greedy answer of the target."""

    tokens: list[int]
    prompt_length: int


@attrs.frozen
class Order:
    """What a maker of drafts is asked for."""

    folder: Path
    kind: str
    target: str
    reference: Reference
    lessons: Sequence[Lesson]
    drafts: int
    sizes: dict[str, Any]


def train(model: torch.nn.Module, loss: Callable[[], Tensor]) -> None:
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
