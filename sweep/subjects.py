"""A tiny checkpoint of an architecture, and transformers' answers for it."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers
from torch import Tensor
from vllm.model_executor.models import registry

from sweep.processors import tiny_processor, token_ids
from sweep.quirks import Quirk
from sweep.shrinking import shrunk
from vllm_cairn.checks import randomized
from vllm_cairn_testkit.checkpoints import byte_tokenizer
from vllm_cairn_testkit.media import rename

_TABLES = {
    "text": ["_TEXT_GENERATION_MODELS"],
    "image": ["_MULTIMODAL_MODELS"],
    "pooling": [
        *("_EMBEDDING_MODELS", "_LATE_INTERACTION_MODELS", "_REWARD_MODELS"),
        *("_TOKEN_CLASSIFICATION_MODELS", "_SEQUENCE_CLASSIFICATION_MODELS"),
    ],
}
_BY_BACKEND = {"MultiModal": "image", "ForCausalLM": "text", "": "pooling"}
_MOST_WEIGHTS = 150e6


def architectures() -> dict[str, str]:
    """The kind of each that is in vLLM's registry and has a class in transformers."""
    kinds = {
        name: next(kind for part, kind in _BY_BACKEND.items() if part in backend)
        for name, (_, backend) in registry._TRANSFORMERS_SUPPORTED_MODELS.items()
    }
    for kind, tables in reversed(_TABLES.items()):
        kinds |= {name: kind for table in tables for name in getattr(registry, table)}
    return {name: kinds[name] for name in sorted(kinds.keys() & set(dir(transformers)))}


@attrs.frozen
class Subject:
    model: Any
    sees_prompt: bool
    processor: Any = None
    placeholder: str = ""

    @torch.inference_mode()
    def logits(self, inputs: dict[str, Tensor], answer: Sequence[int]) -> Tensor:
        """A row for each token of the `answer` to a prompt."""
        start = inputs["input_ids"].shape[1]
        if len(inputs) == 1:
            whole = {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([answer])], dim=1)}
            if self.sees_prompt:
                whole["token_type_ids"] = (torch.arange(start + len(answer)) < start).long()[None]
            logits: Tensor = self.model(**whole, use_cache=False).logits[0, start - 1 : -1]
            return logits
        # Each model lengthens its own kinds of input.
        made = self.model.generate(
            **inputs,
            **{"max_new_tokens": len(answer), "do_sample": False, "eos_token_id": []},
            **{"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0},
            prefix_allowed_tokens_fn=lambda _, so_far: [answer[len(so_far) - start]],
        )
        return torch.cat(made.logits)


def make(architecture: str, quirk: Quirk, folder: Path, with_images: bool) -> Subject:
    kind = getattr(transformers, architecture)
    config = kind.config_class(**shrunk(kind.config_class(), quirk.config))
    processor, placeholder = None, ""
    if with_images:
        placeholder = quirk.prompt or _placeholder(architecture)
        processor = tiny_processor(config, placeholder, quirk)
        placeholder = placeholder or str(processor.image_token)
        config.update(token_ids(config, processor))
    with torch.device("meta"):
        size = kind._from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_WEIGHTS:
        raise ValueError(f"It still has {size:,} weights")
    torch.manual_seed(0)
    model = randomized(kind._from_config(config, attn_implementation="eager", dtype=torch.float32))
    model.save_pretrained(folder, save_original_format=quirk.renames)
    (processor or byte_tokenizer()).save_pretrained(folder)
    # As a user would, since a class may convert what it loads.
    model = kind.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32, **quirk.reference
    )
    if quirk.renamed:
        rename(folder, quirk.renamed)
    for name, module in model.named_modules():
        if quirk.in_bfloat16 and name.endswith(quirk.in_bfloat16):
            module.bfloat16()
    return Subject(model, quirk.sees_prompt, processor, placeholder)


def _placeholder(architecture: str) -> str:
    own: Any = registry.ModelRegistry.models[architecture].load_model_cls()
    return own.get_placeholder_str("image", 1) or ""
