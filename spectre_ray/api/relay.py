"""Carries outputs from replicas to gateways over ZMQ: one message a round for each gateway.

A job travels by a Serve call, which stays open until the job ends, so that Serve can count, drain
and cancel it. The call brings a `Ticket`, which says where its outputs go.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Literal, TypeAlias

import zmq
import zmq.asyncio
from msgspec import DecodeError, Struct, msgpack

from spectre_ray.api.backend import ReplicaLostError
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Taken
from spectre_ray.channel.lease import Address
from spectre_ray.channel.transport import MAX_QUEUED_FRAMES, KeyPair, bind_tcp
from spectre_ray.engine.request import Output, merged
from spectre_ray.worker.socket_folder import SocketFolder

logger = logging.getLogger(__name__)

Failure: TypeAlias = ApiError | ReplicaLostError
"""A call returns it rather than raise it, which spares the logs a traceback for every refusal."""

PULSE_S = 2.0
SILENCE_S = 3 * PULSE_S  # after which either end gives the other up
CHUNKS_PER_S = 400
"""Over all of a gateway's streams. Each chunk costs it and Serve's proxy a millisecond or two."""

LONGEST_HOLD_S = 0.3
_MAX_MESSAGE_BYTES = 1 << 30
_IDLE_LINK_S = 60.0
_TICKS_OF_SILENCE = 6


class Ticket(Struct, frozen=True):
    """Only the holder of one can reach the gateway, as its public key is told to nobody else."""

    id: str  # unguessable
    node: str
    address: Address


class _Parcel(Struct, array_like=True):
    version: Literal[1]
    taken: list[Taken] = []
    outputs: list[Output] = []
    pulse: list[str] = []  # the tickets that are open, which tells a slow job from a lost one


class Sender:
    """A replica's end."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._links: dict[Address, _Link] = {}

    async def send(self, ticket: Ticket, outputs: AsyncGenerator[Output, None]) -> Failure | None:
        """The outputs must have the ticket's id."""
        if not (link := self._links.get(address := ticket.address)) or link.task.done():
            is_near = ticket.node == self._node
            if not (is_near or address.tcp):
                return ApiError(503, "the gateway found no free port; widen channel_ports")
            self._links = {key: each for key, each in self._links.items() if not each.task.done()}
            link = self._links[address] = _Link(address, is_near)
        try:
            async with asyncio.timeout(None) as link.jobs[ticket.id], aclosing(outputs):
                async for output in outputs:
                    link.post(output)
        except TimeoutError:
            return ReplicaLostError("the replica cannot reach the gateway; are channel_ports open?")
        except (ApiError, ReplicaLostError) as failure:
            return failure
        finally:
            del link.jobs[ticket.id]
        return None

    def close(self) -> None:
        for link in self._links.values():
            link.task.cancel()


class _Link:
    """To one gateway. Its task runs after all the jobs that a round has woken."""

    def __init__(self, address: Address, is_near: bool) -> None:
        self.jobs: dict[str, asyncio.Timeout] = {}  # by ticket; it is how the link ends one
        self._parcel, self._is_due = _Parcel(1), asyncio.Event()
        self._socket = socket = zmq.asyncio.Context.instance().socket(zmq.PUSH)
        socket.sndhwm, socket.linger = MAX_QUEUED_FRAMES, int(1000 * PULSE_S)
        socket.immediate = True  # so that nothing queues for a gateway that has died
        if not is_near:
            socket.ipv6 = "[" in str(address.tcp)
            socket.curve_publickey, socket.curve_secretkey = KeyPair.generate()
            socket.curve_serverkey = address.public_key.encode()
            socket.tcp_maxrt = int(1000 * SILENCE_S)  # in case its node vanishes
        self._endpoint = address.ipc if is_near else str(address.tcp)
        socket.connect(self._endpoint)
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: socket.close())

    def post(self, output: Output) -> None:
        if isinstance(output, Taken):
            self._parcel.taken.append(output)
        else:
            self._parcel.outputs.append(output)
        self._is_due.set()

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        used_at = pulse_at = loop.time()
        while True:
            if loop.time() >= pulse_at:
                self._parcel.pulse, pulse_at = list(self.jobs), loop.time() + PULSE_S
                loop.call_at(pulse_at + 0.01, self._is_due.set)
            parcel, self._parcel = self._parcel, _Parcel(1)
            self._is_due.clear()
            if parcel.taken or parcel.outputs or parcel.pulse:
                try:
                    async with asyncio.timeout(SILENCE_S):
                        await self._socket.send(msgpack.encode(parcel))
                except TimeoutError:
                    logger.warning(
                        "Dropping the jobs of the gateway at %s, which takes no outputs. If it is "
                        "running, check that channel_ports are open to it.",
                        self._endpoint,
                    )
                    for job in self.jobs.values():
                        job.reschedule(0)
                    return
                used_at = loop.time()
            elif not self.jobs and loop.time() >= used_at + _IDLE_LINK_S:
                return
            await self._is_due.wait()


class _Inbox:
    """A job's outputs that have come and not been read."""

    def __init__(self) -> None:
        self.outputs: list[Output] = []
        self.failure: BaseException | None = None
        self.silent_ticks = 0
        self.is_ready, self.is_held = asyncio.Event(), False
        self._tokens: int | None = None  # of the answer, as far as it has come

    def put(self, output: Output) -> None:
        before = output.usage.completion_tokens - len(output.tokens)
        if self._tokens != (None if isinstance(output, Taken) else before):
            self.fail(ReplicaLostError("some of its outputs were lost on the way"))
        elif not self.failure:
            self._tokens, self.silent_ticks = output.usage.completion_tokens, 0
            self.outputs.append(output)
            if output.finish_reason or not self.is_held:
                self.is_ready.set()

    def fail(self, failure: BaseException) -> None:
        self.failure = self.failure or failure
        self.is_ready.set()

    def note_end(self, call: asyncio.Future[Failure | None]) -> None:
        if call.cancelled():
            self.fail(ReplicaLostError("its call was cancelled"))
        elif failure := call.exception() or call.result():
            self.fail(failure)

    def release(self) -> None:
        self.is_held = False
        if self.outputs:
            self.is_ready.set()


class Receiver:
    """A gateway's end. Create it on the event loop that will use it."""

    def __init__(self, node: str, host: str, ports: tuple[int, int]) -> None:
        self._node, self._folder, keys = node, SocketFolder(), KeyPair.generate()
        self._inboxes: dict[str, _Inbox] = {}
        self._streams = 0
        self._sockets = near, far = self._open(), self._open()
        near.bind(ipc := f"ipc://{self._folder.path}/outputs")
        far.curve_server, far.curve_secretkey = True, keys.secret
        self._address = Address(ipc, bind_tcp(far, host, ports), keys.public.decode())
        loops = self._listen(near), self._listen(far), self._watch()
        self._tasks = list(map(asyncio.create_task, loops))

    async def receive(
        self, call: Callable[[Ticket], Awaitable[Failure | None]], is_streamed: bool
    ) -> AsyncGenerator[Output, None]:
        """Makes the call, and yields its outputs. Closing this early cancels the call.

        The first token and the last come at once. The others are merged, the more so the more
        streams there are.
        """
        ticket = Ticket(secrets.token_hex(16), self._node, self._address)
        inbox = self._inboxes[ticket.id] = _Inbox()
        calling = asyncio.ensure_future(call(ticket))
        calling.add_done_callback(inbox.note_end)
        self._streams += is_streamed
        least_hold_s, is_finished = 0.0, False
        try:
            while not is_finished:
                await inbox.is_ready.wait()
                if inbox.outputs and isinstance(taken := inbox.outputs[0], Taken):
                    least_hold_s = taken.hold_s
                    yield inbox.outputs.pop(0)
                if not inbox.failure:
                    inbox.is_ready.clear()
                parts, inbox.outputs = inbox.outputs, []
                if parts:
                    is_finished, inbox.is_held = bool(parts[-1].finish_reason), True
                    hold_s = min(self._streams / CHUNKS_PER_S, LONGEST_HOLD_S) * is_streamed
                    asyncio.get_running_loop().call_later(max(hold_s, least_hold_s), inbox.release)
                    yield merged(parts)
                if inbox.failure and not (is_finished or inbox.outputs):
                    raise inbox.failure
        finally:
            del self._inboxes[ticket.id]
            self._streams -= is_streamed
            if not is_finished:
                calling.cancel()

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for socket in self._sockets:
            socket.close()
        self._folder.remove()

    @staticmethod
    def _open() -> zmq.asyncio.Socket:
        socket = zmq.asyncio.Context.instance().socket(zmq.PULL)
        socket.linger, socket.rcvhwm, socket.maxmsgsize = 0, MAX_QUEUED_FRAMES, _MAX_MESSAGE_BYTES
        return socket

    async def _listen(self, socket: zmq.asyncio.Socket) -> None:
        decoder = msgpack.Decoder(_Parcel)
        while True:
            try:
                parcel = decoder.decode(await socket.recv())
            except DecodeError as error:
                logger.warning("Refusing a replica's outputs: %s", error)
                continue
            for output in (*parcel.taken, *parcel.outputs):
                if inbox := self._inboxes.get(output.id):
                    inbox.put(output)
            for ticket in parcel.pulse:
                if inbox := self._inboxes.get(ticket):
                    inbox.silent_ticks = 0

    async def _watch(self) -> None:
        """Silence is counted in our own wake-ups, so that a stall on this side blames no one."""
        while True:
            await asyncio.sleep(SILENCE_S / _TICKS_OF_SILENCE)
            for inbox in self._inboxes.values():
                inbox.silent_ticks += 1
                if inbox.silent_ticks > _TICKS_OF_SILENCE:
                    cause = f"no replica answered for {SILENCE_S:g} s; are channel_ports open?"
                    inbox.fail(ReplicaLostError(cause))
