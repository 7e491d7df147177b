"""More tiny `images.Seeing` models: with DeepStack, with bidirectional spans, and with sound."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from vllm import RequestOutput

from vllm_cairn.checks import randomized
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.images import TEXT, Part, Seeing, oracle, special_tokenizer
from vllm_cairn_testkit.reference import Reference

__all__: list[str] = []

_library: Any = transformers  # mypy does not follow it into its models.

_TEXT = TEXT | {"num_hidden_layers": 4, "head_dim": 64}  # A width that a card has kernels for.
_TOWER = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
_TOWER |= {"intermediate_size": 48, "patch_size": 4}
_SIGLIP_NAMES = {"^vision_tower": "vision_tower.vision_model"}
_SQUARE = {"height": 32, "width": 32}
_WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_EXPERTS |= {"norm_topk_prob": True}
_LISTENER = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
_LISTENER |= {"d_model": 32, "num_mel_bins": 128}

_QWEN_ROTARY = {"rope_type": "default", "rope_theta": 100.0}
_QWEN_ROTARY |= {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
_QWEN_TOWER: dict[str, Any] = {"depth": 3, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"intermediate_size": 48, "out_hidden_size": 64, "num_position_embeddings": 16}
_QWEN_TOWER |= {"deepstack_visual_indexes": [0, 1]}
_QWEN_LISTENER = _LISTENER | {"output_dim": 64, "downsample_hidden_size": 4, "conv_chunksize": 500}
_QWEN_PATCHES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}


def sound(seconds: float, seed: int = 0) -> np.ndarray:
    """Noise that swells and fades."""
    noise = np.random.default_rng(seed).normal(0, 0.2, int(16000 * seconds))
    swelling: np.ndarray = noise * np.sin(np.arange(len(noise)) / (500 + 200 * seed))
    return swelling.astype(np.float32)


def tiny_media(folder: Path, name: str, **text: Any) -> Seeing:
    """Save one of `MODELS`. `text` changes the configuration of its language model."""
    return MODELS[name](folder, _TEXT | text)


def _save(folder: Path, architecture: str, processor: Any, **config: Any) -> Any:
    maker = getattr(_library, architecture)
    model = randomized(
        maker._from_config(maker.config_class(**config), attn_implementation="eager")
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model


def _ids(tokenizer: Any, tokens: dict[str, str]) -> dict[str, int]:
    return {key: tokenizer.convert_tokens_to_ids(token) for key, token in tokens.items()}


def _qwen3_vl(folder: Path, text: dict[str, Any], has_experts: bool = False) -> Seeing:
    tokenizer = special_tokenizer(*_QWEN_TOKENS.values())
    processor = _library.Qwen3VLProcessor(
        _library.Qwen2VLImageProcessor(**_QWEN_PATCHES),
        tokenizer,
        _library.Qwen3VLVideoProcessor(**_QWEN_PATCHES),
    )
    model = _save(
        folder,
        f"Qwen3VL{'Moe' * has_experts}ForConditionalGeneration",
        processor,
        text_config=text | {"rope_parameters": _QWEN_ROTARY} | (_EXPERTS if has_experts else {}),
        vision_config=_QWEN_TOWER,
        **_ids(tokenizer, _QWEN_TOKENS),
    )
    return Seeing(str(folder), _QWEN_IMAGE, oracle(model, processor))


def _qwen3_omni(folder: Path, text: dict[str, Any]) -> Seeing:
    sounds = {
        "audio_start_token_id": "<|audio_start|>",
        "audio_token_id": "<|audio_pad|>",
        "audio_end_token_id": "<|audio_end|>",
    }
    tokens = _QWEN_TOKENS | sounds
    names = "vision_bos", "vision_eos", "image", "video", "audio_bos", "audio", "audio_eos"
    named = {f"{name}_token": each for name, each in zip(names, tokens.values(), strict=True)}
    processor = _library.Qwen3OmniMoeProcessor(
        _library.Qwen2VLImageProcessor(**_QWEN_PATCHES),
        _library.Qwen2VLVideoProcessor(**_QWEN_PATCHES),
        _library.WhisperFeatureExtractor(feature_size=128),
        tokenizer := special_tokenizer(**named),
    )
    thinker = {
        "text_config": text | _EXPERTS | {"rope_parameters": _QWEN_ROTARY},
        "vision_config": _QWEN_TOWER | {"image_size": 16, "apply_vit_abs_pos_embed": True},
        "audio_config": _QWEN_LISTENER,
        "position_id_per_seconds": 13,
        **_ids(tokenizer, tokens),
    }
    architecture = "Qwen3OmniMoeForConditionalGeneration"
    model = _save(
        folder, architecture, processor, thinker_config=thinker, enable_audio_output=False
    )
    logits = oracle(model.thinker, processor)
    return Seeing(str(folder), _QWEN_IMAGE, logits, "".join(sounds.values()))


def _qwen2_audio(folder: Path, text: dict[str, Any]) -> Seeing:
    marks = "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"
    processor = _library.Qwen2AudioProcessor(
        _library.WhisperFeatureExtractor(feature_size=128), tokenizer := special_tokenizer(*marks)
    )
    model = _save(
        folder,
        "Qwen2AudioForConditionalGeneration",
        processor,
        text_config=text | {"model_type": "qwen2", "head_dim": 16},
        audio_config=_LISTENER,
        **_ids(tokenizer, {"audio_token_index": marks[1]}),
    )
    return Seeing(str(folder), "", oracle(model, processor), "".join(marks))


def _qwen3_asr(folder: Path, text: dict[str, Any]) -> Seeing:
    marks = {"audio_bos_token": "<|audio_start|>", "audio_token": "<|audio_pad|>"}
    marks |= {"audio_eos_token": "<|audio_end|>"}
    tokenizer = special_tokenizer(**marks)
    tokenizer.pad_token = tokenizer.eos_token
    processor = _library.Qwen3ASRProcessor(_library.Qwen3ASRFeatureExtractor(), tokenizer)
    model = _save(
        folder,
        "Qwen3ASRForConditionalGeneration",
        processor,
        text_config=text | {"model_type": "qwen3", "tie_word_embeddings": True},
        audio_config=_QWEN_LISTENER,
        **_ids(tokenizer, {"audio_token_id": marks["audio_token"]}),
    )
    return Seeing(str(folder), "", oracle(model, processor), "".join(marks.values()))


def _gemma3(folder: Path, text: dict[str, Any]) -> Seeing:
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    marks |= {"image_token": "<image_soft_token>"}
    tokenizer = special_tokenizer(*("\n" * count for count in (1, 2, 3, 4)), **marks)
    processor = _library.Gemma3Processor(
        _library.Gemma3ImageProcessor(size=_SQUARE), tokenizer, image_seq_length=64
    )
    model = _save(
        folder,
        "Gemma3ForConditionalGeneration",
        processor,
        text_config=_WINDOWS | {"query_pre_attn_scalar": 64} | text,
        vision_config=_TOWER | {"image_size": 32, "vision_use_head": False},
        mm_tokens_per_image=64,
        **_ids(tokenizer, {f"{name}_index": token for name, token in marks.items()}),
    )
    rename(folder, _SIGLIP_NAMES)
    return Seeing(str(folder), marks["boi_token"], oracle(model, processor))


def _gemma4(folder: Path, text: dict[str, Any]) -> Seeing:
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    sounds = {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    patches = {"patch_size": 4, "max_soft_tokens": 70}
    processor = _library.Gemma4Processor(
        _library.Gemma4AudioFeatureExtractor(),
        _library.Gemma4ImageProcessor(**patches),
        tokenizer := special_tokenizer(**marks, **sounds),
        _library.Gemma4VideoProcessor(**patches),
    )
    tokenizer.pad_token = tokenizer.eos_token
    own = {"use_bidirectional_attention": "vision", "global_head_dim": 128, "pad_token_id": 0}
    own |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": text["vocab_size"]}
    tower = {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
    tokens = marks | {"video_token": "<|video|>", "audio_token": sounds["audio_token"]}
    model = _save(
        folder,
        "Gemma4ForConditionalGeneration",
        processor,
        text_config=_WINDOWS | text | {key: text.get(key) or own[key] for key in own},
        vision_config=_TOWER | tower | {"default_output_length": 70},
        **_ids(tokenizer, {f"{name}_id": token for name, token in tokens.items()}),
    )
    return Seeing(str(folder), marks["image_token"], oracle(model, processor))


def _paligemma(folder: Path, text: dict[str, Any]) -> Seeing:
    """The second, whose scores have a cap."""
    tokenizer = special_tokenizer("\n", image_token="<image>")
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    cutter = _library.SiglipImageProcessor(size=_SQUARE)
    cutter.image_seq_length = 64
    processor = _library.PaliGemmaProcessor(cutter, tokenizer)
    own = {"model_type": "gemma2", "attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 64}
    model = _save(
        folder,
        "PaliGemmaForConditionalGeneration",
        processor,
        text_config=text | own | {"vocab_size": 1536},  # The processor adds tokens for boxes.
        vision_config=_TOWER | {"image_size": 32, "vision_use_head": False},
        projection_dim=64,
        **_ids(tokenizer, {"image_token_index": "<image>"}),
    )
    rename(folder, _SIGLIP_NAMES)
    return Seeing(str(folder), "", oracle(model, processor, prompt_type=0))


def _hrm(folder: Path, text: dict[str, Any]) -> Seeing:
    """It takes text alone."""
    own = {"num_hidden_layers": 2, "num_key_value_heads": 4, "H_cycles": 2, "L_cycles": 1}
    path = tiny_checkpoint(folder, "hrm_text", **text | own)
    return Seeing(path, "", oracle(Reference(path).module, None, prompt_type=1))


class _InChunks(Seeing):
    """vLLM takes Kimi K2.5's images as chunks of a video."""

    def request(self, *parts: Part) -> dict[str, Any]:
        request = super().request(*parts)
        if media := request.get("multi_modal_data"):
            chunks = [{"type": "image", "image": each, "uuid": None} for each in media["image"]]
            request["multi_modal_data"] = {"vision_chunk": chunks}
        return request


def _kimi_k25(folder: Path, text: dict[str, Any]) -> Seeing:
    begin, content, pad, end = (f"<|media_{n}|>" for n in ("begin", "content", "pad", "end"))
    video = "<|kimi_k25_video_placeholder|>"
    processor = _library.Kimi_K25Processor(
        _library.Kimi_K25ImageProcessor(patch_size=4),
        tokenizer := special_tokenizer(begin, content, pad, end, video),
        _library.Kimi_K25VideoProcessor(patch_size=4),
    )
    own = {"model_type": "deepseek_v3", "num_key_value_heads": 4, "first_k_dense_replace": 1}
    own |= {"kv_lora_rank": 48, "q_lora_rank": 24, "v_head_dim": 16, "head_dim": 16}
    own |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "moe_intermediate_size": 48}
    own |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    model = _save(
        folder,
        "Kimi_K25ForConditionalGeneration",
        tokenizer,
        text_config=text | own,
        vision_config=_TOWER | {"pos_emb_height": 6, "pos_emb_width": 6},
        projection_hidden_size=32,
        tie_word_embeddings=False,
        **_ids(tokenizer, {"image_token_id": pad, "video_token_id": video}),
    )
    rename(folder, {r"model\.blocks": "model.layers", r"^model\.": "", "encoder.patch": "patch"})
    _edit(folder / "config.json", architectures=["KimiK25ForConditionalGeneration"])
    resizing = {
        **{"patch_size": 4, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4},
        **{"in_patch_limit": 256, "in_patch_limit_each_frame": 64, "in_patch_limit_video": None},
        **{"patch_limit_on_one_side": 32, "fixed_output_tokens": None},
        **{"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": resizing}))

    def logits(prompt: str, media: dict[str, list[Any]], output: RequestOutput) -> Any:
        images = [chunk["image"] for chunk in media.get("vision_chunk", ())]
        return oracle(model, processor)(prompt, {"image": images} if images else {}, output)

    return _InChunks(str(folder), f"{begin}image{content}{pad}{end}", logits)


# From transformers' names to those of OpenGVLab's checkpoints.
_INTERNVL_NAMES = {
    r"^model\.language_model": "language_model.model",
    r"^lm_head": "language_model.lm_head",
    r"^model\.vision_tower": "vision_model",
    r"^model\.multi_modal_projector": "mlp1",
    **{"layer_norm": "0", "linear_1": "1", "linear_2": "3", r"\.layer\.": ".layers."},
    **{"cls_token": "class_embedding", "position_embeddings": "position_embedding"},
    **{"patch_embeddings.projection": "patch_embedding", "attention.projection_layer": "attn.proj"},
    **{r"\.layernorm_before": ".norm1", r"\.layernorm_after": ".norm2", "lambda_": "ls"},
}
_INTERNVL_CODE = """
from transformers import PreTrainedConfig, Qwen2Config


class InternVLChatConfig(PreTrainedConfig):
    model_type = "internvl_chat"

    def __init__(self, vision_config=None, llm_config=None, **others):
        super().__init__(**others)
        self.vision_config = PreTrainedConfig(**vision_config or {})
        self.llm_config = Qwen2Config(**llm_config or {})
"""


def _internvl_chat(folder: Path, text: dict[str, Any]) -> Seeing:
    """InternVL's original format, which needs `trust_remote_code`."""
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    tokenizer = special_tokenizer(**marks, context_image_token="<IMG_CONTEXT>")
    colours = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
    cutting = {"size": _SQUARE, "crop_to_patches": True, "max_patches": 2}
    processor = _library.InternVLProcessor(
        _library.GotOcr2ImageProcessorPil(**cutting, **colours),
        tokenizer,
        _library.InternVLVideoProcessor(size=_SQUARE),
        image_seq_length=16,
    )
    text = text | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "head_dim": 16}
    tower = _TOWER | {"image_size": 32, "norm_type": "layer_norm", "layer_norm_eps": 1e-6}
    model = _save(
        folder,
        "InternVLForConditionalGeneration",
        tokenizer,
        text_config=dict(text),
        vision_config=tower | {"attention_bias": True},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=16,
        tie_word_embeddings=False,
    )
    tensors = _renamed(model.state_dict(), _INTERNVL_NAMES)
    for name in [name for name in tensors if ".attention.q_proj" in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        tensors[name.replace("attention.q_proj", "attn.qkv")] = torch.cat(parts)
    save_file(tensors, folder / "model.safetensors")

    tower |= {"qkv_bias": True, "qk_normalization": False, "hidden_act": "gelu"}
    config = {
        **{"architectures": ["InternVLChatModel"], "model_type": "internvl_chat"},
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        **{"llm_config": text, "vision_config": tower | {"initializer_factor": 1.0}},
        **{"downsample_ratio": 0.5, "force_image_size": 32, "ps_version": "v2", "select_layer": -1},
        **{"dynamic_image_size": True, "min_dynamic_patch": 1, "max_dynamic_patch": 2},
        **{"use_thumbnail": True, "tie_word_embeddings": False},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "configuration_internvl_chat.py").write_text(_INTERNVL_CODE)

    def logits(prompt: str, media: dict[str, list[Any]], output: RequestOutput) -> Any:
        return oracle(model, processor)(prompt.replace("<image>", "<IMG_CONTEXT>"), media, output)

    return Seeing(str(folder), "<image>", logits)


def _renamed(tensors: dict[str, torch.Tensor], names: dict[str, str]) -> dict[str, torch.Tensor]:
    for pattern, replacement in names.items():
        tensors = {re.sub(pattern, replacement, name): each for name, each in tensors.items()}
    return tensors


def rename(folder: Path, names: dict[str, str]) -> None:
    """transformers does not save every tensor under the name that published checkpoints have."""
    file = folder / "model.safetensors"
    save_file({name: x.clone() for name, x in _renamed(load_file(file), names).items()}, file)


def _edit(file: Path, **keys: Any) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


MODELS: dict[str, Callable[[Path, dict[str, Any]], Seeing]] = {
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": partial(_qwen3_vl, has_experts=True),
    "qwen3_omni": _qwen3_omni,
    "qwen2_audio": _qwen2_audio,
    "qwen3_asr": _qwen3_asr,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "paligemma": _paligemma,
    "hrm": _hrm,
    "kimi_k25": _kimi_k25,
    "internvl_chat": _internvl_chat,
}
