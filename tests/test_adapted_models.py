"""Adapters for the models of plugins, against checkpoints that have them added in."""

import shutil

import pytest
from safetensors.torch import save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from vllm_cairn_testkit.adapters import adapter_by_names
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.engines import engine
from vllm_cairn_testkit.reference import TOLERANCE
from vllm_cairn_testkit.transcripts import CHUNKED, SHORT_PROMPTS, difference

pytestmark = pytest.mark.slow

DEEPSEEK = r"wq_[ab]|wkv|wgate|wo_b|weights_proj|(shared_experts|experts\.[013])\.w[123]"
LAYERS = {
    "kimi_k3": r"([qkvobg]|[qfg]_[ab]|gate|up|down|routed_expert_\w+)_proj|kv_a_proj_with_mqa",
    "deepseek_v4": DEEPSEEK,
    "deepseek_v41": DEEPSEEK,
}


def answers(llm, adapter=None):
    prompts = [{"prompt_token_ids": prompt} for prompt in SHORT_PROMPTS]
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, seed=0)
    return llm.generate(prompts, params, lora_request=adapter, use_tqdm=False)


@pytest.mark.parametrize(
    ("family", "ranks"), [("kimi_k3", 2), ("deepseek_v4", 2), ("deepseek_v41", 1)]
)
def test_an_adapter_is_as_if_it_were_added_in(tmp_path, family, ranks):
    model, merged = tmp_path / "model", tmp_path / "merged"
    tiny_architecture(model, family)
    shutil.copytree(model, merged)
    tensors = adapter_by_names(tmp_path / "adapter", model, LAYERS[family])
    save_file(tensors, merged / "model.safetensors")
    with engine(str(merged), enforce_eager=True, **CHUNKED) as llm:
        expected = answers(llm)
    with engine(str(model), enable_lora=True, tensor_parallel_size=ranks, **CHUNKED) as llm:
        adapted = answers(llm, LoRARequest("adapter", 1, str(tmp_path / "adapter")))
        plain = answers(llm)
    assert difference(adapted, expected) < TOLERANCE
    assert [o.outputs[0].token_ids for o in plain] != [o.outputs[0].token_ids for o in expected]
