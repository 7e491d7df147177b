"""MiniMax-M3 beside the other features, on the device in use."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import MiniMaxM3VLImageProcessor, MiniMaxM3VLVideoProcessor
from vllm import SamplingParams

from vllm_cairn_testkit import int8_cache as int8
from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.drafts import check_draft_model, error_with_late_features, tiny_draft
from vllm_cairn_testkit.engines import engine, generate, refusal, statistics
from vllm_cairn_testkit.images import picture
from vllm_cairn_testkit.int8_checkpoints import WEIGHTS, modelslim_copy
from vllm_cairn_testkit.int8_oracle import NOISE, layer_errors, typical_error
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.minimax_m3 import IMAGE, PATCH, VIDEO, tiny_m3, tiny_m3_text
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import CHUNKED, check_drafts, check_transcript

host = pytest.mark.host

PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=3, seed=0)
TEXT = {"language_model_only": True}


@pytest.fixture(scope="module")
def m3(tmp_path_factory):
    return tiny_m3(tmp_path_factory.mktemp("m3"))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return tiny_m3_text(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def mtp(tmp_path_factory, m3):
    return tiny_draft(tmp_path_factory.mktemp("mtp"), "mtp", *m3[:2])


@pytest.mark.parametrize("mode", ["FULL", pytest.param("PIECEWISE", marks=host)])
def test_every_scenario(text, mode):
    assert check_architecture(*text, **arguments_for("TP1", mode))["graph_replays"] > 50


@host
def test_blocks_that_are_smaller_than_the_kernels(tmp_path):
    check_architecture(*tiny_m3_text(tmp_path, index_block_size=6), enforce_eager=True)


@host
def test_more_tokens_than_a_kernel_takes_rows(text, monkeypatch):
    monkeypatch.setattr("vllm_cairn_sparse.blocks._ROWS_AT_ONCE", 7)
    check_architecture(*text, **arguments_for("TP1"))


@host
def test_a_dropped_block_fails(text):
    with pytest.raises(AssertionError, match="alone"):
        check_architecture(*text, hf_overrides={"index_topk_blocks": 2}, enforce_eager=True)


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_the_published_sizes_have_kernels(tmp_path, cache):
    wide = {"head_dim": 128, "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 2}
    every_expert = {"num_local_experts": 4, "num_experts_per_tok": 4}
    path, reference = tiny_m3_text(tmp_path, **wide, **every_expert)
    options = {"dtype": "float16", "kv_cache_dtype": cache, "max_model_len": 512}
    with engine(path, **(CHUNKED | arguments_for("TP1") | options)) as llm:
        outputs = generate(llm, [random_prompt(n, 256, n) for n in (250, 380, 420)], PARAMS)
        counters = statistics(llm)
    print("typical error:", error := reference.errors(outputs).median())
    assert error < (0.03 if cache == "auto" else 0.1)
    assert counters["graph_replays"]
    calls = counters["kernels"]["paged_attention" if cache == "auto" else "int8_paged_attention"]
    assert list(calls) == ["ascend" if EMULATED else "cpu"]


@host
def test_an_int8_cache_follows_its_rounding(text):
    prompts = [random_prompt(length, 256, length) for length in (40, 150)]
    with engine(text[0], **CHUNKED, additional_config={"enable_sparse_sfa_c8": True}) as llm:
        outputs = generate(llm, prompts, PARAMS)

    def rounding(x, layer, _):
        return int8.by_token(x) if layer else x

    int8.assert_follows(outputs, int8.RoundedReference(text[1].module, rounding), text[1])


def test_images_and_a_video(m3):
    path, reference, whole = m3
    images = [picture(4 * PATCH, 6 * PATCH), picture(6 * PATCH, 2 * PATCH, seed=1)]
    frames = np.stack([np.array(picture(4 * PATCH, 4 * PATCH, seed)) for seed in range(4)])
    requests = [
        {"prompt": f"{'a' * 60}{IMAGE} and {IMAGE}?", "multi_modal_data": {"image": images}},
        {"prompt": f"See {VIDEO}.", "multi_modal_data": {"video": [(frames, {"fps": 2})]}},
    ]
    with engine(path, **CHUNKED, **arguments_for("TP1")) as llm:
        outputs = llm.generate(requests, PARAMS, use_tqdm=False)
    as_given = {"do_resize": False, "patch_size": PATCH, "return_tensors": "pt"}
    stills = MiniMaxM3VLImageProcessor()(images, **as_given)
    moving = MiniMaxM3VLVideoProcessor()([frames], do_sample_frames=False, **as_given)
    media = [
        (whole.config.image_token_id, stills["pixel_values"], stills["image_grid_thw"]),
        (whole.config.video_token_id, moving["pixel_values_videos"], moving["video_grid_thw"]),
    ]
    for output, (token, patches, grids) in zip(outputs, media, strict=True):
        prompt, answer = torch.tensor(output.prompt_token_ids), output.outputs[0]
        with torch.no_grad():
            embedded = reference.tables()[0][[*prompt.tolist(), *answer.token_ids]]
            features = whole.model.get_image_features(patches, grids).pooler_output
            embedded[: len(prompt)][prompt == token] = torch.cat(features)
            logits = reference.module(inputs_embeds=embedded[None], use_cache=False).logits[0]
        rows = zip(logits[len(prompt) - 1 : -1].log_softmax(-1), answer.logprobs, strict=True)
        errors = [row[n] - each.logprob for row, found in rows for n, each in found.items()]
        print("largest error:", error := torch.stack(errors).abs().max())
        assert error < TOLERANCE


@host
def test_its_mtp_layer(mtp):
    check_draft_model(mtp, **TEXT, **arguments_for("TP1"))


@host
def test_a_fault_in_its_mtp_layer_shows(mtp):
    assert error_with_late_features(mtp, **TEXT, enforce_eager=True) > 10 * TOLERANCE


@host
def test_an_mtp_layer_in_a_folder_of_its_own(m3, mtp, tmp_path):
    tensors = load_file(Path(mtp.target, "model.safetensors"))
    own = {name.removeprefix("language_model."): x for name, x in tensors.items() if "mtp" in name}
    save_file(own, tmp_path / "model.safetensors")
    config = json.loads(Path(mtp.target, "config.json").read_text())["text_config"]
    config |= {"model_type": "minimax_m3_mtp", "architectures": ["MiniMaxM3MTP"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_drafts(m3[0], mtp.spec | {"model": str(tmp_path)}, **TEXT, enforce_eager=True)


@host
def test_a_missing_mtp_layer_is_refused(m3, mtp, tmp_path):
    shutil.copytree(m3[0], tmp_path, dirs_exist_ok=True)
    shutil.copy(Path(mtp.target, "config.json"), tmp_path)
    assert "has no MTP layer" in refusal(str(tmp_path), speculative_config=dict(mtp.spec), **TEXT)


def test_mtp_on_several_ranks(mtp):
    check_drafts(mtp.target, mtp.spec, **TEXT, **arguments_for("PP2+TP2+SP+EP"))


@host
def test_eagle3_beside_the_tower(m3, tmp_path):
    check_draft_model(tiny_draft(tmp_path, "eagle3", *m3[:2]), **arguments_for("TP1"))


@host
@pytest.mark.parametrize("layout", ["TP4", "PCP2", "DP2+EP"])
def test_a_layout(text, layout):
    """With four ranks, two have each KV head and its selection."""
    assert check_transcript(text[0], **arguments_for(layout))[0]["graph_replays"] > 20


@host
def test_sharing_the_cache_out_is_refused(text, capfd):
    with pytest.raises(Exception, match=r"Cairn cannot start|initialization failed"):
        refusal(text[0], **arguments_for("TP4+DCP2"))
    assert "selected blocks, so its cache cannot be shared out" in "".join(capfd.readouterr())


@host
def test_another_number_of_local_blocks_is_refused(text):
    assert "index_local_blocks is 2" in refusal(text[0], hf_overrides={"index_local_blocks": 2})


@host
def test_modelslim_w8a8(m3, tmp_path):
    copy = modelslim_copy(m3[0], tmp_path / "w8a8")
    by_module = {
        name.removeprefix("language_model.").replace("block_sparse_moe", "mlp"): tensor
        for name, tensor in load_file(Path(copy, WEIGHTS)).items()
    }
    save_file(by_module, tmp_path / WEIGHTS)
    with engine(copy, enforce_eager=True, **TEXT, **CHUNKED) as llm:
        assert typical_error(partial(generate, llm), m3[1]) < NOISE
        errors = layer_errors(llm, str(tmp_path))
    assert len(errors) > 30
    assert max(errors.values()) < 1e-5, errors
