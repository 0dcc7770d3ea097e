"""Two ranks of a GPU's engine give one rank's answers. Here they are threads; the trial's tests
have them as processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch

from spectre_ray.engine.request import Sampling
from spectre_ray.models.ranks import Ranks
from tests.engine.driving import answers
from tests.support.gpu import FakeGpu, gpu_engine
from tests.support.memory_fleet import make_engine, make_request, plain

SHARDED = {
    "greedy": {},
    "temperature": {"sampling": Sampling(1.5, seed=1)},
    "top_k and top_p": {"sampling": Sampling(1.5, 0.9, 5, seed=2)},
    "min_p": {"sampling": Sampling(2, min_p=0.2)},
    "penalties": {"sampling": Sampling(repetition_penalty=9, frequency_penalty=-9)},
    "bias": {"sampling": Sampling(logit_bias={7: 100, 200: 100, 258: 100}, frequency_penalty=50)},
    "grammar": {"grammar": "start: /[a-c][à-ÿ][a-c][à-ÿ]/"},
}
GATHERED = {
    "top_p alone": {"sampling": Sampling(1.5, top_p=0.8, seed=3)},
    "logprobs": {"logprobs": 2, "sampling": Sampling(frequency_penalty=1)},
}


class Threads(Ranks):
    count = 2

    def __init__(self, index, table, barrier, calls):
        self.index, self._table, self._barrier, self._calls = index, table, barrier, calls
        self.logits_shared = []  # how many rows of them, in each gather that was not of candidates

    def all_reduce(self, x):
        return sum(self._gather(x))

    def all_gather(self, x):
        self.logits_shared += [len(x)] * (x.shape[1] > 10)
        return torch.cat(self._gather(x), dim=1)

    def least(self, value):
        return min(self._gather(value))

    def announce(self, call, arrays):
        if not self.index:
            self._calls.put((call, [each.copy() for each in arrays]))

    def hear(self):
        if not (call := self._calls.get()):
            raise EOFError
        return call

    def _gather(self, x):
        self._table[self.index] = x
        self._barrier.wait()
        parts = list(self._table)
        self._barrier.wait()
        return parts


@pytest.fixture
def split(monkeypatch, reference_kernels, tiny):
    """Rank 0 and its engine."""
    monkeypatch.setenv("SPECTRE_TORCH_PATH", "graphs")  # which cannot hold a thread's wait
    shared = [None] * 2, threading.Barrier(2, timeout=100), (calls := SimpleQueue())
    with ThreadPoolExecutor(1) as pool:
        follower = pool.submit(gpu_engine, tiny, FakeGpu(), ranks=Threads(1, *shared))
        try:
            yield (first := Threads(0, *shared)), gpu_engine(tiny, FakeGpu(), ranks=first)
        finally:
            calls.put(None)
        assert isinstance(follower.exception(), EOFError)


def test_ranks_pick_one_ranks_tokens_and_share_only_candidates_where_they_can(split, tiny):
    (rank, engine), alone = split, make_engine(tiny)

    for kind, options in (SHARDED | GATHERED).items():
        request, rank.logits_shared = make_request(0, 6, **options), []
        assert plain(engine, request).tokens == plain(alone, request).tokens, kind
        assert bool(rank.logits_shared) == (kind in GATHERED), kind


def test_a_request_for_logprobs_gathers_only_its_own_row(split, tiny):
    kinds = SHARDED["penalties"], GATHERED["logprobs"], SHARDED["bias"]
    (rank, engine), requests = split, [make_request(n, 8, 3, **k) for n, k in enumerate(kinds)]

    ours, cpus = (answers(each, *requests) for each in (engine, make_engine(tiny)))

    assert [ours[r.id].tokens for r in requests] == [cpus[r.id].tokens for r in requests]
    assert rank.logits_shared == [1] * 8
