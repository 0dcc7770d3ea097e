from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from spectre_ray.router.overrides import Overrides
from spectre_ray.router.placement import place
from spectre_ray.router.reports import Load
from spectre_ray.router.snapshot import Experience, Pair, Snapshot
from tests.router.profiles import WEIGHT_BYTES, profile

MODELS = list(WEIGHT_BYTES)
models = st.sampled_from(MODELS)
requests = st.just(0.0) | st.integers(0, 40).map(lambda n: n / 10) | st.integers(0, 32).map(float)
thorough = settings(max_examples=120)


def rarely(usual, unusual):
    return st.integers(0, 7).flatmap(lambda n: unusual if n == 7 else st.just(usual))


@st.composite
def fleets(draw):
    """A snapshot, and whatever pairings came before it."""
    ids = [f"{m}-{i}" for i, m in enumerate(draw(st.lists(models, min_size=2, max_size=8)))]
    allowed = rarely(None, st.frozensets(models))
    profiles = {
        id_: profile(
            id_,
            node=draw(st.sampled_from(["here", "there"])),
            vocabulary=draw(rarely("smollm2", st.just("other"))),
            drafters=draw(allowed),
            targets=draw(allowed),
            max_own_requests=3,
            max_targets=draw(rarely(4, st.integers(1, 2))),
        )
        for id_ in ids
    }
    loads = {
        id_: Load(draw(requests), draw(rarely(0.0, st.just(0.9))), draw(rarely(None, st.just(0.9))))
        for id_ in ids
    }
    overrides = Overrides(
        paused_models=draw(rarely(frozenset(), st.frozensets(models))),
        cordoned=draw(rarely(frozenset(), st.frozensets(st.sampled_from(ids)))),
    )
    measured = st.builds(Experience, st.floats(1, 5), st.floats(0.02, 1))
    experience = draw(st.dictionaries(st.builds(Pair, models, models), measured, max_size=3))
    pairs = st.frozensets(st.builds(Pair, st.sampled_from(ids), st.sampled_from(ids)), max_size=4)
    return Snapshot(profiles, loads, overrides, experience, draw(rarely((), pairs))), draw(pairs)


def step(snapshot, current):
    return set(place(snapshot, current).pairings)


@given(fleets())
def test_every_replica_borrows_or_lends_or_has_a_reason_and_only_one_of_them(fleet):
    snapshot, current = fleet
    placement = place(snapshot, current)
    borrowers = {pair.target for pair in placement.pairings}
    lenders = {pair.drafter for pair in placement.pairings}
    assert sorted([*borrowers, *lenders, *placement.unpaired]) == sorted(snapshot.profiles)
    assert all([*placement.pairings.values(), *placement.unpaired.values()])


@thorough
@given(fleets())
def test_every_pairing_is_eligible(fleet):
    snapshot, current = fleet
    pairs = step(snapshot, current)
    for pair in pairs:
        target, drafter = snapshot.profiles[pair.target], snapshot.profiles[pair.drafter]
        assert target.vocabulary == drafter.vocabulary
        if target.drafters is None:
            assert drafter.weight_bytes < target.weight_bytes
        else:
            assert drafter.model in target.drafters
        assert drafter.targets is None or target.model in drafter.targets
        assert target.model not in snapshot.overrides.paused_models
        assert drafter.id not in snapshot.overrides.cordoned
        assert snapshot.loads[drafter.id].requests <= drafter.max_own_requests
        assert sum(other.drafter == drafter.id for other in pairs) <= drafter.max_targets


@thorough
@given(fleets())
def test_an_unchanged_snapshot_settles_within_two_further_steps(fleet):
    snapshot, pairs = fleet
    for _ in range(3):
        pairs = step(snapshot, pairs)
    assert step(snapshot, pairs) == pairs


@thorough
@given(fleets(), st.randoms(use_true_random=True))
def test_load_noise_changes_nothing_once_settled(fleet, random):
    """Noise can carry a load over any threshold once, so the fleet settles under the same noise."""
    snapshot, pairs = fleet

    def shaken(load):
        factor = random.choice([0.85, 1, 1.15])
        return Load(load.requests * factor, load.lent_share, load.gpu_utilization)

    noisy = [
        replace(snapshot, loads={id_: shaken(load) for id_, load in snapshot.loads.items()})
        for _ in range(8)
    ]
    for moment in noisy * 3:
        pairs = step(moment, pairs)
    for moment in noisy:
        assert step(moment, pairs) == pairs
