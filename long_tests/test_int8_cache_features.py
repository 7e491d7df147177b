"""The int8 cache beside the other features, against transformers with a rounded cache."""

import functools
import logging
from functools import partial
from unittest import mock

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit import int8_cache as int8
from vllm_cairn_testkit.adapters import tiny_adapter
from vllm_cairn_testkit.architectures import ARCHITECTURES, tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, generate, portable_operations, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.transcripts import CHUNKED, difference, transcript

FLAG = {"kv_cache_dtype": "int8"}
PROMPTS = [random_prompt(length, 256, length) for length in (140, 150, 200)]
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3, seed=0)
DEEPSEEK_V4 = "deepseek_v4", "deepseek_v41"


class Model:
    """`form` is "flag", or the format of the scales that its checkpoint gets."""

    def __init__(self, folder, name, form):
        if name == "qwen3":
            self.floats = tiny_checkpoint(folder / "floats", name, head_dim=32)
            self.exact = Reference(self.floats)
        else:
            self.floats, self.exact = tiny_architecture(folder / "floats", name)
        self.path, self.arguments, self.rounding = self.floats, CHUNKED | FLAG, int8.by_tile
        if form != "flag":
            make = {"C8": int8.c8_checkpoint, "FAKQuant": int8.fak_checkpoint}[form]
            self.path, self.arguments = make(self.floats, folder / form, (0, 1)), CHUNKED
            self.rounding = int8.as_stored(self.path)
        self.rounded = int8.RoundedReference(self.exact.module, self.rounding, form == "flag")

    def check(self, **arguments):
        """Returns each rank's statistics."""
        with engine(self.path, **(self.arguments | arguments)) as llm:
            outputs = transcript(partial(generate, llm))
            ranks = llm.collective_rpc("cairn_statistics")
        int8.assert_follows(outputs, self.rounded, self.exact)
        assert not [n for rank in ranks for n in portable_operations(rank) if "int8" in n]
        return ranks


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name, form: Model(tmp_path_factory.mktemp(name), name, form))


@pytest.mark.parametrize(
    "name", [name for name in ARCHITECTURES if name not in ("mamba2", "kimi_k3", *DEEPSEEK_V4)]
)
def test_architectures_take_the_flag(model, name):
    (counters,) = model(name, "flag").check(**arguments_for("TP1"))
    assert counters["graph_replays"]
    assert "cache_write" not in counters["kernels"]


@pytest.mark.parametrize(
    ("name", "arguments", "coded"),
    [
        ("kimi_k3", FLAG, {"latent_attention"}),
        *((name, FLAG, {"select_entries", "sparse_attention"}) for name in DEEPSEEK_V4),
        ("deepseek_v4", {"additional_config": {"enable_sparse_li_c8": True}}, {"select_entries"}),
        (
            "deepseek_v4",
            {"additional_config": {"enable_sparse_sfa_c8": True}},
            {"sparse_attention"},
        ),
    ],
)
def test_models_whose_oracle_has_no_cache_stay_near_it(model, name, arguments, coded):
    made = model(name, "flag")
    with engine(made.path, **(CHUNKED | arguments)) as llm:
        errors, counters = made.exact.errors(transcript(partial(generate, llm))), statistics(llm)
    print("median error:", errors.median())
    assert errors.median() < 0.03
    reading = {name for name in counters["kernels"] if name.startswith("int8_")}
    assert reading == {f"int8_{name}" for name in ("store_entries", *coded)}
    assert not reading.intersection(portable_operations(counters))


def test_a_model_without_a_cache_is_told_so(model):
    made = model("mamba2", "flag")
    with (
        mock.patch.object(logging.getLogger("vllm.cairn"), "warning") as warn,
        engine(made.path, **FLAG, enforce_eager=True) as llm,
    ):
        assert made.exact.worst_error(generate(llm, PROMPTS, PARAMS)) < 1e-3
    assert "--kv-cache-dtype has no effect" in str(warn.call_args_list)


@pytest.mark.parametrize(
    ("name", "form", "layout"),
    [
        ("qwen3", "C8", "TP2+SP"),
        ("qwen3", "C8", "PP2"),
        ("qwen3", "C8", "TP4+DCP2"),  # Two ranks have each head, and its scales.
        ("qwen3", "flag", "PCP2"),
        ("deepseek_v3", "FAKQuant", "TP2+DCP2+EP"),
        ("deepseek_v3", "FAKQuant", "PP2"),
        ("deepseek_v3", "flag", "PCP2+DCP2"),
        ("deepseek_v32", "flag", "TP2+SP"),
        ("deepseek_v32", "flag", "PCP2"),
    ],
)
def test_layouts_in_graphs(model, name, form, layout):
    assert all(rank["graph_replays"] for rank in model(name, form).check(**arguments_for(layout)))


@pytest.mark.parametrize(
    ("name", "form", "kind"),
    [
        ("qwen3", "C8", "eagle3"),
        ("qwen3", "flag", "draft_model"),
        ("qwen3", "flag", "dspark"),
        ("deepseek_v3", "flag", "dspark_mla"),
        ("deepseek_v3", "FAKQuant", "mtp"),
        ("deepseek_v32", "flag", "mtp"),
    ],
)
def test_drafts_change_nothing(tmp_path, name, form, kind):
    made = Model(tmp_path, name, form)
    draft = tiny_draft(tmp_path / "draft", kind, made.floats, made.exact)
    if kind == "mtp":  # It is a part of the target's checkpoint, and here has scales of its own.
        scaled = partial(int8.fak_checkpoint, draft.target, tmp_path / "both", (0, 1, 3))
        made.path = draft.target if form == "flag" else scaled()
    (counters,) = made.check(speculative_config=draft.spec, **arguments_for("TP1"))
    assert 0 < counters["drafts_accepted"] < counters["drafts_verified"]


def test_an_adapter(model, tmp_path):
    made = model("qwen3", "C8")
    adapter, exact = tiny_adapter(tmp_path, made.floats, 1)
    with engine(made.path, enable_lora=True, max_lora_rank=8) as llm:
        prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
        outputs = llm.generate(prompts, PARAMS, lora_request=adapter, use_tqdm=False)
    int8.assert_follows(outputs, int8.RoundedReference(exact.module, made.rounding), exact)


@pytest.mark.parametrize(
    ("name", "form"), [("qwen3", "C8"), ("deepseek_v3", "FAKQuant"), ("deepseek_v32", "flag")]
)
def test_scales_outlast_sleep_and_a_reload(model, name, form):
    made = model(name, form)
    with engine(made.path, **made.arguments, **arguments_for("TP1"), enable_sleep_mode=True) as llm:
        expected = generate(llm, PROMPTS, PARAMS)
        for level in 1, 2, None:
            if level:
                llm.sleep(level)
                llm.wake_up()
            else:
                llm.collective_rpc("reload_weights")
            llm.reset_prefix_cache()
            assert difference(generate(llm, PROMPTS, PARAMS), expected) == 0, level
    int8.assert_follows(expected, made.rounded, made.exact)


@pytest.mark.parametrize(
    ("name", "form"), [("qwen3", "flag"), ("qwen3", "C8"), ("deepseek_v3", "flag")]
)
def test_decoding_from_anothers_prefill(model, tmp_path, name, form):
    made, extra = model(name, form), {"shared_storage_path": str(tmp_path)}
    arguments = {"block_size": 128, "enforce_eager": True} | (FLAG if form == "flag" else {})
    transfer = {"kv_connector": "ExampleConnector", "kv_connector_extra_config": extra}
    for role in "kv_producer", "kv_consumer":
        with engine(made.path, **arguments, kv_transfer_config=transfer | {"kv_role": role}) as llm:
            outputs = generate(llm, PROMPTS, PARAMS)
            recomputed = statistics(llm)["recomputed_tokens"]
    assert ([each.num_cached_tokens for each in outputs], recomputed) == ([128] * 3, 0)
    int8.assert_follows(outputs, made.rounded, made.exact)
