"""A connector that loads in the background, and fails in each way that it can."""

import pytest
from vllm import SamplingParams

from vllm_cairn_testkit.engines import engine, generate
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import random_prompt

# It promises a block for any request that names a call, and never writes one.
CONNECTOR = """
from vllm.distributed import get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1 import base

class Orders(base.KVConnectorMetadata):
    def __init__(self, loads):
        self.loads = loads

class Failing(base.KVConnectorBase_V1, base.SupportsHMA):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.loads, self.lost, self.done = {}, set(), set()

    def get_num_new_matched_tokens(self, request, computed):
        call = (request.sampling_params.extra_args or {}).get("fails")
        assert call != "match"
        return (128, True) if call else (0, False)

    def update_state_after_alloc(self, request, blocks, count):
        if count:
            call = request.sampling_params.extra_args["fails"]
            assert call != "allocate"
            self.loads[request.request_id] = call, blocks.get_block_ids()

    def build_connector_meta(self, output):
        loads, self.loads = self.loads, {}
        return Orders(loads)

    def meet(self, here):
        for name, (call, blocks) in self._get_connector_metadata().loads.items():
            if call == here == "lost":
                self.done.add(name)
                self.lost.update(block for group in blocks for block in group if block)
            elif call == here and get_tp_group().is_last_rank:
                raise ConnectionError(f"the peer of {name} is gone")
            elif here == "start" and not get_tp_group().is_last_rank and call != "lost":
                self.done.add(name)

    def start_load_kv(self, context, **options):
        self.meet("start")

    def get_finished(self, finished):
        self.meet("poll")
        self.meet("lost")
        done, self.done = self.done, set()
        return None, done

    def get_block_ids_with_load_errors(self):
        lost, self.lost = self.lost, set()
        return lost

    def wait_for_save(self):
        if self._get_connector_metadata().loads:
            raise OSError("the disk is full")

    def wait_for_layer_load(self, name): ...
    def save_kv_layer(self, *arguments, **options): ...
    def request_finished_all_groups(self, request, blocks):
        assert not request.sampling_params.extra_args
        return False, None
"""


def params(fails=None):
    extra = {"fails": fails} if fails else None
    return SamplingParams(max_tokens=4, ignore_eos=True, logprobs=3, seed=0, extra_args=extra)


@pytest.fixture
def failing(tmp_path, monkeypatch):
    (tmp_path / "failing_connector.py").write_text(CONNECTOR)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("vllm_cairn_kv_transfer._background.GRACE_SECONDS", 0.1)
    names = {"kv_connector": "Failing", "kv_connector_module_path": "failing_connector"}
    return {"kv_transfer_config": names | {"kv_role": "kv_consumer"}, "enforce_eager": True}


@pytest.mark.parametrize(
    "ranks", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.host], id="one of two ranks")]
)
def test_an_exception_harms_no_request(tiny_qwen3, failing, ranks):
    with engine(tiny_qwen3, tensor_parallel_size=ranks, **failing) as llm:
        for seed, calls in enumerate([["start"], ["poll"], ["start", "never", "start"]]):
            prompts = [random_prompt(140 + n, 256, 10 * seed + n) for n in range(len(calls) + 1)]
            outputs = generate(llm, prompts, [params(), *map(params, calls)])
            assert [each.outputs[0].finish_reason for each in outputs] == ["length"] * len(prompts)
            assert Reference(tiny_qwen3).worst_error(outputs) < TOLERANCE


def test_an_exception_in_the_scheduler_ends_only_its_request(tiny_qwen3, failing):
    with engine(tiny_qwen3, **failing) as llm:
        prompts = [random_prompt(140, 256, seed) for seed in range(3)]
        sound, *others = generate(llm, prompts, [params(), params("match"), params("allocate")])
        generate(llm, [[5]], params())
        assert llm.reset_prefix_cache()  # So no block is still held.
    assert all("connector cannot take" in each.outputs[0].stop_reason for each in others)
    assert Reference(tiny_qwen3).worst_error([sound]) < TOLERANCE


@pytest.mark.parametrize("policy", ["fail", "recompute"])
def test_lost_blocks_of_a_model_with_two_kinds_of_cache(tiny_windowed, failing, policy):
    failing["kv_transfer_config"]["kv_load_failure_policy"] = policy
    with engine(tiny_windowed, **failing) as llm:
        prompts = [random_prompt(140, 256, seed) for seed in range(2)]
        sound, lost = generate(llm, prompts, [params(), params("lost")])
    assert lost.outputs[0].finish_reason == ("error" if policy == "fail" else "length")
    answered = [sound] if policy == "fail" else [sound, lost]
    assert Reference(tiny_windowed).worst_error(answered) < TOLERANCE
