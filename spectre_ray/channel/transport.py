"""The ZMQ ports: a target's DEALERs and a drafter's ROUTERs, over IPC or TCP with CURVE."""

import contextlib
import logging
import math
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import zmq
from zmq.utils import z85

from spectre_ray.channel.lease import Address, Lease
from spectre_ray.channel.messages import MAX_FRAME_BYTES, FrameError, Message, decode, encode

logger = logging.getLogger(__name__)

Socket: TypeAlias = zmq.Socket[bytes]
Context: TypeAlias = zmq.Context[Socket]

MAX_QUEUED_FRAMES = 1024  # for each peer and direction
OUTSIDE_BYTES_AT_ONCE, _LEAST_CHARGED_BYTES = 64 << 10, 512
_AUTHENTICATOR = "inproc://zeromq.zap.01"  # fixed by ZMQ
_MORE_AT_ONCE = int(zmq.SNDMORE | zmq.NOBLOCK)


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes

    @classmethod
    def generate(cls) -> "KeyPair":
        return cls(*zmq.curve_keypair())


def bind_tcp(socket: zmq.Socket[Any], host: str, ports: tuple[int, int]) -> str | None:
    """Binds the first free port of the range and returns its endpoint, or logs that none is."""
    socket.ipv6 = ":" in host
    if socket.ipv6:
        host = f"[{host}]"
    first, last = ports
    for port in range(first, last + 1):
        endpoint = f"tcp://{host}:{port}"
        with contextlib.suppress(zmq.ZMQError):
            socket.bind(endpoint)
            return endpoint
    logger.error("No port from %d to %d is free on %s; widen channel_ports", first, last, host)
    return None


class _Port:
    def __init__(self, context: Context, keys: KeyPair) -> None:
        self.poller = zmq.Poller()
        self._context = context
        self._keys = keys
        self._leases: dict[str, Lease] = {}
        self._warned: set[str] = set()

    def _open(self, kind: int) -> Socket:
        socket = self._context.socket(kind)
        socket.linger = 0
        socket.sndhwm = socket.rcvhwm = MAX_QUEUED_FRAMES
        socket.maxmsgsize = MAX_FRAME_BYTES
        self.poller.register(socket, zmq.POLLIN)
        return socket

    def _close(self, socket: Socket) -> None:
        self.poller.unregister(socket)
        socket.close()

    def _arrivals(self, timeout_s: float) -> Iterator[tuple[Socket, list[zmq.Frame]]]:
        """By pyzmq's lowest calls: its conveniences would cost a round a tenth of a millisecond."""
        wait_ms = math.ceil(timeout_s * 1000)
        for _ in range(MAX_QUEUED_FRAMES):
            if not (ready := zmq.zmq_poll(self.poller.sockets, wait_ms)):
                return
            for socket, _ in ready:
                frames = [socket.recv(copy=False)]
                while frames[-1].more:
                    frames.append(socket.recv(copy=False))
                yield socket, frames
            wait_ms = 0

    def _decode(self, lease: Lease, frame: zmq.Frame) -> list[tuple[str, Message]]:
        try:
            return [(lease.id, decode(frame.bytes))]
        except FrameError as error:
            if lease.id not in self._warned:
                self._warned.add(lease.id)
                logger.warning(
                    "Refusing frames between %s and %s: %s", lease.target, lease.drafter, error
                )
            return []

    def _hold(self, leases: Sequence[Lease]) -> None:
        self._leases = {lease.id: lease for lease in leases}
        self._warned &= self._leases.keys()


class TargetPort(_Port):
    def __init__(self, context: Context, keys: KeyPair) -> None:
        super().__init__(context, keys)
        self._sockets: dict[str, Socket] = {}
        self._hangups: dict[str, Socket] = {}  # readable once that socket has lost a connection

    def set_leases(self, leases: Sequence[Lease]) -> None:
        self._hold(leases)
        for lease_id in self._sockets.keys() - self._leases.keys():
            self._disconnect(lease_id)
        for lease in leases:
            if lease.id not in self._sockets:
                self._connect(lease)

    def send(self, lease_id: str, message: Message) -> None:
        """ZMQ never connects again after a refused handshake or an oversize frame, so this does.

        Such a socket takes no frame, like a full one. Only its hang-up tells the two apart.
        """
        if socket := self._sockets.get(lease_id):
            frame = encode(message)
            try:
                socket.send(lease_id.encode(), _MORE_AT_ONCE)
                socket.send(frame, zmq.NOBLOCK)  # if the first part fits, so does this
            except zmq.Again:
                if self._hangups[lease_id].poll(0):
                    self._disconnect(lease_id)
                    self._connect(self._leases[lease_id])
                    self.send(lease_id, message)

    def receive(self, timeout_s: float = 0) -> list[tuple[str, Message]]:
        lease_of = {socket: self._leases[lease_id] for lease_id, socket in self._sockets.items()}
        return [
            arrival
            for socket, frames in self._arrivals(timeout_s)
            for arrival in self._decode(lease_of[socket], frames[-1])
        ]

    def _connect(self, lease: Lease) -> None:
        if not lease.endpoint:
            return
        socket = self._sockets[lease.id] = self._open(zmq.DEALER)
        if lease.transport == "tcp":
            socket.ipv6 = "[" in lease.endpoint
            socket.curve_publickey, socket.curve_secretkey = self._keys
            socket.curve_serverkey = lease.drafter_key.encode()
        events = f"inproc://hangups-{secrets.token_hex(8)}"
        socket.monitor(events, zmq.EVENT_DISCONNECTED)
        hangups = self._hangups[lease.id] = self._context.socket(zmq.PAIR)
        hangups.rcvhwm = 0  # a full monitor would block ZMQ's thread; the lease's end empties it
        hangups.connect(events)
        socket.connect(lease.endpoint)

    def _disconnect(self, lease_id: str) -> None:
        socket = self._sockets.pop(lease_id)
        socket.disable_monitor()  # first: an event with no reader would block ZMQ's thread too
        self._hangups.pop(lease_id).close(linger=0)
        self._close(socket)


class DrafterPort(_Port):
    def __init__(
        self, context: Context, keys: KeyPair, folder: Path, host: str, ports: tuple[int, int]
    ) -> None:
        """`folder` must be private to this user: IPC frames are not encrypted."""
        super().__init__(context, keys)
        self.address = Address(f"ipc://{folder}/drafts", None, keys.public.decode())
        self._host = host
        self._ports = ports
        self._routes: dict[str, tuple[Socket, bytes]] = {}
        self._open(zmq.ROUTER).bind(self.address.ipc)
        self._tcp: Socket | None = None
        self._authenticator = self._open(zmq.REP)
        self._authenticator.bind(_AUTHENTICATOR)

    def set_leases(self, leases: Sequence[Lease]) -> None:
        self._hold(leases)
        self._routes = {key: route for key, route in self._routes.items() if key in self._leases}
        if self._tcp is None and any(lease.transport == "tcp" for lease in leases):
            self._listen()

    def send(self, lease_id: str, message: Message) -> None:
        if route := self._routes.get(lease_id):
            socket, peer = route
            socket.send(peer, _MORE_AT_ONCE)  # a ROUTER drops rather than blocks
            socket.send(encode(message))

    def receive(self, timeout_s: float = 0) -> list[tuple[str, Message]]:
        """What outsiders send is read a little at a time, so that steps go on in between."""
        arrivals, allowance = [], OUTSIDE_BYTES_AT_ONCE
        for socket, frames in self._arrivals(timeout_s):
            lease = None
            if socket is self._authenticator:
                self._authenticate([frame.bytes for frame in frames])
            elif lease := self._lease_of(socket, frames):
                self._routes[lease.id] = socket, frames[0].bytes
                arrivals += self._decode(lease, frames[2])
            if not lease or lease.is_outside:
                allowance -= max(sum(map(len, frames)), _LEAST_CHARGED_BYTES)
            if allowance <= 0:
                break
        return arrivals

    def _lease_of(self, socket: Socket, frames: list[zmq.Frame]) -> Lease | None:
        if len(frames) != 3:
            return None
        lease = self._leases.get(frames[1].bytes.decode(errors="replace"))
        if lease and socket is self._tcp and frames[1].get("User-Id") != lease.target_key:
            return None
        return lease

    def _authenticate(self, request: list[bytes]) -> None:
        """Answers ZMQ's handshake query (ZAP): only a lease's target may connect."""
        version, sequence, *_, credentials = request
        key = z85.encode(credentials)
        known = any(lease.target_key.encode() == key for lease in self._leases.values())
        self._authenticator.send_multipart(
            [version, sequence, b"200" if known else b"400", b"", key, b""]
        )

    def _listen(self) -> None:
        socket = self._open(zmq.ROUTER)
        socket.curve_server, socket.curve_secretkey = True, self._keys.secret
        socket.zap_domain = b"drafts"
        if endpoint := bind_tcp(socket, self._host, self._ports):
            self._tcp = socket
            self.address = Address(self.address.ipc, endpoint, self.address.public_key)
        else:
            self._close(socket)
