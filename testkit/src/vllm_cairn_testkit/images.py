"""Tiny models that take images, each with its oracle."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor
from vllm import RequestOutput

from vllm_cairn.checks import randomized
from vllm_cairn_testkit.architectures import DELTA_NET
from vllm_cairn_testkit.checkpoints import SIZES, byte_tokenizer
from vllm_cairn_testkit.moonshot import moonshot_module, tiny_k3

__all__: list[str] = []

_library: Any = transformers  # mypy does not follow it into its models.

_VOCABULARY = 272
TEXT = SIZES | {"vocab_size": _VOCABULARY}

Part = str | Image.Image | np.ndarray
"""An array is sound, at 16 kHz."""
Logits = Callable[[str, dict[str, list[Any]], RequestOutput], Tensor]


@attrs.frozen
class Seeing:
    path: str
    placeholder: str
    """What stands for an image in a prompt."""

    _logits: Logits
    sound_placeholder: str = ""

    @torch.inference_mode()
    def error(self, request: dict[str, Any], output: RequestOutput) -> float:
        """The largest in a log-probability that `output` reports."""
        completion: Any = output.outputs[0]
        assert completion.token_ids, completion.stop_reason
        logits = self._logits(request["prompt"], request.get("multi_modal_data", {}), output)
        rows = logits[-len(completion.token_ids) - 1 : -1]
        pairs = zip(rows.log_softmax(-1), completion.logprobs, strict=True)
        gaps = [row[token] - each.logprob for row, found in pairs for token, each in found.items()]
        return float(torch.stack(gaps).abs().max())

    def request(self, *parts: Part) -> dict[str, Any]:
        text, media = "", defaultdict(list)
        for part in parts:
            if isinstance(part, str):
                text += part
                continue
            is_sound = isinstance(part, np.ndarray)
            text += self.sound_placeholder if is_sound else self.placeholder
            media["audio" if is_sound else "image"].append(part)
        return {"prompt": text} | ({"multi_modal_data": dict(media)} if media else {})


def picture(width: int, height: int, seed: int = 0) -> Image.Image:
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "u1"))


def tiny_seeing(folder: Path, model_type: str) -> Seeing:
    """Save an "internvl", a "qwen3_5", a "qwen3_5_moe" or a "kimi_k3"."""
    if model_type.startswith("qwen3_5"):
        return _qwen3_5(folder, model_type)
    return {"internvl": _internvl, "kimi_k3": _k3}[model_type](folder)


def special_tokenizer(*tokens: str, **named: str) -> Any:
    tokenizer = byte_tokenizer(**({"extra_special_tokens": named} if named else {}))
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return tokenizer


def _internvl(folder: Path) -> Seeing:
    tokenizer = special_tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    size = {"height": 32, "width": 32}
    processor = _library.InternVLProcessor(
        _library.GotOcr2ImageProcessor(size=size, crop_to_patches=True, max_patches=2),
        tokenizer,
        _library.InternVLVideoProcessor(size=size),
        image_seq_length=16,
    )
    vision = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    vision |= {"intermediate_size": 48, "image_size": 32, "patch_size": 4}
    config = transformers.AutoConfig.for_model(
        "internvl",
        text_config=TEXT | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]},
        vision_config=vision,
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=16,
        tie_word_embeddings=False,
    )
    return _saved(folder, config, processor, "<IMG_CONTEXT>")


def _qwen3_5(folder: Path, model_type: str) -> Seeing:
    names = {
        "vision_start_token_id": "<|vision_start|>",
        "image_token_id": "<|image_pad|>",
        "vision_end_token_id": "<|vision_end|>",
        "video_token_id": "<|video_pad|>",
    }
    tokenizer = special_tokenizer(*names.values())
    patches = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    processor = _library.Qwen3VLProcessor(
        _library.Qwen2VLImageProcessor(**patches),
        tokenizer,
        _library.Qwen3VLVideoProcessor(**patches),
    )
    rotary = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    rotary |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    vision = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 48}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 16, "patch_size": 4}
    text = TEXT | DELTA_NET | {"head_dim": 64, "rope_parameters": rotary}
    if model_type.endswith("moe"):
        text |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        text |= {"shared_expert_intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=vision,
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in names.items()},
    )
    return _saved(folder, config, processor, "".join(list(names.values())[:3]))


def _saved(folder: Path, config: Any, processor: Any, placeholder: str) -> Seeing:
    maker = _library.AutoModelForImageTextToText
    model = randomized(maker.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Seeing(str(folder), placeholder, oracle(model, processor))


def oracle(model: Any, processor: Any, prompt_type: int | None = None) -> Logits:
    """transformers' model on what its processor makes of a request.

    Its `token_type_ids` tell a prompt from the answer if there is a `prompt_type`, of 0 or 1.
    """

    def logits(text: str, media: dict[str, list[Any]], output: RequestOutput) -> Any:
        prompt, inputs = torch.tensor([output.prompt_token_ids]), {}
        if media:
            given = {"images" if name == "image" else name: each for name, each in media.items()}
            inputs = dict(processor(text=text, **given, return_tensors="pt"))
            assert inputs["input_ids"].tolist() == prompt.tolist()
            inputs.pop("labels", None)
        more = torch.tensor([output.outputs[0].token_ids])
        inputs["input_ids"] = tokens = torch.cat([prompt, more], dim=1)
        inputs["attention_mask"] = torch.ones_like(tokens)
        for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[name] = torch.cat([inputs[name], 0 * more], dim=1)
        if prompt_type is not None:
            types = 0 * prompt + prompt_type, 0 * more + 1 - prompt_type
            inputs["token_type_ids"] = torch.cat(types, dim=1)
        return model(**inputs, use_cache=False).logits[0]

    return logits


def _k3(folder: Path) -> Seeing:
    language = tiny_k3(folder, vocab_size=_VOCABULARY)
    marks = (f"<|media_{name}|>" for name in ("begin", "content", "pad", "end"))
    tokenizer = special_tokenizer("<|kimi_image_placeholder|>", *marks)
    tokenizer.save_pretrained(folder)
    pad = tokenizer.convert_tokens_to_ids("<|media_pad|>")

    vision = {"patch_size": 4, "init_pos_emb_height": 5, "init_pos_emb_width": 7}
    vision |= {"vt_num_attention_heads": 2, "vt_num_hidden_layers": 2, "vt_hidden_size": 40}
    vision |= {"vt_intermediate_size": 56, "qkv_hidden_size": 64, "text_hidden_size": 64}
    source = moonshot_module("modeling_kimi_k3")
    sizes = moonshot_module("configuration_kimi_k3").KimiK3VisionConfig(**vision)
    (tower_config := source.VisionTowerConfig(sizes))._attn_implementation = "eager"
    tower = source.MoonViT3dPretrainedModel(tower_config)
    projector = source.PatchMergerMLPV2(source.ProjectorConfig(sizes))
    both = randomized(torch.nn.ModuleDict({"vision_tower": tower, "mm_projector": projector}))
    file = folder / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(file).items()} | both.state_dict(), file)

    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["KimiK3ForConditionalGeneration"], "vision_config": vision}
    (folder / "config.json").write_text(json.dumps(config | {"media_placeholder_token_id": pad}))
    resizing = {
        **{"patch_size": 4, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4},
        **{"in_patch_limit": 256, "patch_limit_on_one_side": 32, "fixed_output_tokens": None},
        **{"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": resizing}))
    cutter = moonshot_module("kimi_k3_vision_processing").KimiK3VisionProcessor(resizing)

    def logits(text: str, media: dict[str, list[Any]], output: RequestOutput) -> Any:
        tokens = torch.tensor([*(output.prompt_token_ids or ()), *output.outputs[0].token_ids])
        embedded = language.get_input_embeddings()(tokens)
        if images := media.get("image"):
            cut = cutter.preprocess([{"type": "image", "image": each} for each in images], "pt")
            places = (tokens[: len(output.prompt_token_ids or ())] == pad).nonzero()[:, 0]
            with torch.compiler.set_stance("force_eager"):
                merged = tower(cut["pixel_values"], cut["grid_thws"])
            embedded[places] = torch.cat(projector(merged))
        return language(inputs_embeds=embedded[None], use_cache=False).logits[0]

    return Seeing(str(folder), "<|kimi_image_placeholder|>", logits)
