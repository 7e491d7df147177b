"""Which blocks a row's states go to."""

from unittest import mock

from vllm_cairn.checks import row_over
from vllm_cairn.step import Batch, Kind, Row
from vllm_cairn_mamba.states import StateIndex
from vllm_cairn_testkit.devices import plain_device


def test_drafts_go_on_where_the_accepted_state_lies():
    index = StateIndex(plain_device(4, 64, 1024, max_drafts=3), 0, 16, [])
    request, steps = row_over(range(1, 8), 3, 1).request, {}
    with mock.patch("vllm_cairn_mamba.states.move_states") as move:
        for start in 3, 6, 10, 14, 15:
            index.update(Batch((Row(Kind.VERIFY, request, start, 4),)))
            steps[start] = index.blocks[:4].tolist()
    assert [steps[start][0] for start in (6, 10, 14)] == [steps[3][2], steps[6][3], steps[10][3]]
    # Only the last token of a block has to be in a certain one.
    assert steps[14][1] == steps[15][0] == 1
    assert [call.args[1] for call in move.call_args_list] == [[(steps[14][0], 1)]]
    assert all(sorted(own) == [1, 2, 3, 4] for own in steps.values())
