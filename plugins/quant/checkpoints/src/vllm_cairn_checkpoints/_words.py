"""AWQ's and GPTQ's descriptions, of integers that are packed into 32-bit words."""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_bytes

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.quantization import LayerFormat, NumberFormat
from vllm_cairn.settings import Settings
from vllm_cairn_checkpoints._schemes import Choice, Reader, json_object, names_any

# Where the first releases of those tools put the description, and a key that it has.
_SIDE_FILES = {"gptq": ("quantize_config.json", "bits"), "awq": ("quant_config.json", "w_bit")}


def beside(model: Any) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """The method, the file and its entries, for such descriptions beside a model's config.json."""
    for method, (name, key) in _SIDE_FILES.items():
        if file_or_path_exists(model.model, name, model.revision):
            file = f"{model.model}/{name}"
            entries = json_object(file, get_hf_file_bytes(name, model.model, model.revision))
            if key in entries:
                yield method, file, entries


class Words(Reader):
    def __init__(self, settings: Settings, config: Mapping[str, Any], source: str) -> None:
        super().__init__(settings)
        for method, file, entries in () if config else beside(settings.vllm_config.model_config):
            if method == source:
                self.file, config = file, entries
        self._config, self._source = config, source
        self._bits = config.get("bits", config.get("w_bit"))
        self._group = config.get("group_size", config.get("q_group_size", -1))
        if not (isinstance(self._bits, int) and isinstance(self._group, int)):
            raise self.undeclared(f"the bits and the group_size of {source.upper()}")
        if config.get("data_type", "int") != "int" or config.get("act_bits", 16) < 16:
            raise StartupError(
                f"{self.file} has a data_type or act_bits that is not supported.",
                "Quantize only the weights, to integers.",
            )
        self._usual = self._choice("its layers", self._bits, self._group)

    def declared(self, layer: str) -> Choice | None:
        kept = names_any(layer, self._config.get("modules_to_not_convert"))
        return None if kept else self._usual

    def by_layer(self, tensors: Mapping[str, StoredTensor]) -> dict[str, Choice]:
        """Each tool has its own keys for layers that differ, but the shapes tell in any case."""
        found = {}
        for layer, _, last in (name.rpartition(".") for name in tensors):
            if last in ("qweight", "qzeros") and layer not in found:
                shapes = (tensors.get(f"{layer}.{end}") for end in ("qweight", "qzeros", "scales"))
                sizes = self._sizes(*(each.shape if each else () for each in shapes))
                found[layer] = self._choice(layer, *sizes) if sizes else self._usual
        return found

    def _sizes(self, *shapes: tuple[int, ...]) -> tuple[int, int] | None:
        """The bits and the group size. Shapes that make no sense are left to the scheme's check."""
        if any(len(shape) != 2 or 0 in shape for shape in shapes):
            return None
        (words, _), (_, zero_words), (groups, rows) = shapes
        bits = max(1, round(32 * zero_words / rows))
        columns = words if self._source == "awq" else words * 32 // bits
        named = [self._group]
        for overrides in self._config.get("dynamic"), self._config.get("extra_config"):
            named += (each.get("group_size") for each in (overrides or {}).values() if each)
        fitting = (g for g in named if g and groups == (-(-columns // g) if g > 0 else 1))
        return bits, next(fitting, self._group)

    def _choice(self, layers: str, bits: int, group: int) -> Choice:
        config = self._config
        if self._source == "awq":
            storage, symmetric = str(config.get("version", "gemm")).lower(), False
        else:
            storage = config.get("checkpoint_format") or config.get("format") or "gptq"
            storage = "marlin" if config.get("is_marlin_format") else storage
            # auto-round takes one from each zero point only where it says so by this name.
            if config.get("packing_format") in ("auto_round", "auto_round:gptqmodel"):
                storage = "gptq_v2"
            symmetric = config.get("sym", True)
        size = group if group > 0 else None
        weights = NumberFormat(bits, "int", "group" if size else "channel", size, symmetric)
        format = LayerFormat(weights, None, self._source, storage)
        return self.choose(format, f"{layers}: {weights}, stored as {storage}")
