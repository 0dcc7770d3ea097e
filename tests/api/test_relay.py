import asyncio

import pytest

from spectre_ray.api.errors import ApiError
from spectre_ray.deployments import relay
from spectre_ray.engine.request import Output, Usage


def relayed(interval_s, error=None):
    """Three rounds, each made only once the one before has been relayed or held back."""

    async def rounds():
        for token in range(3):
            yield Output("r", [token], str(token), Usage())
            for _ in range(20):
                await asyncio.sleep(0)
        if error:
            raise error

    async def collect():
        return [item async for item in relay.relay(rounds(), interval_s)]

    return asyncio.run(collect())


@pytest.mark.parametrize(("interval_s", "texts"), [(0, ["0", "1", "2"]), (60, ["0", "12"])])
def test_the_first_token_goes_at_once_and_later_ones_wait_for_the_interval(interval_s, texts):
    assert [item.text for item in relayed(interval_s)] == texts


def test_an_error_follows_the_tokens_before_it():
    error = ApiError(400, "bad")
    *outputs, last = relayed(60, error)
    assert ("".join(output.text for output in outputs), last) == ("012", error)


def test_a_quiet_job_sends_pulses_and_closing_the_relay_ends_it(monkeypatch):
    monkeypatch.setattr(relay, "PULSE_S", 0.001)

    async def run():
        ended = asyncio.Event()

        async def silent():
            try:
                await asyncio.Event().wait()
                yield
            finally:
                ended.set()

        items = relay.relay(silent(), 0)
        assert [await anext(items), await anext(items)] == [None, None]
        await items.aclose()
        await asyncio.wait_for(ended.wait(), 30)

    asyncio.run(run())
