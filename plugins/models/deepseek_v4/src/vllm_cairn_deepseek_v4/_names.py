"""From the names in a checkpoint to those of the modules, which are mostly DeepSeek's own."""

import re
from collections.abc import Callable, Iterable

from torch import Tensor, nn
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

# transformers writes a mixture of its own names and DeepSeek's.
_PUBLISHED = {
    r"^model\.": "",
    r"^embed_tokens\.": "embed.",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}
_OURS = {
    r"\bhc_(attn|ffn|head)_(fn|base|scale)$": r"hc_\1.\2",
    r"\.gate\.bias$": ".preference",
    r"\.gate\.tid2eid$": ".by_token",
}
# Only images use these.
_IMAGES = re.compile(r"^(vision|aligner|image_)|\.bias_vl$")
# The layers that are made of several of a checkpoint's matrices.
PACKED = {"w13": ["w1", "w3"], "wkv_wgate": ["wkv", "wgate"]}


def load(
    model: nn.Module, weights: Iterable[tuple[str, Tensor]], place_of: Callable[[str], str | None]
) -> set[str]:
    """`place_of` a published name is where it lies in `model`, or None if that lacks it."""
    stacked = {}
    for path, _ in model.named_modules():
        home, _, own = path.rpartition(".")
        for shard, name in enumerate(PACKED.get(own, ())):
            stacked[f"{home}.{name}."] = f"{path}.", shard
    placed = ((place_of(_renamed(name, _PUBLISHED)), tensor) for name, tensor in weights)
    renamed = ((_renamed(n, _OURS), tensor) for n, tensor in placed if n and not _IMAGES.search(n))
    mapper = WeightsMapper(orig_to_new_stacked=stacked)
    return AutoWeightsLoader(model).load_weights(renamed, mapper=mapper)


def _renamed(name: str, rules: dict[str, str]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name
