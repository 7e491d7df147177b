"""A tiny MiniMax-M3: its language model alone, or with its tower and under MiniMax's names."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from vllm_cairn.checks import randomized
from vllm_cairn_testkit.checkpoints import SIZES, byte_tokenizer, tiny_checkpoint
from vllm_cairn_testkit.reference import Reference

__all__: list[str] = []

_library: Any = transformers  # mypy does not follow it into its models.

IMAGE, VIDEO = "]<]image[>[", "]<]video[>["
PATCH = 112
"""Large, because a start encodes the largest image. A token stands for 2 by 2 of them."""

_TEXT = {
    "num_hidden_layers": 4,
    "layer_types": ["full_attention"] + ["minimax_m3_sparse"] * 3,
    "mlp_layer_types": ["dense"] + ["sparse"] * 3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    **{"intermediate_size": 64, "dense_intermediate_size": 128, "shared_intermediate_size": 64},
    **{"num_local_experts": 8, "num_experts_per_tok": 3, "swiglu_limit": 2.0},
    **{"index_n_heads": 2, "index_head_dim": 32, "index_block_size": 16, "index_topk_blocks": 3},
}
_VISION = {
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "patch_size": PATCH},
}


def tiny_m3_text(folder: Path, **config: Any) -> tuple[str, Reference]:
    path = tiny_checkpoint(folder, "minimax_m3_vl_text", **(_TEXT | config))
    return path, Reference(path)


def tiny_m3(folder: Path, **config: Any) -> tuple[str, Reference, Any]:
    """Its path, the oracle for text, and transformers' whole model."""
    tokenizer = byte_tokenizer()
    marks = IMAGE, VIDEO, "]<]start of image[>[", "]<]end of image[>["
    tokenizer.add_tokens(list(marks), special_tokens=True)
    sizes = _library.MiniMaxM3VLConfig(
        text_config=SIZES | _TEXT | {"vocab_size": 272} | config,
        vision_config=dict(_VISION),
        image_token_index=tokenizer.convert_tokens_to_ids(IMAGE),
        video_token_index=tokenizer.convert_tokens_to_ids(VIDEO),
        projector_hidden_size=96,
        attn_implementation="eager",
    )
    whole = randomized(_library.MiniMaxM3SparseForConditionalGeneration(sizes))
    with torch.no_grad():  # `randomized` takes only a kernel's last dimension for its inputs.
        whole.model.vision_tower.embeddings.proj.weight /= 25
    whole.save_pretrained(folder)
    _as_published(folder / "config.json")
    tokenizer.save_pretrained(folder)
    for processor in _library.MiniMaxM3VLImageProcessor, _library.MiniMaxM3VLVideoProcessor:
        processor(patch_size=PATCH).save_pretrained(folder)
    language = _library.MiniMaxM3VLForCausalLM(whole.config.text_config).eval()
    language.model, language.lm_head = whole.model.language_model, whole.lm_head
    return str(folder), Reference(language), whole


def _as_published(file: Path) -> None:
    """MiniMax's config.json has other keys than transformers writes."""
    config = json.loads(file.read_text())
    text, vision = config["text_config"], config["vision_config"]
    text["sparse_attention_config"] = {
        "sparse_attention_freq": [int("sparse" in kind) for kind in text.pop("layer_types")],
        "sparse_num_index_heads": text.pop("index_n_heads"),
        "sparse_index_dim": text.pop("index_head_dim"),
        "sparse_block_size": text.pop("index_block_size"),
        "sparse_topk_blocks": text.pop("index_topk_blocks"),
        "sparse_local_block": text.pop("index_local_blocks"),
    }
    text["moe_layer_freq"] = [int(kind == "sparse") for kind in text.pop("mlp_layer_types")]
    text |= {"hidden_act": "swigluoai", "rotary_dim": text["head_dim"] // 2}
    vision |= {"model_type": "clip_vision_model", "vision_segment_max_frames": 4}
    for part in text, vision:
        part |= {key: x for key, x in part.pop("rope_parameters").items() if key != "rope_type"}
    del text["model_type"]
    file.write_text(json.dumps(config))
