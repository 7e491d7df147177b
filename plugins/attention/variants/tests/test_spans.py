"""Spans against transformers. The long tests have those of images, which need another plugin."""

from vllm import SamplingParams

from vllm_cairn_testkit.engines import engine, statistics
from vllm_cairn_testkit.media import tiny_media
from vllm_cairn_testkit.reference import TOLERANCE


def test_a_prompts_tokens_see_each_other_and_one_that_is_cut_fails_alone(tmp_path):
    model = tiny_media(tmp_path, "hrm")
    requests = [
        model.request(text) for text in ("a", "ab", "A longer one, of several blocks. " * 3)
    ]
    params = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=5, seed=0)
    graphs = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 128]}
    with engine(model.path, compilation_config=graphs, max_num_batched_tokens=32) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens == 256
        misses = statistics(llm)["graph_misses"]
        outputs = llm.generate(requests, params, use_tqdm=False)
        counters = statistics(llm)
        scheduler = llm.llm_engine.engine_core.engine_core.scheduler
        scheduler.scheduler_config.enable_chunked_prefill = True  # As if it were the user's own.
        scheduler.max_num_scheduled_tokens = 64
        served, cut = llm.generate(requests[1:], params, use_tqdm=False)
    assert "ended a step among them" in cut.outputs[0].stop_reason
    assert model.error(requests[1], served) < TOLERANCE
    assert all(model.error(*pair) < TOLERANCE for pair in zip(requests, outputs, strict=True))
    assert counters["graph_misses"] == misses
    assert "portable" not in counters["kernels"]["attention_with_lse"]
