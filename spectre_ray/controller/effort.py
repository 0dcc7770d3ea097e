"""Where a replica's time goes, split so that its latency can be foreseen at another load."""

from msgspec import Struct


class Effort(Struct):
    """Sums over its life. A round has a fixed time, and work that grows with its requests."""

    work_s: float = 0.0  # prefill, reading KV, and a pass that is compute-bound
    fixed_s: float = 0.0  # reading the weights, the host, and waiting for drafts
    plain_s: float = 0.0  # what the same tokens' fixed time would have been with no drafts
    tokens: float = 0.0  # of one request that decoded throughout

    def add(self, round_s: float, work_s: float, tokens: float, plain_token_s: float) -> None:
        """`tokens` went to each request that was decoding. With none, it was all prefill."""
        work_s = min(max(0.0, work_s), round_s) if tokens else round_s
        self.work_s += work_s
        self.fixed_s += round_s - work_s
        self.plain_s += tokens * plain_token_s
        self.tokens += tokens
