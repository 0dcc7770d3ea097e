"""The class that vLLM's model runner calls, on every tensor-parallel rank."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from spectre_ray.vllm_plugin.link import FAILED
from spectre_ray.vllm_plugin.proposer import Proposer

logger = logging.getLogger(__name__)


class SpectreSpeculator(BaseSpeculator):
    """The first rank gets the drafts, and broadcasts them to the others."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, req_states: Any) -> None:
        logging.getLogger("spectre_ray").parent = logging.getLogger("vllm")  # for its handlers
        self._ranks, self._width = get_tp_group(), req_states.num_speculative_steps
        self._proposer: Proposer | None = None
        if self._ranks.is_first_rank:
            tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
            self._proposer = Proposer(vllm_config, req_states, tokenizer, device.type != "cpu")

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """It runs no model, and so has no graphs."""

    def capture(self) -> None:
        """Likewise."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        self._safely(lambda proposer: proposer.add(req_index, new_req_data))

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        self._safely(lambda proposer: proposer.remove(finished_req_ids))

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: torch.Tensor,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        *args: Any,
        dummy_run: bool = False,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        """vLLM needs valid tokens for every row, so one with no draft repeats its last token."""
        drafts = last_sampled[input_batch.idx_mapping].repeat(1, self._width)
        if not dummy_run:
            wanted = drafts[:, :num_speculative_tokens]
            self._safely(lambda proposer: proposer.propose(input_batch, num_sampled, wanted))
        self._ranks.broadcast(drafts)
        return drafts

    def shutdown(self) -> None:
        self._safely(Proposer.close)
        super().shutdown()

    def _safely(self, call: Callable[[Proposer], None]) -> None:
        """Drafts are only guesses, so no fault in getting them may stop the server."""
        if proposer := self._proposer:
            try:
                call(proposer)
            except Exception:
                logger.exception(FAILED)
                self._proposer = None
                proposer.close()
