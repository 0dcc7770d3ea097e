"""The signals that ask a command to stop, and to leave nothing behind."""

import signal
from collections.abc import Callable
from types import FrameType


def on_stop(handler: Callable[[int, FrameType | None], object]) -> None:
    """Ctrl-C, `kill`, and a terminal that closes, unless the command runs under `nohup`."""
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


def stop_as_by_ctrl_c() -> None:
    """So that one way out, which asyncio knows too, cleans up after all of them."""
    on_stop(lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
