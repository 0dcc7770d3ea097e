import asyncio
from unittest.mock import Mock

import pytest

from spectre_ray.deployments import metrics
from spectre_ray.engine.request import Output, Usage
from tests.support.memory_fleet import make_request, paired, scripted_engine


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


def test_estimates_are_exported_only_while_they_are_being_made(monkeypatch):
    def exported():
        gauges.clear()
        metrics.Metrics("target", "target#1", False).record(target.status)
        return {name for name, each in gauges.items() if each.set.call_args.args[0] is not None}

    gauges = {}
    monkeypatch.setattr(metrics, "_gauge", lambda name, _: gauges.setdefault(name, Mock()))
    monkeypatch.setattr(metrics, "_Counter", Mock())
    monkeypatch.setattr(metrics.metrics, "Histogram", Mock())
    fleet, target, _ = paired(scripted_engine(), scripted_engine())
    target.submit(make_request())
    fleet.run()

    busy = exported()
    fleet.idle(11)
    estimates = {name for name in metrics._GAUGES if name.startswith(("pairing_", "speed_up"))}
    assert busy - exported() == estimates
