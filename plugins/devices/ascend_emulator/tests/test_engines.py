"""The unchanged Ascend plugin, serving on the emulator."""

import functools
from collections import Counter
from pydoc_data.topics import topics

import pytest
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.sampling_params import StructuredOutputsParams

from vllm_cairn import StartupError
from vllm_cairn_ascend_emulator import counters
from vllm_cairn_ascend_emulator._memory import usage
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, preemptions, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import CRAMPED, errors_by_scenario, random_prompt
from vllm_cairn_testkit.servers import server

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = ["NONE", "FULL_DECODE_ONLY", "FULL", "PIECEWISE", "FULL_AND_PIECEWISE"]
ATTENTION = "npu_fused_infer_attention_score"
FP16_TOLERANCE = 0.03


def graphs(mode, sizes=(4, 16)):
    return {"cudagraph_mode": mode} | ({} if mode == "NONE" else {"cudagraph_capture_sizes": sizes})


def during(kind, work):
    before = Counter(counters()[kind])
    result = work()
    return result, Counter(counters()[kind]) - before


def chunks_and_prefix_hits(llm, text):
    """A chunked prompt that decodes across a block's edge, then a hit on it in a mixed batch."""
    params = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=10, temperature=0)
    outputs = generate(llm, [text[:126]], params)
    outputs += generate(llm, [text[:140]], params)
    outputs += generate(llm, [text[:137], text[140:143]], params)
    assert outputs[2].num_cached_tokens == 128
    return outputs


@pytest.fixture(scope="module")
def smollm2():
    """A text, and transformers' log-probabilities for a tuple of tokens, in fp32 and in bf16."""
    exact = Reference(SMOLLM2)
    rounded = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)

    @functools.cache
    @torch.inference_mode()
    def last_rows(tokens, count):
        logits = rounded(torch.tensor([tokens]), logits_to_keep=count).logits[0]
        return exact.logprobs(tokens)[-count:].clone(), logits.float().log_softmax(-1)

    return AutoTokenizer.from_pretrained(SMOLLM2).encode(topics["objects"])[:143], last_rows


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_smollm2_in_bf16_is_about_as_close_as_transformers_own_bf16(smollm2, mode, request):
    if mode != "FULL":  # Triton's interpreter takes minutes over these 30 layers.
        request.getfixturevalue("without_triton")
    text, last_rows = smollm2
    arguments = {"dtype": "bfloat16", "max_num_batched_tokens": 64, "max_num_seqs": 4}
    with engine(SMOLLM2, compilation_config=graphs(mode), **arguments) as llm:
        outputs, calls = during("calls", lambda: chunks_and_prefix_hits(llm, text))
        counted = statistics(llm)

    errors = []
    for output in outputs:
        (answer,) = output.outputs
        rows = last_rows((*output.prompt_token_ids, *answer.token_ids[:-1]), len(answer.token_ids))
        for exact, rounded, reported in zip(*rows, answer.logprobs, strict=True):
            errors += [(e.logprob - exact[t], rounded[t] - exact[t]) for t, e in reported.items()]
    mean, worst = torch.tensor(errors).abs().mean(0), torch.tensor(errors).abs().amax(0)
    print(f"{mode}: ours and transformers in bf16: mean {mean}, worst {worst}; {dict(calls)}")
    assert mean[0] < 1.5 * mean[1]
    assert worst[0] < 2 * worst[1]

    for name in "paged_attention", "cache_write", "rms_norm", "add_rms_norm", "act_and_mul":
        assert "portable" not in counted["kernels"][name]
    assert counted["kernels"]["rope_pair"]
    steps = calls["npu_swiglu"] / 30
    assert calls[ATTENTION] + calls[f"{ATTENTION}.out"] == 30 * steps > 30 * 15
    assert bool(calls[f"{ATTENTION}.out"]) == mode.startswith("FULL")
    assert (counted.get("graph_replays", 0) > 10) == (mode != "NONE")


@pytest.mark.parametrize("mode", [pytest.param("NONE", marks=pytest.mark.slow), "FULL"])
def test_sliding_windows_and_preemption(tmp_path, mode):
    shape = {"head_dim": 64, "sliding_window": 5}
    model = tiny_checkpoint(
        tmp_path, "ministral", **shape, layer_types=["sliding_attention", "full_attention"]
    )
    arguments = {"max_num_batched_tokens": 48, "max_model_len": 384, "num_gpu_blocks_override": 9}
    params = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=3, seed=0)
    with engine(model, dtype="float16", compilation_config=graphs(mode), **arguments) as llm:
        outputs = generate(llm, [random_prompt(n, 256, n) for n in (120, 121, 122, 3, 250)], params)
        assert list(statistics(llm)["kernels"]["paged_attention"]) == ["ascend"]
        assert preemptions(llm)
    assert Reference(model).worst_error(outputs) < FP16_TOLERANCE


@pytest.mark.parametrize(
    "model", ["tiny_qwen3", pytest.param("tiny_windowed", marks=pytest.mark.slow)]
)
def test_shapes_outside_the_limits_take_the_portable_path_in_graphs_too(model, request):
    path = request.getfixturevalue(model)
    with engine(path, compilation_config=graphs("FULL", [8]), **CRAMPED) as llm:
        errors = errors_by_scenario(llm, Reference(path))
        counted = statistics(llm)
    assert all(error < TOLERANCE for error in errors.values()), errors
    assert list(counted["kernels"]["paged_attention"]) == ["portable"]
    assert counted["graph_callbacks"] > 0


@pytest.mark.parametrize(
    "mode", [*MODES[:2], *(pytest.param(m, marks=pytest.mark.slow) for m in MODES[2:])]
)
@pytest.mark.parametrize(
    "asynchronous", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["async", "sync"]
)
def test_a_steady_decode_step_waits_once(wide_heads, mode, asynchronous):
    kinds = [
        {"temperature": 0},
        {"top_k": 5, "top_p": 0.9, "min_p": 0.01, "logprobs": 2, "repetition_penalty": 1.2},
        {"logit_bias": {3: 1}, "bad_words": ["ab"], "min_tokens": 30, "frequency_penalty": 1},
        {"allowed_token_ids": [1, 2], "logprob_token_ids": [4]},
    ]
    arguments = {"dtype": "float16", "async_scheduling": asynchronous}
    with engine(wide_heads, compilation_config=graphs(mode), **arguments) as llm:
        core = llm.llm_engine
        for number, kind in enumerate(kinds):
            params = SamplingParams(max_tokens=40, stop_token_ids=[200], ignore_eos=True, **kind)
            core.add_request(str(number), {"prompt_token_ids": [number] * 120}, params)
        for _ in range(4):
            core.step()
        steps = [during("waits", core.step) for _ in range(10)]  # Across a block's edge.
    assert all(outputs and waits == {"Event.synchronize": 1} for outputs, waits in steps), steps


def test_sampling_parameters(wide_heads):
    reference, prompt = Reference(wide_heads), [5, 6, 7]
    logits = reference.logits(prompt)[-1]
    with engine(wide_heads, dtype="float16", logprobs_mode="processed_logits") as llm:
        kinds = [{"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.4}, {}, {"top_k": 9, "top_p": 0.5}]
        params = [SamplingParams(max_tokens=1, logprobs=20, **kind) for kind in kinds]
        outputs, calls = during("calls", lambda: generate(llm, [prompt] * len(kinds), params))
        choice = StructuredOutputsParams(choice=["yes"])
        (bound,) = generate(
            llm, [prompt], SamplingParams(structured_outputs=choice, prompt_logprobs=1)
        )
    kept = [
        sum(entry.logprob > -1e3 for entry in output.outputs[0].logprobs[0].values())
        for output in outputs
    ]

    def nucleus(values, share):
        return int((values.softmax(0).cumsum(0) < share).sum()) + 1

    ranked = logits.sort(descending=True).values
    likely = int((ranked.softmax(0) >= 0.4 * ranked.softmax(0)[0]).sum())
    assert kept[:3] == [3, nucleus(ranked, 0.3), likely]
    assert kept[3] >= 20
    assert kept[4] == nucleus(ranked[:9], 0.5)
    assert calls["npu_top_k_top_p"]
    assert bound.outputs[0].text == "yes"


@pytest.mark.parametrize("mode", ["NONE", "FULL", "PIECEWISE"])
@pytest.mark.slow
def test_nz_weights_and_prefetch(wide_heads, mode):
    options = {"weight_nz_mode": 2, "weight_prefetch_config": {"enabled": True}}
    # The trial's own casts would be counted too.
    arguments = {"dtype": "float16", "additional_config": options | {"kernel_trial": False}}

    def serve():
        with engine(wide_heads, compilation_config=graphs(mode), **arguments) as llm:
            return generate(llm, [[1, 2, 3]], SamplingParams(max_tokens=6, logprobs=2))

    outputs, calls = during("calls", serve)
    assert Reference(wide_heads).worst_error(outputs) < FP16_TOLERANCE
    assert calls["npu_format_cast"] == 2 * 4 + 1  # The head too, but not the embedding.
    assert calls["npu_prefetch"] >= 6 * 8


def test_graph_memory_comes_out_of_the_cache(wide_heads):
    block = 128 * (2 * 2 * 2 * 64 * 4)

    def cache_and_graphs(mode):
        arguments = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.05}
        with engine(wide_heads, compilation_config=graphs(mode, [256]), **arguments) as llm:
            outputs = generate(llm, [[1, 2, 3]], SamplingParams(max_tokens=3, logprobs=2))
            assert Reference(wide_heads).worst_error(outputs) < TOLERANCE
            blocks = llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
            return blocks * block, usage.graphs

    eager, held_before = cache_and_graphs("NONE")
    replayed, held_after = cache_and_graphs("FULL")
    pools = held_after - held_before
    assert pools > 4 * block
    assert eager - replayed == pytest.approx(pools, abs=block)
    assert eager < 0.05 * (4 << 30)


@pytest.mark.parametrize(
    ("variables", "arguments", "message"),
    [
        (
            {"ASCEND_RT_VISIBLE_DEVICES": ""},
            {},
            "CANN sees 0 cards with ASCEND_RT_VISIBLE_DEVICES=",
        ),
        ({"TASK_QUEUE_ENABLE": "2"}, {}, "TASK_QUEUE_ENABLE=2. Set it to 1"),
        ({"VLLM_ASCEND_ENABLE_NZ": "yes"}, {}, "must be 0, 1 or 2"),
        ({}, {"kv_cache_memory_bytes": 5 << 30}, "the card has only"),
    ],
)
def test_refusals(wide_heads, monkeypatch, variables, arguments, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=message), engine(wide_heads, **arguments):
        pass


def test_what_vllm_and_ray_are_told():
    assert (current_platform.device_type, current_platform.dist_backend) == ("npu", "hccl")
    assert current_platform.device_control_env_var == "ASCEND_RT_VISIBLE_DEVICES"
    assert current_platform.ray_device_key == "NPU"


@pytest.mark.slow
def test_a_tutorials_command_line_serves_profiles_and_exits_cleanly(wide_heads, tmp_path):
    options = '{"enable_cpu_binding": true, "multistream_overlap_shared_expert": true}'
    with server(
        wide_heads,
        *("--dtype", "bfloat16", "--gpu-memory-utilization", "0.1", "--max-num-seqs", "4"),
        *("--compilation-config", '{"cudagraph_mode": "FULL_DECODE_ONLY"}'),
        *("--distributed-executor-backend", "mp", "--additional-config", options),
        *("--profiler-config", f'{{"profiler": "torch", "torch_profiler_dir": "{tmp_path}"}}'),
        *("--shutdown-timeout", "30"),  # Without it vLLM kills the rank.
    ) as running:
        running.wait_until_ready()
        with OpenAI(base_url=f"{running.url}/v1", api_key="none") as client:
            client.post(f"{running.url}/start_profile", cast_to=bytes)
            reply = client.completions.create(
                model=wide_heads, prompt="hello", max_tokens=3, logit_bias={"64": 100}
            )
            client.post(f"{running.url}/stop_profile", cast_to=bytes)
        assert "Traceback" not in running.output()
        running.process.terminate()
        assert running.wait_for_exit() == 0
        output = running.output()
    assert reply.choices[0].text == "aaa"
    assert list(tmp_path.glob("rank0*"))
    assert "on ascend-emulator (emulated, not a card" in output
    assert "multistream_overlap_shared_expert has no effect" in output
    assert "force killing" not in output, output
    # vLLM cancels its output handler after the engine has stopped, so the handler may report that.
    signs = "Traceback", "AsyncLLM output_handler failed", "exceptions.EngineDeadError"
    assert set(map(output.count, signs)) in ({0}, {1}), output
    assert "Segfault" not in output
