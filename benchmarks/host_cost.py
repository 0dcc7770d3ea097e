"""The host's time that a pass does not hide, on each end of a pair, by the rows in a round.

With no fleet: python -m benchmarks.host_cost [ROWS,...] [POLICY,...]

Two processes run the real workers over ZMQ, on the emulated device with the synthetic pair's costs.
Whatever part of a round those costs do not explain is the host's, late wake-ups included.
"""

import gc
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean

import zmq
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import Message, Reply
from spectre_ray.channel.transport import DrafterPort, KeyPair, TargetPort
from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import Costs, typed
from spectre_ray.emulation.loading import Emulation, emulated_engine
from spectre_ray.emulation.runners import PacedRunner
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.plan import Plan
from spectre_ray.engine.request import Request
from spectre_ray.engine.setup import GPU_FREE_TOKENS
from spectre_ray.speculation.settings import Borrowing, Lending
from spectre_ray.tools.measurement import this_machine
from spectre_ray.worker.commands import Assign, Cancel, Submit
from spectre_ray.worker.worker import Worker

TARGET = typed({1: 20, 640: 24, 2048: 70}, on_gpu=True)
DRAFTER = typed({1: 1.2, 256: 1.5, 2048: 6}, on_gpu=True)
PROMPT_TOKENS, WARM_ROUNDS, TIMED_ROUNDS, TURNS = 512, 30, 100, 3


class End:
    """A worker that keeps count of its device's time."""

    def __init__(self, costs: Costs, rows: int, folder: Path) -> None:
        words = {"".join(chr(97 + int(digit)) for digit in str(n)): n for n in range(50_000)}
        limits = Limits(8192, 100_000, max(rows, 128), max(2048, 8 * rows), GPU_FREE_TOKENS)
        tokenizer = Tokenizer(WordLevel(words, "a"))
        engine = emulated_engine(tokenizer, frozenset(), Emulation(costs), limits)
        assert isinstance(engine.runner, PacedRunner)
        engine.runner.seconds, self._costs, self.device_s = self._price, costs, 0.0
        engine.runner.sleep = self._sleep
        context, keys = zmq.Context(), KeyPair.generate()
        self.asking = TargetPort(context, keys)
        self.answering = DrafterPort(context, keys, folder, "127.0.0.1", (0, 0))
        self.asked_at = 0.0  # for drafts that it will wait for
        self.is_in_pass = False
        self._send = self.asking.send
        self.asking.send = self._ask  # type: ignore[method-assign]
        ports = self.asking, self.answering
        self.worker = Worker(engine, Borrowing(), Lending(), *ports, time.monotonic, lambda _: None)
        gc.freeze()

    def _ask(self, lease_id: str, message: Message) -> None:
        self._send(lease_id, message)
        self.asked_at = time.monotonic()

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        self.asked_at, self.is_in_pass = 0.0, False

    def _price(self, plan: Plan) -> float:
        self.is_in_pass = True
        self.device_s += (seconds := self._costs.seconds(plan))
        return seconds


def draft(rows: int, folder: Path, lease: Lease, results: Connection) -> None:
    """When it is asked, tells the mean time from waking to a reply, less its device's."""
    end, host_s, woke_at = End(DRAFTER, rows, folder), list[float](), 0.0
    send = end.answering.send

    def timed_send(lease_id: str, message: Message) -> None:
        nonlocal woke_at
        send(lease_id, message)
        if isinstance(message, Reply):
            host_s.append(time.monotonic() - woke_at - end.device_s)
            woke_at, end.device_s = time.monotonic(), 0.0

    end.worker.drafter.sessions._send = timed_send
    end.worker.obey(Assign(Policy.OFF, lend=(lease,)))
    sockets = [(results.fileno(), zmq.POLLIN), *end.answering.poller.sockets]
    while True:
        if not end.worker.has_work:
            if (results.fileno(), zmq.POLLIN) in zmq.zmq_poll(sockets, -1):
                results.recv()
                results.send(mean(host_s or [0.0]))
                host_s.clear()
            woke_at, end.device_s = time.monotonic(), 0.0
        end.worker.turn()


def measure(rows: int, policies: list[Policy], folder: Path) -> None:
    lease = Lease("lease", "target", "drafter", "ipc", "", "", 8192, f"ipc://{folder}/drafts")
    near, far = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    drafter = spawn.Process(target=draft, args=(rows, folder, lease, far), daemon=True)
    drafter.start()
    (folder / "target").mkdir()
    end = End(TARGET, rows, folder / "target")

    def drafter_s() -> float:
        near.send(None)
        return float(near.recv())

    drafter_s()
    figures: dict[Policy, list[tuple[float, ...]]] = {policy: [] for policy in policies}
    for turn in range(TURNS):
        for policy in policies:
            end.worker.obey(Assign(policy, borrow=(lease,)))
            figures[policy].append(_time_rounds(end, rows, turn, drafter_s))
    drafter.kill()
    for policy, turns in figures.items():
        rate, *seconds = map(mean, zip(*turns, strict=True))
        print(f"{rows:4} {policy:9} {rate:8.0f}" + "".join(f"{1e3 * s:9.2f}" for s in seconds))


def _time_rounds(
    end: End, rows: int, turn: int, drafter_s: Callable[[], float]
) -> tuple[float, ...]:
    """Tokens a second, and the seconds of a round, of the target's host and of the drafter's."""
    worker, scheduler, receive = end.worker, end.worker.engine.scheduler, end.asking.receive
    for row in range(rows):
        prompt = [turn, row, *range(1000, 998 + PROMPT_TOKENS)]
        worker.obey(Submit(Request(str(row), prompt, 4000, interval_s=2)))
    while scheduler.waiting or (scheduler.pending > 1).any():
        worker.turn()
    for _ in range(WARM_ROUNDS):
        worker.turn()

    waited_s = 0.0

    def timed_receive(timeout_s: float = 0) -> list[tuple[str, Message]]:
        """What the target does after it has asked is hidden by the drafter's work."""
        nonlocal waited_s
        if end.is_in_pass:  # which is counted as the device's time already
            return receive(timeout_s)
        if timeout_s:
            began = end.asked_at or time.monotonic()
            end.asking.poller.poll(round(1e3 * timeout_s) + 1)
            waited_s, end.asked_at = waited_s + time.monotonic() - began, 0.0
        return receive(0)

    end.asking.receive = timed_receive  # type: ignore[method-assign]
    drafter_s()
    started, tokens, end.device_s = time.monotonic(), int(scheduler.length.sum()), 0.0
    for _ in range(TIMED_ROUNDS):
        worker.turn()
    wall_s, tokens = time.monotonic() - started, int(scheduler.length.sum()) - tokens
    del end.asking.receive
    host_s = wall_s - end.device_s - waited_s
    figures = tokens / wall_s, wall_s / TIMED_ROUNDS, host_s / TIMED_ROUNDS, drafter_s()
    for row in range(rows):
        worker.obey(Cancel(str(row)))
    worker.turn()
    return figures


def main() -> None:
    sizes, names = [*sys.argv[1:], None, None][:2]
    machine = this_machine()
    print(f"Emulated devices, on {machine.cores} cores of {machine.processor}. Times are in ms.")
    print("rows policy    tokens/s    round   target  drafter")
    for rows in map(int, (sizes or "1,16,128,256,512").split(",")):
        with tempfile.TemporaryDirectory() as folder:
            measure(
                rows, list(map(Policy, (names or "off,ordinary,auto").split(","))), Path(folder)
            )


if __name__ == "__main__":
    main()
