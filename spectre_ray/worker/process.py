"""The engine process: loads a model, then turns its worker between commands and sockets.

`EngineClient` starts it as `python -m spectre_ray.worker.process FOLDER SPEC`.
"""

import contextlib
import gc
import logging
import os
import resource
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

import zmq
from msgspec import json, msgpack

from spectre_ray.channel.transport import (
    MAX_QUEUED_FRAMES,
    DrafterPort,
    KeyPair,
    Socket,
    TargetPort,
)
from spectre_ray.emulation.loading import emulated_engine
from spectre_ray.engine.engine import Engine
from spectre_ray.kernels.interface import KernelCacheError
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError
from spectre_ray.worker.commands import PROGRESS, Command, EngineSpec, Event, Failed, Outputs
from spectre_ray.worker.worker import Worker

logger = logging.getLogger("spectre_ray.worker.process")

_STATUS_PERIOD_S = 0.2
_PROGRESS_PAGES = 256
_IDLE_WAKE_MS = 1000  # to expire sessions


def _hold_lifeline(folder: Path) -> NoReturn:
    """Answers the replica's health checks on standard input, and exits when the replica has.

    Whatever loads a model touches new pages of memory, and whatever hangs does not.
    """
    told = 0
    with contextlib.suppress(OSError):
        while ping := os.read(0, 1):
            usage = resource.getrusage(resource.RUSAGE_SELF)
            if (pages := usage.ru_minflt + usage.ru_majflt) >= told + _PROGRESS_PAGES:
                told, ping = pages, PROGRESS
            os.write(0, ping)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _load(spec: EngineSpec) -> Engine:
    checkpoint = Checkpoint(Path(spec.checkpoint)).with_template(spec.chat_template)
    if spec.emulation:
        tokenizer, end_tokens = checkpoint.tokenizer(), checkpoint.end_tokens
        return emulated_engine(tokenizer, end_tokens, spec.emulation, spec.limits)
    # Imported only now that the lifeline is held: torch and Numba take seconds.
    from spectre_ray.engine.loading import load_engine

    return load_engine(checkpoint, spec.setup, spec.limits, spec.rank)


def _serve(spec: EngineSpec, folder: Path, replica: Socket) -> NoReturn:
    engine = _load(spec)
    engine.compiler.warm_up()
    keys = KeyPair.generate()
    target_port = TargetPort(replica.context, keys)
    drafter_port = DrafterPort(replica.context, keys, folder, spec.host, spec.ports)
    ports, settings = (target_port, drafter_port), (spec.borrowing, spec.lending)
    worker = Worker(engine, *settings, *ports, time.monotonic, lambda o: _tell(replica, Outputs(o)))
    commands: msgpack.Decoder[Command] = msgpack.Decoder(Command)
    gc.freeze()  # or a full collection would walk torch's modules in the middle of a round

    commanding, reported_at = [(replica, zmq.POLLIN)], 0.0
    while True:
        for _ in range(MAX_QUEUED_FRAMES):
            if not zmq.zmq_poll(commanding, 0):
                break
            worker.obey(commands.decode(replica.recv()))
        was_busy = worker.has_work
        worker.turn()

        due_s = reported_at + _STATUS_PERIOD_S - time.monotonic()
        if due_s <= 0:
            _tell(replica, worker.status(drafter_port.address))
            reported_at = time.monotonic()
        # One turn always follows the last piece of work, to close its sessions.
        if not was_busy and not worker.has_work:
            sockets = commanding + drafter_port.poller.sockets
            zmq.zmq_poll(sockets, _IDLE_WAKE_MS if due_s <= 0 else int(due_s * 1000) + 1)


def _tell(replica: Socket, event: Event) -> None:
    replica.send(msgpack.encode(event))


def main() -> None:
    folder, spec = Path(sys.argv[1]), json.decode(sys.argv[2], type=EngineSpec)
    threading.Thread(target=_hold_lifeline, args=(folder,), daemon=True).start()
    logging.basicConfig(format="%(levelname)s %(asctime)s engine: %(message)s")
    replica = zmq.Context().socket(zmq.PAIR)
    replica.hwm = 0  # admission bounds what can be in flight
    replica.connect(f"ipc://{folder}/commands")
    try:
        _serve(spec, folder, replica)
    except (ModelError, KernelCacheError) as error:
        _tell(replica, Failed(str(error)))
    except Exception as error:
        logger.exception("The engine failed")
        _tell(replica, Failed(f"{type(error).__name__}: {error}"))
    time.sleep(10)  # the replica ends this process once it has read why


if __name__ == "__main__":
    main()
