"""Finding the scheme for each of a model's layers."""

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from vllm_cairn import StartupError
from vllm_cairn.checkpoints import StoredTensor
from vllm_cairn.quantization import LayerFormat, QuantScheme
from vllm_cairn.settings import Settings

INCOMPLETE = "Check that the files are whole, and that all come from one run of the quantizer."

_ONE_EXPERT = re.compile(r"(?<=\.experts)\..*")
# By the type and the bits of the weights, and whether the inputs are quantized: a method of the
# package to suggest.
_METHODS = {
    **dict.fromkeys([("int", 4, False), ("int", 8, False)], "awq"),
    **dict.fromkeys([("float", 8, False), ("float", 8, True)], "fp8"),
    **dict.fromkeys([("float", 4, False), ("float", 4, True)], "mxfp4"),
    ("int", 8, True): "w8a8",
    ("int", 4, True): "w4a8",
}


@attrs.frozen
class Choice:
    scheme: QuantScheme
    format: LayerFormat


def choose(settings: Settings, format: LayerFormat | None, claim: str) -> Choice:
    """`claim` says which file gives which layers this format, for a refusal."""
    plugins, offers = settings.plugins, settings.plugins.offers("cairn_quant_schemes")
    takers = [(package, each) for package, each in offers if format and each.accepts(format)]
    if format and (scheme := plugins.best(takers, f"a scheme for {format.weights} weights")):
        return Choice(scheme, format)
    kind = format and (format.weights.type, format.weights.bits, format.inputs is not None)
    raise StartupError(
        f"{claim}: not supported by any plugin in use.",
        (plugins.hint("quantizations", _METHODS[kind]) if kind in _METHODS else None)
        or "Quantize the model in a scheme that a plugin provides, such as W8A8 or W4A16.",
    )


class Reader(ABC):
    """What one kind of description says. It is in config.json, unless `file` is changed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.file = f"{settings.vllm_config.model_config.model}/config.json"
        self._chosen: dict[LayerFormat | None, Choice] = {}

    @abstractmethod
    def by_layer(self, tensors: Mapping[str, StoredTensor]) -> Mapping[str, Choice]:
        """The layers that are quantized in a checkpoint with these tensors."""

    def declared(self, layer: str) -> Choice | None:
        """What the description alone says of a layer. None means floats."""
        return None

    def believed(self) -> "Choices":
        """For dummy weights."""
        return Choices({}, self.declared)

    def choose(self, format: LayerFormat | None, what: str) -> Choice:
        if format not in self._chosen:
            self._chosen[format] = choose(self.settings, format, f"{self.file} declares for {what}")
        return self._chosen[format]

    def undeclared(self, what: str) -> StartupError:
        return StartupError(
            f"{self.file} does not declare {what} in a quantization_config.",
            "To quantize a float checkpoint while loading, give --quantization w8a8 or w4a8.",
        )


def names_any(layer: str, modules: Iterable[str] | None) -> bool:
    """Whether one of `modules` is the layer or holds it, in full or by a part of the name."""
    return any(f".{module}." in f".{layer}." for module in modules or ())


def json_object(file: object, data: bytes | None) -> dict[str, Any]:
    try:
        entries = json.loads(data or b"")  # Given bytes, it skips a byte-order mark.
    except ValueError as error:
        remedy = "Correct it there, or copy the file again."
        raise StartupError(f"{file} cannot be read as JSON: {error}.", remedy) from None
    if not isinstance(entries, dict):
        raise StartupError(f"{file} does not hold a JSON object.", INCOMPLETE)
    return entries


class Choices:
    """`by_layer` has the checkpoint's names. Where there are none, `declared` is asked."""

    def __init__(
        self, by_layer: Mapping[str, Choice], declared: Callable[[str], Choice | None] | None = None
    ) -> None:
        self.by_layer, self._declared = by_layer, declared
        self._by_name: dict[str, list[Choice]] = {}
        counts: dict[bool, Counter[Choice]] = {False: Counter(), True: Counter()}
        for name, choice in by_layer.items():  # A model's experts are one layer.
            self._add(name := _ONE_EXPERT.sub("", name), choice)
            counts[name.endswith(".experts")][choice] += choice.scheme.takes_unlisted
        # For experts and for the rest: the commonest among their own kind go first.
        self._unlisted = {
            kind: [each for own in (kind, not kind) for each, n in counts[own].most_common() if n]
            for kind in counts
        }

    def rename(self, mapper: Any) -> None:
        """Know each layer also by the name that a model class's `WeightsMapper` gives it."""
        for name, choices in list(self._by_name.items()):
            for mapped in mapper.apply_list([f"{name}.weight"]):
                for choice in list(choices):
                    self._add(mapped.removesuffix(".weight"), choice)

    def of(self, prefix: str, fused: Mapping[str, Sequence[str]]) -> Sequence[Choice]:
        """Those to try in turn for vLLM's layer at `prefix`. `fused` has the parts of its own."""
        parent, dot, last = _ONE_EXPERT.sub("", prefix).rpartition(".")
        if self._declared:
            part = "experts.0.up_proj" if last == "experts" else fused.get(last, [last])[0]
            return [choice] if (choice := self._declared(parent + dot + part)) else []
        names = (parent + dot + part for part in (last, *fused.get(last, ())))
        found = [choice for name in names for choice in self._by_name.get(name, ())]
        # A scheme that takes unlisted layers goes by each one's tensors, and checks this itself.
        if len({(type(c.scheme), c.scheme.takes_unlisted or c.format) for c in found}) > 1:
            raise StartupError(
                f"The parts of {prefix} are quantized in different ways, but vLLM multiplies them "
                "as one matrix.",
                "Quantize all of them alike.",
            )
        if not found and last == "experts":  # A class may give their parent a name of its own.
            layer = parent.rpartition(".")[0] + "."
            beside = (n for n in self._by_name if n.startswith(layer) and n.endswith(".experts"))
            found = self._by_name.get(next(beside, ""), [])
        return found[:1] or self._unlisted[last == "experts"]

    def _add(self, name: str, choice: Choice) -> None:
        if choice not in (own := self._by_name.setdefault(name, [])):
            own.append(choice)
