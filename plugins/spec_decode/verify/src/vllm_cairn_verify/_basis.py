"""Translating between a target whose hidden states a quantizer has rotated, and its draft."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from vllm_cairn import StartupError
from vllm_cairn.device import Device
from vllm_cairn.drafting import Advance, Drafter, Drafts
from vllm_cairn.loading import Rotation, multiplier
from vllm_cairn.settings import Settings
from vllm_cairn.step import Batch

Change = Callable[[Tensor], Tensor] | None
"""None leaves the states as they are."""

_log = logging.getLogger("vllm.cairn")


class AcrossRotation(Drafter):
    """Gives a drafter its features in the original basis."""

    def __init__(self, inner: Drafter, change: Callable[[Tensor], Tensor]) -> None:
        self._inner, self._change = inner, change
        self._changed: Tensor | None = None

    def anticipate(self, batch: Batch, features: Tensor) -> None:
        self._changed = self._change(features)
        self._inner.anticipate(batch, self._changed)

    def draft(self, advances: Sequence[Advance], features: Tensor | None, depth: int) -> Drafts:
        given, self._changed = self._changed, None
        if given is None and features is not None:
            given = self._change(features)
        return self._inner.draft(advances, given, depth)


class Bridge:
    """A draft in the target's checkpoint was quantized with it. Another has the original basis."""

    def __init__(self, device: Device, settings: Settings, target: nn.Module) -> None:
        self._device, self._settings = device, settings
        self._target = device.settings.vllm_config.model_config.model
        self._draft = settings.vllm_config.model_config.model
        self._rotation: Rotation | None = getattr(target, "rotation", None)
        self._is_apart = self._draft != self._target

    def meet(self, draft: nn.Module) -> None:
        """Call this first. A draft from elsewhere may be rotated too."""
        own: Rotation | None = getattr(draft, "rotation", None)
        if own and self._is_apart:
            ours, theirs = own.matrix(), self._rotation.matrix() if self._rotation else None
            if ours is None or theirs is None or not ours.equal(theirs):
                raise StartupError(
                    f"The hidden states of {self._draft} are rotated (QuaRot), but not like those "
                    f"of {self._target}.",
                    "Use a draft that is not rotated, or one that was quantized with the model.",
                )
            self._is_apart = False

    @cached_property
    def out_of_layers(self) -> Change:
        """For the taps, and for the rows of a borrowed embedding."""
        return self._applying(self._matrix) if self._crosses else None

    def out_of_model(self) -> Change:
        """For the target's output, in the first pass."""
        if not self._crosses:
            return None
        weights = self._final_weights("reads the model's last hidden state", "Use another draft.")
        return self._applying(weights[:, None] * self._matrix)

    def into_each_pass(self) -> Change:
        """A draft that is rotated too lacks only the final norm's weights."""
        matrix = self._rotation.final_norm() if self._rotation and not self._is_apart else None
        return None if matrix is None else self._applying(matrix)

    def into_head(self) -> Change:
        if not self._crosses:
            return None
        remedy = "Add the original lm_head.weight to the draft's weights."
        weights = self._final_weights("borrows the model's head", remedy)
        return self._applying(self._matrix.T * torch.where(weights == 0, 0, 1 / weights))

    def forget_matrices(self) -> None:
        vars(self).pop("_matrix", None)

    @property
    def _crosses(self) -> bool:
        return self._is_apart and self._rotation is not None

    @cached_property
    def _matrix(self) -> Tensor:
        if not self._rotation or (matrix := self._rotation.matrix()) is None:
            raise StartupError(
                f"The hidden states of {self._target} are rotated (QuaRot), but it lacks the "
                f"matrix that {self._draft} needs to follow that.",
                "Quantize the model with export_extra_info, or use MTP or a draft model.",
            )
        return matrix

    def _final_weights(self, need: str, remedy: str) -> Tensor:
        assert self._rotation
        if (rotated := self._rotation.final_norm()) is not None:
            return ((self._matrix @ rotated) * self._matrix).sum(1)
        _log.warning(
            "The draft %s, but the rotation (QuaRot) of %s has folded the final norm's weights "
            "away. It will do without them, so fewer drafts may be accepted. %s",
            *(need, self._target, remedy),
        )
        return self._matrix.new_ones(len(self._matrix))

    def _applying(self, matrix: Tensor) -> Change:
        return multiplier(matrix, self._settings.dtype, self._device.torch_device)
