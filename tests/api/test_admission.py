"""A flood is refused, and those beside it are not."""

from contextlib import ExitStack

import pytest

from spectre_ray.api.admission import Occupancy
from spectre_ray.api.job import Job
from spectre_ray.engine.request import WEIGHTS, Tenant

CAPACITY = 40


class Queue:
    def __init__(self):
        self._occupancy, self.held = Occupancy(), {}

    def fill(self, name, priority="normal", most=1000, **fields):
        """Returns how many of its jobs got in."""
        job = Job("Hi", 1, {}, tenant=Tenant(name, WEIGHTS[priority]), **fields)
        for count in range(most):
            if not self._occupancy.has_room(job, CAPACITY):
                return count
            self.held.setdefault(name, ExitStack()).enter_context(self._occupancy.holding(job))
        return most


@pytest.fixture
def queue():
    return Queue()


def test_a_key_alone_has_the_whole_queue_also_after_another_has_left(queue):
    queue.fill("other")
    queue.held["other"].close()
    assert queue.fill("flood") == CAPACITY


@pytest.mark.parametrize(("priority", "share"), [("normal", 20), ("low", 8), ("high", 20)])
def test_another_key_gets_its_share_of_a_full_queue_and_the_flood_no_more(queue, priority, share):
    queue.fill("flood")
    assert (queue.fill("other", priority), queue.fill("flood")) == (share, 0)


def test_floods_leave_room_for_a_quiet_key_and_never_hold_over_twice_the_capacity(queue):
    held = sum(queue.fill(f"flood {number}", "high") for number in range(4))
    assert queue.fill("quiet", "low", most=1) == 1
    held += 1 + sum(queue.fill(f"late {number}") for number in range(100))
    assert held == 2 * CAPACITY


def test_one_keys_further_choices_do_not_keep_anothers_out(queue):
    assert [queue.fill(name, is_admitted=True) for name in "ab"] == [30, 15]
