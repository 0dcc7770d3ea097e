"""Real engine processes, as their replica sees them."""

import asyncio
import os
import signal
import stat
import subprocess
import sys
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

import psutil
import pytest
from msgspec import json

from spectre_ray.emulation.costs import typed
from spectre_ray.emulation.loading import Emulation
from spectre_ray.engine.engine import Limits
from spectre_ray.engine.request import merged
from spectre_ray.engine.slots import blocks_for
from spectre_ray.worker.client import EngineClient, EngineDiedError
from spectre_ray.worker.commands import EngineSpec
from tests.support.checkpoints import write_checkpoint
from tests.support.memory_fleet import make_engine, make_request, plain

WINDOW = 65536
ENDLESS = make_request(1, max_tokens=WINDOW - 10)
EMULATION = Emulation(typed({1: 5, 96: 5}, on_gpu=True))  # whose process starts much sooner
PARENT = """
import asyncio, sys
from msgspec import json
from spectre_ray.worker.client import EngineClient
from spectre_ray.worker.commands import EngineSpec

async def main():
    client = EngineClient(json.decode(sys.argv[1], type=EngineSpec))
    await client.start()
    print(client.pid, client.status.address.ipc, flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """The weights of `tiny`, with room for a request that outlasts any test."""
    return write_checkpoint(tmp_path_factory.mktemp("roomy"), max_position_embeddings=WINDOW)


@asynccontextmanager
async def started(checkpoint, emulation=None):
    limits = Limits(WINDOW, blocks_for(WINDOW))
    client = EngineClient(EngineSpec(str(checkpoint), limits, emulation=emulation))
    try:
        await client.start()
        yield client
    finally:
        client.close()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110 (another process gives no event to wait on)
            await asyncio.sleep(0.02)


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_an_engine_streams_frees_what_is_cancelled_and_loads_no_web_stack(
    roomy, tiny, monkeypatch, capfd
):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")  # lists every import on standard error
    request = make_request()

    async def scenario():
        async with started(roomy) as client:
            async with aclosing(client.generate(ENDLESS)) as endless:
                await anext(endless)
                outputs = [output async for output in client.generate(request)]
                await until(lambda: client.status.kv_blocks_used > 0)
            await until(lambda: client.status.kv_blocks_used == client.status.running == 0)
            return outputs

    outputs, expected = asyncio.run(scenario()), plain(make_engine(tiny), request)
    assert len(outputs) > 1
    assert merged(outputs).tokens == expected.tokens
    assert merged(outputs).text == expected.text
    lines = capfd.readouterr().err.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "numba" in imported
    assert not imported & {"ray", "fastapi", "starlette", "pydantic"}


def test_a_bad_checkpoint_fails_the_start_with_its_cause(tmp_path):
    (write_checkpoint(tmp_path) / "config.json").write_text("{")

    async def scenario():
        async with started(tmp_path):
            pass

    with pytest.raises(EngineDiedError, match=r"cannot read .*config\.json"):
        asyncio.run(scenario())


SLOW_LOADER = """
import mmap, os, sys, time
if "spectre_ray.worker.process" in sys.orig_argv:
    from spectre_ray.emulation import loading
    def slowly(*arguments, load=loading.emulated_engine):
        for _ in range(60):
            time.sleep(0.1)
            mmap.mmap(-1, 1 << 20).write(bytes(int(os.environ["STEP_BYTES"])))
        return load(*arguments)
    loading.emulated_engine = slowly
"""


def test_loading_may_take_any_time_while_it_progresses(monkeypatch, tmp_path, roomy):
    (tmp_path / "sitecustomize.py").write_text(SLOW_LOADER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr("spectre_ray.worker.client._LOAD_STALL_S", 3.5)

    async def load(step_bytes):
        monkeypatch.setenv("STEP_BYTES", str(step_bytes))
        async with started(roomy, EMULATION) as client:
            return client.status.max_model_len

    async def side_by_side():
        return await asyncio.gather(load(1 << 20), load(0), return_exceptions=True)

    progressing, stalled = asyncio.run(side_by_side())
    assert progressing == WINDOW
    assert isinstance(stalled, EngineDiedError)
    assert "no progress for 3.5 s" in str(stalled)


@pytest.mark.parametrize(
    ("blow", "cause"), [(signal.SIGKILL, "status -9"), (signal.SIGSTOP, "has not answered")]
)
def test_a_killed_or_frozen_engine_fails_its_streams_and_is_cleared_away(roomy, blow, cause):
    async def scenario():
        async with started(roomy, EMULATION) as client:
            process, stream = psutil.Process(client.pid), client.generate(ENDLESS)
            await anext(stream)
            os.kill(client.pid, blow)
            with pytest.raises(EngineDiedError, match=cause):
                _ = [output async for output in stream]
            with pytest.raises(EngineDiedError, match=cause):
                await anext(client.generate(make_request()))
            await until(lambda: has_exited(process))
            return Path(client.status.address.ipc.removeprefix("ipc://")).parent

    assert not asyncio.run(scenario()).exists()


def test_the_process_and_its_private_folder_go_when_the_parent_dies(tiny):
    spec = EngineSpec(str(tiny), Limits(64, 4), emulation=EMULATION)
    command = [sys.executable, "-c", PARENT, json.encode(spec)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        try:
            pid, endpoint = parent.stdout.readline().split()
            engine, folder = psutil.Process(int(pid)), Path(endpoint.removeprefix("ipc://")).parent
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        finally:
            parent.kill()
    asyncio.run(until(lambda: has_exited(engine)))
    assert not folder.exists()
