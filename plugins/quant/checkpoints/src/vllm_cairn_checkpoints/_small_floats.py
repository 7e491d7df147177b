"""The descriptions that model publishers write for FP8 and MXFP4."""

from collections.abc import Mapping
from typing import Any

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.quantization import LayerFormat, NumberFormat
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints._schemes import Choice, Reader, names_any

_MXFP4 = NumberFormat(4, "float", "group", 32)


class Fp8(Reader):
    """DeepSeek V4 declares FP8 too, and has its experts in MXFP4."""

    def __init__(self, settings: Settings, config: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if not config:
            raise self.undeclared("FP8")
        is_mx = config.get("quant_method") == "mxfp8"
        block = config.get("weight_block_size") or ([1, 32] if is_mx else None)
        is_pair = isinstance(block, list) and len(block) == 2
        if block and not (is_pair and all(isinstance(n, int) and n > 0 for n in block)):
            cause = f"{self.file} has a weight_block_size of {block}."
            raise StartupError(cause, "Give the rows and the columns of a block, as [128, 128].")
        sizes = (block[0], block[1]) if block else None
        self._weights = NumberFormat(8, "float", "block" if block else "channel", block=sizes)
        self._kept = config.get("modules_to_not_convert") or config.get("ignored_layers")
        self._usual = self._fp8("matrix")
        expert_dtype = getattr(settings.vllm_config.model_config.hf_text_config, "expert_dtype", "")
        self._experts = self._fp4("the experts") if expert_dtype == "fp4" else self._usual

    def declared(self, layer: str) -> Choice | None:
        choice = self._experts if ".experts." in layer else self._usual
        return None if names_any(layer, self._kept) else choice

    def by_layer(self, tensors: Mapping[str, StoredTensor]) -> dict[str, Choice]:
        found = {}
        for name, tensor in tensors.items():
            layer, _, last = name.rpartition(".")
            if last == "weight" and tensor.dtype in ("I8", "U8"):
                found[layer] = self._fp4(layer)
            elif tensor.dtype in ("F8_E4M3", "F8_E5M2") and len(tensor.shape) == 3:
                found[name] = self._fp8("stack")
            elif tensor.dtype in ("F8_E4M3", "F8_E5M2") and last == "weight":
                found[layer] = self._usual
        return found

    def _fp8(self, storage: str) -> Choice:
        return self.choose(LayerFormat(self._weights, None, "fp8", storage), "its layers: FP8")

    def _fp4(self, layers: str) -> Choice:
        return self.choose(LayerFormat(_MXFP4, None, "fp8", "matrix"), f"{layers}: MXFP4")


class Mxfp4Stacks(Reader):
    """gpt-oss has all of a layer's experts in one tensor, and the rest in floats."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if not settings.vllm_config.model_config.model_arch_config.quantization_config:
            raise self.undeclared("MXFP4")
        self._usual = self.choose(LayerFormat(_MXFP4, None, "mxfp4", "stack"), "its experts: MXFP4")

    def declared(self, layer: str) -> Choice | None:
        return self._usual if ".experts." in layer else None

    def by_layer(self, tensors: Mapping[str, StoredTensor]) -> dict[str, Choice]:
        stacks = (name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks"))
        return dict.fromkeys(stacks, self._usual)
