"""Models that take images or sound against transformers, beside the other features."""

import base64
import functools
import io
import os
from contextlib import nullcontext
from importlib.metadata import version
from unittest import mock

import numpy as np
import pytest
import torch
from vllm.config import MultiModalConfig

from vllm_cairn import StartupError
from vllm_cairn_multimodal._gemma4 import RequireMemoryInfo

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.

import transformers
from PIL import Image, ImageDraw
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind

from vllm_cairn_multimodal._deep_stack import DeepStack
from vllm_cairn_multimodal._encoder import Encoder
from vllm_cairn_testkit.engines import engine, portable_operations, preemptions, refusal, statistics
from vllm_cairn_testkit.images import Seeing, picture
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.media import MODELS, sound, tiny_media
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.scripted import script
from vllm_cairn_testkit.transcripts import difference
from vllm_cairn_variants._spans import Spans

# A drawn placeholder would be one too many for the oracle.
PARAMS = SamplingParams(
    max_tokens=8, ignore_eos=True, logprobs=5, seed=0, allowed_token_ids=list(range(256))
)
STEP = 97
ENGINE = {
    "max_model_len": 500,
    "max_num_batched_tokens": STEP,
    "enable_prefix_caching": True,
    "limit_mm_per_prompt": {"video": 0},
    "trust_remote_code": True,
}
GRAPHS = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, STEP]}
WIDE, TALL = picture(64, 32), picture(24, 56, seed=1)
WHOLE_PROMPTS = "paligemma", "hrm"
NO_GEMMA_4 = not EMULATED and version("vllm") < "0.36"
gemma_4 = pytest.mark.xfail(NO_GEMMA_4, reason="its tower is refused", strict=True)


def marked(names):
    return [pytest.param(name, marks=[gemma_4] if name == "gemma4" else []) for name in names]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def make(name, **text):
        return tiny_media(tmp_path_factory.mktemp(name), name, **text)

    return make


def requests_for(name, model):
    """A long one, in whose first item a step would end; the same with another item; short ones."""
    first, other, second = WIDE, picture(64, 32, seed=2), TALL
    if not model.placeholder and model.sound_placeholder:
        first, other = sound(1.3), sound(1.3, seed=2)
    if model.sound_placeholder:
        second = sound(0.9, seed=1)
    if name in (*WHOLE_PROMPTS, "qwen3_asr"):  # The oracle takes one item.
        second = "nothing"
    if name == "hrm":
        first, other = "this", "that"
    long = [
        model.request("a" * 80, each, " and ", second, "What do they have in common? " * 5)
        for each in (first, other)
    ]
    return *long, model.request("No image."), model.request(second, "?"), model.request("b", first)


def preempted(llm, requests):
    """Their answers, in the middle of which the engine forgets all that it has computed."""
    steps, outputs, before = llm.llm_engine, {}, preemptions(llm)
    (streamed := PARAMS.clone()).output_kind = RequestOutputKind.CUMULATIVE
    for number, request in enumerate(requests):
        steps.add_request(str(number), dict(request), streamed)
    while not any(output.outputs[0].token_ids for output in outputs.values()):
        outputs |= {output.request_id: output for output in steps.step()}
    assert llm.reset_prefix_cache(reset_running_requests=True)
    while steps.has_unfinished_requests():
        outputs |= {output.request_id: output for output in steps.step()}
    assert preemptions(llm) > before
    return [outputs[str(number)] for number in range(len(requests))]


def check(name, model, **arguments):
    """Chunks, prefix hits and preemption. Returns the answers and the last rank's counters."""
    long, *_ = requests = requests_for(name, model)
    with engine(model.path, **ENGINE | {"compilation_config": GRAPHS} | arguments) as llm:
        outputs = llm.generate(long, PARAMS, use_tqdm=False)
        outputs += llm.generate(list(requests), PARAMS, use_tqdm=False)
        outputs += preempted(llm, requests)
        counters = llm.collective_rpc("cairn_statistics")[-1]
    asked = [long, *requests, *requests]
    errors = [model.error(*pair) for pair in zip(asked, outputs, strict=True)]
    print(name, "largest error:", max(errors))
    assert all(error < TOLERANCE for error in errors)
    assert bool(outputs[1].num_cached_tokens) == (name not in WHOLE_PROMPTS)
    assert counters["graph_replays"]
    if name != "hrm":
        assert model.error(long, outputs[2]) > 10 * TOLERANCE, "the item makes no difference"
    return outputs, counters


@pytest.fixture(scope="module")
def answers(tiny):
    return functools.cache(lambda name: check(name, tiny(name)))


@pytest.mark.parametrize("name", marked(MODELS))
def test_it_matches_transformers(answers, name):
    counters = answers(name)[1]
    if not EMULATED:
        assert not {"attention_with_lse", "capped_attention"} & {*portable_operations(counters)}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("qwen3_vl", "TP2+PP2+SP", marks=pytest.mark.host),
        pytest.param("qwen3_vl_moe", "PCP2", marks=pytest.mark.host),
        ("qwen3_omni", "TP2+PP2+EP+SP"),
        ("gemma3", "TP2+PP2"),
        pytest.param("gemma4", "TP2+PP2", marks=[pytest.mark.host, gemma_4]),
        pytest.param("paligemma", "TP2+PP2", marks=pytest.mark.host),
    ],
)
def test_drafts_on_several_ranks(tiny, answers, scripted, name, layout):
    arguments = arguments_for(layout, "FULL_AND_PIECEWISE" if name == "gemma3" else "FULL")
    arguments["compilation_config"]["prefill_cudagraph_capture_token_sizes"] = [STEP]
    counters = check(name, tiny(name), speculative_config=script(answers(name)[0], 3), **arguments)[
        1
    ]
    assert 0 < counters["drafts_accepted"] < counters["drafts_verified"]
    assert ("sharded_tokens" in counters) == ("SP" in layout)


@pytest.mark.host
def test_deepstack_and_an_untied_head_in_the_transformers_backend(tiny):
    model = tiny("qwen3_vl_moe")
    request = model.request("Look: ", WIDE, " What is it?")
    with engine(model.path, **ENGINE, compilation_config=GRAPHS, model_impl="transformers") as llm:
        (output,) = llm.generate(request, PARAMS, use_tqdm=False)
    assert model.error(request, output) < TOLERANCE


@pytest.mark.host
def test_gemma_4s_tower_is_refused_before_0_36(tiny):
    model, arguments = tiny("gemma4"), ENGINE | {"enforce_eager": True}
    if NO_GEMMA_4:
        assert "Upgrade to vLLM 0.36" in refusal(model.path, **arguments)
    with engine(model.path, **arguments, language_model_only=True) as llm:
        (output,) = llm.generate(request := model.request("No image."), PARAMS, use_tqdm=False)
    assert model.error(request, output) < TOLERANCE


@pytest.mark.host
def test_a_class_that_borrows_gemma_4s_tower_is_refused_too():
    from vllm.model_executor.models.embedding_gemma2 import EmbeddingGemma2Model
    from vllm.model_executor.models.gemma4_unified import Gemma4UnifiedForConditionalGeneration

    edit = RequireMemoryInfo(MultiModalConfig())
    edit.built(object.__new__(Gemma4UnifiedForConditionalGeneration))  # It has another encoder.
    with pytest.raises(StartupError, match="needs an accelerator") if NO_GEMMA_4 else nullcontext():
        edit.built(object.__new__(EmbeddingGemma2Model))


@gemma_4
def test_spans_over_a_shared_cache(tiny):
    check("gemma4", tiny("gemma4", num_kv_shared_layers=2))


def test_a_prefix_hit_that_ends_inside_a_span(tiny):
    model = tiny("gemma3")
    first, second = (model.request("a" * 80, WIDE, question) for question in "?!")
    with engine(model.path, **ENGINE, enforce_eager=True, block_size=128) as llm:
        _, output = (llm.generate(each, PARAMS, use_tqdm=False)[0] for each in (first, second))
    assert output.num_cached_tokens == 128
    assert model.error(second, output) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("qwen3_vl", mock.patch.object(DeepStack, "emptied", return_value={})),
        ("gemma3", mock.patch.object(Spans, "may_be_in", return_value=False)),
        ("paligemma", mock.patch(f"{Spans.__module__}.spans_whole_prompts", return_value=False)),
    ],
    ids=["stale features", "causal images", "causal text"],
)
def test_a_planted_fault_shows(tiny, name, fault):
    model = tiny(name)
    requests = [model.request(TALL, "What is it?"), model.request("No image.")]
    with fault, engine(model.path, **ENGINE, compilation_config=GRAPHS) as llm:
        outputs = [llm.generate(each, PARAMS, use_tqdm=False)[0] for each in requests]
    assert max(map(model.error, requests, outputs)) > 10 * TOLERANCE


@pytest.mark.host
@pytest.mark.parametrize(
    "name",
    marked(["qwen2_audio", "qwen3_asr", "qwen3_omni", "gemma4", "kimi_k25", "internvl_chat"]),
)
def test_features_that_are_one_token_late_show(tiny, name):
    model, encode = tiny(name), Encoder._run_tower
    request = model.request(sound(0.9) if model.sound_placeholder else TALL, "What is it?")
    with (
        mock.patch.object(Encoder, "_run_tower", lambda *given: encode(*given).roll(1, 0)),
        engine(model.path, **ENGINE, enforce_eager=True) as llm,
    ):
        (output,) = llm.generate(request, PARAMS, use_tqdm=False)
    assert model.error(request, output) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "cache"), [("qwen3_vl", "auto"), ("gemma3", "auto"), ("gemma3", "int8")]
)
def test_16_bits_in_graphs(tiny, name, cache):
    model = tiny(name)
    requests = requests_for(name, model)
    arguments = {"dtype": "bfloat16", "kv_cache_dtype": cache, "compilation_config": GRAPHS}
    with engine(model.path, **ENGINE, **arguments) as llm:
        outputs = llm.generate(list(requests), PARAMS, use_tqdm=False)
        counters = statistics(llm)
    errors = torch.tensor([model.error(*pair) for pair in zip(requests, outputs, strict=True)])
    print(name, "typical error:", errors.median(), portable_operations(counters))
    assert errors.median() < 0.2
    assert counters["graph_replays"]
    # On Ascend the tower's narrow heads take the portable path, and only spans can reach this.
    assert name != "gemma3" or set(counters["kernels"]["attention_with_lse"]) - {"portable"}


def test_an_image_that_no_step_can_hold_fails_alone(tiny):
    model = tiny("gemma3")
    good, bad = model.request("No image."), model.request("a", TALL)
    with engine(model.path, **ENGINE, enforce_eager=True, long_prefill_token_threshold=40) as llm:
        failed, served = llm.generate([bad, good], PARAMS, use_tqdm=False)
    assert "--long-prefill-token-threshold leaves room for 40" in failed.outputs[0].stop_reason
    assert model.error(good, served) < TOLERANCE


@pytest.mark.host
def test_what_cannot_work_is_refused(tiny):
    short_stage = refusal(tiny("qwen3_vl").path, **ENGINE, pipeline_parallel_size=4)
    assert "first 2 layers (DeepStack), and the first pipeline stage has 1" in short_stage
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    assert "whole prompt" in refusal(tiny("paligemma").path, kv_transfer_config=connector)


@pytest.mark.parametrize("step", [STEP, 23])
def test_a_video_with_its_sound_among_the_frames(tiny, step):
    path, track = tiny("qwen3_omni").path, sound(4)
    frames = np.stack([picture(32, 24, seed) for seed in range(4)])
    options = {"size": {"shortest_edge": 64, "longest_edge": 4096}}
    request = {
        "prompt": "Look: <|vision_start|><|video_pad|><|vision_end|> What happens?",
        "multi_modal_data": {"video": [frames], "audio": [track]},
        "mm_processor_kwargs": options | {"use_audio_in_video": True},
    }
    arguments = {"max_model_len": 500, "max_num_batched_tokens": step, "enforce_eager": True}
    with engine(path, **arguments, mm_processor_kwargs=options) as llm:
        (output,) = llm.generate(request, PARAMS, use_tqdm=False)

    def logits(*_):
        processor = transformers.AutoProcessor.from_pretrained(path)
        text = "<|video_pad|><|audio_pad|>"
        inputs = processor(
            text=text, videos=[frames], audio=[track], return_tensors="pt", **options
        )
        tokens = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids]])
        inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        reference = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(path)
        return reference.thinker(**inputs, use_audio_in_video=True).logits[0]

    print("largest error:", error := Seeing(path, "", logits).error(request, output))
    assert error < TOLERANCE


def test_embeddings_in_a_message_beside_an_image(tiny):
    model = tiny("qwen3_vl")
    template = "{% for part in messages[0].content %}{{ part.text or image }}{% endfor %}"
    options = {"chat_template": template, "chat_template_content_format": "openai"}
    options |= {"chat_template_kwargs": {"image": model.placeholder}, "use_tqdm": False}
    reference = transformers.AutoModelForImageTextToText.from_pretrained(model.path)
    with engine(model.path, **ENGINE, enable_prompt_embeds=True, enforce_eager=True) as llm:
        rows = reference.get_input_embeddings().weight[llm.get_tokenizer().encode("What?")]
        torch.save(rows.detach(), file := io.BytesIO())
        embedded = {"type": "prompt_embeds", "data": base64.b64encode(file.getvalue()).decode()}
        image = {"type": "image_pil", "image_pil": TALL}
        output, expected = (
            llm.chat([{"role": "user", "content": [image, part]}], PARAMS, **options)
            for part in (embedded, {"type": "text", "text": "What?"})
        )
    assert output[0].prompt_token_ids != expected[0].prompt_token_ids
    assert difference(output, expected) < 1e-5
    assert model.error(model.request(TALL, "What?"), expected[0]) < TOLERANCE


def last_states(model, request):
    """transformers' hidden state and logits at the end of a prompt."""
    processor = transformers.AutoProcessor.from_pretrained(model.path)
    images = request.get("multi_modal_data", {}).get("image")
    inputs = processor(text=request["prompt"], images=images, return_tensors="pt")
    reference = transformers.AutoModelForImageTextToText.from_pretrained(model.path)
    with torch.inference_mode():
        hidden = reference.model(**inputs).last_hidden_state[0, -1]
        return hidden, reference.lm_head(hidden)


def test_the_embedder_of_qwen3_vl(tiny):
    model = tiny("qwen3_vl")
    requests = requests_for("qwen3_vl", model)
    with engine(model.path, **ENGINE, runner="pooling", compilation_config=GRAPHS) as llm:
        outputs = llm.embed(list(requests), use_tqdm=False)
    for request, output in zip(requests, outputs, strict=True):
        hidden, _ = last_states(model, request)
        assert (torch.tensor(output.outputs.embedding) - hidden / hidden.norm()).abs().max() < 1e-4


def test_the_reranker_of_qwen3_vl(tiny):
    model = tiny("qwen3_vl")
    requests = requests_for("qwen3_vl", model)
    overrides = {"architectures": ["Qwen3VLForSequenceClassification"]}
    overrides |= {"classifier_from_token": ["n", "y"], "is_original_qwen3_reranker": True}
    arguments = {"runner": "pooling", "hf_overrides": overrides, "compilation_config": GRAPHS}
    with engine(model.path, **ENGINE, **arguments) as llm:
        outputs = llm.classify(list(requests), use_tqdm=False)
        no, yes = llm.get_tokenizer().convert_tokens_to_ids(["n", "y"])
    for request, output in zip(requests, outputs, strict=True):
        _, logits = last_states(model, request)
        assert abs(output.outputs.probs[0] - (logits[yes] - logits[no]).sigmoid()) < 1e-4


@pytest.mark.host
def test_smolvlm_answers_as_transformers_does():
    name, size = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 1024}}
    image = Image.new("RGB", (1024, 512), "white")
    ImageDraw.Draw(image).ellipse((340, 80, 690, 430), "red")
    question = {"type": "text", "text": "What shape and colour is this?"}
    params = SamplingParams(max_tokens=16, temperature=0, logprobs=5)
    arguments = {"max_model_len": 512, "max_num_batched_tokens": 128, "mm_processor_kwargs": size}
    with engine(name, **arguments, compilation_config=GRAPHS) as llm:
        content = [{"type": "image_pil", "image_pil": image}, question]
        (output,) = llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)

    processor = transformers.AutoProcessor.from_pretrained(name)
    chat = [{"role": "user", "content": [{"type": "image"}, question]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt", **size)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = reference.generate(
        **inputs,
        max_new_tokens=16,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    answer = output.outputs[0]
    assert [*output.prompt_token_ids, *answer.token_ids] == expected.sequences[0].tolist()
    rows = zip(torch.cat(expected.logits).log_softmax(-1), answer.logprobs, strict=True)
    gaps = [row[token] - each.logprob for row, found in rows for token, each in found.items()]
    print(repr(answer.text), "largest error:", error := torch.stack(gaps).abs().max())
    assert error < TOLERANCE
    assert "red" in answer.text.lower()
