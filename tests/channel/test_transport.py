"""Real ZMQ ports, on IPC and on loopback TCP."""

import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import zmq
from msgspec.structs import replace

from spectre_ray.channel import transport
from spectre_ray.channel.lease import Lease
from spectre_ray.channel.messages import MAX_FRAME_BYTES, PROTOCOL_VERSION, encode
from spectre_ray.channel.transport import MAX_QUEUED_FRAMES, DrafterPort, KeyPair, TargetPort
from tests.channel.frames import opening

both = pytest.mark.parametrize("kind", ["ipc", "tcp"])


class Site:
    """One drafter's port, and the targets that come to it."""

    def __init__(self, stack, ports):
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # short enough for a socket
        self.context, self.leases = zmq.Context(), []
        stack.callback(self.context.destroy, linger=0)
        self.drafter = DrafterPort(
            self.context, KeyPair.generate(), Path(folder), "127.0.0.1", ports
        )

    def grant(self, lease_id, kind):
        keys, drafter_key = KeyPair.generate(), self.drafter.address.public_key
        lease = Lease(lease_id, "big", "small", kind, keys.public.decode(), drafter_key, 256)
        self.leases.append(lease)
        self.drafter.set_leases(self.leases)
        return replace(lease, endpoint=getattr(self.drafter.address, kind)), keys

    def connect(self, lease, keys):
        target = TargetPort(self.context, keys)
        target.set_leases([lease])
        return target


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def site(stack):
    return Site(stack, (28100, 28199))


def poll(attempt):
    deadline = time.monotonic() + 30
    while not (result := attempt()):
        assert time.monotonic() < deadline
    return result


def note(number, size=0):
    return opening(number, [5], cache_salt=bytes(size))


def received(port):
    """Each note that has come, as its lease's id and its number."""
    return [(lease_id, message.session) for lease_id, message in port.receive(0.05)]


def arrivals(port):
    return poll(lambda: received(port))


def wait_for_event(site, monitor):
    """Serves the drafter until the event. Nothing may get through meanwhile."""

    def happened():
        assert site.drafter.receive(0.01) == []
        return monitor.poll(0)

    poll(happened)


def wait_until_given_up(site, target):
    """Until ZMQ has dropped the connection under lease "a" for good."""
    wait_for_event(site, target._hangups["a"])
    poll(lambda: not (received(target) or target._sockets["a"].poll(0, zmq.POLLOUT)))


def assert_carries_both_ways(site, target, lease_id):
    target.send(lease_id, note(2))
    assert arrivals(site.drafter) == [(lease_id, 2)]
    site.drafter.send(lease_id, note(3))
    assert arrivals(target) == [(lease_id, 3)]


@both
def test_each_target_gets_the_replies_under_its_own_lease(site, kind):
    targets = {name: site.connect(*site.grant(name, kind)) for name in "ab"}
    for session, (name, target) in enumerate(targets.items()):
        target.send(name, note(session))
        assert arrivals(site.drafter) == [(name, session)]
    for session, (name, target) in enumerate(targets.items()):
        site.drafter.send(name, note(session))
        assert arrivals(target) == [(name, session)]


def test_tcp_is_bound_only_for_a_lease_that_needs_it(site):
    site.grant("near", "ipc")
    assert site.drafter.address.tcp is None
    site.grant("far", "tcp")
    assert site.drafter.address.tcp.startswith("tcp://127.0.0.1:281")


@pytest.mark.parametrize("encrypted", [True, False], ids=["another key", "no key"])
def test_a_peer_without_the_leases_key_fails_the_handshake(site, encrypted):
    lease, _ = site.grant("a", "tcp")
    peer = site.context.socket(zmq.DEALER)
    peer.linger = 0
    if encrypted:
        peer.curve_publickey, peer.curve_secretkey = KeyPair.generate()
        peer.curve_serverkey = lease.drafter_key.encode()
    monitor = peer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    peer.connect(lease.endpoint)
    peer.send_multipart([b"a", encode(note(1))], zmq.NOBLOCK)
    wait_for_event(site, monitor)
    peer.disable_monitor()
    assert not peer.poll(0)


def test_a_peer_cannot_use_another_leases_id(site):
    owner = site.connect(*site.grant("a", "tcp"))
    owner.send("a", note(0))
    arrivals(site.drafter)
    other = site.connect(*site.grant("b", "tcp"))
    other._sockets["b"].send_multipart([b"a", encode(note(1))])
    other.send("b", note(2))  # behind it on the same connection
    assert arrivals(site.drafter) == [("b", 2)]

    site.drafter.send("a", note(1))
    site.drafter.send("b", note(2))
    assert arrivals(owner) == [("a", 1)]
    assert arrivals(other) == [("b", 2)]


@both
def test_an_ended_lease_carries_nothing_either_way(site, kind):
    lease, keys = site.grant("old", kind)
    target = site.connect(lease, keys)
    target.send("old", note(0))
    arrivals(site.drafter)

    site.drafter.set_leases([replace(lease, id="new")])
    target.send("old", note(1))
    site.drafter.send("old", note(1))
    # The new lease's frames follow on the same connection, so nothing is still on its way.
    target._sockets["old"].send_multipart([b"new", encode(note(2))])
    assert arrivals(site.drafter) == [("new", 2)]
    site.drafter.send("new", note(2))
    assert [message for _, message in arrivals(target)] == [2]


@both
def test_an_oversize_frame_is_dropped_and_the_channel_recovers(site, kind):
    target = site.connect(*site.grant("a", kind))
    target.send("a", note(1, MAX_FRAME_BYTES))
    wait_for_event(site, target._hangups["a"])

    notes = poll(lambda: target.send("a", note(2)) or received(site.drafter))
    assert set(notes) == {("a", 2)}


@both
def test_the_channel_recovers_from_an_oversize_reply(site, kind):
    target = site.connect(*site.grant("a", kind))
    target.send("a", note(0))
    arrivals(site.drafter)
    site.drafter.send("a", note(1, MAX_FRAME_BYTES))
    wait_until_given_up(site, target)

    assert_carries_both_ways(site, target, "a")


@pytest.mark.parametrize("next_id", ["a", "b"], ids=["the same lease", "a new lease"])
def test_a_refused_target_connects_once_the_drafter_holds_its_lease(site, next_id):
    lease, keys = site.grant("a", "tcp")
    site.drafter.set_leases([])  # as when the drafter has lost the router for a while
    target = site.connect(lease, keys)
    for _ in range(3):
        wait_until_given_up(site, target)
        target.send("a", note(1))
    wait_until_given_up(site, target)

    lease = replace(lease, id=next_id)
    site.drafter.set_leases([lease])
    if next_id != "a":  # a target whose orders have not changed is told nothing
        target.set_leases([lease])
    assert_carries_both_ways(site, target, next_id)
    assert len(target.poller.sockets) == len(target._hangups) == 1


@both
def test_full_queues_drop_messages_rather_than_block(site, kind):
    target = site.connect(*site.grant("a", kind))
    target.send("a", note(0))
    arrivals(site.drafter)
    bulky, count = note(7, 8192), 6 * MAX_QUEUED_FRAMES

    def delivered(sender, receiver):
        for _ in range(count):
            sender.send("a", bulky)
        notes = []
        while ("a", 1) not in notes:
            sender.send("a", note(1))
            notes += received(receiver)
        return notes.count(("a", 7))

    assert 0 < delivered(target, site.drafter) < count
    assert 0 < delivered(site.drafter, target) < count


def test_a_lease_with_no_endpoint_yet_drops_messages_until_it_has_one(site):
    lease, keys = site.grant("a", "ipc")
    target = site.connect(replace(lease, endpoint=None), keys)
    target.send("a", note(1))
    target.set_leases([lease])
    target.send("a", note(2))
    assert arrivals(site.drafter) == [("a", 2)]


def test_a_taken_port_is_skipped_and_a_full_range_is_reported(stack, caplog):
    taken = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    lease, _ = Site(stack, (taken, taken + 50)).grant("a", "tcp")
    assert taken < int(lease.endpoint.rpartition(":")[2]) <= taken + 50

    lease, _ = Site(stack, (taken, taken)).grant("a", "tcp")
    assert lease.endpoint is None
    assert f"No port from {taken} to {taken} is free" in caplog.text


def test_another_version_is_refused_with_one_clear_warning(site, monkeypatch, caplog):
    target = site.connect(*site.grant("a", "ipc"))
    with monkeypatch.context() as patch:
        patch.setattr(transport, "encode", lambda message: b"\x63" + encode(message)[1:])
        target.send("a", note(1))
        target.send("a", note(2))
    target.send("a", note(3))

    assert arrivals(site.drafter) == [("a", 3)]
    [warning] = caplog.messages
    assert "between big and small" in warning
    assert f"version 99 and this replica {PROTOCOL_VERSION}" in warning


@pytest.mark.parametrize("is_outside", [False, True])
def test_an_outsiders_long_frames_are_read_one_between_two_steps(site, is_outside):
    lease, keys = site.grant("a", "ipc")
    site.drafter.set_leases([replace(lease, is_outside=is_outside)])
    target, long = site.connect(lease, keys), replace(note(1), cache_salt=bytes(70_000))
    counts = []

    def read_some():
        for _ in range(4):
            target.send("a", long)
        time.sleep(0.02)
        counts.append(len(site.drafter.receive()))
        return sum(counts) > 40

    poll(read_some)
    assert (max(counts) == 1) == is_outside
