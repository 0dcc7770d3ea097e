"""A drafter's sessions, one for each remote request: its end of the protocol. No socket, no clock.

A session's tokens are the committed ones, then the assumed ones, then its own drafts.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from spectre_ray.channel.messages import (
    Ask,
    Close,
    Lost,
    Message,
    Open,
    Ready,
    Reply,
    grades_of,
    rows_of,
)
from spectre_ray.engine.blocks import BlockPool
from spectre_ray.engine.plan import Picks, Plan, Proposals
from spectre_ray.engine.slots import (
    COLUMNS,
    MAX_REQUESTS,
    MAX_RUN,
    Ints,
    Mask,
    Slots,
    blocks_for,
    ranges,
)
from spectre_ray.speculation.rhythm import Rhythm

_TIMED_TOKENS = 8  # a smaller step is bound by reading the weights


@dataclass(eq=False)
class _Job:
    """An ask, until it is answered or superseded in all its rows."""

    lease_id: str
    ask: Ask
    slots: Ints
    number: int
    arrived_at: float
    busy_s: float = 0.0


class Sessions:
    """Its arrays are by slot. Slot 0 is never a session's, so it stands for none."""

    def __init__(
        self, slots: Slots, pool: BlockPool, window: int, send: Callable[[str, Message], None]
    ) -> None:
        self.rhythm = Rhythm()
        self._most = len(slots.length)
        self._slots, self._pool, self._window, self._send = slots, pool, window, send
        self._slot_of: dict[str, Ints] = {}  # by lease id, and then by the target's row
        self._jobs: list[_Job] = []
        self._jobs_begun = 0
        self._prefill_token_s = 0.0
        count = len(slots.length)
        self._id = np.full(count, -1)
        self._settled = np.zeros(count, np.int64)  # tokens that are committed
        self._round = np.zeros(count, np.int64)  # of the last ask
        self._job = np.zeros(count, np.int64)  # its number
        self._start = np.zeros(count, np.int64)  # of the draft
        self._wanted = np.zeros(count, np.int64)  # the length at which it ends, at the latest
        self._planned = np.zeros(count, np.int64)  # likewise, if its steps are chained
        self._heard_at = np.zeros(count)
        self._is_prefilling = np.zeros(count, np.bool_)
        self._int8 = np.zeros(count, np.bool_)
        self._grades = np.zeros((count, 2 * MAX_RUN), np.uint8)
        self._proposals = Proposals.empty(count, MAX_RUN)

    def __len__(self) -> int:
        return int(np.count_nonzero(self._id >= 0))

    def is_full(self) -> bool:
        return len(self) >= self._most

    @property
    def has_work(self) -> bool:
        return bool(self._jobs) or bool(self._is_prefilling.any())

    @property
    def drafting(self) -> Ints:
        return (self._slots.length < self._wanted).nonzero()[0]

    @property
    def prefilling(self) -> Ints:
        return self._is_prefilling.nonzero()[0]

    def by_lease(self, slots: Ints) -> dict[str, Ints]:
        """Each target's share of these, the one that has waited longest first."""
        shares = {key: table[np.isin(table, slots)] for key, table in self._slot_of.items()}
        return {
            key: each[self._heard_at[each].argsort(kind="stable")] for key, each in shares.items()
        }

    def receive(self, lease_id: str, message: Message, now: float) -> None:
        if (table := self._slot_of.get(lease_id)) is None:
            table = self._slot_of[lease_id] = np.zeros(MAX_REQUESTS, np.int64)
        match message:
            case Open():
                self._open(lease_id, message, now)
            case Ask():
                self._ask(lease_id, message, now)
            case Close(sessions):
                slots = table[rows_of(sessions)]
                self._drop(lease_id, slots[(self._id[slots] == sessions) & (slots > 0)])

    def review(self, now: float) -> None:
        """Rows may have left their asks since the last step. Answers those that are then done."""
        self._jobs = [job for job in self._jobs if self._go_on(job, 0.0, now)]

    def plan(self, slots: Ints, counts: Ints) -> Plan:
        graded = any(job.ask.graded for job in self._jobs)
        plan = Plan.of(self._slots, slots, counts)
        return plan._replace(int8=bool(self._int8[slots].all()), with_confidence=graded)

    def chain(self, plan: Plan, most: int) -> Plan:
        """Has its rows take their steps back to back. No cutoff can then stop or prolong them."""
        slots, length = plan.slots, self._slots.length[plan.slots]
        self._wanted[slots] = wanted = np.maximum(self._planned[slots], length + 1)
        return plan._replace(steps=np.where(plan.picks, np.minimum(wanted - length, most), 1))

    def commit(self, plan: Plan, picks: Picks, step_s: float, step_tokens: int, now: float) -> None:
        slots = plan.slots
        if self._is_prefilling[slots[0]]:  # a step is all prefill or all drafting
            plan.advance(self._slots, picks)
            if step_tokens >= _TIMED_TOKENS:
                self._prefill_token_s = step_s / step_tokens
            self._tell_ready()
            return
        drafted = self._slots.length[slots] - self._start[slots]
        if picks.confidences is not None:
            columns = drafted[:, None] + COLUMNS[: picks.tokens.shape[1]]
            self._grades[slots[:, None], columns] = grades_of(picks.confidences)
        if picks.proposals:  # which are never chained
            self._proposals.tokens[slots, drafted] = picks.proposals.tokens[:, 0]
            self._proposals.chances[slots, drafted] = picks.proposals.chances[:, 0]
        plan.advance(self._slots, picks)
        served = set(self._job[slots].tolist())
        self._jobs = [
            j for j in self._jobs if j.number not in served or self._go_on(j, step_s, now)
        ]

    def publish(self) -> None:
        """Offers their full blocks to the prefix cache. The last token may have to run again."""
        slots = (self._id >= 0).nonzero()[0]
        self._pool.publish(slots, self._settled[slots] - 1)

    def keep_only(self, lease_ids: Collection[str], heard_since: float) -> None:
        for lease_id, table in list(self._slot_of.items()):
            is_stale = self._heard_at[table] < heard_since if lease_id in lease_ids else True
            self._lose(lease_id, table[(table > 0) & is_stale])
            if lease_id not in lease_ids:
                del self._slot_of[lease_id]
                self.rhythm.forget(lease_id)

    def limit(self, most: int) -> None:
        """A target takes a session that is lost or refused to another drafter, or does without."""
        self._most = most
        for _ in range(len(self) - most):
            self.evict()

    def evict(self, holding_over: int = 0, among: Collection[str] | None = None) -> bool:
        """Frees the quietest session of the target that holds most KV, if that is enough."""
        leases = self._slot_of.keys() if among is None else self._slot_of.keys() & among
        held = {lease_id: self._blocks_of(lease_id) for lease_id in leases}
        if not held or max(held.values()) <= holding_over:
            return False
        greediest = max(held, key=held.__getitem__)
        slots = self._slot_of[greediest][self._slot_of[greediest] > 0]
        self._lose(greediest, slots[[self._heard_at[slots].argmin()]])
        return True

    def _open(self, lease_id: str, message: Open, now: float) -> None:
        table, row, length = (
            self._slot_of[lease_id],
            message.session % MAX_REQUESTS,
            len(message.tokens),
        )
        if self._id[table[row]] >= message.session:  # it is a repeat, or has been overtaken
            return
        self._drop(lease_id, table[row : row + 1][table[row : row + 1] > 0])
        free = self._slots.length[self._slots.requests :] == 0
        slot = self._slots.requests + int(free.argmax())
        has_room = free.any() and not self.is_full() and length <= self._window
        if not (has_room and self._admit(lease_id, slot, message)):
            self._send(lease_id, Lost(np.array([message.session])))
            return
        table[row], self._id[slot], self._settled[slot] = slot, message.session, length
        self._heard_at[slot], self._int8[slot], self._is_prefilling[slot] = now, message.int8, True
        if self._slots.computed[slot] == length - 1:
            self._tell_ready()

    def _admit(self, lease_id: str, slot: int, message: Open) -> bool:
        length, sampling = len(message.tokens), message.sampling
        salt = (b"int8" if message.int8 else b"lent") + message.cache_salt
        proposes = message.propose and not sampling.greedy  # which has no distribution
        while True:
            skipped = message.position - length
            self._slots.occupy(slot, message.tokens, sampling, skipped=skipped, proposes=proposes)
            if self._pool.admit(slot, salt, length - 1):
                return True
            if not self.evict(holding_over=self._blocks_of(lease_id) + blocks_for(length)):
                return False

    def _ask(self, lease_id: str, ask: Ask, now: float) -> None:
        slots = self._slot_of[lease_id][rows_of(ask.sessions)]
        bases = ask.bases - self._slots.skipped[slots]
        settled, known = (
            bases + ask.committed,
            self._settled[slots],
        )  # it may know more than `bases`
        ends = settled + ask.assumed
        is_open = (self._id[slots] == ask.sessions) & (slots > 0)
        is_new = is_open & (self._round[slots] < ask.round)
        is_sound = (bases <= known) & (known <= settled) & (ends + ask.counts <= self._window)
        taken: Mask = is_new & is_sound
        if refused := self._pool.reserve(slots[taken], (ends + ask.counts)[taken]):
            taken &= ~np.isin(slots, refused)

        runs = ask.committed + ask.assumed
        sources, counts = runs.cumsum() - runs + known - bases, ask.counts
        if not taken.all():
            if not is_open.all():
                self._send(lease_id, Lost(ask.sessions[~is_open]))
            self._lose(lease_id, slots[is_new & ~taken])
            columns = slots, known, settled, ends, sources, counts
            slots, known, settled, ends, sources, counts = (each[taken] for each in columns)
        if not len(slots):
            return

        self._slots.rewrite(slots, known, ends - known, ask.tokens[ranges(sources, ends - known)])
        self._jobs_begun += 1
        self._settled[slots], self._round[slots], self._heard_at[slots] = settled, ask.round, now
        self._job[slots], self._start[slots] = self._jobs_begun, ends
        self._wanted[slots] = self._planned[slots] = ends + counts
        if ask.cutoff:
            self._planned[slots] = ends + np.minimum(counts, ask.cutoff.steps)
        self._is_prefilling[slots] = is_prefill = not counts[0]
        if is_prefill:
            self._tell_ready(in_any_case=lease_id)
        else:
            self._jobs.append(_Job(lease_id, ask, slots, self._jobs_begun, now))
            if not ask.looks_ahead:
                self.rhythm.asked(lease_id, now)

    def _go_on(self, job: _Job, step_s: float, now: float) -> bool:
        """After `step_s` of work for it. Replies, unless some draft is still to grow."""
        job.busy_s += step_s
        slots, cutoff = job.slots[self._job[job.slots] == job.number], job.ask.cutoff
        if not len(slots):
            return False
        length = self._slots.length[slots]
        counts, goes_on = length - self._start[slots], length < self._wanted[slots]
        width = int(counts.max())
        if cutoff and step_s and goes_on.any():
            worth = cutoff.worth(self._grades[slots, :width], counts) * goes_on
            # Under rejection sampling, one row's token must not sway what is verified beside it.
            is_alone = self._slots.proposes[slots].any()
            shared = worth * len(job.slots) if is_alone else worth.sum()
            goes_on &= (counts == 0) | ((worth > 0) & (shared > cutoff.step_price))
            self._wanted[slots[~goes_on]] = 0
        if goes_on.any():
            return True
        self._reply(job, slots, counts, width, now)
        return False

    def _reply(self, job: _Job, slots: Ints, counts: Ints, width: int, now: float) -> None:
        """What lies past a draft's end is blanked, as it may be left from another's session."""
        is_drafted = COLUMNS[:width] < counts[:, None]
        tokens = self._slots.read_table(slots, self._start[slots], width) * is_drafted
        grades = self._grades[slots, :width] * (is_drafted & job.ask.graded)
        proposals: list[Any] = []
        if (proposes := self._slots.proposes[slots]).any():
            is_proposed = (is_drafted & proposes[:, None])[..., None]
            proposals = [(each[slots, :width] * is_proposed).ravel() for each in self._proposals]
        tables = self._id[slots], counts, tokens.ravel(), grades.ravel()
        times = job.busy_s, now - job.arrived_at
        self._send(job.lease_id, Reply(job.ask.round, *tables, *times, *proposals))
        if not job.ask.looks_ahead:
            self.rhythm.answered(job.lease_id, now)

    def _tell_ready(self, in_any_case: str | None = None) -> None:
        is_done = self._is_prefilling & (self._slots.length - self._slots.computed <= 1)
        self._is_prefilling &= ~is_done
        for lease_id, table in self._slot_of.items():
            if len(slots := table[is_done[table]]) or lease_id == in_any_case:
                positions = self._settled[slots] + self._slots.skipped[slots]
                self._send(lease_id, Ready(self._id[slots], positions, self._prefill_token_s))
                self._prefill_token_s = 0.0

    def _blocks_of(self, lease_id: str) -> int:
        table = self._slot_of[lease_id]
        return int(self._slots.block_count[table[table > 0]].sum())

    def _lose(self, lease_id: str, slots: Ints) -> None:
        if len(slots):
            self._send(lease_id, Lost(self._id[slots]))
            self._drop(lease_id, slots)

    def _drop(self, lease_id: str, slots: Ints) -> None:
        if not len(slots):
            return
        self._pool.publish(slots, self._settled[slots] - 1)
        for slot in slots.tolist():
            self._pool.release(slot)
        self._slot_of[lease_id][rows_of(self._id[slots])] = 0
        self._id[slots], self._is_prefilling[slots] = -1, False
        self._round[slots] = self._job[slots] = self._wanted[slots] = 0
