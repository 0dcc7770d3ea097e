"""No frame that decodes can crash an end, change an answer, leak a block or cross a lease."""

from contextlib import suppress
from itertools import cycle

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from spectre_ray.channel.messages import (
    GRADES,
    Ask,
    Close,
    FrameError,
    Lost,
    Ready,
    Reply,
    decode,
    encode,
    rows_of,
)
from spectre_ray.controller.policy import Policy
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.slots import MAX_REQUESTS, MAX_RUN, blocks_for
from spectre_ray.speculation.settings import Lending, Verification
from tests.channel.frames import ask, contents, cutoff, ints, opening, reply, tokens
from tests.support.memory_fleet import (
    MemoryFleet,
    make_engine,
    make_request,
    paired,
    plain,
    scripted_engine,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
both_runners = pytest.mark.parametrize("is_scripted", [False, True], ids=["weights", "chained"])

HUGE, WINDOW = 2**31 - 1, 96
# Shrinking a failure would take minutes.
some_examples = settings(max_examples=25, phases=[Phase.explicit, Phase.generate])


def mostly(usual, *odd):
    """So that a frame often gets past the first checks."""
    return st.tuples(st.integers(0, 5), usual, st.sampled_from(odd)).map(
        lambda drawn: drawn[2] if drawn[0] == 5 else drawn[1]
    )


def runs(most, least=0):
    """Of tokens, some of them outside the vocabulary."""
    return st.builds(
        lambda first, length: [max(first - index, 0) for index in range(length)],
        mostly(st.integers(0, 300), HUGE),
        mostly(st.integers(least, 4), most // 2, most),
    )


chances, seconds = st.floats(0, 1), st.sampled_from([0.01, 0.0, 5e-324, 3600.0])
# The ids that an honest target uses too, and some that it never would.
sessions = mostly(st.sampled_from([512, 1025, 1538]), 0, 2048, -1, 511, 2**62 - 1)
samplings = st.builds(
    Sampling,
    st.sampled_from([0.0, 1.0, 1e-5, 100.0]),
    st.sampled_from([1.0, 0.5, 0.0]),
    st.sampled_from([0, 1, HUGE]),
    st.sampled_from([0, -(2**63), 2**64 - 1]),
    choice=st.sampled_from([0, HUGE]),
    min_p=st.sampled_from([0.0, 1.0]),
    frequency_penalty=st.sampled_from([0.0, -2.0]),
    repetition_penalty=st.sampled_from([1.0, 0.01]),
    logit_bias=st.sampled_from([{}, {3: 100.0, HUGE: -100.0}]),
    min_tokens=st.sampled_from([0, HUGE]),
    answer_start=st.sampled_from([0, HUGE]),
    end_tokens=st.sampled_from([frozenset(), frozenset([*range(512), HUGE])]),
    fingerprint=st.sampled_from([0, 2**32 - 1]),
)
prices = st.sampled_from([0.0, 0.1, 1e9])
cutoffs = st.none() | st.builds(cutoff, st.integers(1, MAX_RUN), chances, prices, prices)


@st.composite
def conversations(draw):
    """Bursts of a target's frames. They follow its sessions' positions, but not always."""
    position, frames = {}, []

    def open_one():
        session, context = draw(sessions), draw(runs(WINDOW + 1, least=1))
        position[session] = draw(mostly(st.just(len(context)), len(context) + 40, HUGE - 3))
        flags = {name: draw(st.booleans()) for name in ("propose", "int8")}
        fields = {"position": position[session], "sampling": draw(samplings)} | flags
        return opening(session, context, **fields)

    def some():
        named = draw(
            st.lists(mostly(st.sampled_from(list(position)), -1, 7), min_size=1, max_size=3)
        )
        return ints(*(each for _, each in sorted({rows_of(n): n for n in named}.items())))

    def ask_for_some():
        named, rows, run, drafts = some(), [], [], draw(mostly(st.just(True), False))
        for session in named.tolist():
            known, committed, assumed = (
                position.get(session, 1),
                draw(runs(50)),
                draw(runs(MAX_RUN)),
            )
            base = draw(mostly(st.just(known), known - 1, known + 1, 0, HUGE))
            count = drafts * draw(mostly(st.integers(1, 4), MAX_RUN))
            position[session] = base + len(committed)
            rows.append((base, len(committed), len(assumed), count))
            run += committed + assumed
        round_, rule = draw(mostly(st.just(len(frames)), 0, 1, HUGE)), draw(cutoffs)
        graded = rule is not None or draw(st.booleans())
        return Ask(round_, named, *np.array(rows, np.int64).T, tokens(*run), graded, rule)

    def stray():
        named = some()
        return draw(st.sampled_from([Close(named), Lost(named), reply(named, [[5]] * len(named))]))

    makers = st.lists(st.sampled_from([*[ask_for_some] * 4, open_one, stray]), max_size=6)
    for make in [open_one, open_one, ask_for_some, *draw(makers)]:
        frames.append((make(), draw(mostly(st.just(0), 1, 2))))
    return frames


def framed(message):
    with suppress(FrameError):
        return [decode(encode(message))]
    return []


class Lent:
    """A drafter with two leases, whose targets are the test."""

    def __init__(self, engine, is_async):
        self.fleet = MemoryFleet()
        targets = [self.fleet.add(name, scripted_engine(max_model_len=16)) for name in "ab"]
        self.node = self.fleet.add("drafter", engine, 0.001, is_async=is_async)
        self.fleet.pair(*((target, self.node) for target in targets))
        self.honest, self.hostile = self.fleet.leases

    def tell(self, lease_id, message, steps=None):
        """The drafter then takes that many steps, or else does all its work."""
        worker = self.node.worker
        for each in framed(message):
            worker.drafter.sessions.receive(lease_id, each, self.node.now)
        for _ in range(1000 if steps is None else steps):
            if not worker.has_work:
                return
            worker.turn()
        assert steps is not None, "the drafter's work never ends"

    def heard_by(self, lease_id, **blanked):
        sent = [decode(encode(message)) for to, message in self.fleet.sent if to == lease_id]
        return [contents(replace(m, **blanked) if isinstance(m, Reply) else m) for m in sent]


def honest_frames(secret):
    """Its text and its seed are the secret, and its lengths are not."""
    sampling, named = Sampling(1.0, seed=secret, fingerprint=secret), [512, 1025, 1538]
    fields = {"sampling": sampling, "propose": True, "cache_salt": b"key"}
    return [
        *(opening(each, range(secret, secret + 40), **fields) for each in named),
        ask(named, 40, 6, graded=True),
        Close(ints(512, 1025)),  # their slots go to whoever is next, with all that is in them
    ]


HONEST_AFTER = ask([1538], 40, 3, [5], round=2, graded=True)
NO_TOKEN_LEFT = Sampling(1.0, min_tokens=9, end_tokens=frozenset(range(512)))
RAGGED = [
    (opening(512, [5], sampling=Sampling(1.0), propose=True), 0),
    (opening(1025, [5]), 0),
    (ask([512, 1025], 1, 1, counts=ints(1, 6)), 0),
    (ask([512, 1025], 1, 1, counts=ints(6, 1), round=2, graded=True), 0),
]


@both_runners
def test_a_lease_can_neither_read_nor_change_anothers_drafts(tiny, is_scripted):
    def run(secret, frames):
        limits = {"max_model_len": WINDOW}
        engine = scripted_engine(**limits) if is_scripted else make_engine(tiny, **limits)
        lent = Lent(engine, is_scripted)
        for message in honest_frames(secret):
            lent.tell(lent.honest, message)
        for message, haste in frames:  # in haste, the next frame overtakes this one's work
            lent.tell(lent.hostile, message, steps=haste - 1 if haste else None)
        lent.tell(lent.honest, HONEST_AFTER)
        heard = lent.heard_by(lent.honest, busy_s=0.0, latency_s=0.0), lent.heard_by(lent.hostile)
        lent.fleet.pair()
        assert (lent.node.status.draft_sessions, lent.node.status.kv_blocks_used) == (0, 0)
        return heard

    honest_alone, _ = run(7, [])
    assert [kind for kind, *_ in honest_alone].count(Reply) == 2

    @some_examples
    @example(RAGGED)
    @example([(opening(512, range(7, 40)), 0)])  # a cache hit would show in what it hears
    @example([(opening(512, [5], sampling=NO_TOKEN_LEFT), 0), (ask([512], 1, 1), 0)])
    @example([(opening(512, [5], propose=True), 0), (ask([512], 1, 3), 0)])  # greedy has no q
    @given(conversations())
    def check(frames):
        (honest, hostile), (_, beside_another_secret) = run(7, frames), run(100, frames)
        assert honest == honest_alone
        assert hostile == beside_another_secret

    check()


@both_runners
@some_examples
@given(frames=conversations())
def test_stray_frames_change_no_answer_and_leak_no_block(tiny, expected, is_scripted, frames):
    """They come to both ends of a lease that is in use, and the drafter is short of KV."""
    limits = {"max_model_len": WINDOW, "kv_blocks": blocks_for(WINDOW), "max_batch_tokens": 24}
    engines = [
        scripted_engine(**limits) if is_scripted else make_engine(tiny, **limits) for _ in range(2)
    ]
    fleet, target, drafter = paired(
        *engines, lending=Lending(session_idle_s=0.5), is_async=is_scripted
    )
    requests, [lease_id] = [make_request(n, 20) for n in range(2)], fleet.leases
    target.submit(requests[0])
    drafter.submit(requests[1])
    for message, haste in frames:
        target.target_port.send(lease_id, message)
        drafter.drafter_port.send(lease_id, message)
        for _ in range(4 - 2 * haste):
            fleet.advance()
    fleet.run()
    fleet.run(lambda: not drafter.worker.has_work)
    fleet.idle(1)

    for request in requests:
        answer = plain(scripted_engine(), request) if is_scripted else expected(request)
        assert fleet.answer(request.id).tokens == answer.tokens
    assert target.status.kv_blocks_used == drafter.status.kv_blocks_used == 0


@st.composite
def forgeries(draw):
    """Turns a drafter's frame into some that its target is likely to believe."""
    token, grade = draw(mostly(st.none(), 0, 300, HUGE)), draw(st.integers(0, GRADES - 1))
    rows = draw(mostly(st.just(slice(None)), slice(1), slice(-1, None)))
    width, times = draw(mostly(st.just(MAX_RUN), 1, 2)), (draw(seconds), draw(seconds))
    proposes, is_lost = draw(mostly(st.just(False), True)), draw(mostly(st.just(False), True))
    position = draw(mostly(st.none(), -(2**63), 0, 12, 2**63 - 1))

    def forge(message):
        named = message.sessions[rows]
        if isinstance(message, Reply):
            table, counts = (
                message.tokens.reshape(message.shape)[rows].tolist(),
                message.counts[rows],
            )
            drafts = [row[: min(n, width)] for row, n in zip(table, counts, strict=True)]
            drafts = [draft if token is None else [*draft[:-1], token] for draft in drafts]
            message = reply(named, drafts, [(0, 1.0)] if proposes else None, round=message.round)
            if proposes:  # that it was sure of each token
                message.proposal_tokens[:: len(message.proposal_tokens) // len(message.tokens)] = (
                    message.tokens
                )
            message.grades[:] = grade
            yield replace(message, busy_s=times[0], latency_s=times[1])
        else:
            yield message
        if position is not None:
            twice = np.tile(named, 2)
            yield Ready(twice, np.full(len(twice), position), times[0])
        if is_lost:
            yield Lost(ints(*named[:1], -1, MAX_REQUESTS - 1))

    return forge


@pytest.mark.parametrize("verification", Verification)
@some_examples
@given(
    forges=st.lists(forgeries(), min_size=1, max_size=5),
    policy=st.sampled_from([Policy.AUTO, Policy.HYBRID, Policy.PARALLEL]),
)
def test_a_lying_drafter_changes_no_answer(tiny, expected, verification, forges, policy):
    fleet, target, drafter = paired(
        make_engine(tiny), make_engine(tiny), policy=policy, verification=verification
    )
    carry, turns = fleet._carry, cycle(forges)

    def forged(message):
        is_drafters = isinstance(message, Reply | Ready)
        frames = next(turns)(message) if is_drafters else [message]
        return [arrival for each in frames for arrival in carry(each)]

    fleet._carry = forged
    requests = [make_request(n, 20, sampling=Sampling(n % 2, seed=n)) for n in range(3)]
    target.submit(*requests)
    fleet.run()
    fleet.pair()

    for request in requests:
        answer = fleet.answer(request.id).tokens
        assert len(answer) == 20
        if request.sampling.greedy or verification is Verification.SHARED_NOISE:
            assert answer == expected(request).tokens
    assert target.status.kv_blocks_used == drafter.status.kv_blocks_used == 0
