"""What a draft model is expected to read, for each token that it could help to generate."""

from unittest import mock

import pytest

from vllm_cairn.drafting import Advance
from vllm_cairn.step import Kind, Row
from vllm_cairn_eagle._outlook import Outlook


def request(prompt, max_tokens):
    params = mock.Mock(max_tokens=max_tokens)
    return mock.Mock(prompt_length=prompt, arrival_length=prompt, params=params)


def after(request, generated, cached=0):
    request.length = request.prompt_length + generated - 1
    start = cached if generated == 1 else request.length - 1
    return [Advance(request, Row(Kind.PREFILL, request, start, request.length - start), 0, [7])]


def test_a_prompt_is_weighed_against_the_answer_that_is_allowed():
    outlook = Outlook(ledger := [request(1000, 20), request(1000, 20)])
    assert outlook.burden(after(ledger[0], 1), unread=0) == 50
    assert outlook.burden(after(ledger[1], 1, cached=900), unread=0) == 5


def test_a_backlog_is_weighed_against_the_rest_of_the_answer():
    outlook = Outlook(ledger := [request(10, 100)])
    outlook.burden(after(ledger[0], 1), unread=10)
    assert outlook.burden(after(ledger[0], 95), unread=105) == 21


def test_answers_are_expected_to_be_like_recent_ones_until_they_outlast_them():
    outlook = Outlook(ledger := [])
    for _ in range(60):
        ledger[:] = [request(1000, 4000)]
        outlook.burden(after(ledger[0], 1), unread=0)
        burden = outlook.burden(after(ledger[0], 20), unread=0)
    assert burden == pytest.approx(1000 / 30)
    assert outlook.burden(after(ledger[0], 2000), unread=0) < 1
