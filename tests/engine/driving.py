"""The least loop that drives an engine, with drafts written by the test."""

from collections import defaultdict

import numpy as np

from spectre_ray.engine.plan import Drafts
from spectre_ray.engine.request import merged
from spectre_ray.engine.slots import MAX_RUN
from tests.support.memory_fleet import plan_rows


def decoding(engine):
    """The running requests whose prompts have been read."""
    pending = engine.scheduler.pending
    return [each for slot, each in engine.scheduler.running.items() if pending[slot] == 1]


def drafts_of(engine, guesses):
    """`guesses` are lists of tokens by request id. Each is cut to the room that its row has."""
    room = engine.scheduler.draft_room()
    tokens, counts = np.zeros((len(room), MAX_RUN), np.int32), np.zeros_like(room)
    for request_id, guess in guesses.items():
        slot = engine.generations[request_id].slot
        tokens[slot, : len(guess)], counts[slot] = guess, min(len(guess), room[slot])
    return Drafts(tokens, counts, counts)


def advance(engine, draft=None):
    """One pass. `draft(generation)` guesses for each decoding request. Returns rows and outputs."""
    engine.admit(may_wait=True)
    rows = []
    if engine.scheduler.running:
        drafts = draft and drafts_of(engine, {g.request.id: draft(g) for g in decoding(engine)})
        plan = engine.scheduler.plan(engine.limits.max_batch_tokens, drafts)
        rows = plan_rows(engine, plan)
        engine.commit(plan, engine.runner.launch(engine.slots, plan)())
    outputs = engine.collect(now=0.0)
    engine.reap()
    return rows, outputs


def answers(engine, *requests, draft=None, watch=lambda rows: None):
    """Runs until idle."""
    outputs = defaultdict(list)
    for request in requests:
        engine.add(request)
    for _ in range(5000):
        if not engine.generations:
            return {id_: merged(each) for id_, each in outputs.items()}
        rows, committed = advance(engine, draft)
        watch(rows)
        for output in committed:
            outputs[output.id].append(output)
    raise AssertionError("the engine made no progress")
