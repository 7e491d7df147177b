"""Spans against transformers. The long tests have those of images, which need another plugin."""

from vllm import SamplingParams

from vllm_cairn_testkit.engines import engine, statistics
from vllm_cairn_testkit.media import tiny_media
from vllm_cairn_testkit.reference import TOLERANCE


def test_a_prompts_tokens_see_each_other(tmp_path):
    model = tiny_media(tmp_path, "hrm")
    requests = [
        model.request(text) for text in ("a", "ab", "A longer one, of several blocks. " * 3)
    ]
    params = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=5, seed=0)
    graphs = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [4, 128]}
    with engine(model.path, compilation_config=graphs) as llm:
        misses = statistics(llm)["graph_misses"]
        outputs = llm.generate(requests, params, use_tqdm=False)
        counters = statistics(llm)
    assert all(model.error(*pair) < TOLERANCE for pair in zip(requests, outputs, strict=True))
    assert counters["graph_misses"] == misses
    assert "portable" not in counters["kernels"]["attention_with_lse"]
