"""KDA's decode step on torch_npu's operator, which has a decay for each key channel."""

from collections import Counter

import attrs
import pytest
import torch
import torch_npu
from vllm import SamplingParams

from vllm_cairn.kernels import kernel_calls
from vllm_cairn_ascend._kernels.recurrent import KERNELS
from vllm_cairn_ascend_emulator import counters
from vllm_cairn_check.running import error_of, limit_of, prepared
from vllm_cairn_mamba._examples import EXAMPLES
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.devices import plain_device
from vllm_cairn_testkit.engines import engine, generate, statistics
from vllm_cairn_testkit.scenarios import random_prompt


def test_it_takes_the_short_rows_and_no_others():
    (example,) = (e for e in EXAMPLES if (e.operation, e.case) == ("recur", "mixed, KDA"))
    example, card = attrs.evolve(example, dtype=torch.bfloat16), plain_device(8, 512, 512)
    card.torch_device = torch.device("npu", 0)
    with prepared(example, card, KERNELS) as run:
        result = run().cpu()
        assert kernel_calls() == {"recur_tokens": {"ascend": 1}, "recur_rows": {"portable": 1}}
    assert error_of(example, result, card.settings) < limit_of(example, card.settings)


@pytest.mark.parametrize(
    ("gk", "rule"),
    [(torch.zeros(1, 2, 16).bfloat16(), "must be fp32"), (torch.zeros(1, 2), r"\[T,Nv,Dk\]")],
)
def test_the_form_of_its_decays(gk, rule):
    shapes = (1, 1, 16), (1, 1, 16), (1, 2, 16), (1, 2, 16, 16), (1, 2)
    *inputs, beta = (torch.zeros(shape).bfloat16().to("npu") for shape in shapes)
    one = torch.ones(1, dtype=torch.int32).to("npu")
    rows = {"actual_seq_lengths": one, "ssm_state_indices": one - 1}
    with pytest.raises(RuntimeError, match=rule):
        torch_npu.npu_recurrent_gated_delta_rule(
            *inputs, beta=beta, scale=1.0, gk=gk.to("npu"), **rows
        )


@pytest.mark.slow
def test_k3_without_triton(tmp_path, without_triton):
    kda = {"num_heads": 2, "head_dim": 128, "use_full_rank_gate": True, "gate_lower_bound": -5}
    layers = {"kda_layers": [1], "full_attn_layers": [2], "short_conv_kernel_size": 4}
    sizes = {"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_token": 4}
    path, reference = tiny_architecture(
        tmp_path, "kimi_k3", linear_attn_config=kda | layers, **sizes
    )
    dtypes = {"dtype": "bfloat16", "mamba_ssm_cache_dtype": "bfloat16"}
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}
    limits = {"max_model_len": 128, "max_num_seqs": 4, "tokenizer_mode": "hf"}
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, seed=0)
    with engine(path, compilation_config=graphs, **dtypes, **limits) as llm:
        before = Counter(counters()["calls"])
        outputs = generate(llm, [random_prompt(n, 256, n) for n in (1, 9, 30)], params)
        counted = statistics(llm)
    print(error := reference.worst_error(outputs))
    assert error < 0.25
    assert list(counted["kernels"]["recur_tokens"]) == ["ascend"]
    assert (Counter(counters()["calls"]) - before)["npu_recurrent_gated_delta_rule"] >= 7
