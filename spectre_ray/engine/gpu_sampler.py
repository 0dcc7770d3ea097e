"""Picks a plan's tokens and verifies its drafts on the device, by the rules of `sampler`.

It only queues work. What it fetches is read once the device has finished.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spectre_ray.engine.logits_processors import adjusts, biases
from spectre_ray.engine.passes import Passes
from spectre_ray.engine.plan import PROPOSAL_TOKENS, Picks, Plan
from spectre_ray.engine.request import Logprob, Score
from spectre_ray.engine.sampler import empty_picks
from spectre_ray.engine.sampling import Draw, noise_key
from spectre_ray.engine.slots import MAX_RUN, Ints, Mask, Slots, ranges
from spectre_ray.kernels.gpu import logits as on_device
from spectre_ray.kernels.gpu.logits import UNCUT, Asked, Edits
from spectre_ray.kernels.noise import uniform
from spectre_ray.kernels.reference import WHOLE, Draws
from spectre_ray.kernels.torch_backend import upload

_DRAWS_AT_ONCE = 96  # whose logits are copied or sorted, which bounds the memory for that


class Positions(NamedTuple):
    """Where tokens are picked. A row's are next to each other."""

    rows: Ints  # of the plan
    depths: Ints  # how far past the row's last token
    logits: Ints  # the row of the pass's logits

    def part(self, some: slice | Ints) -> "Positions":
        return Positions(*(field[some] for field in self))


class GpuSampler:
    """For one plan, with every step of its chains."""

    def __init__(self, passes: Passes, slots: Slots, plan: Plan, device: torch.device) -> None:
        self._passes, self._slots, self._plan, self._device = passes, slots, plan, device
        self._picks = empty_picks(slots, plan)
        self._scores: dict[int, list[Score]] = {}
        self._readers: list[Callable[[], None]] = []

        self._samplings = samplings = [slots.sampling[slot] for slot in plan.slots.tolist()]
        self._lengths = slots.length[plan.slots]
        self._positions = self._lengths + slots.skipped[plan.slots]
        self._is_sampled = np.array([not each.greedy for each in samplings])
        self._cuts = np.array(
            [UNCUT if s.greedy else (s.temperature, s.top_k, s.top_p, s.min_p) for s in samplings],
            np.float32,
        )
        self._alternatives = [slots.logprobs[slot] for slot in plan.slots.tolist()]
        self._is_scored = np.array([each is not None for each in self._alternatives])
        self._proposed = plan.drafted * self._is_sampled * bool(plan.proposals)
        self._penalises = np.array([each.penalises for each in samplings])
        self._is_edited = np.array(list(map(adjusts, samplings, self._positions.tolist())))
        self._is_edited[list(plan.masks)] = True
        # Only these rows need every rank's logits in one place.
        self._is_gathered = self._is_scored | (self._proposed > 0) | slots.proposes[plan.slots]
        is_uncut = (self._cuts[:, 1:] == UNCUT[1:]).all(axis=1)
        self._is_plain = is_uncut & ~self._is_edited & ~self._is_gathered

    def score_prompts(self, logits: Tensor) -> None:
        """Call it first, as a prompt's scores come before its answer's."""
        plan = self._plan
        if not (counts := plan.logits - plan.picks).any():
            return
        rows = np.arange(len(counts)).repeat(counts)
        sources = ranges(plan.logits.cumsum() - plan.logits, counts)
        tokens = self._slots.read(plan.slots, plan.starts + 1, counts)
        for first in range(0, len(rows), _DRAWS_AT_ONCE):
            some = slice(first, first + _DRAWS_AT_ONCE)
            whole = self._passes.gather(logits, sources[some])
            self._score(whole, rows[some], *upload(self._device, tokens[some]))

    def pick(self, logits: Tensor, at: Positions) -> Tensor:
        """Returns each position's token, or −1 if a draft before it was rejected."""
        is_gathered = self._is_gathered[at.rows]
        kinds = [some for each in (~is_gathered, is_gathered) if len(some := each.nonzero()[0])]
        parts = [self._pick(logits, each) for some in kinds for each in self._groups(at.part(some))]
        tokens, leads = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        if len(kinds) > 1:
            (order,) = upload(self._device, np.concatenate(kinds).argsort())
            tokens, leads = tokens[order], leads[order]
        picks, fetched = self._picks, _fetch(tokens)
        fetched_leads = _fetch(leads) if picks.confidences is not None else leads

        def read() -> None:
            picks.tokens[at.rows, at.depths] = fetched.numpy().clip(min=0)
            np.add.at(picks.counts, at.rows, fetched.numpy() >= 0)
            if picks.confidences is not None:  # fmin gives 1 for a NaN
                picks.confidences[at.rows, at.depths] = np.fmin(fetched_leads.numpy(), 1)

        self._readers.append(read)
        return tokens

    def feed(self, at: Positions, tokens: Tensor) -> None:
        """Has these picks count towards the penalties of their chains' further steps."""
        if self._penalises[at.rows].any():
            history, spans = self._history
            history[upload(self._device, spans[at.rows, 2] + at.depths)[0]] = tokens

    def read(self) -> Picks:
        """Once the device has finished."""
        picks = self._picks
        for reader in self._readers:
            reader()
        if picks.proposals and picks.confidences is not None:
            # Not the token's own chance: it must not decide its own fate.
            proposes = self._slots.proposes[self._plan.slots]
            picks.confidences[proposes, 0] = picks.proposals.chances[proposes, 0].max(axis=1)
        return picks._replace(scores=self._scores)

    def _groups(self, at: Positions) -> Iterator[Positions]:
        if self._is_plain[at.rows].all() or len(at.rows) <= _DRAWS_AT_ONCE:
            yield at
            return
        starts = _starts(at.rows)[:-1]
        firsts = starts[_starts(starts // (_DRAWS_AT_ONCE - MAX_RUN))[:-1]]
        for first, end in pairwise([*firsts.tolist(), len(at.rows)]):
            yield at.part(slice(first, end))

    def _pick(self, logits: Tensor, at: Positions) -> tuple[Tensor, Tensor]:
        passes, is_verified = self._passes, at.depths < self._proposed[at.rows]
        asked = self._ask(at, is_verified)
        if not self._is_gathered[at.rows].any():
            if self._is_edited[at.rows].any():
                return passes.pick(logits, asked, *self._edits(at))
            return passes.pick(logits, asked)

        whole = passes.gather(logits, at.logits).contiguous()
        scores = on_device.edited(whole, *self._edits(at), passes.ops.penalise)
        draws = on_device.stage_draws(scores, asked.in_order())
        if is_verified.any():
            self._reject(scores, draws, at, is_verified.nonzero()[0])
        if (proposes := self._slots.proposes[self._plan.slots[at.rows]]).any():
            self._propose(scores, draws, at, proposes.nonzero()[0])
        tokens, leads = passes.ops.pick(scores, draws, WHOLE)
        if self._is_scored[at.rows].any():
            self._score(whole, at.rows, tokens)
        return tokens, leads

    def _ask(self, at: Positions, is_verified: Mask) -> Asked:
        """Where a draft `is_verified` by rejection sampling, the pick is from the residual."""
        is_sampled, cuts, starts = self._is_sampled[at.rows], self._cuts[at.rows], _starts(at.rows)
        keys = np.zeros(len(at.rows), np.uint64)
        for some, draw in ((is_sampled & ~is_verified, Draw.PICK), (is_verified, Draw.RESIDUAL)):
            keys[some] = self._keys(at.rows[some], at.depths[some], draw)
        guesses = self._slots.tokens[self._plan.slots[at.rows], self._lengths[at.rows] + at.depths]
        guesses[starts[1:] - 1] = -1
        temperatures = np.where(is_verified, 1, cuts[:, 0] * is_sampled)
        return Asked(
            at.logits.astype(np.int32),
            keys.view(np.int64),
            temperatures.astype(np.float32),
            cuts,
            guesses,
            starts.astype(np.int32),
        )

    def _keys(self, rows: Ints, depths: Ints, draw: Draw) -> list[np.uint64]:
        places = zip(rows.tolist(), (self._positions[rows] + depths).tolist(), strict=True)
        return [noise_key(self._samplings[row], position, draw) for row, position in places]

    def _edits(self, at: Positions) -> tuple[Edits, Tensor | None]:
        """With the history that their penalties count."""
        history, spans, sizes = None, np.zeros((0, 3), np.int64), []
        if self._penalises[at.rows].any():
            history, spans = self._history
            spans = spans[at.rows] + np.outer(at.depths * self._penalises[at.rows], [0, 0, 1])
            sizes = [self._samplings[row].penalties for row in at.rows]

        biased, values, masks = [np.zeros((0, 2), np.int64)], [np.zeros(0, np.float32)], {}
        vocab_size, positions = self._passes.vocab_size, self._positions.tolist()
        width = -(-vocab_size // 8)
        for draw, (row, depth) in enumerate(zip(at.rows.tolist(), at.depths.tolist(), strict=True)):
            for bias in biases(self._samplings[row], positions[row] + depth, vocab_size):
                biased.append(np.stack([np.full_like(bias.tokens, draw), bias.tokens], axis=1))
                values.append(bias.values)
            if depth < len(own := self._plan.masks.get(row, ())):  # none lies past a barred draft
                masks[draw] = own[depth][:width].ljust(width, b"\0")
        edits = Edits(
            spans.astype(np.int32),
            np.array(sizes, np.float32),
            np.concatenate(biased),
            np.concatenate(values),
            np.fromiter(masks, np.int64),
            np.frombuffer(b"".join(masks.values()), np.uint8).reshape(-1, width),
        )
        return edits, history

    @cached_property
    def _history(self) -> tuple[Tensor, Ints]:
        """The tokens that penalties count, with room for each row's draft or chain, and the rows'
        `Penalties.spans` in them at depth 0."""
        plan, lengths = self._plan, self._lengths
        answer_starts = np.array([each.answer_start for each in self._samplings])
        answers = (answer_starts - self._slots.skipped[plan.slots]).clip(0, lengths)
        repeats = np.array([each.repetition_penalty != 1 for each in self._samplings])
        answers = np.where(self._penalises, answers, lengths)
        firsts, ends = answers * ~repeats, lengths + np.maximum(plan.picks, plan.steps)
        runs = zip(plan.slots.tolist(), firsts.tolist(), ends.tolist(), strict=True)
        tokens = np.concatenate([self._slots.tokens[slot, a:b] for slot, a, b in runs])
        origins = (ends - firsts).cumsum() - ends
        spans = origins[:, None] + np.stack([firsts, answers, lengths], axis=1)
        return self._passes.stage_history(tokens, self._device), spans

    def _reject(self, scores: Tensor, draws: Draws, at: Positions, some: Ints) -> None:
        """`sampling.accept_or_resample`, up to its pick."""
        assert self._plan.proposals
        rows, depths = at.rows[some], at.depths[some]
        tokens, chances = (table[rows, depths] for table in self._plan.proposals)
        uniforms = np.array([uniform(key, 0) for key in self._keys(rows, depths, Draw.ACCEPT)])
        columns = some, self._cuts[rows, 0], uniforms, tokens.astype(np.int64)
        places, temperatures, drawn, proposed, q = upload(
            self._device, *columns, chances.astype(np.float32)
        )
        p = on_device.chances_of(scores[places], temperatures, draws.floors[places])
        scores[places] = on_device.accept_or_resample(
            p, draws.guesses[places], drawn, (proposed, q)
        )
        draws.floors.index_fill_(0, places, -torch.inf)

    def _propose(self, scores: Tensor, draws: Draws, at: Positions, some: Ints) -> None:
        """`sampling.propose`, up to its pick."""
        (places,), count = upload(self._device, some), min(PROPOSAL_TOKENS, scores.shape[1])
        own = scores[places]
        values, best = own.topk(count)
        scores[places] = own.fill_(-torch.inf).scatter_(1, best, values)
        chances = on_device.chances_of(
            values.double(), draws.temperatures[places], draws.floors[places]
        )
        fetched = _fetch(best), _fetch(chances)

        def read() -> None:
            assert self._picks.proposals
            (tokens, shares), place = self._picks.proposals, (at.rows[some], 0, slice(count))
            tokens[place], shares[place] = (each.numpy() for each in fetched)

        self._readers.append(read)

    def _score(self, logits: Tensor, rows: Ints, tokens: Tensor) -> None:
        """`sampling.score`, for those of the rows that want it."""
        wanted = [self._alternatives[row] for row in rows.tolist()]
        most = max(count or 0 for count in wanted)
        fetched = list(map(_fetch, (tokens, *on_device.logprobs(logits, tokens, most))))

        def read() -> None:
            table = zip(rows.tolist(), wanted, *(each.tolist() for each in fetched), strict=True)
            for row, count, token, logprob, highest, others in table:
                if count is not None and token >= 0:
                    top = sorted(map(Logprob, others, highest), key=_likeliest_first)[:count]
                    self._scores.setdefault(row, []).append(Score(token, logprob, top))

        self._readers.append(read)


def _likeliest_first(each: Logprob) -> tuple[float, int]:
    return -(each.logprob or 0.0), each.token


def _starts(values: Ints) -> Ints:
    """Of each run of equal values, and then their end."""
    return np.concatenate([[0], (values[1:] != values[:-1]).nonzero()[0] + 1, [len(values)]])


def _fetch(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
