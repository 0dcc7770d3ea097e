"""A replica's handle on its engine process."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncGenerator, Callable

import zmq
import zmq.asyncio
from msgspec import json, msgpack

from spectre_ray.engine.request import Output, Request
from spectre_ray.worker.commands import (
    PROGRESS,
    Cancel,
    Command,
    EngineSpec,
    Event,
    Failed,
    Outputs,
    Submit,
)
from spectre_ray.worker.socket_folder import SocketFolder
from spectre_ray.worker.status import Status

_PING_PERIOD_S = 0.25
_PING_TIMEOUT_S = 3.0
_TURN_TIMEOUT_S = 300.0
_LOAD_STALL_S = 1800.0
_NO_OTHER_THREAD_POOLS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class EngineDiedError(RuntimeError):
    """The engine process failed, exited or froze. Its requests can resume elsewhere."""


class EngineClient:
    """Create it on the event loop that will use it, then await `start`."""

    status: Status

    def __init__(self, spec: EngineSpec) -> None:
        self.failure: EngineDiedError | None = None
        self._streams: dict[str, asyncio.Queue[Output | EngineDiedError]] = {}
        self._started = asyncio.Event()
        self._quiet_s = 0.0  # since the last status, which the loop sends between turns
        self.on_answer: Callable[[float], None] = lambda token_s: None
        """Is told each finished request's mean time per token."""
        self._request_s_offset = 0.0  # the sum of end times, less the sum of start times

        self._folder = SocketFolder()
        self._socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self._socket.hwm = self._socket.linger = 0
        self._socket.bind(f"ipc://{self._folder.path}/commands")
        self._lifeline, far_end = socket.socketpair()
        self._lifeline.setblocking(False)
        rank_environment = spec.rank.environment if spec.rank else {}
        with far_end:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "spectre_ray.worker.process",
                    self._folder.path,
                    json.encode(spec).decode(),
                ],
                stdin=far_end.fileno(),
                env={**os.environ, **_NO_OTHER_THREAD_POOLS, **rank_environment},
            )
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch())]
        for task in self._tasks:
            task.add_done_callback(self._fail_with)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def request_s(self) -> float:
        """The time that requests have spent here, in all. Its rate is the mean number in flight."""
        return self._request_s_offset + len(self._streams) * time.monotonic()

    async def start(self) -> None:
        """Returns once the model is loaded and warm, or once loading has stalled."""
        await self._started.wait()
        self.check()

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def send(self, command: Command) -> None:
        if not self.failure:
            self._socket.send(msgpack.encode(command))  # the queue is unbounded, so never waits

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Yields an output for each round. Closing it early cancels the request."""
        self.check()
        stream = self._streams[request.id] = asyncio.Queue()
        self._request_s_offset -= time.monotonic()
        first_at, later_tokens = None, 0
        try:
            self.send(Submit(request))
            while True:
                output = await stream.get()
                if isinstance(output, EngineDiedError):
                    raise output
                if first_at is not None:
                    later_tokens += len(output.tokens)
                elif output.tokens:
                    first_at = time.monotonic()
                if output.finish_reason and first_at and later_tokens:
                    self.on_answer((time.monotonic() - first_at) / later_tokens)
                yield output
                if output.finish_reason:
                    return
        finally:
            del self._streams[request.id]
            self._request_s_offset += time.monotonic()
            self.send(Cancel(request.id))

    def close(self, cause: str = "the replica is shutting down") -> None:
        if self.failure:
            return
        self.failure = EngineDiedError(cause)
        self._process.kill()
        for task in self._tasks:
            task.cancel()
        for stream in self._streams.values():
            stream.put_nowait(self.failure)
        self._started.set()
        self._socket.close()
        self._lifeline.close()
        self._folder.remove()
        asyncio.get_running_loop().run_in_executor(None, self._process.wait)

    def _fail_with(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.close(f"the link to the engine failed: {error!r}")

    async def _listen(self) -> None:
        events: msgpack.Decoder[Event] = msgpack.Decoder(Event)
        while True:
            match events.decode(await self._socket.recv()):
                case Outputs(outputs):
                    for output in outputs:
                        if stream := self._streams.get(output.id):
                            stream.put_nowait(output)
                case Status() as status:
                    self.status, self._quiet_s = status, 0.0
                    self._started.set()
                case Failed(cause):
                    self.close(cause)
                    return

    async def _watch(self) -> None:
        """Silence is counted in our own wake-ups, so that a stall on this side blames no one."""
        silent_s = stalled_s = 0.0
        while silent_s < _PING_TIMEOUT_S:
            with contextlib.suppress(OSError):
                self._lifeline.send(b".")
            await asyncio.sleep(_PING_PERIOD_S)
            if (code := self._process.poll()) is not None:
                hint = " (killed, perhaps for lack of memory)" if code == -9 else ""
                self.close(f"the engine process exited with status {code}{hint}")
                return
            if self._started.is_set():
                silent_s += _PING_PERIOD_S
                self._quiet_s += _PING_PERIOD_S
            elif (stalled_s := stalled_s + _PING_PERIOD_S) > _LOAD_STALL_S:
                self.close(f"loading the model has made no progress for {_LOAD_STALL_S:g} s")
                return
            if self._quiet_s > _TURN_TIMEOUT_S:
                self.close(f"the engine has been in one turn for {_TURN_TIMEOUT_S:g} s")
                return
            with contextlib.suppress(OSError):
                if echoes := self._lifeline.recv(4096):
                    silent_s, stalled_s = 0.0, 0.0 if PROGRESS in echoes else stalled_s
        self.close(f"the engine process has not answered for {_PING_TIMEOUT_S:.0f} s")
