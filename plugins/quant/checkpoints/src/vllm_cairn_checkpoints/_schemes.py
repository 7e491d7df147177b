"""Finding the scheme for each of a model's layers."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from vllm_cairn import StartupError
from vllm_cairn.quantization import LayerFormat, QuantScheme
from vllm_cairn.settings import Settings

INCOMPLETE = "Check that the files are whole, and that all come from one run of the quantizer."

_ONE_EXPERT = re.compile(r"(?<=\.experts)\..*")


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
    is_int8 = format and format.inputs and format.weights.bits == format.inputs.bits == 8
    hint = plugins.hint("quantizations", "w8a8") if is_int8 else None
    raise StartupError(
        f"{claim}: not supported by any plugin in use.",
        hint or "Quantize the model in a scheme that a plugin provides, such as W8A8.",
    )


class Choices:
    """By the checkpoint's names for its quantized layers."""

    def __init__(self, by_layer: Mapping[str, Choice], declared: Sequence[Choice]) -> None:
        self._by_name: dict[str, list[Choice]] = {}
        for name, choice in by_layer.items():  # A model's experts are one layer.
            self._add(_ONE_EXPERT.sub("", name), choice)
        ranked = [choice for choice, _ in Counter(by_layer.values()).most_common()]
        self._unlisted = [each for each in (*ranked, *declared) if each.scheme.takes_unlisted]

    def rename(self, mapper: Any) -> None:
        """Know each layer also by the name that a model class's `WeightsMapper` gives it."""
        for name, choices in list(self._by_name.items()):
            for mapped in mapper.apply_list([f"{name}.weight"]):
                for choice in list(choices):
                    self._add(mapped.removesuffix(".weight"), choice)

    def of(self, prefix: str, fused: Mapping[str, Sequence[str]]) -> Sequence[Choice]:
        """Those to try in turn for vLLM's layer at `prefix`. `fused` has the parts of its own."""
        parent, dot, last = _ONE_EXPERT.sub("", prefix).rpartition(".")
        names = (parent + dot + part for part in (last, *fused.get(last, ())))
        found = [choice for name in names for choice in self._by_name.get(name, ())]
        # A scheme that takes unlisted layers goes by each one's tensors, and checks this itself.
        if len({(type(c.scheme), c.scheme.takes_unlisted or c.format) for c in found}) > 1:
            raise StartupError(
                f"The parts of {prefix} are quantized in different ways, but vLLM multiplies them "
                "as one matrix.",
                "Quantize all of them alike.",
            )
        return found[:1] or self._unlisted

    def _add(self, name: str, choice: Choice) -> None:
        if choice not in (own := self._by_name.setdefault(name, [])):
            own.append(choice)
