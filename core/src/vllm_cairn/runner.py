"""What runs the steps. Most plugins add a `Stage` instead of replacing it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np
import torch

from vllm_cairn.device import Device
from vllm_cairn.indexes import RowIndex
from vllm_cairn.ledger import Schedule
from vllm_cairn.sampling import Sampler
from vllm_cairn.step import Batch, Stage


class Model(ABC):
    """A loaded model."""

    module: torch.nn.Module

    indexes: Sequence[RowIndex]
    """The indexes of its caches, to be updated before each `forward`."""

    inlet: torch.Tensor | None = None
    """In a pipeline's later stages: [max tokens, width], where `forward` reads its inputs."""

    has_head: bool = True
    """False in a pipeline's earlier stages, which have no `logits`."""

    @abstractmethod
    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The final hidden state of each token, or its row of the next stage's `inlet`."""

    @abstractmethod
    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """fp32 [rows, vocabulary], which the caller may change."""

    @abstractmethod
    def hide_reserved(self, logits: torch.Tensor) -> None:
        """Mask, in place, the tokens that this engine may never generate."""


@attrs.frozen
class RunnerParts:
    """What the other hooks handed over. The stages are sorted, outermost first."""

    device: Device
    model: Model
    sampler: Sampler
    stages: tuple[Stage, ...]


HostLogprobs = Sequence[np.ndarray]
"""The tokens, values and ranks of a `Logprobs`."""


@attrs.frozen
class StepOutput:
    """A step's results, on the host. A request that is still reading its prompt has no tokens."""

    tokens: Mapping[str, list[int]]
    logprobs: HostLogprobs | None
    """A row for each token, in the order of `tokens`."""
    prompt_logprobs: Mapping[str, HostLogprobs]
    prompt_token_logprobs: Mapping[str, np.ndarray]
    """The values for `SamplingParams.prompt_logprob_token_ids`."""


class Runner(ABC):
    """A step comes in two calls, so that vLLM can work out grammars during the forward pass."""

    @abstractmethod
    def start(self, schedule: Schedule) -> None:
        """Admit `schedule`, and run the model if it has any tokens. Only then `finish` follows."""

    @abstractmethod
    def finish(self, grammars: Mapping[str, np.ndarray]) -> Callable[[], StepOutput]:
        """Sample. The function returned waits for the device, perhaps after the next `start`.

        `grammars` has int32 words for some requests, with a bit set for each token allowed.
        """

    @abstractmethod
    def rehearse(self, batch: Batch) -> None:
        """Run a batch of padding rows through the stages and the model."""

    @abstractmethod
    def rehearse_largest(self) -> None:
        """Take as much memory as any step could, sampling included, and change no request."""
