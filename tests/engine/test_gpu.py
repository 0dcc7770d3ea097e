"""A GPU's engine: its answers, its waits and its KV pool."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode

from spectre_ray.controller.policy import Policy
from spectre_ray.engine import gpu_loading
from spectre_ray.engine.gpu_loading import kv_room
from spectre_ray.engine.gpu_runner import GpuRunner
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import Drafts, Plan, Proposals
from spectre_ray.engine.request import Sampling, merged
from spectre_ray.engine.sampler import sample
from spectre_ray.engine.setup import Dtype, gpu_working_bytes
from spectre_ray.engine.slots import Slots
from spectre_ray.kernels.gpu import attention, ops
from spectre_ray.kernels.gpu.device import Memory
from spectre_ray.kernels.gpu.graphs import Graphs
from spectre_ray.kernels.reference import REFERENCE
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.gpu import DEVICE, GIB, FakeGpu, fast_ops, gpu_engine
from tests.support.memory_fleet import MemoryFleet, make_engine, make_request, plain

SAMPLINGS = [
    Sampling(),
    Sampling(0.9, seed=1),
    Sampling(1.5, top_k=3, seed=2),
    Sampling(1.5, top_p=0.3, seed=3),
    Sampling(1.5, top_p=0, seed=3),
    Sampling(1.5, min_p=0.5, seed=4),
    Sampling(2.0, top_k=9, top_p=0.6, min_p=0.05, seed=5),
    Sampling(1.0, top_k=10**6, seed=6),
    Sampling(logit_bias={7: 100}),
    Sampling(min_tokens=11, end_tokens=frozenset(range(200))),
    Sampling(1.0, 0.9, seed=7, repetition_penalty=3, logit_bias={1: 4, 9999: 1}),
    Sampling(presence_penalty=1, frequency_penalty=1.5, answer_start=9),
    Sampling(frequency_penalty=-0.3, repetition_penalty=1.2, answer_start=2),
]


class HostReads(TorchFunctionMode):
    """Lists the calls that would make the host wait for a GPU, between a pass and its wait."""

    def __init__(self, gpu):
        super().__init__()
        self.calls, self.fetched, self.waits_so_far, self._gpu = [], 0, gpu.waits, gpu

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, index = function.__name__, arguments[1] if len(arguments) > 1 else None
        is_masked = name.endswith("etitem__") and getattr(index, "dtype", None) == torch.bool
        is_read = name in ("tolist", "item", "numpy", "nonzero", "__bool__", "__int__", "__float__")
        caller = sys._getframe(1).f_globals["__name__"]
        is_ours = "spectre_ray" in caller  # not the interpreter's
        is_upload = caller.endswith("torch_backend")  # which fills a tensor on the host
        if (
            (is_masked or is_read)
            and is_ours
            and not is_upload
            and self._gpu.waits == self.waits_so_far
        ):
            self.calls.append(name)
        if name == "to" and isinstance(index, str) and index == "cpu":
            self.fetched += arguments[0].numel()
        return function(*arguments, **options or {})


@contextmanager
def no_waiting():
    """On a real GPU, torch itself can tell. And a tensor that is made with no device, and so
    would be on the host there, is made useless."""
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE.type == "cuda" else lambda mode: None
    set_mode("error")
    try:
        with torch.device("meta"):
            yield
    finally:
        set_mode("default")


def test_the_reads_of_a_stand_in_are_noticed(monkeypatch, tiny):
    monkeypatch.setitem(sys.modules, ops.__name__, None)
    engine = gpu_engine(tiny, gpu := FakeGpu(), allow_slow_kernels=True)

    with HostReads(gpu) as reads:
        plain(engine, make_request(max_tokens=1))

    assert {"tolist", "__getitem__"} <= set(reads.calls)


def test_triton_and_graphs_give_a_cpus_answer_with_one_wait_a_pass_or_chain(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_loading, "vetted_ops", lambda *_: ops.TRITON)  # the trial vets them
    monkeypatch.setattr(attention, "_MERGING_PROGRAMS", 1)  # which the interpreter runs one by one
    monkeypatch.setattr(Graphs, "check", lambda *_: None)  # as this whole test does
    shape = FAMILIES["qwen3_moe"] | {
        "num_hidden_layers": 2,
        "num_experts": 3,
        "num_key_value_heads": 1,
    }
    folder, gpu = write_checkpoint(tmp_path, **shape), FakeGpu()
    request = make_request(0, 5, 13, sampling=Sampling(0.8, top_p=0.9, seed=3))
    expected, engine = plain(make_engine(folder), request).tokens, gpu_engine(folder, gpu)
    gpu.replays, passes, outputs, scheduler = 0, 0, [], engine.scheduler
    engine.add(request)

    with HostReads(gpu) as reads:
        while engine.generations:
            engine.admit()
            guesses = np.zeros((engine.slots.requests, 2), np.int32)  # one right and one wrong
            guesses[0, 0] = expected[scheduler.length[0] - len(request.prompt)]
            counts = np.minimum(scheduler.draft_room(), 2)
            plan = scheduler.plan(engine.limits.max_batch_tokens, Drafts(guesses, counts, counts))
            reads.waits_so_far, passes = gpu.waits, passes + 1
            engine.commit(plan, engine.runner.launch(engine.slots, plan)())
            outputs += engine.collect(0)

    answer = merged(outputs)
    assert engine.fallbacks == {}
    assert answer.tokens == expected
    assert 0 < answer.usage.accepted < answer.usage.drafted
    assert (gpu.waits, gpu.replays, reads.calls) == (passes, passes - 1, [])

    plan = before_a_chain(engine, [(7, SAMPLINGS[3], 2, 1, 2)])
    with HostReads(gpu) as reads:
        chained = engine.runner.launch(engine.slots, plan)()
    assert (new_tokens(chained), reads.calls) == (step_by_step(engine, plan)[0], [])


def picked_both_ways(operations, slots, plan, logits):
    """On a GPU and on the host, from the same logits."""
    on_device = torch.tensor(logits, device=DEVICE)
    model = SimpleNamespace(
        vocab_size=logits.shape[1],
        new_cache=lambda blocks: [],
        forward=lambda batch, cache: on_device,
    )
    runner = GpuRunner(Passes(model, 1, ops=operations), FakeGpu())
    return runner.launch(slots, plan)(), sample(slots, plan, logits)


def new_tokens(picks, table=None):
    table = picks.tokens if table is None else table
    return [row[:count].tolist() for row, count in zip(table, picks.counts, strict=True)]


def flat_scores(picks):
    scores = [score for row in sorted(picks.scores) for score in picks.scores[row]]
    return [
        x for score in scores for each in (score, *score.top) for x in (each.token, each.logprob)
    ]


def decoding(samplings, requests):
    """A slot for each, of which the first are requests', and the plan for their next tokens."""
    slots, rows = Slots(requests, 32), np.arange(len(samplings))
    for slot, sampling in enumerate(samplings):
        slots.occupy(slot, [1] * 9, sampling)
    slots.computed[rows], slots.block_count[rows] = 8, 1
    return slots, Plan.of(slots, rows, np.ones_like(rows))


def test_rows_that_all_have_a_top_k_are_cut_as_on_the_host():
    samplings = [Sampling(3.0, 0.8, top_k, seed) for top_k in (2, 20) for seed in range(20)]
    logits = np.random.default_rng(0).standard_normal((len(samplings), 259), np.float32)
    logits = (4 * logits).round()  # so that many tie at the cuts

    actual, expected = picked_both_ways(REFERENCE, *decoding(samplings, 40), logits)

    assert new_tokens(actual) == new_tokens(expected)


@pytest.mark.parametrize("operations", [ops.TRITON, REFERENCE], ids=["triton", "reference"])
def test_every_kind_of_request_is_verified_as_on_the_host(operations):
    samplings = [*SAMPLINGS, *[Sampling()] * 3, SAMPLINGS[1]]
    slots, plan = decoding(samplings, len(samplings))
    prefilling, scored, masked, proposed = range(len(SAMPLINGS), len(samplings))
    picks = np.array([4] * len(SAMPLINGS) + [0, 1, 1, 2])
    slots.logprobs[scored], slots.length[prefilling], slots.tokens[proposed, 9] = 2, 20, 3
    slots.tokens[0, 10] = 5  # a draft that is wrong from its second token
    proposals = Proposals.empty(len(samplings), 1)
    proposals.tokens[proposed, 0, 0], proposals.chances[proposed, 0, 0] = 3, 1
    plan = plan._replace(counts=picks.clip(1), picks=picks, logits=picks, proposals=proposals)
    plan = plan._replace(masks={masked: [b"\x10"]}, drafted=1 * (plan.slots == proposed))
    logits = np.random.default_rng(0).standard_normal((picks.sum(), 259), np.float32)
    logits[:, 0] += 4.0  # so that drafts of it are accepted and rejected

    actual, expected = picked_both_ways(operations, slots, plan, logits)

    assert set(expected.counts) >= {0, 1, 2, 4}
    assert new_tokens(actual) == new_tokens(expected)
    assert flat_scores(actual) == pytest.approx(flat_scores(expected), abs=1e-5)
    assert actual.scores.keys() == {scored}


@pytest.mark.parametrize("operations", [ops.TRITON, REFERENCE], ids=["triton", "reference"])
def test_every_kind_of_session_drafts_as_on_the_host(operations):
    slots, plan = decoding([*SAMPLINGS, SAMPLINGS[1]], requests=0)
    slots.proposes[len(SAMPLINGS)], slots.skipped[1] = True, 100
    logits = np.random.default_rng(0).standard_normal((len(plan.slots), 259), np.float32)

    actual, expected = picked_both_ways(
        operations, slots, plan._replace(with_confidence=True), logits
    )

    assert new_tokens(actual) == new_tokens(expected)
    assert actual.confidences == pytest.approx(expected.confidences, rel=1e-3)
    ours, theirs = (
        np.bincount(tokens[-1, 0], chances[-1, 0], 259)
        for tokens, chances in (actual.proposals, expected.proposals)
    )
    assert ours == pytest.approx(theirs, abs=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_a_large_mixed_batch_is_verified_as_on_the_host(seed):
    """With drafts that are often right, so that the rules apply deep into them."""
    random, count, vocab_size = np.random.default_rng(seed), 70, 40
    samplings = [
        replace(SAMPLINGS[kind], seed=row, end_tokens=frozenset({0, 1}))
        for row, kind in enumerate(random.integers(len(SAMPLINGS), size=count))
    ]
    slots, plan = decoding(samplings, count)
    slots.tokens[:count] = random.integers(3, size=slots.tokens[:count].shape)
    slots.tokens[:count:9, 10] = vocab_size + 5
    slots.logprobs[:count] = random.choice([None, None, 0, 3], count).tolist()
    picks = random.integers(1, 7, count)
    chances = random.dirichlet(np.ones(32), (count, 5))
    proposals = Proposals(
        np.broadcast_to(np.arange(32, dtype=np.int32) ** 2, chances.shape), chances
    )
    masks = {row: [b"\x07" + random.bytes(row % 7)] * picks[row] for row in range(1, count, 9)}
    plan = plan._replace(counts=picks, picks=picks, logits=picks, masks=masks)
    plan = plan._replace(drafted=picks // 2, proposals=proposals if seed % 2 else None)
    logits = random.standard_normal((picks.sum(), vocab_size), np.float32)
    drafts = slots.read(plan.slots, plan.pick_starts, picks).clip(max=vocab_size - 1)
    logits[np.arange(len(logits)), drafts] += 5

    actual, expected = picked_both_ways(fast_ops(), slots, plan, logits)

    assert set(expected.counts) >= {1, 2, 3, 4, 5}
    assert new_tokens(actual) == new_tokens(expected)
    assert flat_scores(actual) == pytest.approx(flat_scores(expected), abs=1e-5)


@pytest.mark.usefixtures("reference_kernels")
def test_a_prompt_is_scored_as_on_a_cpu(tiny):
    request = make_request(0, 3, 30, logprobs=2, score_prompt=True)
    ours, cpus = (
        plain(e, request).scores for e in (gpu_engine(tiny, FakeGpu()), make_engine(tiny))
    )

    assert len(ours) == len(request.prompt) + 3
    assert [each.token for each in ours] == [each.token for each in cpus]
    assert [s.logprob for s in ours[1:]] == pytest.approx([s.logprob for s in cpus[1:]], abs=1e-3)


def test_no_kind_of_request_brings_logits_to_the_host_or_waits_for_the_device():
    slots, plan = decoding(SAMPLINGS, len(SAMPLINGS))
    slots.logprobs[0], slots.logprobs[10], slots.proposes[2] = 2, 0, True
    proposals = Proposals.empty(len(SAMPLINGS), 1)
    plan = plan._replace(counts=2 * plan.counts, picks=2 * plan.picks, logits=2 * plan.picks)
    plan = plan._replace(masks={3: [b"\x10"]}, drafted=1 * (plan.slots == 1), proposals=proposals)
    logits = torch.randn(plan.picks.sum(), 4000, device=DEVICE)
    model = SimpleNamespace(
        vocab_size=4000, new_cache=lambda blocks: [], forward=lambda *_, cache: logits
    )
    runner = GpuRunner(Passes(model, 1, ops=ops.TRITON), gpu := FakeGpu())

    with HostReads(gpu) as reads:
        with no_waiting():
            finish = runner.launch(slots, plan)
        assert finish().counts.all()

    assert reads.calls == []
    assert 0 < reads.fetched < 1000


# A slot, how it samples, its tokens, those of them that it runs first, and its steps. Slots from 7
# are sessions'. Some rows cross into a new block, and one is in mid-prompt.
CHAINED = [
    (0, Sampling(), 30, 1, 4),
    (3, SAMPLINGS[10], 5, 1, 2),
    (7, Sampling(), 6, 1, 1),
    (8, SAMPLINGS[6], 31, 2, 5),
    (9, Sampling(), 9, 0, 1),
    (10, Sampling(frequency_penalty=-2, logit_bias={7: 1}, answer_start=4), 4, 1, 5),
]


def before_a_chain(engine, rows):
    slots, numbers = engine.slots, np.array([row[0] for row in rows])
    lengths, unseen, steps = np.array([row[2:] for row in rows]).T
    for slot, sampling, length, *_ in rows:
        engine.pool.release(slot)
        prompt = make_request(slot, prompt_tokens=length).prompt
        slots.occupy(slot, prompt, sampling, skipped=50 * (slot == 8))
    assert not engine.pool.reserve(numbers, lengths + steps)
    prefill = Plan.of(slots, numbers, np.where(unseen, lengths - unseen, 2))
    prefill.advance(slots, engine.runner.launch(slots, prefill)())
    plan = Plan.of(slots, numbers, unseen.clip(1))
    return plan._replace(steps=steps, with_confidence=True)


def step_by_step(engine, plan):
    """Each row's tokens and confidences, with a wait after every step."""
    tokens, confidences = ([[] for _ in plan.slots] for _ in range(2))
    for step in range(plan.steps.max()):
        rows = (plan.steps > step).nonzero()[0]
        counts = np.ones_like(rows) if step else plan.counts
        single = Plan.of(engine.slots, plan.slots[rows], counts)
        single = single._replace(with_confidence=True, int8=plan.int8)
        single.advance(engine.slots, picks := engine.runner.launch(engine.slots, single)())
        for place in picks.counts.nonzero()[0]:
            tokens[rows[place]].append(picks.tokens[place, 0])
            confidences[rows[place]].append(picks.confidences[place, 0])
    return tokens, confidences


@pytest.mark.usefixtures("reference_kernels")
@pytest.mark.parametrize(
    ("banned", "int8", "catching_up", "replays"),
    [("", False, 2, 5), ("", True, 2, 5), ("", False, 9, 4), ("graphs", False, 2, 0)],
    ids=["graphs", "int8", "past the last graph", "no graphs"],
)
def test_a_chain_gives_what_single_steps_do_with_one_wait(
    monkeypatch, tiny, banned, int8, catching_up, replays
):
    monkeypatch.setenv("SPECTRE_TORCH_PATH", banned)
    engine = gpu_engine(tiny, gpu := FakeGpu(), int8_copy=int8)
    rows = [(*row[:3], catching_up, row[4]) if row[3] > 1 else row for row in CHAINED]
    plan = before_a_chain(engine, rows)._replace(int8=int8)
    assert engine.runner.can_chain(engine.slots, plan)
    gpu.waits = gpu.replays = 0

    picks = engine.runner.launch(engine.slots, plan)()

    assert (gpu.waits, gpu.replays) == (1, replays)
    assert picks.counts.tolist() == [4, 2, 1, 5, 0, 5]
    tokens, confidences = step_by_step(engine, plan)
    assert new_tokens(picks) == tokens
    for ours, theirs in zip(new_tokens(picks, picks.confidences), confidences, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3)


def test_only_a_grammar_a_proposal_or_a_split_model_rules_out_a_chain():
    slots, plan = decoding(SAMPLINGS, requests=1)
    whole, split = (GpuRunner(SimpleNamespace(is_whole=each), FakeGpu()) for each in (True, False))

    assert whole.can_chain(slots, plan)
    assert not split.can_chain(slots, plan)
    assert not whole.can_chain(slots, plan._replace(masks={0: [b"\x10"]}))
    slots.proposes[1] = True
    assert not whole.can_chain(slots, plan)


@pytest.mark.usefixtures("reference_kernels")
def test_a_drafters_own_user_rides_in_its_chains_and_no_answer_changes(tiny):
    remote = make_request(0, 30, sampling=SAMPLINGS[1])
    own = make_request(1, 40, sampling=SAMPLINGS[3])
    fleet = MemoryFleet()
    target = fleet.add("target", make_engine(tiny), 0.01, policy=Policy.ORDINARY)
    drafter = fleet.add("drafter", gpu_engine(tiny, FakeGpu()), 0.005, is_async=True)
    fleet.pair((target, drafter))
    target.submit(remote)
    drafter.submit(own)
    fleet.run()

    assert any([row.steps for row in plan] == [4, 4] for plan in drafter.plans)
    for request in (remote, own):
        assert fleet.answer(request.id).tokens == plain(make_engine(tiny), request).tokens
    usage = fleet.answer(remote.id).usage
    assert usage.accepted == usage.drafted > 15


@pytest.mark.usefixtures("reference_kernels")
def test_the_pool_is_what_fits_and_too_little_is_refused(tiny):
    working, block_bytes = gpu_working_bytes(Checkpoint(tiny).outline, Dtype.FLOAT32, 8), 32 * 512
    held = kv_room(Memory(GIB, GIB, 0), 1) - working - 5 * block_bytes - 100
    gpu = FakeGpu(Memory(GIB, GIB - held, held))

    assert gpu_engine(tiny, gpu).pool.size == 5
    assert gpu_engine(tiny, gpu, kv_blocks=3).pool.size == 3
    with pytest.raises(ModelError, match="room for 160 tokens of KV, and it needs 192"):
        gpu_engine(tiny, gpu, fewest_kv_blocks=6)


@pytest.mark.parametrize(
    ("free", "held", "share", "room"),
    [(900, 100, 1, 820), (900, 100, 0.25, 130), (300, 100, 0.25, 130), (50, 100, 0.25, 40)],
)
def test_a_replica_keeps_to_its_share_and_to_what_its_neighbours_leave(free, held, share, room):
    assert kv_room(Memory(1000, free, held), share) == pytest.approx(room, abs=1)
