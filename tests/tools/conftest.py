import signal

import pytest


@pytest.fixture(autouse=True)
def _signals_are_put_back():
    """`bench` and `study` take them over, and here they run in the tests' own process."""
    before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)
