"""Both ends of the relay, over real sockets, with a plain coroutine in place of Serve's call."""

import asyncio
import contextlib
import time

import pytest
import zmq
from msgspec import msgpack
from msgspec.structs import replace

from spectre_ray.api import relay
from spectre_ray.api.backend import ReplicaLostError
from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Taken
from spectre_ray.channel.transport import KeyPair
from spectre_ray.engine.request import Output, Usage
from tests.support.real_fleet import free_port


class Job:
    """A replica's job, whose outputs the test makes one by one."""

    def __init__(self, ends, hold_s=0.0, forge=lambda ticket: ticket):
        receiver, self._sender = ends
        self._steps, self._hold_s, self._forge, self._tokens = asyncio.Queue(), hold_s, forge, 0
        self.has_ended = asyncio.Event()
        self.outputs = receiver.receive(self._call, is_streamed=True)

    def write(self, text, finish_reason=None, skipping=0):
        self._tokens += 1 + skipping
        usage = Usage(completion_tokens=self._tokens)
        self._steps.put_nowait(Output("", [0], text, usage, finish_reason))

    def fail(self, error):
        self._steps.put_nowait(error)

    async def read(self):
        return (await anext(self.outputs)).text

    async def _call(self, ticket):
        return await self._sender.send(self._forge(ticket), self._run(ticket.id))

    async def _run(self, id_):
        try:
            yield (step := Taken(id_, [], "", Usage(), replica="r", hold_s=self._hold_s))
            while not step.finish_reason:
                if isinstance(step := await self._steps.get(), Exception):
                    raise step
                yield replace(step, id=id_)
        finally:
            self.has_ended.set()


def run(scenario, replica_node="here"):
    async def main():
        ends = (
            relay.Receiver("here", "127.0.0.1", (port := free_port(), port)),
            relay.Sender(replica_node),
        )
        with contextlib.closing(ends[0]), contextlib.closing(ends[1]):
            await asyncio.wait_for(scenario(ends), 30)

    asyncio.run(main())


async def started(ends, **keys):
    job = Job(ends, **keys)
    assert (await anext(job.outputs)).replica == "r"
    return job


@pytest.fixture
def parcels(monkeypatch):
    """The number of outputs in each message that had any."""
    sizes, encode = [], msgpack.encode
    monkeypatch.setattr(
        msgpack, "encode", lambda p: (p.outputs and sizes.append(len(p.outputs)), encode(p))[1]
    )
    return sizes


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(relay, "PULSE_S", 0.02)
    monkeypatch.setattr(relay, "SILENCE_S", 0.4)


@pytest.mark.parametrize("node", ["here", "elsewhere"])
def test_a_rounds_outputs_are_one_message_and_each_reaches_its_own_request(node, parcels):
    async def scenario(ends):
        jobs = [await started(ends) for _ in range(20)]
        for index, job in enumerate(jobs):
            job.write(str(index), "stop")
        assert [await job.read() for job in jobs] == list(map(str, range(20)))

    run(scenario, node)
    assert parcels == [20]


@pytest.mark.parametrize(("chunks_per_s", "hold_s"), [(1e-3, 0), (1e9, 1000)])
def test_tokens_merge_but_the_first_and_last_are_never_held(monkeypatch, chunks_per_s, hold_s):
    monkeypatch.setattr(relay, "CHUNKS_PER_S", chunks_per_s)
    monkeypatch.setattr(relay, "LONGEST_HOLD_S", 1000)

    async def scenario(ends):
        job = await started(ends, hold_s=hold_s)
        job.write("a")
        assert await job.read() == "a"
        reading = asyncio.ensure_future(job.read())
        job.write("b")
        assert not (await asyncio.wait([reading], timeout=0.1))[0]
        job.write("c", "stop")
        assert await reading == "bc"

    run(scenario)


def test_held_tokens_go_out_though_no_more_come():
    async def scenario(ends):
        job = await started(ends, hold_s=0.05)
        for text in "abc":
            job.write(text)
            assert await job.read() == text

    run(scenario)


def test_a_failure_is_raised_and_a_hang_up_ends_the_job():
    async def scenario(ends):
        failing, dropped = await started(ends), await started(ends)
        failing.fail(ApiError(400, "bad"))
        with pytest.raises(ApiError, match="bad"):
            await failing.read()
        await dropped.outputs.aclose()
        await dropped.has_ended.wait()

    run(scenario)


def test_no_text_is_passed_on_after_a_lost_message():
    async def scenario(ends):
        job = await started(ends)
        job.write("a")
        job.write("c", skipping=1)
        job.write("d", "stop")
        assert await job.read() == "a"
        with pytest.raises(ReplicaLostError, match="lost on the way"):
            await job.read()

    run(scenario)


def test_a_slow_job_and_a_stalled_gateway_lose_nothing_but_a_silent_replica_is_lost(impatient):
    async def scenario(ends):
        job = await started(ends)
        await asyncio.sleep(2 * relay.SILENCE_S)
        time.sleep(2 * relay.SILENCE_S)  # noqa: ASYNC251
        job.write("a")
        assert await job.read() == "a"
        ends[1].close()
        with pytest.raises(ReplicaLostError, match="no replica answered"):
            await job.read()

    run(scenario)


def test_a_slow_reader_gets_an_answer_that_has_come_whole(impatient):
    async def scenario(ends):
        job = await started(ends)
        job.write("a")
        assert await job.read() == "a"
        job.write("b", "stop")
        await asyncio.sleep(2 * relay.SILENCE_S)
        assert await job.read() == "b"

    run(scenario)


def test_a_replica_drops_the_jobs_of_a_gateway_that_has_died(impatient):
    async def scenario(ends):
        job = await started(ends)
        for socket in ends[0]._sockets:
            socket.close()
        await job.has_ended.wait()

    run(scenario)


def test_between_nodes_nothing_gets_through_without_the_gateways_key(impatient):
    def forge(ticket):
        with zmq.Context.instance().socket(zmq.PUSH) as plain:
            plain.linger = 200
            plain.connect(ticket.address.tcp)
            plain.send(msgpack.encode(relay._Parcel(1, [Taken(ticket.id, [], "", Usage())])))
        other_key = KeyPair.generate().public.decode()
        return replace(ticket, address=replace(ticket.address, public_key=other_key))

    async def scenario(ends):
        with pytest.raises(ReplicaLostError, match="channel_ports"):
            await Job(ends, forge=forge).read()

    run(scenario, "elsewhere")
