"""What Serve puts around a scaling policy: a look-back, bounds and delays."""

from collections import deque

from spectre_ray.config.schema import ScalingConfig
from spectre_ray.router.reports import usual_requests
from spectre_ray.router.scaling import LOOK_BACK_S, Demand, wanted_replicas


class Scaler:
    def __init__(self, config: ScalingConfig, on_gpu: bool, period_s: float) -> None:
        self.count = config.min if config.initial is None else config.initial
        self._config = config
        self._target_requests = config.target_requests or usual_requests(on_gpu)
        self._requests: deque[float] = deque(maxlen=max(1, round(LOOK_BACK_S / period_s)))
        self._direction, self._since = 0, 0.0

    def decide(self, requests: float, running: int, demand: Demand, now: float) -> int:
        """`requests` were in flight, on average, since the last call."""
        config = self._config
        self._requests.append(requests)
        mean = sum(self._requests) / len(self._requests)
        wanted = wanted_replicas(mean, self.count, self._target_requests, demand, config.policy)
        if requests and not running:  # Serve asks no policy
            wanted = max(1, self.count)
        floor = max(config.min, self.count > 1)  # the last replica goes after a delay of its own
        wanted = min(max(wanted, floor), config.max)

        direction = (wanted > self.count) - (wanted < self.count)
        if direction != self._direction:
            self._direction, self._since = direction, now
        delay_s = config.down_delay_s if direction < 0 else config.up_delay_s * bool(running)
        if now >= self._since + delay_s:
            self.count, self._direction = wanted, 0
        return self.count
