"""A value of `--quantization` for each kind of description. A scheme's plugin may register one."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.weight_utils import filter_duplicate_safetensors_files

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor, checkpoint_folder, stored_tensors
from vllm_cairn.quantization import Quantization
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints import _compressed_tensors, _modelslim, _small_floats, _words
from vllm_cairn_checkpoints._schemes import Choice, Choices, Reader
from vllm_cairn_checkpoints.descriptions import description_file
from vllm_cairn_checkpoints.names import are_one

__all__ = [
    "AutoRound",
    "Awq",
    "CompressedTensors",
    "Described",
    "Fp8",
    "Gptq",
    "ModelSlim",
    "Mxfp4",
    "quantized_layers",
]


class Described(Quantization):
    """Gives each layer to the scheme that takes what the checkpoint says of it."""

    _prepared: Choices | None = None

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.config = config or {}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(config)

    @abstractmethod
    def reader(self, settings: Settings) -> Reader:
        """Raises a `StartupError` if what is declared cannot be served."""

    @property
    def choices(self) -> Choices:
        """Some draft classes make a configuration of their own, which nobody has prepared."""
        current: Any = self if self._prepared else get_current_vllm_config().quant_config
        return getattr(current, "_prepared", None) or Choices({})

    def prepare(self, settings: Settings) -> None:
        config, reader = settings.vllm_config, self.reader(settings)
        if (form := config.load_config.load_format) == "dummy":
            self._prepared = reader.believed()
            return
        if form not in ("auto", "hf", "safetensors"):
            cause = f"A quantized checkpoint cannot load through --load-format {form}."
            raise StartupError(cause, "Start without that flag.")
        folder = checkpoint_folder(config)
        if form == "auto" and (own := next(folder.glob("consolidated*.safetensors"), None)):
            raise StartupError(  # vLLM prefers that file, and reorders the rows of its matrices.
                f"{own} is in Mistral's own format, from which quantized weights do not load.",
                "Serve its files for transformers, with --load-format hf --config-format hf.",
            )
        if not (tensors := _in_use(folder)):
            cause = f"{folder} has no safetensors files, from which alone quantized weights load."
            raise StartupError(cause, "Convert the checkpoint to safetensors.")
        self._prepared = Choices(self._checked(reader, tensors))

    def _checked(self, reader: Reader, tensors: Mapping[str, StoredTensor]) -> Mapping[str, Choice]:
        by_layer = reader.by_layer(tensors)
        for name, choice in by_layer.items():
            choice.scheme.check(choice.format, name, tensors)
        return by_layer

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.choices.rename(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        for choice in self.choices.of(prefix, self.packed_modules_mapping):
            if (method := choice.scheme.method(choice.format, layer)) is not None:
                return method
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class ModelSlim(Described):
    name = _modelslim.METHOD

    def reader(self, settings: Settings) -> Reader:
        return _modelslim.Description(settings)

    def _checked(self, reader: Reader, tensors: Mapping[str, StoredTensor]) -> Mapping[str, Choice]:
        try:
            return super()._checked(reader, tensors)
        except StartupError as error:
            model = reader.settings.vllm_config.model_config
            if not (other := _modelslim.dissent(model)):
                raise
            file = description_file(model)
            raise StartupError(
                f"{error.cause} {file} is at odds with config.json, which {other}.",
                f"If config.json is right, move {file} out of the folder.",
            ) from None

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> Any:
        """vLLM refuses a flag that differs from config.json. It lets only a new name say more."""
        declared = hf_quant_cfg.get("quant_method")
        if user_quant == cls.name:
            return cls.name  # The review, which sees the files, settles it.
        if user_quant == "moe_wna16" and declared in ("awq", "gptq"):
            return declared
        return declared if are_one(declared, user_quant) else None


class CompressedTensors(Described):
    name = _compressed_tensors.METHOD

    def reader(self, settings: Settings) -> Reader:
        return _compressed_tensors.Groups(settings, self.config)


class Awq(Described):
    name = "awq"

    def reader(self, settings: Settings) -> Reader:
        return _words.Words(settings, self.config, self.name)


class Gptq(Described):
    name = "gptq"

    def reader(self, settings: Settings) -> Reader:
        return _words.Words(settings, self.config, self.name)


class AutoRound(Described):
    name = "auto-round"

    def reader(self, settings: Settings) -> Reader:
        packing = str(self.config.get("packing_format") or self.config.get("backend"))
        return _words.Words(settings, self.config, "awq" if "awq" in packing else "gptq")


class Fp8(Described):
    name = "fp8"

    def reader(self, settings: Settings) -> Reader:
        return _small_floats.Fp8(settings, self.config)


class Mxfp4(Described):
    name = "mxfp4"

    def reader(self, settings: Settings) -> Reader:
        if "config_groups" in self.config:  # vLLM gives Kimi K3's compressed-tensors this name.
            return _compressed_tensors.Groups(settings, self.config)
        return _small_floats.Mxfp4Stacks(settings)


def _in_use(folder: Path) -> dict[str, StoredTensor]:
    """The tensors of the files that vLLM's loader reads."""
    files = list(map(str, folder.glob("*.safetensors")))
    read = set(filter_duplicate_safetensors_files(files, str(folder), SAFE_WEIGHTS_INDEX_NAME))
    return {name: each for name, each in stored_tensors(folder).items() if str(each.file) in read}


def quantized_layers(config: Any) -> Mapping[str, Choice]:
    """The `scheme` and the `format` of each, by the checkpoint's names, for a `VllmConfig`."""
    method = config.quant_config
    return method.choices.by_layer if isinstance(method, Described) else {}
