"""The pacer against simulated drafters, on a clock that is noisy and that drifts."""

import random

import attrs
import pytest

from vllm_cairn_verify._pacing import Pacer

MOST = 7


@attrs.frozen
class World:
    """Times are in plain steps."""

    acceptance: float
    making: float = 0.2
    verifying: float = 0.03
    finding: float = 1.0
    reading: float = 0.0
    """To catch up on one step of a rest."""
    requests: int = 1
    has_prompts: bool = False


class Engine:
    def __init__(self, choose, drafted=lambda *_: None):
        self._choose, self._drafted, self._luck = choose, drafted, random.Random(0)
        self._now = self._steps = self._unread = 0
        self._made = {}

    def rate(self, world, steps=4000, limit=MOST):
        """A request's tokens in the time of a plain step. Each size is a batch of its own."""
        luck, tokens, spent = self._luck, 0, 0
        for _ in range(steps):
            self._steps += 1
            slowness = luck.gauss(1, 0.05) * (1 + self._steps % 2000 / 2000)
            made = self._made.get(world.requests, [0] * world.requests)
            stands = [[luck.random() < world.acceptance for _ in range(n)] for n in made]
            accepted = [[*own, False].index(False) for own in stands]
            step = 1 + world.verifying * sum(made)
            self._now += (step + 5 * (luck.random() < 0.01)) * slowness
            prompts = int(self._steps % 2 and world.has_prompts)
            depth = self._choose(self._now, limit, max(made), accepted, prompts)
            assert 0 <= depth <= limit

            made = [depth * (luck.random() < world.finding) for _ in range(world.requests)]
            reading = world.reading * self._unread * bool(depth)
            drafting = world.making * max(made) + reading
            self._now += drafting * slowness
            self._drafted(self._now, int(reading > 0), None)
            self._made[world.requests] = made
            self._unread = 0 if depth else min(self._unread + 1, 200)
            tokens, spent = tokens + 1 + sum(accepted) / world.requests, spent + step + drafting
        return tokens / spent


def paced():
    pacer = Pacer(MOST, lambda seconds: seconds)
    return Engine(pacer.next_depth, pacer.drafted)


def best_fixed(world, limit=MOST):
    return max(Engine(lambda *_, depth=depth: depth).rate(world) for depth in range(limit + 1))


GOOD, USELESS = World(0.7), World(0.05, reading=0.02)
CROWD = World(0.7, making=0.4, reading=0.2, requests=16)
COPYING, GUESSING = World(0.95, making=0), World(0.1, making=0, verifying=0.1, finding=0.3)
BUSY = attrs.evolve(CROWD, requests=15, has_prompts=True)


@pytest.mark.parametrize("world", [USELESS, CROWD, GUESSING, BUSY])
def test_drafts_that_do_not_pay_cost_next_to_nothing(world):
    assert Engine(lambda *_: MOST).rate(world) < 0.9
    assert paced().rate(world) > 0.97


@pytest.mark.parametrize("world", [GOOD, COPYING], ids=["good", "copying"])
def test_drafts_that_pay_get_about_the_best_depth(world):
    assert paced().rate(world) > 0.95 * best_fixed(world) > 1.3


@pytest.mark.parametrize(("bad", "good"), [(USELESS, GOOD), (GUESSING, COPYING)])
def test_it_follows_a_change_of_text(bad, good):
    engine = paced()
    for _ in range(2):
        assert engine.rate(bad) > 0.96
        assert engine.rate(good) > 0.88 * best_fixed(good)


def speed_up(prompt, answer, requests=1, hiccup=0):
    """Over plain steps, for rounds of requests whose prompts a draft model can put off."""
    pacer, luck, now = Pacer(MOST, lambda seconds: seconds), random.Random(0), 0
    verifying, reading, rounds = (0.03, 0.05, 300) if requests == 1 else (0.5, 0.01, 60)
    prefill = 4 * reading * prompt * requests
    for _ in range(rounds):
        now, done, unread, accepted, made = now + prefill, 1, prompt, [], 0
        while done < answer:
            depth = pacer.next_depth(now, MOST, made, accepted, 0 if accepted else requests)
            read, made, unread = (unread * requests, depth, 0) if depth else (0, 0, unread + 1)
            now += reading * read + 0.2 * made
            if read and accepted:
                now, hiccup = now + hiccup, 0
            burden = max(prompt / answer, unread / (answer - done))
            pacer.drafted(now, read * bool(accepted), burden)
            stood = [*(luck.random() < 0.7 for _ in range(made)), False].index(False)
            now, done, accepted = now + 1 + verifying * made, done + 1 + stood, [stood] * requests
    return rounds * (prefill + answer - 1) / now


@pytest.mark.parametrize("load", [(1024, 32), (2000, 2), (2000, 300, 16)])
def test_prompts_are_not_read_for_drafts_that_cannot_repay_it(load):
    assert speed_up(*load) > 0.97


@pytest.mark.parametrize(
    ("load", "least"), [((32, 128), 1.3), ((256, 512), 1.2), ((32, 128, 1, 200), 1.15)]
)
def test_prompts_are_read_for_drafts_that_repay_it(load, least):
    assert speed_up(*load) > least


@pytest.mark.parametrize(("burden", "depth"), [(None, MOST), (0.1, 0)])
def test_a_drafter_that_can_put_prompts_off_does_so_beside_a_running_request(burden, depth):
    pacer = Pacer(MOST, lambda seconds: seconds)
    pacer.drafted(0, 0, burden)
    assert pacer.next_depth(1, MOST, 0, [0], prompts=15) == depth


def test_each_size_of_batch_has_its_own_depth():
    engine = paced()
    rates = [engine.rate(world, steps=200) for _ in range(10) for world in (GOOD, CROWD)]
    assert min(rates[4::2]) > 1.2
    assert sorted(rates[5::2])[2] > 0.99


def test_batches_that_take_turns_as_in_a_pipeline_are_paced():
    engine, batches = paced(), [World(0.05, requests=size) for size in (1, 2)]
    rates = [engine.rate(each, steps=1) for _ in range(1000) for each in batches]
    assert sum(rates) / len(rates) > 0.96


def test_a_long_catching_up_does_not_end_the_trials():
    engine = paced()
    engine.rate(attrs.evolve(USELESS, reading=100), steps=100)
    engine.rate(GOOD, steps=4200)
    assert engine.rate(GOOD) > 1.3


@pytest.mark.parametrize("limit", [0, 1])
def test_the_schedulers_limit_holds(limit):
    assert paced().rate(COPYING, limit=limit) > 0.97 * best_fixed(COPYING, limit)


def test_ranks_with_other_clocks_choose_alike():
    sent = []
    first = Pacer(MOST, lambda seconds: sent.append(seconds) or seconds)
    second = Pacer(MOST, lambda seconds: sent.pop())

    def both(now, *step):
        depth = first.next_depth(now, *step)
        assert depth == second.next_depth(now**2, *step)
        return depth

    def drafted(now, *report):
        first.drafted(now, *report)
        second.drafted(now**2, *report)

    assert Engine(both, drafted).rate(GOOD) > 1.3
