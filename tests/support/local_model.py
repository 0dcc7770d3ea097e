"""The real routes, codec, stop rules and grammar around one model, with no Ray."""

import socket
import threading
from contextlib import contextmanager

import uvicorn
from fastapi.testclient import TestClient

from spectre_ray.api.access import Keys
from spectre_ray.api.app import create_app
from spectre_ray.api.backend import Listing, ReplicaLostError
from spectre_ray.api.codec import Codec
from spectre_ray.api.job import Taken
from spectre_ray.engine.generation import Generation
from spectre_ray.engine.grammar import GrammarCompiler
from spectre_ray.engine.request import Score, Usage
from spectre_ray.models.checkpoint import Checkpoint
from tests.support.checkpoints import END_TOKEN, byte_tokenizer, write_checkpoint

WINDOW = 4096


def write_model(folder, template):
    """Its markers are one token each, as in real vocabularies, and Mistral's are special."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
    shape = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": WINDOW}
    return write_checkpoint(folder, tokenizer=tokenizer, template=template, **shape)


class LocalModel:
    """The model "m". It writes `script`, a text or a function of the prompt, three tokens a round.

    Its grammar must allow that. If `run` is set, that makes the outputs of a request instead.
    """

    def __init__(self, folder, script="", tool_format=None, keys=None):
        self.script, self.run = script, self._recite
        self.prompts = []
        self.faults = []  # each ends an attempt after two rounds
        self._codec = Codec(Checkpoint(folder), WINDOW, tool_format)
        self.tokenizer = self._codec.prompts.tokenizer
        self._compiler = GrammarCompiler(self.tokenizer, frozenset([END_TOKEN]))
        self.app = create_app(self, 30, keys or Keys(), ())
        self.http = TestClient(self.app, base_url="http://127.0.0.1")

    async def models(self, unless_known=None):
        return {"m": Listing("m", True)}

    async def query(self, model, question, *arguments):
        return {"count": len(self._codec.prompts.encode(*arguments))}

    async def attempt(self, model, job):
        request, dialect = await self._codec.request(job)
        self.prompts.append(self._codec.prompts.decode(request.prompt))
        usage = Usage(len(request.prompt), completion_tokens=len(job.resume))
        yield Taken("", [], "", usage, dialect=dialect)
        for rounds, output in enumerate(self.run(request)):
            if rounds == 2 and self.faults:
                raise self.faults.pop()
            yield self._codec.present(job, output)

    def lose_a_replica(self):
        self.faults.append(ReplicaLostError("gone"))

    def _recite(self, request):
        text = self.script(self.prompts[-1]) if callable(self.script) else self.script
        tokens = [*self.tokenizer.encode(text).ids, END_TOKEN]
        generation = Generation(request, self.tokenizer, frozenset([END_TOKEN]))
        if request.grammar:
            generation.grammar = self._compiler.compile(request.grammar, request.resume).result()
        for start in range(len(request.resume), len(tokens), 3):
            run = tokens[start : start + 3]
            if request.logprobs is not None:
                generation.add_scores(0, [Score(token, -1.0) for token in run])
            yield generation.take(run, [0] * len(run))
            if generation.finish_reason:
                return


@contextmanager
def listening(app):
    """Yields its URL, on loopback."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
