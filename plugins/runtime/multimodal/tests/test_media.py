"""Images and prompt embeddings against transformers, and against Moonshot's K3."""

import functools
import json

import pytest
import torch
import transformers
from PIL import Image
from vllm import SamplingParams

from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.images import Seeing, oracle, picture, tiny_seeing
from vllm_cairn_testkit.media import tiny_media
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import difference

PARAMS = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=5, seed=0)
SEEING = {
    "max_model_len": 400,
    "max_num_batched_tokens": 67,
    "enable_prefix_caching": True,
    "limit_mm_per_prompt": {"image": 2, "video": 0},
    "compilation_config": {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 32]},
    "tokenizer_mode": "hf",
}
WIDE, TALL = picture(64, 32), picture(24, 56, seed=1)
SLOW, RANKS = pytest.mark.slow, [pytest.mark.slow, pytest.mark.host]
SHARDED = {"tensor_parallel_size": 2, "additional_config": {"enable_flashcomm1": True}}
DRAFTS = {
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda name: tiny_seeing(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("internvl", {}, id="internvl"),
        pytest.param("qwen3_5", {}, marks=SLOW, id="qwen3_5"),
        pytest.param("kimi_k3", {}, marks=SLOW, id="kimi_k3"),
        pytest.param("internvl", {"pipeline_parallel_size": 2}, marks=RANKS, id="internvl pp2"),
        pytest.param("qwen3_5", {"pipeline_parallel_size": 2}, marks=RANKS, id="qwen3_5 pp2"),
        pytest.param("qwen3_5", SHARDED | DRAFTS, marks=RANKS, id="qwen3_5 sp2 drafts"),
    ],
)
def test_none_one_and_two_images_chunked_and_cached(tiny, name, options):
    model = tiny(name)
    # The first step ends inside the image, and several blocks follow it.
    long = ("a" * 45, WIDE, " and ", TALL, "What do they have in common? " * 7)
    together = [model.request("No image."), model.request(TALL, "What?"), model.request(*long)]
    other_image = model.request(long[0], picture(64, 32, seed=2), *long[2:])
    with engine(model.path, **SEEING, **options) as llm:

        def check(*requests):
            outputs = llm.generate(list(requests), PARAMS, use_tqdm=False)
            errors = [model.error(*pair) for pair in zip(requests, outputs, strict=True)]
            print(name, errors)
            assert all(error < TOLERANCE for error in errors)
            return outputs

        (first,) = check(together[2])
        assert check(*together)[2].num_cached_tokens > 45, "the prefix cache was not hit"
        assert statistics(llm)["media_encoded"] == 2
        (second,) = check(other_image)
        assert statistics(llm)["graph_replays"]
    assert model.error(together[2], second) > 10 * TOLERANCE, "the image makes no difference"
    assert first.prompt_token_ids == second.prompt_token_ids


@SLOW
@pytest.mark.parametrize(
    ("make", "name", "lacking"),
    [
        (tiny_seeing, "qwen3_5", ["mrope_section", "mrope_interleaved"]),
        (tiny_media, "qwen3_vl", ["mrope_interleaved"]),
    ],
)
def test_axes_that_the_configuration_leaves_out_are_as_in_transformers(
    tmp_path, make, name, lacking
):
    placeholder = make(tmp_path, name).placeholder
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config["text_config"]["rope_parameters"]
    # The default sections are for 64 channels.
    rope["partial_rotary_factor"] = config["text_config"]["partial_rotary_factor"] = 1.0
    for key in lacking:
        del rope[key]
    (tmp_path / "config.json").write_text(json.dumps(config))
    makers = transformers.AutoModelForImageTextToText, transformers.AutoProcessor
    logits = oracle(*(maker.from_pretrained(tmp_path) for maker in makers))
    model = Seeing(str(tmp_path), placeholder, logits)
    request = model.request("a", WIDE, "What?")
    with engine(model.path, **SEEING | {"compilation_config": {"cudagraph_mode": "NONE"}}) as llm:
        (output,) = llm.generate(request, PARAMS, use_tqdm=False)
    assert model.error(request, output) < TOLERANCE


def refuse_blank_images(worker):
    model = worker.get_model()
    encode = model.embed_multimodal

    def fussy(**inputs):
        if inputs["pixel_values"].float().flatten(2).std(2).max() < 1e-3:
            raise RuntimeError("it is blank")
        return encode(**inputs)

    model.embed_multimodal = fussy


@pytest.mark.parametrize("stages", [pytest.param(1, marks=SLOW), pytest.param(2, marks=RANKS)])
def test_an_image_that_the_tower_fails_on_harms_no_other_request(tiny, stages, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    model = tiny("internvl")
    good, bad = model.request(TALL, "?"), model.request(Image.new("RGB", (32, 32)), "?" * 40)
    with engine(model.path, **SEEING, pipeline_parallel_size=stages) as llm:
        llm.collective_rpc(refuse_blank_images)
        for _ in range(2):  # The second time, the scheduler believes that the image is encoded.
            failed, served = llm.generate([bad, good], PARAMS, use_tqdm=False)
            assert (failed.outputs[0].finish_reason, failed.outputs[0].token_ids) == ("error", [])
            assert "it is blank" in failed.outputs[0].stop_reason
            assert model.error(good, served) < TOLERANCE


def test_salts_share_no_encoded_image(tiny):
    model, encoded = tiny("internvl"), []
    with engine(model.path, **SEEING) as llm:
        for question, salt in enumerate(["a", "a", "b"]):
            request = model.request(str(question), TALL) | {"cache_salt": salt}
            (output,) = llm.generate(request, PARAMS, use_tqdm=False)
            assert model.error(request, output) < TOLERANCE
            encoded.append(statistics(llm)["media_encoded"])
    assert encoded == [1, 1, 2]


def test_salts_share_no_resized_image(tiny):
    model = tiny("internvl")
    with engine(model.path, **SEEING) as llm:

        def ask(image, salt, **more):
            request = model.request("a", TALL) | {"multi_modal_data": {"image": [image]}}
            salted = {"cache_salt": salt} if salt else {}
            return llm.generate(request | salted | more, PARAMS, use_tqdm=False)[0]

        def hits():
            return next(m.value for m in llm.get_metrics() if m.name == "vllm:mm_cache_hits")

        assert [(ask(TALL, salt), hits())[1] for salt in ("a", "a", "b", None)] == [0, 1, 1, 1]
        named = {"multi_modal_uuids": {"image": ["photo"]}}
        first = ask(TALL, "a", **named)
        assert difference([ask(None, "a", **named)], [first]) < 1e-5
        for salt, options in ("b", {}), (None, {}), (None, {"image": {"cache_salt": "a"}}):
            with pytest.raises(Exception, match="not provided"):
                ask(None, salt, **named, media_io_kwargs=options)


@pytest.mark.host  # Dummy weights need a random generator, which the emulator lacks.
def test_a_reload_encodes_images_anew(tiny):
    model = tiny("internvl")
    request = model.request("a", TALL)
    with engine(model.path, **SEEING, load_format="dummy") as llm:
        llm.generate(request, PARAMS, use_tqdm=False)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": model.path})
        assert model.error(request, llm.generate(request, PARAMS, use_tqdm=False)[0]) < TOLERANCE


@SLOW
def test_the_memory_of_the_tower_is_rehearsed(tiny):
    model = tiny("internvl")
    measured = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3}
    with engine(model.path, **SEEING, **measured, num_gpu_blocks_override=32) as llm:
        assert statistics(llm)["kernels"]["attention_with_lse"]


def test_features_for_several_layers_reach_only_their_own_tokens(tmp_path):
    """DeepStack. The second request's tokens lie where the first one's image did."""
    model = tiny_media(tmp_path, "qwen3_vl")
    params = SamplingParams(max_tokens=5, logprobs=5, seed=0, allowed_token_ids=list(range(256)))
    with engine(model.path, **SEEING) as llm:
        for request in model.request(TALL, "What?"), model.request("No image."):
            (output,) = llm.generate(request, params, use_tqdm=False)
            assert model.error(request, output) < TOLERANCE
        assert statistics(llm)["graph_replays"]


@pytest.mark.parametrize("mixed", [False, True], ids=["alone", "among tokens"])
def test_prompt_embeddings_after_a_prefix_cache_hit(tiny_llama, mixed):
    """vLLM 0.36 sends only the rows behind the hit."""
    table = Reference(tiny_llama).tables()[0].detach()
    shared = random_prompt(70, 256, 1)
    prompts = [shared + random_prompt(30, 256, seed) for seed in (2, 3)]

    def embedded(prompt):
        if not mixed:
            return {"prompt_embeds": table[prompt]}
        kept = torch.arange(len(prompt)) % 3 == 0
        return {
            "prompt_embeds": table[prompt] * ~kept[:, None],
            "prompt_token_ids": (torch.tensor(prompt) * kept).tolist(),
            "prompt_is_token_ids": kept.tolist(),
        }

    params = SamplingParams(max_tokens=6, temperature=0, logprobs=3, ignore_eos=True)
    with engine(tiny_llama, enable_prompt_embeds=True, enforce_eager=True, block_size=32) as llm:
        outputs = [llm.generate(embedded(each), params, use_tqdm=False)[0] for each in prompts]
        expected = generate(llm, prompts, params)
    assert [each.num_cached_tokens for each in outputs] == [0, 64]
    assert Reference(tiny_llama).worst_error(expected) < TOLERANCE
    assert difference(outputs, expected) < 1e-5


def test_prompt_embeddings(tiny_llama):
    table = Reference(tiny_llama).tables()[0].detach()
    prompts = [random_prompt(length, 256, length) for length in (70, 3)]
    given = [{"prompt_embeds": table[prompt]} for prompt in prompts]
    broken = {"prompt_embeds": torch.full((4, 64), torch.nan)}
    options = {"max_num_batched_tokens": 32, "compilation_config": SEEING["compilation_config"]}
    with engine(tiny_llama, enable_prompt_embeds=True, **options) as llm:
        *outputs, failed = llm.generate([*given, broken], PARAMS, use_tqdm=False)
        expected = generate(llm, prompts, PARAMS)
    assert Reference(tiny_llama).worst_error(expected) < TOLERANCE
    assert difference(outputs, expected) < 1e-5
    assert "must be finite" in failed.outputs[0].stop_reason
