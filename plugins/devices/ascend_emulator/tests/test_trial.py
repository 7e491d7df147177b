"""The start-up trial, with faults planted in the emulated operators as a card might have them."""

import json
import logging
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch_npu
from vllm import SamplingParams

from vllm_cairn import startup
from vllm_cairn._adapter import state
from vllm_cairn_ascend import _trial
from vllm_cairn_check import _examples as examples
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, engines, generate, refusal, statistics
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt

PARAMS = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3, seed=0, top_p=0.9)
PROMPTS = [random_prompt(length, 256, length) for length in (3, 40)]
GRAPHS = {"cudagraph_capture_sizes": [2]}
SERVING = {"dtype": "float16", "compilation_config": GRAPHS}
TOLERANCE = 0.03
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")  # So that workers have the faults.
    monkeypatch.setenv("CAIRN_VERDICTS", str(folder := tmp_path / "verdicts"))
    return folder


@pytest.fixture
def warnings(tmp_path, monkeypatch):
    """Those of this process and of its forks."""

    def note(record):
        with file.open("a") as log:
            print(record.getMessage(), file=log)

    (file := tmp_path / "log").touch()
    monkeypatch.setattr(logging.getLogger("vllm.cairn.ascend"), "handle", note)
    return lambda: file.read_text().splitlines()


@pytest.fixture
def plant(monkeypatch):
    """plant(operator, fault, rank=None, when=None) returns the list of the calls that it spoils."""

    def plant(name, fault, rank=None, when=lambda *args, **kwargs: True):
        right, spoilt = getattr(torch_npu, name), []

        def faulty(*args, **kwargs):
            if rank not in (None, dist.get_rank()) or not when(*args, **kwargs):
                return right(*args, **kwargs)
            spoilt.append(name)
            return fault(lambda: right(*args, **kwargs))

        faulty.out = getattr(right, "out", None)
        monkeypatch.setattr(torch_npu, name, faulty)
        return spoilt

    return plant


@pytest.fixture(scope="module")
def fusable(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
    return tiny_checkpoint(tmp_path_factory.mktemp("fusable"), "qwen3", **sizes)


def too_large(run):
    result = run()
    return [1.1 * each for each in result] if isinstance(result, list) else 1.1 * result


def not_a_number(run):
    return run() * float("nan")


def raises(run):
    raise RuntimeError("call aclnn failed,\n error code is 161002")


def raises_afterwards(run):
    run()
    raises(run)


def serve(path, **arguments):
    """The statistics of each rank of an engine whose answers are right."""
    with engine(path, **(SERVING | arguments)) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
        counted = llm.collective_rpc("cairn_statistics")
    assert Reference(path).worst_error(outputs) < TOLERANCE
    return counted


def with_kernels(counted):
    return {name for name, calls in counted["kernels"].items() if "ascend" in calls}


def test_faulty_kernels_are_dropped_and_a_later_start_tries_nothing(
    wide_heads, plant, warnings, verdicts, monkeypatch, without_triton
):
    spoilt = plant("npu_swiglu", too_large), plant("npu_mrope", raises)
    (first,) = serve(wide_heads)
    assert first["kernel_trials"] > 10
    assert with_kernels(first) & {"act_and_mul", "rope", "paged_attention"} == {"paged_attention"}
    pair, rotation, gate = warnings()
    assert "rope_pair (float16, heads (4, 2), width 64," in pair
    assert "rope (float16, heads 4, width 64," in rotation
    assert "raised RuntimeError: call aclnn failed, error code is 161002." in rotation
    assert "act_and_mul (float16, width 208, activation silu) is off by 1.0e-01" in gate
    (file,) = verdicts.glob("*.json")
    assert all(words in gate for words in ("report", "torch_npu", "vllm-cairn", str(file)))

    monkeypatch.delattr(_trial, "rehearse")
    (second,) = serve(wide_heads)
    assert (second["kernel_trials"], with_kernels(second)) == (0, with_kernels(first))
    assert [len(each) for each in spoilt] == [1, 2]
    assert warnings()[3:] == [pair, rotation, gate]


@slow
def test_without_the_trial_that_fault_gives_wrong_answers(wide_heads, plant):
    plant("npu_swiglu", too_large)
    with pytest.raises(AssertionError, match="worst_error"):
        serve(wide_heads, additional_config={"kernel_trial": False})


@slow
def test_verdicts_hold_for_other_flags_but_not_for_other_versions(
    wide_heads, plant, verdicts, monkeypatch
):
    with monkeypatch.context() as older:
        older.setattr(torch_npu, "__version__", "2.13.0")
        right = torch_npu.npu_swiglu
        plant("npu_swiglu", not_a_number)
        serve(wide_heads)
        monkeypatch.setattr(torch_npu, "npu_swiglu", right)
        (counted,) = serve(wide_heads, max_num_seqs=3)
        assert (counted["kernel_trials"], counted["kernels_dropped"]) == (0, 1)
    (counted,) = serve(wide_heads)
    assert counted["kernel_trials"] > 10
    assert "act_and_mul" in with_kernels(counted)
    assert len(list(verdicts.glob("*.json"))) == 2


@slow
def test_a_head_size_that_fails_costs_other_models_nothing(wide_heads, plant, tmp_path):
    plant("npu_fused_infer_attention_score", raises, when=lambda q, *_, **__: q.shape[2] == 256)
    widest = tiny_checkpoint(tmp_path / "widest", "qwen3", head_dim=256)
    assert "paged_attention" not in with_kernels(*serve(widest))
    assert "paged_attention" in with_kernels(*serve(wide_heads))


@slow
@pytest.mark.parametrize("text", ["", '{"cases": {"a', "[]", '{"cases": 1, "starts": {"a": 2}}'])
def test_a_damaged_file_costs_only_a_trial(wide_heads, verdicts, text):
    (first,) = serve(wide_heads, enforce_eager=True, compilation_config={})
    (file,) = verdicts.glob("*.json")
    file.write_text(text)
    (second,) = serve(wide_heads, enforce_eager=True, compilation_config={})
    assert second["kernel_trials"] == first["kernel_trials"]
    assert len(json.loads(file.read_text())["cases"]) == first["kernel_trials"]


@slow
def test_verdicts_that_cannot_be_saved_still_count(wide_heads, plant, verdicts, warnings):
    verdicts.touch()
    plant("npu_swiglu", too_large)
    assert "act_and_mul" not in with_kernels(*serve(wide_heads))
    assert any("Set CAIRN_VERDICTS" in line for line in warnings())


@pytest.mark.parametrize(
    "layout", ["tensor_parallel_size", pytest.param("pipeline_parallel_size", marks=slow)]
)
def test_faults_that_one_rank_sees_are_dropped_on_all(
    wide_heads, plant, warnings, without_triton, layout
):
    plant("npu_swiglu", too_large, rank=1)
    plant("npu_mrope", raises, rank=0)
    for counted in serve(wide_heads, **{layout: 2}):
        assert with_kernels(counted) & {"act_and_mul", "rope", "rms_norm"} == {"rms_norm"}
        assert counted["kernels_dropped"] == 3  # The rotation of one tensor, and that of two.
    assert len(warnings()) == 3


@slow
@pytest.mark.parametrize("fault", [too_large, raises_afterwards])
def test_an_exchange_that_fails_on_one_rank(fusable, plant, fault):
    plant("npu_mm_reduce_scatter_base", fault, rank=1)
    options = {"tensor_parallel_size": 2, "additional_config": {"enable_flashcomm1": True}}
    for counted in serve(fusable, **options):
        assert with_kernels(counted) & {"linear_scatter", "reduce_scatter"} == {"reduce_scatter"}


@slow
def test_a_rank_that_leaves_the_others_in_an_exchange_ends_only_that_start(
    fusable, plant, monkeypatch, capfd
):
    monkeypatch.setattr(_trial, "_PATIENCE", timedelta(seconds=2))
    plant("npu_mm_reduce_scatter_base", raises, rank=1)
    options = {"tensor_parallel_size": 2, "additional_config": {"enable_flashcomm1": True}}
    with pytest.raises(Exception, match="initialization failed"):
        serve(fusable, **options)
    assert [each["kernels_dropped"] for each in serve(fusable, **options)] == [1, 1]


@slow
def test_mc2_that_is_wrong_in_one_engine_is_dropped_in_both(install_plugin, monkeypatch, tmp_path):
    monkeypatch.setenv("CAIRN_EMULATOR_CARD", "a3")
    install_plugin(  # These workers are not forks.
        "fault",
        """
        @hookimpl
        def cairn_slots():
            import torch, torch_npu

            right = torch_npu.npu_moe_distribute_combine_v2
            factor = 1 + torch.distributed.get_rank()
            torch_npu.npu_moe_distribute_combine_v2 = lambda *a, **k: factor * right(*a, **k)
        """,
    )
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "head_dim": 64, "hidden_size": 1024}
    path, reference = tiny_architecture(tmp_path / "model", "qwen3_moe", **sizes)
    with engines(path, **SERVING, data_parallel_size=2, enable_expert_parallel=True) as both:
        outputs, counters = both.generate(PROMPTS, [PARAMS] * 2), both.statistics()
    assert reference.worst_error(outputs) < 2 * TOLERANCE
    for counted in counters:
        assert counted["kernels_dropped"] == 1
        assert "exchange_on_device" not in with_kernels(counted)


@slow
def test_weights_that_a_dropped_kernel_packed_are_loaded_again_on_every_rank(plant, tmp_path):
    plant("npu_grouped_matmul", too_large, rank=1)
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "head_dim": 64}
    path, _ = tiny_architecture(tmp_path / "model", "qwen3_moe", **sizes)
    for counted in serve(path, tensor_parallel_size=2):
        assert not with_kernels(counted) & {"pack_experts", "grouped_linear"}
        assert list(counted["kernels"]["grouped_linear"]) == ["portable"]


@slow
def test_the_first_model_is_gone_before_the_second_loads(plant, monkeypatch, tmp_path):
    # The experts' first matrix passes and is packed, and their second fails.
    plant("npu_grouped_matmul", too_large, when=lambda x, *_, **__: x[0].shape[1] == 48)
    sizes = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 48}
    path, _ = tiny_architecture(tmp_path / "model", "qwen3_moe", **sizes)
    load, loaded, alive = state.load_model, [], []

    def watched(*args, **kwargs):
        alive.append([each() for each in loaded if each() is not None])
        module = load(*args, **kwargs)
        # vLLM keeps the rotary tables until it builds the next model.
        loaded.extend(weakref.ref(m) for name, m in module.named_modules() if "rotary" not in name)
        return module

    monkeypatch.setattr(state, "load_model", watched)
    serve(path, additional_config={"weight_prefetch_config": {"enabled": True}})
    assert alive == [[], []]


@slow
def test_a_card_that_does_not_recover_blames_one_kernel(wide_heads, plant, monkeypatch):
    def breaks_the_card(run):
        broken.setattr(_trial.torch, "ones", lambda *_, **__: raises(run))
        raises(run)

    plant("npu_swiglu", breaks_the_card)
    with monkeypatch.context() as broken:
        assert "the card has not recovered. Start again" in refusal(wide_heads, **SERVING)
    assert serve(wide_heads)[0]["kernels_dropped"] == 1


def test_every_kernel_has_a_trial(wide_heads):
    options = {"multistream_overlap_shared_expert": True}

    def untried(worker):
        trials = (trial for _, trial in startup.compose().offers("cairn_trials"))
        covered = {name for trial in trials for name in (trial.operation, *trial.readers)}
        kernels = startup.kernels_of(worker._device)
        return len(kernels), {kernel.target for kernel in kernels} - covered

    with engine(wide_heads, dtype="float16", enforce_eager=True, additional_config=options) as llm:
        ((count, missing),) = llm.collective_rpc(untried)
        assert statistics(llm)["kernels_dropped"] == 0
    assert (count > 30, missing) == (True, set())


LATENT = {
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    **{"num_hidden_layers": 2, "head_dim": 64},
}
WIDE = {"hidden_size": 6144, "q_lora_rank": 1536, "num_hidden_layers": 1}
DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
ONE_KV_HEAD = {"head_dim": 128, "num_key_value_heads": 1, "hidden_size": 256}
TP2 = {"tensor_parallel_size": 2}
DCP2 = TP2 | {"decode_context_parallel_size": 2}
FUSED_SUMS = TP2 | {"additional_config": {"enable_matmul_allreduce": True}}


@slow
@pytest.mark.parametrize(
    ("family", "sizes", "arguments", "rarest"),
    [
        ("deepseek_v3", LATENT | WIDE, {}, "preprocess"),
        ("deepseek_v3", LATENT, DCP2, "merge_attention"),
        ("deepseek_v3", LATENT, {"prefill_context_parallel_size": 2}, "all_gather"),
        ("deepseek_v3", LATENT, {"quantization": "w8a8"}, "int8_grouped_linear"),
        (
            "deepseek_v32",
            LATENT | {"index_n_heads": 64, "index_head_dim": 128},
            {},
            "select_entries",
        ),
        ("qwen3_5_moe_text", DELTA_NET, {}, "recur_rows"),
        ("qwen3_moe", ONE_KV_HEAD, DCP2, "attention_by_runs"),
        ("qwen3_moe", ONE_KV_HEAD, FUSED_SUMS, "linear_sum"),
    ],
)
def test_every_kernel_that_requests_reach_was_tried(
    tmp_path, verdicts, warnings, request, family, sizes, arguments, rarest
):
    if sizes is DELTA_NET:  # Triton's kernels would take all of the layer.
        request.getfixturevalue("without_triton")
    path, _ = tiny_architecture(tmp_path / "model", family, **sizes)
    limits = {"max_model_len": 400, "max_num_batched_tokens": 280, "tokenizer_mode": "hf"}
    with engine(path, dtype="bfloat16", enforce_eager=True, **limits, **arguments) as llm:
        generate(llm, [random_prompt(330, 256, 0), *PROMPTS], PARAMS)
        used = with_kernels(statistics(llm))
    (file,) = verdicts.glob("*.json")
    cases = json.loads(file.read_text())["cases"]
    tried = {case.split()[0] for case in cases}
    for _, trial in startup.compose().offers("cairn_trials"):
        if tried & (together := {each.name for each in (trial.operation, *trial.readers)}):
            tried |= together
    assert rarest in used <= tried
    assert (set(cases.values()), warnings()) == ({""}, [])


def dropped(tmp_path, family, sizes):
    path, _ = tiny_architecture(tmp_path / "model", family, **sizes)
    with engine(path, dtype="bfloat16", enforce_eager=True, tokenizer_mode="hf") as llm:
        return {name for name in statistics(llm) if name.startswith("dropped_")}


@slow
def test_sparse_attention_that_ignores_the_choice_of_a_published_size(tmp_path, monkeypatch):
    right = torch_npu.npu_sparse_flash_attention

    def to_the_earliest(query, key, value, indices, *others, **options):
        numbers = torch.arange(indices.shape[2], dtype=indices.dtype, device=indices.device)
        return right(query, key, value, numbers.where(indices >= 0, indices), *others, **options)

    monkeypatch.setattr(torch_npu, "npu_sparse_flash_attention", to_the_earliest)
    sizes = LATENT | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
    assert dropped(tmp_path, "deepseek_v32", sizes) == {"dropped_sparse_attention"}


@slow
def test_mlapo_goes_if_long_rows_cannot_use_its_matrices(tmp_path, monkeypatch):
    right = torch.nn.functional.linear

    def wrong_for_nz(x, weight, bias=None):
        tiled = weight.device.type == "npu" and torch_npu.get_npu_format(weight) == 29
        return right(x, weight, bias) * (-1 if tiled else 1)

    monkeypatch.setattr(torch.nn.functional, "linear", wrong_for_nz)
    assert "dropped_preprocess" in dropped(tmp_path, "deepseek_v3", LATENT | WIDE)


@slow
def test_a_product_that_fails_for_many_experts(tmp_path, plant):
    plant("npu_grouped_matmul", raises, when=lambda x, stacks, **_: len(stacks[0]) > 4)
    assert "dropped_grouped_linear" in dropped(tmp_path, "deepseek_v3", LATENT)


@slow
def test_an_exception_that_only_the_models_own_call_meets_ends_one_start(wide_heads, plant):
    plant("npu_swiglu", raises, when=lambda x: len(x) > 100)
    assert "act_and_mul (at the model's own sizes) raised" in refusal(wide_heads, **SERVING)
    assert serve(wide_heads)[0]["dropped_act_and_mul"]


@slow
def test_a_kernel_that_cannot_be_tried_is_not_used_and_is_tried_next_time(wide_heads, monkeypatch):
    with monkeypatch.context() as once:
        once.setattr(examples, "_gate", lambda *_, **__: raises(None))
        assert serve(wide_heads)[0]["dropped_act_and_mul"]
    (counted,) = serve(wide_heads)
    assert (counted["kernel_trials"], counted["kernels_dropped"]) == (1, 0)


@slow
def test_a_sound_replica_does_not_clear_anothers_fault(wide_heads, plant):
    with engine(wide_heads, **SERVING) as llm:
        (sound,) = llm.collective_rpc(lambda worker: _trial._verdicts[worker._device])
    sound.file.unlink()
    plant("npu_swiglu", too_large)
    serve(wide_heads)
    sound.save(settled=True)  # As if it had begun first, and ended last.
    assert serve(wide_heads)[0]["dropped_act_and_mul"]


@slow
def test_a_kernel_that_no_example_reaches_is_not_used(wide_heads, monkeypatch):
    monkeypatch.setattr(examples, "_gate", lambda *_, **__: lambda: torch.ones(1))
    assert serve(wide_heads)[0]["dropped_act_and_mul"]
