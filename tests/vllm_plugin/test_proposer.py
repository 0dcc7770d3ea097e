"""The plugin's drafts, from a real drafter, for a stand-in that keeps its requests as vLLM does."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

from spectre_ray.channel.lease import Address, Lease
from spectre_ray.channel.messages import Ask, Open, Spelling, decode, encode
from spectre_ray.controller.breaker import BreakerState
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import MAX_REQUESTS
from spectre_ray.models.turns import Turn
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.vllm_plugin import proposer as plugin
from spectre_ray.worker.commands import Assign
from spectre_ray.worker.status import target_status
from spectre_ray.worker.worker import Worker
from tests.support.checkpoints import VOCAB_SIZE, byte_tokenizer, write_checkpoint
from tests.support.memory_fleet import make_engine, make_request, plain

WIDTH, WINDOW, PASS_S = 4, 256, 0.02
LEASE = Lease("lease", "guest#1", "tail#1", "tcp", "", "", WINDOW, is_outside=True)


class Channel:
    """A port in memory."""

    def __init__(self):
        self.inbox, self.sent, self.peer, self.wait = [], [], None, lambda timeout_s: None

    def set_leases(self, leases):
        pass

    def send(self, lease_id, message):
        self.sent.append(message)
        self.peer.inbox.append((lease_id, decode(encode(message))))

    def receive(self, timeout_s=0):
        if timeout_s and not self.inbox:
            self.wait(timeout_s)
        arrived, self.inbox = self.inbox, []
        return arrived


class Vllm:
    """Its model is a list of the right tokens. Its drafter works during passes and waits."""

    def __init__(self, folder, drafter, monkeypatch, slots=8, **options):
        self.now, self.is_frozen, self.accepted, self.verified = 0.0, False, 0, 0
        self.port, theirs = Channel(), Channel()
        self.port.peer, theirs.peer, self.port.wait = theirs, self.port, self._wait
        engine, settings = make_engine(drafter), (Borrowing(), Lending())
        self.drafter = Worker(engine, *settings, Channel(), theirs, lambda: self.now, print)
        self._oracle, self._truth, self._drafts = make_engine(folder), {}, {}
        self.req_id_to_index, self._free = {}, list(range(slots))
        self.max_num_reqs, self.max_model_len, self.vocab_size = slots, WINDOW, VOCAB_SIZE
        self.device, self.max_seq_len = torch.device("cpu"), np.zeros(slots, np.int32)
        self.all_token_ids = SimpleNamespace(gpu=torch.zeros(slots, WINDOW, dtype=torch.int32))
        self.total_len = SimpleNamespace(gpu=torch.zeros(slots, dtype=torch.int32))

        link = SimpleNamespace(lock=threading.Lock())
        monkeypatch.setattr(plugin, "TargetPort", lambda *_: self.port)
        monkeypatch.setattr(plugin, "FleetLink", lambda *_: link)
        monkeypatch.setattr(plugin, "time", SimpleNamespace(monotonic=lambda: self.now))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        self.proposer = plugin.Proposer(_config(options), self, tokenizer, on_gpu=False)
        self.target = self.proposer._target

    @property
    def num_reqs(self):
        return len(self.req_id_to_index)

    @property
    def status(self):
        self.target.learn()
        return target_status(self.target, Address("", None, ""), self.now)

    @property
    def sessions(self):
        self._work()
        return len(self.drafter.drafter.sessions)

    def pair(self, *leases):
        self.drafter.obey(Assign(Policy.HYBRID, lend=leases))
        self.target.set_leases(leases)
        return self

    def add(self, number, known=0, max_tokens=60, name=None, **fields):
        request, name = make_request(number, max_tokens, **fields), name or f"r{number}"
        self._truth[name] = request.prompt + plain(self._oracle, request).tokens
        tokens = self._truth[name][: known or len(request.prompt)]
        self.req_id_to_index[name] = index = self._free.pop()
        self.all_token_ids.gpu[index, : len(tokens)] = torch.tensor(tokens)
        self.total_len.gpu[index], self.max_seq_len[index] = len(tokens), len(self._truth[name])
        self._drafts[name] = []
        extras = {"prompt_embeds": None, "mm_features": [], "sampling_params": request.sampling}
        tokens = {"prompt_token_ids": request.prompt, "prefill_token_ids": tokens}
        self.proposer.add(index, SimpleNamespace(req_id=name, **tokens, **extras))

    def drop(self, name, tell=True):
        """Returns its length."""
        if tell:
            self.proposer.remove({name})
        self._free.append(index := self.req_id_to_index.pop(name))
        return int(self.total_len.gpu[index])

    def step(self, names=None, width=WIDTH):
        names = names or list(self.req_id_to_index)
        indices = np.array([self.req_id_to_index[name] for name in names], np.int32)
        verified = np.array([len(self._drafts[name]) for name in names], np.int32)
        self._work()
        self.now += PASS_S
        sampled = torch.tensor(list(map(self._verify, names)), dtype=torch.int32)
        batch = SimpleNamespace(
            idx_mapping=torch.from_numpy(indices),
            idx_mapping_np=indices,
            num_scheduled_tokens=np.where(verified, 1 + verified, 10),
            num_draft_tokens_per_req=verified if verified.any() else None,
        )
        drafts = torch.zeros(len(names), WIDTH, dtype=torch.int64)
        self.proposer.propose(batch, sampled, drafts[:, :width])
        assert 0 <= drafts.min() <= drafts.max() < VOCAB_SIZE
        self._drafts |= zip(names, drafts[:, :width].tolist(), strict=True)
        for name, index in zip(names, indices.tolist(), strict=True):
            if self.total_len.gpu[index] == self.max_seq_len[index]:
                self.drop(name)

    def finish(self):
        """Returns the share of the drafts in these steps that were accepted."""
        self.accepted = self.verified = 0
        while self.req_id_to_index:
            self.step()
        return self.accepted / self.verified

    def _verify(self, name):
        index, draft = self.req_id_to_index[name], self._drafts[name]
        length = int(self.total_len.gpu[index])
        rest, count = self._truth[name][length:], 1
        while count < len(rest) and draft[:count] == rest[:count]:
            count += 1
        self.all_token_ids.gpu[index, length : length + count] = torch.tensor(rest[:count])
        self.total_len.gpu[index] += count
        self.accepted, self.verified = self.accepted + count - 1, self.verified + len(draft)
        return count

    def _work(self):
        while not self.is_frozen:
            self.drafter.turn()
            if not self.drafter.has_work:
                break

    def _wait(self, timeout_s):
        self._work()
        self.now += 0.001 if self.port.inbox else timeout_s


def _config(options):
    sizes = {"hidden_size": 64, "total_num_kv_heads": 2, "head_size": 16, "vocab_size": VOCAB_SIZE}
    sizes["total_num_hidden_layers"] = 2
    model = SimpleNamespace(
        **{f"get_{name}": lambda size=size: size for name, size in sizes.items()},
        served_model_name="guest",
        dtype=torch.bfloat16,
        max_model_len=WINDOW,
        hf_text_config=None,
    )
    options = {"fleet": "http://127.0.0.1:8000"} | options
    return SimpleNamespace(
        model_config=model,
        parallel_config=SimpleNamespace(world_size=1, pipeline_parallel_size=1),
        speculative_config=SimpleNamespace(
            speculator_options=options, num_speculative_tokens=WIDTH
        ),
    )


@pytest.fixture
def serve(tiny, monkeypatch):
    return lambda drafter=tiny, **options: Vllm(tiny, drafter, monkeypatch, **options)


@pytest.mark.parametrize("policy", ["ordinary", "hybrid", "parallel"])
def test_a_twins_drafts_are_accepted_and_the_ledger_agrees_with_the_engine(serve, policy):
    vllm = serve(policy=policy).pair(LEASE)
    for number in range(3):
        vllm.add(number, max_tokens=61 + 10 * number, sampling=Sampling(frequency_penalty=0.5))
    assert vllm.finish() > 0.85
    (borrowed,) = vllm.status.borrowed
    assert borrowed.tally.accepted == borrowed.tally.drafted == pytest.approx(vllm.accepted, abs=3)
    assert vllm.sessions == 0


def test_right_look_aheads_keep_the_wait_off_the_step_and_what_is_left_is_counted(serve):
    waits = {}
    for policy in ("ordinary", "hybrid"):
        vllm = serve(policy=policy).pair(LEASE)
        vllm.add(0, max_tokens=101)
        vllm.finish()
        waits[policy] = vllm.status.waits.wait_s
    assert waits == pytest.approx({"ordinary": 20 * 0.001, "hybrid": 0.001})


def test_a_poor_drafter_is_rejected(serve, poor):
    vllm = serve(poor).pair(LEASE)
    vllm.add(0)
    assert vllm.finish() < 0.1 < vllm.status.borrowed[0].tally.drafted


def test_a_token_that_the_target_lacks_is_never_proposed(serve, tmp_path):
    vllm = serve(write_checkpoint(tmp_path, vocab_size=4 * VOCAB_SIZE)).pair(LEASE)
    vllm.add(0)
    vllm.finish()
    assert max(reply.tokens.max() for reply in vllm.port.peer.sent[1:]) >= VOCAB_SIZE


def test_a_drafter_of_another_vocabulary_is_spoken_to_in_text(serve, tmp_path):
    drafter = write_checkpoint(tmp_path, tokenizer=byte_tokenizer(reverse=True))
    vllm = serve(drafter).pair(replace(LEASE, through_text=True))
    vllm.add(0)
    vllm.finish()
    assert vllm.port.sent[0].turns
    assert vllm.status.borrowed[0].tally.drafted > 100


def test_with_no_lease_the_device_is_not_read_and_a_later_lease_joins_mid_answer(serve):
    vllm = serve()
    vllm.add(0, max_tokens=150)
    read_back, vllm.proposer._read_back = vllm.proposer._read_back, None
    for _ in range(50):
        vllm.step()
    vllm.proposer._read_back = read_back
    assert vllm.pair(LEASE).finish() > 0.8


def test_steps_with_fewer_drafts_or_only_some_rows_lose_no_token(serve):
    vllm = serve().pair(LEASE)
    for number in range(2):
        vllm.add(number, max_tokens=200)
    for names, width in [
        (None, 4),
        (["r0"], 2),
        (None, 0),
        (["r1"], 0),
        (["r1"], 4),
        (None, 1),
    ] * 2:
        vllm.step(names, width)
        assert bool(vllm.sessions) == bool(width)
    assert vllm.finish() > 0.85


def test_a_frozen_drafter_costs_a_few_waits_and_is_used_again_when_it_thaws(serve):
    vllm = serve(policy="ordinary").pair(LEASE)
    vllm.add(0, max_tokens=240)
    vllm.step()
    vllm.is_frozen, before = True, vllm.now
    for _ in range(30):
        vllm.step()
    assert vllm.status.borrowed[0].breaker is BreakerState.OPEN
    assert vllm.now - before < 30 * PASS_S + 0.25
    vllm.is_frozen = False
    vllm.finish()
    assert vllm.accepted > 60


def test_cancelled_and_preempted_requests_leave_no_session(serve):
    vllm = serve().pair(LEASE)
    for number in range(4):
        vllm.add(number)
    vllm.step()
    assert vllm.sessions == 4
    vllm.drop("r0")
    assert vllm.sessions == 3
    length = vllm.drop("r1", tell=False)
    vllm.step()
    assert vllm.sessions == 2
    vllm.drop("r2", tell=False)
    vllm.add(1, known=length)  # into the other's place, within one step
    assert vllm.sessions == 2
    assert vllm.finish() > 0.85
    assert vllm.sessions == 0


def test_requests_beyond_the_lease_or_our_slots_are_served_without_drafts(serve, monkeypatch):
    monkeypatch.setattr(plugin, "MAX_REQUESTS", 3)
    vllm = serve().pair(replace(LEASE, max_sessions=2))
    for number in range(5):
        vllm.add(number)
    vllm.add(5, name="_warmup_0_")
    assert len(vllm.proposer._index_of) == 5
    assert vllm.sessions == 2
    assert 0.05 < vllm.finish() < 0.5


@pytest.mark.parametrize(("one_tenant", "shared"), [(False, 0), (True, 64)])
def test_requests_share_a_cached_prompt_only_as_one_tenant(serve, one_tenant, shared):
    vllm = serve(one_tenant=one_tenant).pair(LEASE)
    vllm.add(0, prompt_tokens=70)
    vllm.finish()
    vllm.add(0, prompt_tokens=70, name="again")
    assert cached_tokens(vllm) == shared


def cached_tokens(vllm):
    """Of the session that is opened next."""
    vllm.drafter.drafter.listen()
    return vllm.drafter.engine.slots.computed.max()


def opening(session, salt=b"guessed"):
    sampling = Sampling(temperature=1, logit_bias={1: 1})
    return Open(session, np.arange(70, dtype=np.int32), 70, sampling, True, salt)


@pytest.mark.parametrize(
    ("first", "shared"),
    [
        (LEASE, 64),
        (replace(LEASE, id="other", target="guest#2"), 0),
        (replace(LEASE, id="own", is_outside=False), 0),
    ],
)
def test_no_salt_names_the_cache_of_another_target(serve, first, shared):
    vllm = serve().pair(first)
    vllm.port.send(first.id, opening(MAX_REQUESTS))
    assert vllm.sessions == 1
    vllm.pair().pair(LEASE).port.send(LEASE.id, opening(MAX_REQUESTS))
    assert cached_tokens(vllm) == shared


def test_the_drafter_holds_a_target_to_its_lease_whatever_it_sends(serve):
    vllm = serve().pair(replace(LEASE, max_sessions=2))
    for row in range(6):
        vllm.port.send(LEASE.id, opening(MAX_REQUESTS + row))
    assert vllm.sessions == 2
    slots = vllm.drafter.engine.slots
    assert not slots.proposes.any()
    assert all(each == Sampling() for each in slots.sampling)


def test_a_full_drafter_makes_room_for_the_fleets_own_target_but_not_for_an_outsider(serve):
    own = replace(LEASE, id="own", is_outside=False)
    vllm = serve().pair(LEASE, own)
    vllm.drafter.drafter.sessions.limit(2)
    for lease, rows in ((LEASE, range(2)), (own, range(1)), (LEASE, range(2, 4))):
        for row in rows:
            vllm.port.send(lease.id, opening(MAX_REQUESTS + row))
    assert vllm.sessions == 2
    held = vllm.drafter.drafter.sessions.by_lease(vllm.drafter.engine.slots.length.nonzero()[0])
    assert {lease: len(slots) for lease, slots in held.items()} == {"lease": 1, "own": 1}


def test_a_tokenizer_that_the_fleet_cannot_compare_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match="--tokenizer-mode hf"):
        plugin.Proposer(_config({}), None, object(), on_gpu=False)


def test_more_text_than_a_drafter_can_tokenise_between_steps_is_dropped():
    for size, is_taken in ((1000, True), (2 << 20, False)):
        text, one = b"a" * size, np.ones(1, np.int64)
        spelling = Spelling(np.array([size], np.int32), text)
        ask = Ask(1, one, one, one, one - 1, one, np.ones(1, np.int32), spelling=spelling)
        for message in (ask, replace(opening(0), turns=[Turn("system", text)])):
            assert bool(LEASE.confine(message)) == is_taken
