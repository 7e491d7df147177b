"""Checkpoints whose hidden states ModelSlim has rotated (QuaRot)."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import checkpoint_folder, stored_tensors
from vllm_cairn.loading import ModelEdit, Rotation
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints._schemes import INCOMPLETE
from vllm_cairn_checkpoints.descriptions import description, description_file

FINAL_NORM = re.compile(r"(.*\.\d+\.)?rot\.weight")

_MATRIX = "global_rotation"
_MOST_SKEW = 0.02  # A matrix that was rounded to bf16 is within this of being orthogonal.

_log = logging.getLogger("vllm.cairn")


def is_rotated(entries: Mapping[str, Any]) -> bool:
    return bool(_file_of(entries) or entries.get("is_rot_used"))


def _file_of(entries: Any) -> str | None:
    for key in "optional", "quarot", "rotation_map", _MATRIX:
        entries = entries.get(key) if isinstance(entries, Mapping) else None
    return str(entries) if entries else None


def review(settings: Settings) -> Iterator[StartupError]:
    """Refuse what passes hidden states in or out, and cannot follow a rotation."""
    config = settings.vllm_config
    model = config.model_config
    if not (entries := description(model)):
        return
    asked = {
        "--enable-lora": config.lora_config,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--enable-mm-embeds": getattr(model.multimodal_config, "enable_mm_embeds", False),
        "Pooling": model.runner_type == "pooling",
    }
    if is_rotated(entries):
        for what in filter(asked.get, asked):
            yield StartupError(
                f"{what} needs the hidden states of the original model, but {model.model}/"
                f"{description_file(model)} says that they are rotated (QuaRot).",
                "Start without it, or serve a checkpoint that is not rotated.",
            )
    elif config.lora_config:
        _log.warning(
            "Most of ModelSlim's recipes smooth a model, which rescales the inputs of its layers, "
            "and %s does not say whether one did. If so, an adapter that was trained on the float "
            "model gives wrong results: merge it before you quantize.",
            description_file(model),
        )


class AnnounceRotation(ModelEdit):
    def __init__(self, settings: Settings, entries: Mapping[str, Any]) -> None:
        self._rotation = _StoredRotation(settings, entries)

    def built(self, model: nn.Module) -> None:
        vars(model)["rotation"] = self._rotation
        for module in model.modules():
            if follow := getattr(module, "follow_rotation", None):
                follow(self._rotation)


class _StoredRotation(Rotation):
    """Most starts need neither matrix, so each is read when it is asked for."""

    def __init__(self, settings: Settings, entries: Mapping[str, Any]) -> None:
        self._config = settings.vllm_config
        self._file, self._has_final_norm = _file_of(entries), entries.get("is_rot_used")
        self._width = self._config.model_config.get_hidden_size()
        self._is_dummy = self._config.load_config.load_format == "dummy"

    def matrix(self) -> Tensor | None:
        if not self._file:
            return None
        if self._is_dummy:
            return torch.eye(self._width, dtype=torch.float32, device="cpu")
        file = checkpoint_folder(self._config) / self._file
        matrix = self._read(file, _MATRIX)
        some = matrix[:: max(1, self._width // 64)]
        skew = some @ some.T - torch.eye(len(some), device="cpu")
        if not skew.abs().max() < _MOST_SKEW:
            raise StartupError(f"{_MATRIX} in {file} is no rotation.", INCOMPLETE)
        return matrix

    def final_norm(self) -> Tensor | None:
        if not self._has_final_norm:
            return None
        if self._is_dummy:
            return torch.eye(self._width, dtype=torch.float32, device="cpu")
        folder = checkpoint_folder(self._config)
        tensors = stored_tensors(folder)
        if not (name := next(filter(FINAL_NORM.fullmatch, tensors), None)):
            file = description_file(self._config.model_config)
            cause = f"{folder}/{file} sets is_rot_used, but no weights file has rot.weight."
            raise StartupError(cause, INCOMPLETE)
        return self._read(tensors[name].file, name)

    def _read(self, file: Path, name: str) -> Tensor:
        try:
            with safe_open(file, "pt") as opened:
                matrix: Tensor = opened.get_tensor(name).float()
        except (OSError, SafetensorError) as error:
            cause = (
                f"The hidden states are rotated, but {name} cannot be read from {file}: {error}."
            )
            raise StartupError(cause, INCOMPLETE) from None
        if matrix.shape != (self._width, self._width):
            raise StartupError(
                f"{name} in {file} is {list(matrix.shape)}, but the model's hidden states have "
                f"{self._width} channels.",
                INCOMPLETE,
            )
        return matrix
