"""Tiny pooling models against transformers."""

from itertools import chain
from unittest import mock

import attrs
import pytest
import torch
from torch.nn.functional import normalize
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification
from vllm import PoolingParams

from vllm_cairn.checks import randomized
from vllm_cairn_pooling._attention import EncoderAttention
from vllm_cairn_pooling._runner import PoolingRunner
from vllm_cairn_testkit.checkpoints import byte_tokenizer
from vllm_cairn_testkit.engines import engine, portable_operations, refusal, statistics
from vllm_cairn_testkit.scenarios import random_prompt

SIZES = {"vocab_size": 257, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 260}
GRAPHS = {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [8, 48]}
# Replayed with and without padding, and then too large for any graph, with rows of several blocks.
BATCHES = [[8], [1, 30, 7], [200, 3, 131, 33]]
BY_TOKEN = {"pooler_config": {"task": "token_embed"}}
NO_STAGES = "Pipeline parallelism is not supported for this model"


def tiny_encoder(folder, model_type, maker=AutoModel, **config):
    made = AutoConfig.for_model(model_type, **SIZES, **config)
    model = randomized(maker.from_config(made, attn_implementation="eager"))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder), model


def prompts_of(lengths):
    return [[2 + token for token in random_prompt(length, 250, length)] for length in lengths]


def encode(llm, prompts, task, params=None):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.encode(requests, params, pooling_task=task, use_tqdm=False)
    return [output.outputs.data for output in outputs]


@pytest.mark.parametrize(
    ("dtype", "limit"), [("float32", 1e-5), pytest.param("float16", 5e-3, marks=pytest.mark.slow)]
)
@torch.no_grad()
def test_embeddings_of_xlm_roberta(tmp_path, dtype, limit):
    path, model = tiny_encoder(tmp_path, "xlm-roberta")
    with engine(path, dtype=dtype, compilation_config=GRAPHS) as llm:
        for prompts in map(prompts_of, BATCHES):
            for prompt, found in zip(prompts, encode(llm, prompts, "embed"), strict=True):
                first = model(torch.tensor([prompt])).last_hidden_state[0, 0]
                assert (found - first / first.norm()).abs().max() < limit
        counters = statistics(llm)
    assert counters["graph_replays"] >= 2
    if dtype == "float16":
        assert "paged_attention" not in portable_operations(counters)


@torch.no_grad()
def test_a_cross_encoder_is_told_where_the_second_text_starts(tmp_path):
    path, model = tiny_encoder(tmp_path, "bert", AutoModelForSequenceClassification, num_labels=3)
    with engine(path, compilation_config=GRAPHS) as llm:
        for prompts in map(prompts_of, BATCHES):
            spans = [(len(prompt) // 3, len(prompt)) for prompt in prompts]
            params = [PoolingParams(extra_kwargs={"compressed_token_type_ids": s}) for s in spans]
            results = encode(llm, prompts, "classify", params)
            for prompt, (start, stop), found in zip(prompts, spans, results, strict=True):
                types = (torch.arange(stop)[None] >= start).long()
                expected = model(torch.tensor([prompt]), token_type_ids=types).logits[0]
                torch.testing.assert_close(found, expected.softmax(0), atol=1e-4, rtol=0)


def tiny_modernbert(folder):
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    return tiny_encoder(folder, "modernbert", local_attention=10, **tokens)


@torch.no_grad()
def errors_by_token(llm, model):
    prompts = [prompts_of(lengths) for lengths in BATCHES]
    params = PoolingParams(use_activation=False)
    pairs = (
        zip(batch, encode(llm, batch, "token_embed", params), strict=True) for batch in prompts
    )
    gaps = [found - model(torch.tensor([prompt]))[0][0] for prompt, found in chain(*pairs)]
    return torch.cat(gaps).abs()


@pytest.mark.parametrize(
    ("dtype", "limit"), [("float32", 1e-4), pytest.param("float16", 0.05, marks=pytest.mark.slow)]
)
def test_modernbert_sees_a_window_to_either_side(tmp_path, dtype, limit):
    path, model = tiny_modernbert(tmp_path)
    with engine(path, dtype=dtype, **BY_TOKEN, compilation_config=GRAPHS) as llm:
        assert errors_by_token(llm, model).max() < limit
        counters = statistics(llm)
    assert dtype == "float32" or "paged_attention" not in portable_operations(counters)


@pytest.mark.slow
def test_a_window_that_is_one_token_short_shows(tmp_path):
    (path, model), build = tiny_modernbert(tmp_path), EncoderAttention.__init__

    def faulty(layer, shape):
        build(layer, attrs.evolve(shape, window=shape.window and shape.window - 1))

    with (
        mock.patch.object(EncoderAttention, "__init__", faulty),
        engine(path, **BY_TOKEN, enforce_eager=True) as llm,
    ):
        assert errors_by_token(llm, model).max() > 1e-2


@pytest.mark.slow
def test_modernbert_is_refused_on_several_ranks(tmp_path, capfd):
    path, _ = tiny_modernbert(tmp_path)
    with (
        pytest.raises(NotImplementedError, match=NO_STAGES),
        engine(path, pipeline_parallel_size=2),
    ):
        pass
    with (
        pytest.raises(Exception) as caught,  # noqa: PT011
        engine(path, tensor_parallel_size=2, enforce_eager=True),
    ):
        pass
    assert "cannot share its heads among ranks" in "".join([str(caught.value), *capfd.readouterr()])


class BgeM3:
    def __init__(self, folder):
        self.path, self.model = tiny_encoder(
            folder, "xlm-roberta", bos_token_id=0, eos_token_id=256
        )
        self.heads = {"sparse": torch.nn.Linear(128, 1), "colbert": torch.nn.Linear(128, 128)}
        for name, head in self.heads.items():
            torch.save(randomized(head).state_dict(), folder / f"{name}_linear.pt")

    def engine(self, task, **options):
        overrides = {"architectures": ["BgeM3EmbeddingModel"]}
        return engine(self.path, hf_overrides=overrides, pooler_config={"task": task}, **options)

    @torch.no_grad()
    def check(self, llm, task):
        prompts = [[0, *each, 256] for each in prompts_of([1, 30, 131])]
        results = encode(llm, prompts, task, PoolingParams(use_activation=True))
        for prompt, found in zip(prompts, results, strict=True):
            states = self.model(torch.tensor([prompt])).last_hidden_state[0]
            weights = self.heads["sparse"](states[1:-1]).relu().flatten()
            expected = {
                "token_classify": weights,
                "token_embed": normalize(self.heads["colbert"](states[1:])),
                "embed&token_classify": torch.cat([normalize(states[:1])[0], weights]),
            }
            torch.testing.assert_close(found, expected[task], atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["token_classify", "token_embed", "embed&token_classify"])
def test_bge_m3s_sparse_weights_and_vectors_and_a_planted_fault(tmp_path, task):
    model, pool = BgeM3(tmp_path), PoolingRunner._pool

    def a_token_late(runner, batch, hidden):
        return pool(runner, batch, torch.cat([hidden[-1:], hidden[:-1]]))

    with model.engine(task, compilation_config=GRAPHS) as llm:
        model.check(llm, task)
        with (
            mock.patch.object(PoolingRunner, "_pool", a_token_late),
            pytest.raises(AssertionError, match="not close"),
        ):
            model.check(llm, task)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["token_embed", "embed&token_classify"])
def test_bge_m3_on_two_ranks_and_not_in_a_pipeline(tmp_path, task):
    model = BgeM3(tmp_path)
    with model.engine(task, tensor_parallel_size=2, compilation_config=GRAPHS) as llm:
        model.check(llm, task)
        ranks = llm.collective_rpc("cairn_statistics")
    assert len(ranks) == 2
    with (
        pytest.raises(NotImplementedError, match=NO_STAGES),
        model.engine(task, pipeline_parallel_size=2),
    ):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [{}, pytest.param({"pipeline_parallel_size": 2}, marks=pytest.mark.host)],
    ids=["alone", "pp2"],
)
@torch.no_grad()
def test_every_token_of_a_decoder_across_chunks(tiny_qwen3, layout):
    model, prompts = AutoModel.from_pretrained(tiny_qwen3), prompts_of([70, 5, 41])
    options = {"runner": "pooling", "pooler_config": {"task": "token_embed"}, **layout}
    with engine(tiny_qwen3, max_num_batched_tokens=32, compilation_config=GRAPHS, **options) as llm:
        results = encode(llm, prompts, "token_embed", PoolingParams(use_activation=False))
    for prompt, found in zip(prompts, results, strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("flag", ["enable_chunked_prefill", "enable_prefix_caching"])
def test_cutting_an_encoders_prompts_is_refused(tmp_path, flag):
    path, _ = tiny_encoder(tmp_path, "xlm-roberta")
    assert flag.replace("_", "-") in refusal(path, **{flag: True})


def test_roberta_has_no_positions_for_its_last_two_rows(tmp_path):
    path, _ = tiny_encoder(tmp_path, "xlm-roberta")
    with engine(path, max_model_len=None, enforce_eager=True) as llm:
        assert llm.model_config.max_model_len == 258
    assert "--max-model-len 258" in refusal(path, max_model_len=260)
