"""The two values of `--quantization`."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import torch
from vllm.config import get_current_vllm_config
from vllm.transformers_utils.repo_utils import file_or_path_exists, try_get_local_file

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor, checkpoint_folder, stored_tensors
from vllm_cairn.quantization import Quantization
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints import _compressed_tensors, _modelslim
from vllm_cairn_checkpoints._schemes import Choice, Choices

Stored = Mapping[str, StoredTensor]


class _Described(Quantization):
    _prepared: Choices | None = None

    @property
    def _choices(self) -> Choices:
        """Some draft classes make a configuration of their own, which nobody has prepared."""
        current: Any = self if self._prepared else get_current_vllm_config().quant_config
        return getattr(current, "_prepared", None) or Choices({}, [])

    def prepare(self, settings: Settings) -> None:
        config = settings.vllm_config
        if (form := config.load_config.load_format) not in ("auto", "hf", "safetensors", "dummy"):
            cause = f"A quantized checkpoint cannot load through --load-format {form}."
            raise StartupError(cause, "Start without that flag.")
        tensors = None if form == "dummy" else stored_tensors(checkpoint_folder(config))
        by_layer, declared = self._read(settings, tensors)
        for name, choice in by_layer.items() if tensors else ():
            choice.scheme.check(choice.format, name, tensors or {})
        self._prepared = Choices(by_layer, declared)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._choices.rename(hf_to_vllm_mapper)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        for choice in self._choices.of(prefix, self.packed_modules_mapping):
            if (method := choice.scheme.method(choice.format, layer)) is not None:
                return method
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    @abstractmethod
    def _read(
        self, settings: Settings, tensors: Stored | None
    ) -> tuple[Mapping[str, Choice], list[Choice]]:
        """The choice for each quantized layer, and any more that the checkpoint declares."""


class ModelSlim(_Described):
    name = _modelslim.METHOD

    def _read(
        self, settings: Settings, tensors: Stored | None
    ) -> tuple[Mapping[str, Choice], list[Choice]]:
        model = settings.vllm_config.model_config
        file = try_get_local_file(model.model, _modelslim.DESCRIPTION, model.revision)
        if tensors is not None or not file:
            file = checkpoint_folder(settings.vllm_config) / _modelslim.DESCRIPTION
        return _modelslim.choices(settings, file, tensors), []


class CompressedTensors(_Described):
    name = _compressed_tensors.METHOD

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.config = config or {}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(config)

    def _read(
        self, settings: Settings, tensors: Stored | None
    ) -> tuple[Mapping[str, Choice], list[Choice]]:
        model = settings.vllm_config.model_config.model
        by_target = _compressed_tensors.targets(settings, self.config, model)
        return _compressed_tensors.choices(by_target, tensors or {}), list(by_target.values())


def review(settings: Settings) -> None:
    """Recognize ModelSlim checkpoints, which config.json does not mark, and refuse a misfit."""
    config: Any = settings.vllm_config
    spec = config.speculative_config
    for model in config.model_config, *([spec.draft_model_config] if spec else []):
        described = file_or_path_exists(model.model, _modelslim.DESCRIPTION, model.revision)
        if described and model.quantization == "w8a8":
            raise StartupError(
                f"{model.model} is quantized already, as its {_modelslim.DESCRIPTION} says.",
                "Start without --quantization, or with --quantization ascend.",
            )
        if not described and model.quantization == ModelSlim.name:
            raise StartupError(
                f"--quantization ascend needs {_modelslim.DESCRIPTION}, which {model.model} lacks.",
                "For a float checkpoint, leave the flag out or give --quantization w8a8.",
            )
        if described and model.quantization is None:
            model.quantization = ModelSlim.name
    if config.quant_config is None and config.model_config.quantization == ModelSlim.name:
        # This also downloads the description.
        config.quant_config = config.get_quantization_config(
            config.model_config, config.load_config
        )
    if isinstance(config.quant_config, CompressedTensors):
        _compressed_tensors.targets(settings, config.quant_config.config, config.model_config.model)
