"""The ledger, the batch and the cache index."""

import pytest
import torch
from vllm import SamplingParams

from vllm_cairn.caches import CacheLayout, CacheShape, lay_out_pages
from vllm_cairn.checks import row_over
from vllm_cairn.indexes import PageIndex
from vllm_cairn.ledger import Ledger, NewRequest, RequestUpdate, Schedule, StepResult
from vllm_cairn.step import Batch
from vllm_cairn_testkit.devices import plain_device


def arrival(name, tokens, **params):
    return NewRequest(name, SamplingParams(**params), tokens, len(tokens), 0, [[1]])


@pytest.fixture
def device():
    return plain_device(max_requests=2, max_tokens=16, max_length=24)


def test_a_commit_takes_effect_when_its_request_next_runs(device):
    ledger = Ledger(device)
    ledger.admit(Schedule({}, [arrival("a", [5, 6])]))
    request = ledger["a"]
    ledger.commit(StepResult([request], torch.tensor([7])))
    assert request.length == 2

    ledger.admit(Schedule({"a": 1}, progress=[RequestUpdate("a", 2, [[9]])]))
    assert (request.length, request.computed, request.blocks[0].tolist()) == (3, 2, [1, 9])
    assert ledger.tokens[request.row, :3].tolist() == [5, 6, 7]


@pytest.mark.parametrize("successor", ["a", "b"], ids=["same request", "another request"])
def test_a_result_for_a_row_that_was_reused_is_dropped(device, successor):
    ledger = Ledger(device)
    ledger.admit(Schedule({}, [arrival("a", [5])]))
    old = ledger["a"]
    ledger.admit(Schedule({}, [arrival(successor, [1, 2, 3])], departures=["a"]))
    ledger.commit(StepResult([old], torch.tensor([99])))
    new = ledger[successor]
    ledger.commit(
        StepResult([new], torch.tensor([4]))
    )  # Results go in by age, so this brings the stale one.
    ledger.admit(Schedule({successor: 1}))

    assert new.row == old.row
    assert (new.length, ledger.tokens[new.row, :4].tolist()) == (4, [1, 2, 3, 4])


def test_a_result_is_not_waited_for_until_it_is_needed_or_old(device):
    ledger, waited = Ledger(device), []
    ledger.admit(Schedule({}, [arrival("a", [5]), arrival("b", [6])]))

    def commit(name):
        ledger.commit(StepResult([ledger[name]], torch.tensor([7]), [lambda: waited.append(name)]))

    commit("a")
    ledger.admit(Schedule({"b": 1}))
    commit("b")
    assert waited == []
    ledger.admit(Schedule({"a": 1}))
    assert (waited, ledger["a"].length, ledger["b"].length) == (["a"], 2, 1)
    commit("a")
    ledger.admit(Schedule({"c": 1}, [arrival("c", [5])], departures=["a", "b"]))
    commit("c")
    ledger.admit(Schedule({}))
    assert waited == ["a", "b"]


def test_rows_are_returned_and_unknown_departures_ignored(device):
    ledger = Ledger(device)
    for turn in range(5):
        leaving = [f"{turn - 1}a", f"{turn - 1}b"]
        ledger.admit(Schedule({}, [arrival(f"{turn}{x}", [1]) for x in "ab"], departures=leaving))
        assert {ledger[f"{turn}a"].row, ledger[f"{turn}b"].row} == {0, 1}


def test_requests_without_a_seed_differ_but_ranks_agree(device):
    def seeds():
        ledger = Ledger(device)
        ledger.admit(Schedule({}, [arrival("a", [1]), arrival("b", [1])]))
        return ledger["a"].seed, ledger["b"].seed

    assert len(set(seeds())) == 2
    assert seeds() == seeds()


def test_the_index_splits_scheduler_blocks_into_kernel_blocks(device):
    index = PageIndex(device, group=0, scheduler_block=8, block_size=4)
    view = Batch((row_over([3, 1], 6, 4), row_over([2], 0, 1))).padded([2])
    index.update(view)

    assert view.positions.tolist() == [6, 7, 8, 9, 0, 0, 0]
    assert index.slots[:7].tolist() == [30, 31, 8, 9, 16, -1, -1]
    assert index.blocks[0, :4].tolist() == [6, 7, 2, 3]
    assert index.lengths.tolist() == index.host_lengths == [10, 1, 0]
    assert index.query_starts.tolist() == index.host_query_starts == [0, 4, 5, 7]


@pytest.mark.parametrize("apart", [False, True])
def test_keys_and_values_cover_their_pages_without_overlap(apart):
    shape = CacheShape(heads=2, key_width=3, value_width=5, dtype=torch.float32)
    pages = torch.zeros(3, 8 * 2 * 8 * 4, dtype=torch.uint8)
    layout = CacheLayout(4, key_order="thw" if apart else "hwt", separate_kv=apart)
    keys, values = lay_out_pages(pages, shape, layout, block_size=8)
    assert (keys.shape, values.shape) == ((6, 4, 2, 3), (6, 4, 2, 5))

    keys += 1
    values += 2
    assert pages.view(torch.float32).unique(return_counts=True)[1].tolist() == [144, 240]
    assert keys.is_contiguous() == values.is_contiguous() == apart
    if not apart:
        assert keys.stride(1) == 1
        keys[2:4], values[2:4] = 0, 0
        assert not pages[1].any()
