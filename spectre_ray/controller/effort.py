"""Where a replica's time goes, split so that its latency can be foreseen at another load."""

import numpy as np
from msgspec import Struct

from spectre_ray.engine.plan import Plan


class Effort(Struct):
    """Sums over its life. A round has a fixed time, and work that grows with its requests."""

    work_s: float = 0.0  # prefill, reading KV, and a pass that is compute-bound
    fixed_s: float = 0.0  # reading the weights, the host, and waiting for drafts
    plain_s: float = 0.0  # what the same tokens' fixed time would have been with no drafts
    tokens: float = 0.0  # of one request that decoded throughout
    prefill_s: float = 0.0  # a part of the work
    prompts: float = 0.0

    def add(self, round_s: float, work_s: float, tokens: float, plain_token_s: float) -> None:
        """`tokens` went to each request that was decoding. With none, it was all prefill."""
        work_s = min(max(0.0, work_s), round_s) if tokens else round_s
        self.work_s += work_s
        self.fixed_s += round_s - work_s
        self.plain_s += tokens * plain_token_s
        self.tokens += tokens

    def add_prompts(self, plan: Plan, work_s: float) -> None:
        """The tokens of a pass that are not picked at are prompts', and bear their share of it."""
        if (unpicked := plan.counts - plan.picks).any():
            self.prefill_s += max(0.0, work_s) * float(unpicked.sum() / plan.counts.sum())
            self.prompts += int(np.count_nonzero(unpicked * plan.picks))
