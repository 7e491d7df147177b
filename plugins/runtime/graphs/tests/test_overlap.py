"""vLLM's own work beside a replay, on a device that can leave one running."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate

PROMPTS = [[5, 6, 7], [9] * 40, [3]]
PARAMS = SamplingParams(max_tokens=24, seed=1, logprobs=2, prompt_logprobs=1, ignore_eos=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("overlap"), "llama")


def results(outputs):
    return [(o.outputs[0].token_ids, o.outputs[0].logprobs, o.prompt_logprobs) for o in outputs]


def is_left_running(worker):
    return worker._device.library._unfinished is not None


def test_a_step_is_left_running_and_gives_the_same(model):
    options = {"additional_config": {"cpu_threads": 2}}
    with engine(model, async_scheduling=False, **options) as llm:
        wanted = results(generate(llm, PROMPTS, PARAMS))
    with engine(model, **options) as llm:
        assert results(generate(llm, PROMPTS, PARAMS)) == wanted

        core, seen = llm.llm_engine, []
        core.add_request("kept", {"prompt_token_ids": PROMPTS[0]}, PARAMS)
        core.add_request("dropped", {"prompt_token_ids": PROMPTS[2]}, PARAMS)
        for step in range(12):
            core.step()
            seen += llm.collective_rpc(is_left_running)
            if step == 5:
                core.abort_request(["dropped"])
            if step % 2:  # Whoever asks for the model may go on to change it.
                assert llm.apply_model(lambda model: None) == [None]
                assert llm.collective_rpc(is_left_running) == [False]
        assert all(seen)
        while core.has_unfinished_requests():
            outputs = core.step()
        assert outputs[0].outputs[0].token_ids == wanted[0][0]
