import asyncio
from unittest.mock import Mock

import pytest

from spectre_ray.deployments import metrics
from spectre_ray.engine.request import Output, Usage


@pytest.mark.parametrize("tokens_in_an_output", [1, 5, 160])
def test_the_inter_token_histogram_weighs_tokens_however_they_are_grouped(
    monkeypatch, tokens_in_an_output
):
    clock, histograms = Mock(), {}
    monkeypatch.setattr(metrics, "time", clock)
    monkeypatch.setattr(metrics, "_Counter", Mock())
    monkeypatch.setattr(
        metrics.metrics, "Histogram", lambda name, *_: histograms.setdefault(name, Mock())
    )

    async def outputs():
        """A token a second."""
        for sent in range(0, 321, tokens_in_an_output):
            clock.monotonic.return_value = sent
            yield Output("r", [7] * (tokens_in_an_output if sent else 1), "", Usage())

    async def run():
        async for _ in metrics.Metrics("m", "m#1", False).timed(outputs(), 0, is_resumed=False):
            pass

    asyncio.run(run())
    observed = histograms["spectre_inter_token_seconds"].observe.call_args_list
    assert [call.args[0] for call in observed] == [1] * (320 // 16)
