"""Each variant of attention beside the other features, on the device in use."""

import functools
import os

import pytest

if EMULATED := os.environ.get("CAIRN_DEVICE") == "ascend-emulator":
    import vllm_cairn_ascend_emulator

    vllm_cairn_ascend_emulator.install()  # Before anything imports vLLM.

from vllm import SamplingParams

from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.engines import engine, generate, refusal, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.scripted import script
from vllm_cairn_testkit.transcripts import CHUNKED, check_drafts, plain_transcript
from vllm_cairn_testkit.variants import VARIANTS, tiny_variant

PARAMS = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=3, seed=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def make(variant, **config):
        return tiny_variant(tmp_path_factory.mktemp(variant), variant, **config)

    return make


@pytest.mark.parametrize("variant", VARIANTS)
def test_chunks_prefix_hits_and_preemption(model, variant):
    blocks = 24 if variant in ("sinks", "shared") else 13  # Each group of layers takes some.
    assert check_architecture(*model(variant), num_gpu_blocks_override=blocks)["graph_replays"]


@pytest.mark.parametrize("variant", ["sinks", "chunks", "shared"])
def test_windows_stay_whole_where_the_rest_is_shared_out(model, variant, scripted):
    path, _ = model(variant, num_key_value_heads=1, global_head_dim=16)
    layout = "PCP2+DCP2" if variant == "sinks" else "TP2+DCP2"  # Its class copies no KV head.
    check_drafts(path, script(plain_transcript(path), 3), **arguments_for(layout))


@pytest.mark.parametrize("variant", VARIANTS)
def test_drafts_on_several_ranks(model, variant, scripted, monkeypatch):
    expected = plain_transcript(path := model(variant)[0])
    if variant == "shared":  # A cache and all that read it must be on one stage.
        monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "2,4")
    layout = "TP2+PP2+EP" if variant == "chunks" else "TP2+PP2"
    check_drafts(path, script(expected, 3), **arguments_for(layout))


@pytest.mark.parametrize("cache", ["auto", "int8"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_16_bits_in_graphs(model, variant, cache):
    wide = {"hidden_size": 256} if variant == "alibi" else {"head_dim": 64}  # As a card wants them.
    path, reference = model(
        variant, **wide, **{"global_head_dim": 128} if variant == "shared" else {}
    )
    arguments = CHUNKED | arguments_for("TP1") | {"dtype": "bfloat16", "kv_cache_dtype": cache}
    if (variant, cache) == ("shared", "int8"):  # Its layers' heads differ in width.
        arguments["disable_hybrid_kv_cache_manager"] = True
    with engine(path, **arguments) as llm:
        outputs = generate(llm, [random_prompt(n, 256, n) for n in (3, 40, 150)], PARAMS)
        counters = statistics(llm)
    print("typical error:", error := float(reference.errors(outputs).median()))
    assert error < 0.2
    assert counters["graph_replays"]
    operation = "paged_attention" if cache == "auto" else "int8_paged_attention"
    if (EMULATED, variant, cache) == (True, "sinks", "auto"):
        operation = "attention_with_sinks"
        assert "add_sinks" not in counters["kernels"]
    calls = counters["kernels"][operation]
    assert ("portable" in calls) == (EMULATED and variant in ("alibi", "chunks"))


@pytest.mark.host
@pytest.mark.parametrize(
    ("variant", "layout", "cause"),
    [
        ("alibi", "PCP2+DCP2", "has alibi_slopes, so its cache cannot be shared out"),
        ("shared", "PCP2+DCP2", "differ in cache size, so its cache cannot be shared out"),
        ("shared", "PP2", "KV sharing target layer"),
    ],
)
def test_a_layout_that_parts_a_cache_is_refused(model, capfd, variant, layout, cause):
    with pytest.raises(Exception, match=r"Cairn cannot start|initialization failed"):
        refusal(model(variant)[0], **arguments_for(layout))
    assert cause in "".join(capfd.readouterr())
