"""The least loop that drives an engine, with drafts written by the test."""

from collections import defaultdict

from spectre_ray.engine.request import merged


def advance(engine, drafts=None):
    """One pass. Returns its plan and its outputs."""
    engine.scheduler.admit()
    plan = engine.scheduler.plan(engine.limits.max_batch_tokens, drafts or {})
    return plan, engine.commit(plan, engine.step(plan))


def answers(engine, *requests, draft=None, watch=lambda plan: None):
    """Runs until idle. `draft(generation)` guesses for each decoding request."""
    outputs = defaultdict(list)
    for request in requests:
        engine.add(request)
    for _ in range(5000):
        if not engine.generations:
            return {id_: merged(each) for id_, each in outputs.items()}
        drafts = {each.id: draft(each) for each in engine.scheduler.decoding} if draft else {}
        plan, committed = advance(engine, drafts)
        watch(plan)
        for output in committed:
            outputs[output.id].append(output)
    raise AssertionError("the engine made no progress")
