"""A processor for a tiny image model, from the defaults of transformers' classes."""

import inspect
import re
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING
from transformers.models.auto.video_processing_auto import VIDEO_PROCESSOR_MAPPING

from sweep.quirks import Quirk
from vllm_cairn_testkit.checkpoints import byte_tokenizer

_MARK = r"<[|/\w-]{3,}>|\[IMG\w*\]"
_PARTS = {
    "image_processor": IMAGE_PROCESSOR_MAPPING,
    "video_processor": VIDEO_PROCESSOR_MAPPING,
    "feature_extractor": FEATURE_EXTRACTOR_MAPPING,
    "audio_processor": FEATURE_EXTRACTOR_MAPPING,
}


def tiny_processor(config: Any, placeholder: str, quirk: Quirk) -> Any:
    owner = CONFIG_MAPPING[quirk.processor_of or config.model_type]
    kind: Any = PROCESSOR_MAPPING[owner]
    tower = getattr(config, "vision_config", None)
    parts = {name: _part(name, owner, tower, quirk) for name in kind.get_attributes()}
    parts["tokenizer"] = _tokenizer(inspect.getsource(kind), placeholder, quirk)
    known = {
        key: getattr(holder, key)
        for key in inspect.signature(kind.__init__).parameters
        for holder in (tower, config)
        if key != "self" and isinstance(getattr(holder, key, None), int | str)
    }
    return kind(**known | parts | quirk.processor)


def token_ids(config: Any, processor: Any) -> dict[str, int]:
    """The configuration's ids of the tokens that the processor has names for."""
    ids = {}
    for key in vars(config):
        if named := re.fullmatch(r"(\w+_token)_(id|index)", key):
            holders = processor, processor.tokenizer
            tokens = (str(getattr(each, named[1], "")) for each in holders)
            if token := next(filter(processor.tokenizer.get_vocab().get, tokens), None):
                ids[key] = processor.tokenizer.convert_tokens_to_ids(token)
    return ids


def _part(name: str, owner: Any, tower: Any, quirk: Quirk) -> Any:
    if name not in _PARTS:
        return None
    kind: Any = _PARTS[name][owner]
    if isinstance(kind, dict):
        kind = kind.get("torchvision") or kind["pil"]
    if name not in ("image_processor", "video_processor"):
        return kind()
    sizes: dict[str, Any] = {}
    if isinstance(side := getattr(tower, "image_size", None), int):
        for key in "size", "crop_size":
            default = dict(getattr(kind, key, None) or {})
            if default.keys() in ({"height", "width"}, {"shortest_edge"}):
                sizes[key] = dict.fromkeys(default, side)
    if hasattr(kind, "merge_size") and hasattr(tower, "patch_size"):
        sizes["patch_size"] = tower.patch_size
    return kind(**sizes | quirk.image_processor)


def _tokenizer(source: str, placeholder: str, quirk: Quirk) -> Any:
    """It has each token that the processor's `source` spells, or asks a tokenizer for by name."""
    asked = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source))
    optional = set(re.findall(r'attr\(\s*(?:self\.)?tokenizer,\s*"(\w+_token)"', source))
    named = {
        name: f"<{name}>"
        for name in asked - optional - {"eos_token", "add_bos_token", "add_eos_token"}
    }
    marks = re.findall(_MARK, placeholder)
    if "image_token" in named and marks:
        named["image_token"] = marks[len(marks) // 2]
    named |= quirk.tokens
    usual = {name: named.pop(name, f"<{name[:3]}>") for name in ("bos_token", "pad_token")}
    tokenizer = byte_tokenizer(**usual, **({"extra_special_tokens": named} if named else {}))
    tokenizer.add_tokens(sorted({*marks, *re.findall(_MARK, source)}), special_tokens=True)
    return tokenizer
