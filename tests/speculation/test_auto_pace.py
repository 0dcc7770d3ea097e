"""At a GPU's pace, `auto` fits its drafting to each pass, and keeps the host's work inside it."""

from itertools import pairwise

import numpy as np
import pytest

from spectre_ray.emulation.costs import typed
from spectre_ray.emulation.runners import ScriptedRunner
from spectre_ray.emulation.script import RandomScript
from spectre_ray.engine.setup import GPU_FREE_TOKENS
from spectre_ray.speculation.copying import Copier
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.tools.sim.network import Network, Node
from tests.speculation.machines import SYNTHETIC_TARGET_MS, make_requests
from tests.support.memory_fleet import scripted_engine

LATENCY_S = 4e-4


class GpuPair:
    """Warm, and in mid-answer."""

    def __init__(self, rows, pass_ms=SYNTHETIC_TARGET_MS, step_ms=1.2, acceptance=0.8):
        self.network = Network(LATENCY_S)
        self.node = self._add("target", pass_ms, acceptance)
        drafter = self._add("drafter", {1: step_ms, 256: step_ms}, acceptance)
        self.network.pair((self.node, drafter))
        self.target = self.node.worker.target
        self.node.submit(*make_requests(rows, 2000, interval_s=60))
        self.rounds(60)

    def rounds(self, count):
        rounds = []
        while len(rounds) < count:
            passes = self.node.passes
            self.network.advance()
            rounds += [self.target._last] * (self.node.passes - passes)
        return rounds

    def _add(self, name, timings, acceptance):
        limits = {"max_model_len": 2048, "max_batch_tokens": 2048, "max_running_requests": 64}
        engine = scripted_engine(acceptance, kv_blocks=8192, free_tokens=GPU_FREE_TOKENS, **limits)
        seconds = typed(timings, on_gpu=True).seconds
        return Node(self.network, name, engine, seconds, Borrowing(), Lending(), is_async=True)


def test_a_look_ahead_is_cut_to_fit_a_pass_that_verifies_no_draft():
    rounds = GpuPair(1, {1: 6, 8: 12, 128: 22, 2048: 70}).rounds(200)
    steps = {True: [], False: []}
    for before, after in pairwise(rounds):
        if before.ahead and after.exchanges:
            steps[bool(before.plan.drafted.any())].append(after.exchanges[0].steps)
    assert np.median(steps[False]) == 4 < np.median(steps[True])  # as 6 ms hold, with the channel


def test_tokens_that_get_cheaper_are_priced_at_the_size_of_the_pass():
    experts = {1: 6, 16: 15, 32: 19.5, 64: 21.5, 128: 22, 2048: 30}
    rounds = GpuPair(32, experts).rounds(30)
    assert np.median([each.choice.prices[0] for each in rounds if each.choice.drafting]) < 0.1


def test_plain_passes_are_timed_again_where_drafts_seem_to_gain_little():
    rounds = GpuPair(16, {1: 20, 16: 21, 2048: 1500}).rounds(400)
    assert 0.8 < np.mean([each.plan.drafted.any() for each in rounds]) < 1
    assert sum(not each.choice.drafting for each in rounds) >= 3


def test_plain_passes_are_rare_where_drafts_gain_much():
    assert all(each.plan.drafted.any() for each in GpuPair(16).rounds(200))


def test_a_cheap_probe_comes_once_a_second():
    pair = GpuPair(4, acceptance=0.0)
    pair.rounds(100)
    assert 3 <= sum(each.waited for each in pair.rounds(250)) <= 10  # in five seconds


def test_a_look_ahead_is_read_during_the_pass_and_its_way_there_and_back_is_counted():
    pair = GpuPair(8, step_ms=4)
    for _ in range(20):
        assert pair.rounds(1)[0].ahead
        assert not pair.node.target_port.inbox
    (drafter,) = pair.target.controller.estimates.drafters.values()
    assert drafter.overhead_s.value == pytest.approx(2 * LATENCY_S, rel=0.3)


def test_the_lookup_of_copies_waits_for_the_pass_until_they_pay(monkeypatch):
    pair, propose, launched = GpuPair(4), Copier.propose, []

    def noting(copier, rows):
        launched.append(pair.node.passes)
        return propose(copier, rows)

    monkeypatch.setattr(Copier, "propose", noting)
    pair.network.pair()
    for _ in range(200):
        pair.rounds(1)
        if launched[-1] == pair.node.passes:
            break
    assert launched[-1] == pair.node.passes

    class Looping(RandomScript):
        def answers(self, requests, positions):
            return super().answers(requests, positions % 20)

    pair.node.runner.runner = ScriptedRunner(Looping(pair.node.runner.runner.script.words))
    assert pair.rounds(40)[-1].picks.counts.min() > 4
    assert launched[-1] == pair.node.passes - 1
