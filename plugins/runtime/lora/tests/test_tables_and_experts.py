"""Adapters for the embedding, the head and routed experts, against PEFT."""

import functools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from vllm_cairn_lora import ops
from vllm_cairn_testkit.adapters import adapter_by_names, tiny_adapter
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.drafts import recorded_drafting, tiny_draft, worst_logit_error
from vllm_cairn_testkit.engines import engine, engines, preemptions, statistics
from vllm_cairn_testkit.layouts import arguments_for
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt
from vllm_cairn_testkit.scripted import script
from vllm_cairn_testkit.variants import tiny_variant

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PARAMS = SamplingParams(max_tokens=14, ignore_eos=True, logprobs=5, seed=0)
PROMPT = {"prompt_token_ids": random_prompt(250, 256, 0)}
# Requests are chunked, and two that have started cannot both grow into a third block.
ADAPTING = {
    **{"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "max_model_len": 300},
    **{"max_num_batched_tokens": 99, "block_size": 128, "num_gpu_blocks_override": 6},
    "enable_lora_embedding_modules": True,
}
TABLES = ["embed_tokens", "lm_head"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
SLOW, RANKS = pytest.mark.slow, [pytest.mark.slow, pytest.mark.host]


def ask(llm, *adapters):
    return llm.generate([PROMPT] * len(adapters), PARAMS, lora_request=[*adapters], use_tqdm=False)


def check(llm, *pairs):
    """The first pair is the base model's, from which each of the others must differ."""
    outputs = ask(llm, *(adapter for adapter, _ in pairs))
    for (adapter, oracle), output in zip(pairs, outputs, strict=True):
        assert oracle.worst_error([output]) < TOLERANCE, adapter
    assert all(pairs[0][1].worst_error([output]) > 10 * TOLERANCE for output in outputs[1:])
    return outputs


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A model with experts, and adapters for each of its parts."""
    folder = functools.partial(tmp_path_factory.mktemp, "lora")
    path, base = tiny_architecture(folder(), "qwen3_moe")
    configs = (
        {"target_modules": [*TABLES, "v_proj"], "target_parameters": STACKS},
        {"target_modules": ["lm_head"], "r": 8, "use_rslora": True},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": [], "target_parameters": STACKS[:1]},
        {"target_modules": [], "target_parameters": STACKS[1:], "r": 2},
    )
    pairs = [tiny_adapter(folder(), path, n, **config) for n, config in enumerate(configs, 1)]

    # Before transformers stacked its experts, PEFT gave each a pair of its own.
    merged, older = folder(), folder()
    shutil.copytree(path, merged, dirs_exist_ok=True)
    tensors = adapter_by_names(older, Path(path), r"experts\.[0-6]\.(up|down)_proj|7\.gate_proj")
    save_file(tensors, merged / "model.safetensors", {"format": "pt"})
    return path, [
        (None, base),
        *pairs,
        (LoRARequest("older", 9, str(older)), Reference(str(merged))),
    ]


def test_each_part_in_one_batch(mixture):
    path, pairs = mixture
    with engine(path, **ADAPTING, **arguments_for("TP1")) as llm:
        check(llm, *pairs)
        assert preemptions(llm)
        check(llm, *pairs[:2])
        assert ask(llm, pairs[1][0])[0].num_cached_tokens
        counters = statistics(llm)
    assert counters["graph_replays"]
    assert ("add_low_rank_by_expert" in counters["kernels"]) == (
        os.environ["CAIRN_DEVICE"] != "cpu"
    )


def shifted(operation, number, dimension):
    """Has the operation's argument of this `number` shifted by one."""
    proper = getattr(ops, operation)

    def faulty(*given):
        return proper(*given[:number], given[number].roll(1, dimension), *given[number + 1 :])

    return mock.patch.object(ops, operation, faulty)


@SLOW
@pytest.mark.host
def test_planted_faults_show_in_the_adapted_request_alone(mixture):
    path, (base, _, head, embedding, first_stack, second_stack, _) = mixture
    faults = {
        "the head's ranks are shifted": (head, shifted("add_low_rank", 2, 1)),
        "a token gets the row of the one before": (embedding, shifted("add_low_rank", 0, 0)),
        "an expert has its neighbour's gate": (
            first_stack,
            shifted("add_low_rank_by_expert", 2, 0),
        ),
        "an expert has its neighbour's end": (
            second_stack,
            shifted("add_low_rank_by_expert", 1, 0),
        ),
    }
    with engine(path, **ADAPTING, enforce_eager=True, enable_prefix_caching=False) as llm:
        for name, ((adapter, oracle), fault) in faults.items():
            check(llm, base, (adapter, oracle))
            with fault:
                plain, adapted = ask(llm, None, adapter)
            assert base[1].worst_error([plain]) < TOLERANCE, name
            assert oracle.worst_error([adapted]) > 10 * TOLERANCE, name


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param("TP1", marks=SLOW),
        pytest.param("TP2+PP2", marks=SLOW),
        pytest.param("TP2+SP+EP+A2A", marks=RANKS),
    ],
)
def test_ranks_and_drafts(mixture, scripted, layout):
    path, pairs = mixture
    with engine(path, **ADAPTING, enforce_eager=True) as llm:
        spec = script(ask(llm, pairs[1][0]), 3)
    with engine(path, **ADAPTING, **arguments_for(layout), speculative_config=spec) as llm:
        check(llm, *pairs)
        counters = llm.collective_rpc("cairn_statistics")[-1]
    assert 0 < counters["drafts_accepted"] < counters["drafts_verified"]
    assert counters["graph_replays"]


@SLOW
@pytest.mark.host
def test_engines_that_share_experts_refuse_adapters_for_them(mixture):
    path, pairs = mixture

    async def answer(client, adapter):
        return [each async for each in client.generate(PROMPT, PARAMS, "a", lora_request=adapter)]

    with engines(path, **ADAPTING, **arguments_for("DP2+EP")) as started:
        with pytest.raises(Exception, match="Experts need a single engine"):
            started.run(started.client.add_lora(pairs[4][0]))
        outputs = started.run(answer(started.client, pairs[2][0]))
    assert pairs[2][1].worst_error(outputs[-1:]) < TOLERANCE


@SLOW
@pytest.mark.parametrize("model", ["gemma2", "gemma2 by transformers", "gpt_oss"])
def test_tied_and_scaled_tables_and_interleaved_experts(tmp_path, model):
    config, options = {"target_modules": TABLES}, {"num_gpu_blocks_override": 12}
    if model == "gpt_oss":
        path, base = tiny_variant(tmp_path / "model", "sinks")
        config["target_parameters"] = STACKS
    else:
        base = Reference(path := tiny_checkpoint(tmp_path / "model", "gemma2"))
        options["model_impl"] = "transformers" if "transformers" in model else "auto"
    with engine(path, **ADAPTING | options, enforce_eager=True) as llm:
        check(llm, (None, base), tiny_adapter(tmp_path / "lora", path, 1, **config))


@SLOW
@pytest.mark.host
def test_keys_that_are_the_values_too(tmp_path):
    alike = {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "num_kv_shared_layers": 0}
    path, base = tiny_variant(tmp_path / "model", "shared", **alike)
    adapted = tiny_adapter(tmp_path / "lora", path, 1, target_modules=["k_proj", "v_proj"])
    with engine(path, enable_lora=True, max_model_len=300, enforce_eager=True) as llm:
        check(llm, (None, base), adapted)


@SLOW
@pytest.mark.host
def test_a_draft_borrows_the_tables_as_they_are(tiny_qwen3, tmp_path):
    base = Reference(tiny_qwen3)
    draft = tiny_draft(tmp_path / "draft", "eagle", tiny_qwen3, base)
    adapted = tiny_adapter(tmp_path / "lora", tiny_qwen3, 1, target_modules=TABLES)
    with (
        engine(tiny_qwen3, **ADAPTING, enforce_eager=True, speculative_config=draft.spec) as llm,
        recorded_drafting() as records,
    ):
        prompts = [{"prompt_token_ids": [1] * 9}, {"prompt_token_ids": [2] * 5}]
        outputs = llm.generate(prompts, PARAMS, lora_request=[adapted[0], None], use_tqdm=False)
    assert adapted[1].worst_error(outputs[:1]) < TOLERANCE
    assert worst_logit_error(draft, [each for each in records if each[0][0] == 2]) < TOLERANCE


@SLOW
def test_refusals(mixture, tmp_path):
    path, pairs = mixture
    shutil.copytree(pairs[3][0].lora_path, tmp_path, dirs_exist_ok=True)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    tensors["base_model.model.model.embed_tokens.base_layer.weight"][200] += 0.1
    save_file(tensors, file)
    refused = {
        "differs from the checkpoint": LoRARequest("trained", 20, str(tmp_path)),
        "need --enable-lora-embedding-modules": pairs[2][0],
        "above --max-expert-lora-rank": pairs[4][0],
    }
    limits = {"enable_lora_embedding_modules": False, "max_expert_lora_rank": 2}
    with engine(path, **ADAPTING | limits, enforce_eager=True) as llm:
        for cause, adapter in refused.items():
            with pytest.raises(ValueError, match=cause):
                llm.llm_engine.add_lora(adapter)
        check(llm, pairs[0], pairs[5])
