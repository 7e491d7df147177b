"""The feature matrix's planning, narrowing, records, table and processes, without engines."""

import math
import subprocess
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import attrs
import numpy as np
import psutil
import pytest

sys.path.insert(0, str(Path(__file__).parent.parent))  # The matrix is never installed.

from matrix import table
from matrix.answers import Answer, Transcript, mismatch
from matrix.campaign import complete
from matrix.children import ChildError, Job, Nursery
from matrix.families import BY_NAME
from matrix.features import FEATURES
from matrix.narrowing import narrow
from matrix.outcomes import Outcome, Status
from matrix.planner import plan
from matrix.results import Results
from matrix.runs import MOST_RANKS, all_pairs, is_run, pairs_of, ranks
from matrix.verdicts import Report

PAIRS = all_pairs()
CRASH = Outcome(Status.FAILED, "KeyError: 3")
NO_STAGES = Outcome(Status.CAIRN_REFUSED, "No stages | none.", early=True)
NO_HEADS = Outcome(Status.VLLM_REFUSED, "Too few heads.", early=True)


def of(names):
    return frozenset(names.split())


class World:
    """Engines that meet an obstacle whenever they have all of its features."""

    def __init__(self, obstacles):
        self.obstacles, self.attempts = obstacles, []

    def __call__(self, run, early):
        assert is_run(run)
        self.attempts.append((run, early))
        for names, outcome in self.obstacles.items():
            if of(names) <= run and (outcome.early or not early):
                return outcome
        return Outcome(Status.CONFIGURED if early else Status.PASSED)


def measured(folder, world, only=None):
    results = Results(folder / "results", "key")
    pairs = [pair for pair in PAIRS if not only or only in pair]
    complete(pairs, results, world, lambda line: None)
    return Report.of(pairs, results)


def test_only_alternatives_and_absent_parts_are_left_out():
    for names in "llama gemma2", "ngram dspark", "full piecewise", "llama ep", "mamba2 images":
        assert of(names) not in PAIRS
    for names in "mamba2 dcp", "images mtp", "sp pcp", "pp draft_model", "kimi_k3 lora":
        assert of(names) in PAIRS


def test_no_feature_is_active_without_evidence():
    assert [name for name, feature in FEATURES.items() if feature.active(Counter())] == []


def test_a_plan_covers_every_pair_with_few_small_runs():
    runs = plan(PAIRS, [])
    assert set().union(*map(pairs_of, runs)) == set(PAIRS)
    assert all(is_run(run) and ranks(run) <= MOST_RANKS for run in runs)
    # No two of these can share a run.
    fewest = sum({FEATURES[name].kind for name in pair} == {"family", "drafter"} for pair in PAIRS)
    fewest += sum(  # Nor can these, with each other or with those.
        FEATURES[name].noisy and not pair.isdisjoint(BY_NAME) for pair in PAIRS for name in pair
    )
    assert len(runs) < 1.4 * fewest


def test_a_noisy_run_vouches_only_for_the_noisy_feature():
    assert pairs_of(of("llama w8a8 pp")) == {of("llama w8a8"), of("pp w8a8")}
    assert pairs_of(of("llama w8a8 tp pp")) == {of("tp w8a8")}
    assert pairs_of(of("qwen3_moe w8a8 dp")) == set()


def test_a_plan_goes_around_what_it_must_avoid():
    wanted = [of("qwen3_moe dcp"), of("pp draft_model")]
    (run,) = plan(wanted, [of("qwen3_moe dcp pcp"), of("pp draft_model")])
    assert run == of("qwen3_moe dcp tp")


@pytest.mark.parametrize(
    ("names", "culprits"),
    [
        ("pp eagle", "pp eagle"),
        ("deepseek_v3 sleep", "deepseek_v3 sleep"),
        ("async lora full", "async lora full"),
        ("sp lora", "tp sp lora"),
        ("deepseek_v3", "deepseek_v3"),
    ],
)
def test_narrowing_finds_the_culprits_and_what_they_need(names, culprits):
    run, world = (
        of("deepseek_v3 eagle tp pp sp ep dcp full async lora sleep"),
        World({names: CRASH}),
    )
    finding = narrow(run, CRASH, world)
    assert finding.culprits == of(culprits)
    assert finding.run == of(culprits) | {"deepseek_v3"}
    assert len(set(world.attempts)) < 2 * len(run)


def test_narrowing_follows_one_refusal_of_two_and_starts_no_engine():
    world = World({"pp eagle": NO_STAGES, "lora": attrs.evolve(NO_STAGES, message="No adapters.")})
    finding = narrow(of("llama eagle pp tp lora async"), NO_STAGES, world)
    assert (finding.culprits, finding.outcome) == (of("pp eagle"), NO_STAGES)
    assert all(early for _, early in world.attempts)


def test_refusals_cost_only_their_own_pairs(tmp_path):
    world = World({"pp draft_model": NO_STAGES, "gemma2 dcp": NO_HEADS, "mtp dp async": NO_STAGES})
    report = measured(tmp_path, world)
    others = {pair: each.word for pair, each in report.verdicts.items() if each.word != "passes"}
    assert others == {of("pp draft_model"): "refused by Cairn", of("gemma2 dcp"): "refused by vLLM"}
    assert report.share == (len(PAIRS) - 2) / (len(PAIRS) - 1)
    assert report.is_settled

    page = table.page(report, "vLLM 1")
    assert f"{len(PAIRS) - 2} of the {len(PAIRS) - 1} pairs" in page
    assert r"| Draft model + PP | refused by Cairn, because: No stages \| none. |" in page
    assert "| Gemma 2 + DCP | refused by vLLM, because: Too few heads. |" in page
    row = next(line for line in page.splitlines() if line.startswith("| DCP |"))
    cells = dict(zip(BY_NAME, row.strip("| ").split(" | ")[1:], strict=True))
    assert cells == dict.fromkeys(BY_NAME, "✓") | {"gemma2": "[V](#refused)"}


def test_a_failing_pair_is_shown_with_the_run_that_repeats_it(tmp_path):
    report = measured(tmp_path, World({"mamba2 sleep": CRASH}), only="sleep")
    assert report.counts == {"passes": len(report.verdicts) - 1, "fails": 1}
    assert not report.is_settled
    line = "| Mamba2 + Sleep | failed, because: KeyError: 3 | `--run mamba2,sleep` |"
    assert line in table.page(report, "vLLM 1")


def test_three_that_fail_together_count_although_their_pairs_pass(tmp_path):
    results = Results(tmp_path / "results", "key")
    results.add(of("llama pp async lora"), CRASH)
    assert not Report.of([], results).is_settled
    report = measured(tmp_path, World({"pp async lora": CRASH}), only="lora")
    assert (report.share, report.is_settled) == (1, False)
    assert "| PP + Async scheduling + LoRA | failed" in table.page(report, "vLLM 1")


def test_a_pair_does_not_count_if_a_feature_was_idle(tmp_path):
    idle = Outcome(Status.IDLE, "Not active: preemption.", of("preemption"))
    report = measured(tmp_path, World({"mamba2 preemption": idle}), only="mamba2")
    unknown = [pair for pair, each in report.verdicts.items() if each.word != "passes"]
    assert (unknown, report.counts["unknown"]) == ([of("mamba2 preemption")], 1)
    assert not report.is_settled


def test_an_interrupted_campaign_repeats_nothing(tmp_path):
    world = World({"pp draft_model": NO_STAGES, "pp mamba2": CRASH})

    def one_attempt():
        allowed = len(world.attempts) + 1

        def attempt(run, early):
            if len(world.attempts) == allowed:
                raise KeyboardInterrupt
            return world(run, early)

        try:
            return measured(tmp_path, attempt, only="pp")
        except KeyboardInterrupt:
            with (tmp_path / "results").open("a") as file:
                file.write('\n{"key": "ke')  # As if it had been killed.

    report = next(filter(None, (one_attempt() for _ in range(100))))
    assert len(set(world.attempts)) == len(world.attempts) > 10
    assert (report.counts["unknown"], report.counts["fails"]) == (0, 1)


def test_stale_results_count_only_if_asked_and_then_the_page_says_so(tmp_path):
    old = Results(file := tmp_path / "results", "old")
    old.add(of("llama tp"), Outcome(Status.PASSED))
    old.add(of("llama pp"), CRASH)
    fresh, lenient = Results(file, "new"), Results(file, "new", keep_passes=True)
    assert (fresh.passing(), fresh.ignored) == (set(), 2)
    assert Report.of(PAIRS, fresh).counts == {"unknown": len(PAIRS)}
    assert (lenient.passing(), lenient.unexplained()) == ({of("llama tp")}, [])
    assert "earlier sources: 1" in table.page(Report.of(PAIRS, lenient), "vLLM 1")


@pytest.mark.parametrize(
    ("tokens", "values", "exact", "noisy"),
    [
        ([1, 2, 3], [-1, -1, -1.001], True, True),
        ([1, 2, 3], [-1, -1, -1.01], False, True),
        ([1, 2, 3], [-1, math.nan, -1], False, False),
        ([1, 2, 4], [-1, -1, -1], False, True),
        ([1, 2], [-1, -1], False, True),
        ([1, 4, 4], [-1, -6, -1], False, False),
    ],
)
def test_the_comparison(tokens, values, exact, noisy):
    plain = {"one": Answer([1, 2, 3], [{0: -1, 9: -math.inf}] * 3)}
    ours = Answer(tokens, [{0: value, 9: -math.inf} for value in values])
    both = Transcript({"one": ours}, {}, 2e-3), Transcript(plain, {}, 2e-3)
    assert [mismatch(*both, of(run)) is None for run in ("llama", "llama w8a8")] == [exact, noisy]


@pytest.mark.parametrize(("factor", "passes"), [(1.01, True), (1.05, False), (math.nan, False)])
def test_a_share_with_one_wrong_scale_fails(factor, passes):
    whole = np.random.default_rng(0).normal(size=(12, 64))
    share = whole[[2, 3, 8, 9], 32:]
    share[2] *= factor
    both = (Transcript({}, {}, 2e-3, [("up", each)]) for each in (share, whole))
    assert (mismatch(*both, of("llama w4a16 tp")) is None) == passes


def has_ended(pid):
    try:
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE or process.wait(2) is None
    except psutil.NoSuchProcess:
        return True
    except psutil.TimeoutExpired:
        return process.status() == psutil.STATUS_ZOMBIE


def test_a_child_answers_fails_dies_or_is_ended_with_its_own_children(tmp_path):
    log = tmp_path / "log"
    with closing(Nursery({"FRUIT": "pear"}, [])) as nursery:
        assert nursery.call(Job("os:getenv", ("FRUIT",), log, 60)) == "pear"
        with pytest.raises(ChildError, match="ValueError: invalid literal"):
            nursery.call(Job("builtins:int", ("x",), log, 60))
        with pytest.raises(ChildError, match="died"):
            nursery.call(Job("os:_exit", (1,), log, 60))
        with pytest.raises(ChildError, match="no answer within 1 s"):
            nursery.call(Job("os:system", ("trap '' USR2; sleep 60 & echo $!; wait",), log, 1))
        assert has_ended(int(log.read_text().split()[0]))
        assert "in _work" in log.read_text(), "the log does not say where it hung"


def test_a_child_ends_when_the_matrix_is_killed(tmp_path):
    script = f"""
import os, pathlib
from matrix.children import Job, Nursery
command = f"echo $$; kill -9 {{os.getpid()}}; exec sleep 60"
Nursery({{}}, []).call(Job("os:system", (command,), pathlib.Path("{tmp_path}/log"), 60))
"""
    killed = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent.parent)
    assert killed.returncode == -9
    assert has_ended(int((tmp_path / "log").read_text()))
