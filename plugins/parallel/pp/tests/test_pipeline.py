"""Two stages, as real processes."""

import time

import pytest
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from vllm_cairn import StartupError
from vllm_cairn_testkit.architectures import check_architecture
from vllm_cairn_testkit.engines import engine, generate
from vllm_cairn_testkit.reference import Reference
from vllm_cairn_testkit.scenarios import random_prompt


def test_every_scenario_matches_transformers(tiny_windowed, monkeypatch):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1,3")
    counters = check_architecture(tiny_windowed, Reference(tiny_windowed), pipeline_parallel_size=2)
    assert counters["pipeline_bytes_sent"] > 0


def test_requests_give_the_single_ranks_answers(tiny_llama):
    kinds = [
        {"temperature": 0},
        {"repetition_penalty": 1.5, "top_k": 20},
        {"prompt_logprobs": 0},
        {"structured_outputs": StructuredOutputsParams(regex="[a-f]{9}")},
    ]

    def answers(stages):
        params = [SamplingParams(max_tokens=12, seed=1, **kind) for kind in kinds]
        with engine(tiny_llama, pipeline_parallel_size=stages, max_num_batched_tokens=16) as llm:
            outputs = generate(llm, [random_prompt(n, 256, n) for n in (1, 7, 40, 3)], params)
        scores = [e.logprob for place in outputs[2].prompt_logprobs[1:] for e in place.values()]
        return [output.outputs[0].token_ids for output in outputs], scores

    (tokens, scores), (expected, expected_scores) = answers(2), answers(1)
    assert tokens == expected
    assert scores == pytest.approx(expected_scores, abs=2e-3)


def test_the_first_stage_runs_a_batch_while_the_last_is_busy_with_the_one_before(
    tiny_llama, tmp_path
):
    def instrument(worker):
        begun = []

        def begin(*_):
            begun.append(None)
            (tmp_path / f"stage {worker.rank} began {len(begun)}").touch()
            deadline = time.monotonic() + 120
            while worker.rank == 1 and not (tmp_path / "stage 0 began 2").exists():
                assert time.monotonic() < deadline, "the first stage waits for the last"
                time.sleep(0.01)

        worker.get_model().register_forward_pre_hook(begin)

    arguments = {"pipeline_parallel_size": 2, "max_num_batched_tokens": 8, "enforce_eager": True}
    with engine(tiny_llama, **arguments) as llm:
        llm.collective_rpc(instrument)
        # Each fills a batch, so the first has a token on its way when the second starts.
        outputs = generate(llm, [[1] * 8, [2] * 8], SamplingParams(max_tokens=3, ignore_eos=True))
    assert [len(output.outputs[0].token_ids) for output in outputs] == [3, 3]
    assert (tmp_path / "stage 1 began 2").exists()


def test_a_stage_that_fails_ends_the_engine_instead_of_hanging(tiny_llama):
    def sabotage(worker):
        if worker.rank == 0:
            worker.get_model().register_forward_pre_hook(lambda *_: 1 / 0)

    with engine(tiny_llama, pipeline_parallel_size=2, enforce_eager=True) as llm:
        llm.collective_rpc(sabotage)
        with pytest.raises(RuntimeError):
            generate(llm, [[1, 2]], SamplingParams(max_tokens=3))


@pytest.mark.parametrize("cuts", ["2", "1,2", "3,-1", "1;1", "", "0,2"])
def test_a_partition_that_does_not_fit(tiny_llama, monkeypatch, cuts):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", cuts)
    with (
        pytest.raises(StartupError, match="such as 1,1"),
        engine(tiny_llama, pipeline_parallel_size=2),
    ):
        pass


def test_more_stages_than_layers(tiny_llama):
    with (
        pytest.raises(StartupError, match="nearest that works is --pipeline-parallel-size 2"),
        engine(tiny_llama, pipeline_parallel_size=3),
    ):
        pass
