"""What a plan reports, from a config.json alone."""

import json
import shlex
import subprocess

import attrs
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_cairn_planner.results import Launch, Workload

QUICK = "--max-model-len", 4096, "--max-num-seqs", 4


def parameters_of(folder):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()


def test_memory_and_a_decode_step(plan, shallow):
    made = plan(shallow, *QUICK, "-tp", 2, workloads=[Workload("decode", 4, 1000)], profile=True)
    assert made.starts
    assert made.cards == 2
    (memory,), (step,) = made.memory, made.steps
    rotary = 32768 * 128 * 2  # And half of the parameters, in 2 bytes.
    assert memory.weights == pytest.approx(parameters_of(shallow) + rotary, rel=0.01)
    assert sum(attrs.astuple(memory)[:-1]) == pytest.approx(0.9 * memory.card, rel=0.01)
    a_token = 2 * 2 * 4 * 128 * 2  # Layers, keys and values, heads here, their width, bytes.
    assert made.cache.tokens == pytest.approx(memory.cache / a_token, rel=0.001)
    # The embedding's sum, two for each layer, and gathering the logits.
    assert (step.exchanges, step.host_waits, step.graph_replays) == (6, 1, 1)
    read = memory.weights - 151936 * 4096  # All but this rank's half of the embedding.
    assert step.arithmetic == pytest.approx(4 * read, rel=0.02)
    least = parameters_of(shallow) - 151936 * 4096 + 4 * 1001 * a_token
    assert step.least_bytes == pytest.approx(least, rel=1e-4)
    assert least < step.memory_bytes < 1.1 * least
    assert (step.state_bytes, step.launches_per_layer) == (0, step.launches / 2)
    assert 1e-5 < step.host_seconds < 0.1
    assert sum(each.launches for each in step.profile) == step.launches
    products = {each.line.split(":")[0] for each in step.profile if each.operator == "aten::mm"}
    assert products == {"ascend/linear.py"}


def test_weights_stand_for_a_checkpoint(plan, shallow, folder_with):
    config = json.loads((shallow / "config.json").read_text())
    fp8 = folder_with(
        config | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    )
    flags = *QUICK, "--enforce-eager"
    converted = plan(fp8, *flags, workloads=[])
    floats = plan(fp8, *flags, weights="bf16", workloads=[])
    int8 = plan(fp8, *flags, "--quantization", "ascend", weights="w8a8", workloads=[])
    in_layers = parameters_of(shallow) - 2 * 151936 * 4096
    assert floats.memory[0].weights - int8.memory[0].weights == pytest.approx(in_layers, rel=0.01)
    assert int8.kernels["int8_linear"] == converted.kernels["int8_linear"] == ["ascend"]
    assert converted.memory[0].weights == pytest.approx(int8.memory[0].weights, abs=1e5)
    (refused,) = plan(fp8, *flags, weights="w4a4").refusals
    assert "W4A4" in refused
    assert str(fp8) in refused


def test_neither_a_tokenizer_nor_the_models_code_is_needed(plan, shallow, folder_with):
    config = json.loads((shallow / "config.json").read_text())
    model = folder_with(config | {"auto_map": {"AutoConfig": "configuration_own.OwnConfig"}})
    flags = *QUICK, "--enforce-eager", "--trust-remote-code", "--reasoning-parser"
    assert plan(model, *flags, "qwen3", workloads=[]).refusals == []
    assert "no_such_parser" in plan(model, *flags, "no_such_parser", workloads=[]).refusals[0]


def test_a_flag_that_costs_a_kernel_is_named(plan, shallow):
    made = plan(shallow, *QUICK, "--enforce-eager", "--block-size", 16)
    assert made.starts
    assert "--block-size" in made.why_portable["paged_attention"]
    assert made.kernels["embed"] == ["portable"]
    assert "embed" not in made.portable


def test_a_setting_without_effect_is_named(plan, shallow):
    options = {"multistream_overlap_shared_expert": True}
    made = plan(shallow, *QUICK, "--enforce-eager", "--additional-config", options, workloads=[])
    assert made.starts
    assert [each.split()[0] for each in made.no_effect] == list(options)


def test_every_refusal_comes_at_once(plan, shallow):
    wrong = "--no-such-flag", "--additional-config", {"no_such_key": 1}, "--cpu-offload-gb", 1
    made = plan(shallow, *wrong, "--load-format", "no_such_format")
    assert not made.starts
    for cause in "--no-such-flag", "no_such_key", "--cpu-offload-gb", "no_such_format":
        assert sum(cause in each for each in made.refusals) == 1


def test_a_host_has_only_so_many_cards(plan, shallow):
    flags = *QUICK, "--enforce-eager", "-tp", 16
    assert plan(shallow, *flags, workloads=[]).starts
    assert "16 cards" in plan(shallow, *flags, card="a2", workloads=[]).refusals[0]


def test_a_connector_is_checked_but_not_started(plan, shallow):
    def connector(name):
        config = {"kv_connector": name, "kv_role": "kv_both"}
        flags = "--enforce-eager", "--tensor-parallel-size", 2, "--kv-transfer-config", config
        return plan(shallow, *QUICK, *flags)

    assert connector("MooncakeConnectorV1").refusals == []
    assert "cannot reach" in connector("NixlConnector").refusals[0]


def test_a_model_that_does_not_fit(plan, planner, shallow):
    small, flags = {"CAIRN_EMULATOR_GIB": "3"}, [str(shallow), *map(str, QUICK), "--enforce-eager"]
    made = plan(*flags, environment=small)
    assert not made.starts
    assert f"{made.shortfall_gb:.2f} GB" in made.refusals[0]
    enough = 3 + (made.shortfall_gb + 0.001) * 1e9 / 0.9 / 2**30
    assert plan(*flags, environment={"CAIRN_EMULATOR_GIB": str(enough)}).starts
    assert not plan(*flags, environment={"CAIRN_EMULATOR_GIB": str(enough - 0.02)}).starts

    command = planner("layout_that_fits", Launch(flags, "a3", environment=small), made)
    faulty = Launch([*flags, "--no-such-flag"], "a3", environment=small)
    assert planner("layout_that_fits", faulty, made).replace(" --no-such-flag", "") == command
    assert "--tensor-parallel-size 2" in command
    assert plan(*shlex.split(command)[2:], environment=small, workloads=[]).starts


def test_a_search_ranks_the_layouts(planner, shallow, tmp_path):
    (file := tmp_path / "flags.yaml").write_text("enforce-eager: true\ndata-parallel-size-local: 4")
    launch = Launch([str(shallow), *map(str, QUICK), "--config", str(file), "-tp", "8"], "a2")
    found = planner("search", launch, 2)
    layouts = sorted((each.plan.engines, len(each.plan.memory)) for each in found)
    assert layouts == [(1, 1), (1, 2), (2, 1)]
    assert all("--enforce-eager" in each.command for each in found)
    rates = [each.tokens_per_second for each in found]
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] > 0
    assert all("-tp" not in each.command.split() for each in found)


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"\xff\xfe{\x00}\x00", b'{"model_type": "qwen3", "hidden_size": "8"}'],
)
def test_a_broken_config_is_named(plan, tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    assert str(tmp_path / "config.json") in plan(tmp_path).refusals[0]


@pytest.mark.parametrize(
    "content", [b"", b"a: [", b"- a", b"\xff\xfe", b"no-such-flag: 1", b"seed: two"]
)
def test_a_broken_yaml_file_is_named(plan, shallow, tmp_path, content):
    (file := tmp_path / "flags.yaml").write_bytes(content)
    made = plan(shallow, "--config", file, "--enforce-eager", *QUICK, workloads=[])
    assert str(file) in made.refusals[0]


def test_the_command_on_the_cpu(shallow, tmp_path):
    (file := tmp_path / "flags.yaml").write_text("\ufeffmax-model-len: 512\r\nmax-num-seqs: 2\r\n")
    command = ["cairn", "plan", "--card", "cpu", shallow, "--config", file, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    made = json.loads(done.stdout)
    assert (done.returncode, made["starts"], made["refusals"], made["portable"]) == (
        0,
        True,
        [],
        [],
    )
    assert made["cache"]["max_model_len"] == 512
    assert made["memory"][0]["weights"] == pytest.approx(2 * parameters_of(shallow), rel=0.02)
    assert made["memory"][0]["other"] < 0.05 * made["memory"][0]["weights"]
    assert all(step["estimated_seconds"] > 0 for step in made["steps"])


@pytest.mark.slow
def test_tutorials_flags_that_do_nothing_are_named(plan, shallow):
    options = {"weight_prefetch_config": {"enable": True}}
    loading = "--model-loader-extra-config", {"enable_multithread_load": "true"}
    words = "--additional-config", options, *loading, "--safetensors-load-strategy"
    made = plan(shallow, *words, "prefetch", "--enable-ep-weight-filter")
    assert made.starts, made.refusals
    named = {"weight_prefetch_config.enable", "--enable-ep-weight-filter", words[-1]}
    assert named <= {each.split()[0] for each in made.no_effect}
    assert "does not support" in plan(shallow, *words, "eager").refusals[0]


def test_a_padded_vocabulary_is_rehearsed_as_it_is_sampled(plan, folder_with):
    config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16"}
    model = folder_with(config | {"num_hidden_layers": 1, "vocab_size": 290943})
    made = plan(model, "--max-model-len", 4096, "--enforce-eager", workloads=[])
    assert made.refusals == []
