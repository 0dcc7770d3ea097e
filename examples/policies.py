"""Two policies of one's own. docs/policies.md says how to use them."""


def keep_a_spare(model):
    """Scales as the built-in policy does, with one replica more while the model is busy."""
    is_busy = any(each.busy_share > 0.5 for each in model.replicas if not each.is_draining)
    return model.suggested + is_busy


def one_each(fleet):
    """Gives each busy replica a drafter of its own, the busiest first."""
    taken = set()
    for target in sorted(fleet.replicas, key=lambda each: -each.requests):
        if target.requests < 1 or target.id in taken:
            continue
        # Its present drafter comes first, since a new one must read every prompt again.
        free = [id_ for id_ in (*target.drafters, *target.candidates) if id_ not in taken]
        if free:
            taken |= {target.id, free[0]}
            yield target.id, free[0]
