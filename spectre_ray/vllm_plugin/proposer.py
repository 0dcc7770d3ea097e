"""Follows vLLM's requests with an `OutsideTarget`, on the one rank that talks to the fleet."""

import secrets
import time
from typing import Any

import numpy as np
import torch
import zmq

from spectre_ray.channel.transport import KeyPair, TargetPort
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.plan import Picks
from spectre_ray.engine.request import Sampling
from spectre_ray.engine.setup import free_tokens
from spectre_ray.engine.slots import MAX_REQUESTS, Ints, Tokens
from spectre_ray.speculation.outside_target import OutsideTarget, Step
from spectre_ray.speculation.settings import Borrowing
from spectre_ray.vllm_plugin.description import describe
from spectre_ray.vllm_plugin.link import FleetLink
from spectre_ray.vllm_plugin.options import Options, read_key


class Proposer:
    """vLLM knows a request by an index into `states`, its `RequestState`, and we by a slot."""

    def __init__(self, config: Any, states: Any, tokenizer: Any, on_gpu: bool) -> None:
        options = Options.parse(config.speculative_config.speculator_options)
        about, language = describe(config, tokenizer, options, on_gpu)
        slots, keys = min(states.max_num_reqs, MAX_REQUESTS), KeyPair.generate()
        limits = Limits(about.window, 0, slots, free_tokens=free_tokens(on_gpu))
        port, settings = (
            TargetPort(zmq.Context.instance(), keys),
            Borrowing(about.policy, about.gamma),
        )
        self._target = OutsideTarget(
            limits, states.vocab_size, language, port, settings, time.monotonic
        )
        self._states, self._is_one_tenant = states, options.one_tenant
        self._slot_of = np.full(states.max_num_reqs, -1)  # by index; -1 for one that gets no drafts
        self._index_of: dict[str, int] = {}  # by request id
        self._last_tokens = torch.arange(about.gamma, device=states.device)
        self._link = FleetLink(
            self._target,
            about,
            keys.public.decode(),
            lambda: len(self._index_of),
            options.url,
            read_key(),
        )

    def add(self, index: int, request: Any) -> None:
        """Of a `NewRequestData`. It may have been preempted, and come back in another place."""
        if request.req_id.startswith("_"):  # as only vLLM's own warm-up requests do
            return
        self._forget_preempted(but=request.req_id)
        self._index_of[request.req_id] = index
        if not _can_be_drafted(request):
            return
        params, tokens = request.sampling_params, request.prefill_token_ids
        sampling = Sampling(
            repetition_penalty=min(max(params.repetition_penalty, 0.01), 100),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            answer_start=len(request.prompt_token_ids),
        )
        max_length = min(int(self._states.max_seq_len[index]), self._states.max_model_len)
        # vLLM keeps a request's `cache_salt` from us, so any two may be different tenants'.
        salt = b"" if self._is_one_tenant else secrets.token_bytes(16)
        with self._link.lock:
            slot = self._target.add(tokens, max_length, sampling, salt)
        self._slot_of[index] = -1 if slot is None else slot

    def remove(self, request_ids: set[str]) -> None:
        indices = [self._index_of.pop(id_) for id_ in request_ids if id_ in self._index_of]
        if slots := [slot for slot in self._slot_of[indices].tolist() if slot >= 0]:
            self._slot_of[indices] = -1
            with self._link.lock:
                self._target.remove(slots)

    def propose(self, batch: Any, sampled: torch.Tensor, drafts: torch.Tensor) -> None:
        """Writes what it gets into `drafts`, [rows, width]. Unpaired, it waits for nothing."""
        if len(self._index_of) != self._states.num_reqs:
            self._forget_preempted()
        with self._link.lock:
            self._target.set_width(drafts.shape[1])
        slots = self._slot_of[batch.idx_mapping_np]
        places = slots.argsort()[np.count_nonzero(slots < 0) :]
        if not (len(places) and self._target.is_paired):
            return
        slots, table = slots[places], self._read_back(batch, sampled)[places]
        lengths, picks = table[:, 0], Picks(table[:, 2:].astype(np.int32), table[:, 1])
        verified = batch.num_draft_tokens_per_req
        verified = np.zeros_like(slots) if verified is None else verified[places].astype(np.int64)
        step = Step(slots, batch.num_scheduled_tokens[places].astype(np.int64), verified, picks)
        missed = self._missed(batch.idx_mapping_np[places], slots, lengths - picks.counts)
        with self._link.lock:
            for slot, tokens in missed.items():
                self._target.catch_up(slot, tokens)
            self._target.commit(step)
            proposed = self._target.propose(slots)
        rows = torch.from_numpy(places).to(drafts.device)
        drafts[rows] = torch.from_numpy(proposed).to(drafts)

    def close(self) -> None:
        self._link.stop()

    def _read_back(self, batch: Any, sampled: torch.Tensor) -> Ints:
        """Each row's length, count of new tokens, and those. This one copy waits for the pass."""
        states, indices = self._states, batch.idx_mapping.long()
        history, lengths = states.all_token_ids.gpu, states.total_len.gpu[indices]
        positions = (lengths - sampled)[:, None] + self._last_tokens
        new = history[indices[:, None], positions.clamp(max=history.shape[1] - 1)]
        table: Ints = torch.column_stack([lengths, sampled, new]).cpu().numpy().astype(np.int64)
        return table

    def _missed(self, indices: Ints, slots: Ints, ends: Ints) -> dict[int, Tokens]:
        """By slot, the tokens from the steps in which there was no drafter to read them for."""
        known, history = self._target.slots.length[slots], self._states.all_token_ids.gpu
        return {
            int(slots[row]): history[int(indices[row]), known[row] : ends[row]].cpu().numpy()
            for row in (known < ends).nonzero()[0]
        }

    def _forget_preempted(self, but: str | None = None) -> None:
        """vLLM does not tell of those. `but` has just been added, so any record of it is old."""
        running = self._states.req_id_to_index.keys() - {but}
        self.remove(self._index_of.keys() - running)


def _can_be_drafted(request: Any) -> bool:
    """A drafter sees only token ids."""
    is_text = request.prompt_embeds is None and not request.mm_features
    return is_text and request.sampling_params is not None
