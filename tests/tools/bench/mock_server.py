"""A mock fleet and peer, and the command that runs against them."""

import json

import httpx
import typer
from typer.testing import CliRunner

from spectre_ray.tools.bench.command import bench

COUNTS_PER_REQUEST = {
    "rounds": 2,
    "pass_s": 1.0,
    "rows": 2,
    "rollbacks": 1,
    "drafted_rows": 2,
    "accepted": 4,
    "draft_steps": 8,
    "draft_s": 1.0,
}


class MockServer:
    """Answers as a fleet does, and as a peer on any port but 8000."""

    def __init__(self):
        self.chats = []
        self.keys = {}
        self.texts = {"plain": "one\u2028two", "speculative": "one\u2028two", "peer": "uno"}
        self.model = "big"
        self.replica = {"policy": "hybrid", "gamma": 5, "running": 0}
        self.drafted = 8
        self.cached_tokens = 0
        self.copies = {}
        self.published = 0
        self.overrides = {"paused": False, "policies": {}}
        self.admin_key = None
        self.changes = []

    async def __call__(self, request):
        self.keys[request.url.port] = request.headers.get("authorization")
        match request.url.path:
            case "/v1/models":
                return httpx.Response(200, json={"data": [{"id": self.model}, {"id": "small"}]})
            case "/v1/chat/completions":
                body = json.loads(request.content)
                arm = "plain" if body.get("speculation") is False else self.policy or "speculative"
                arm = arm if request.url.port == 8000 else "peer"
                self.chats.append((arm, body))
                return await self.answer(arm)
            case "/fleet/status" if self.replica:
                return self.status()
            case "/fleet/policy":
                return self.change(json.loads(request.content), request.headers)
        return httpx.Response(404)

    @property
    def policy(self):
        return self.overrides["policies"].get(self.model)

    def change(self, body, headers):
        if self.admin_key and headers.get("authorization") != f"Bearer {self.admin_key}":
            return httpx.Response(403, json={"error": {"message": "not an admin"}})
        self.changes.append(body["policy"])
        self.overrides["policies"] = {body["model"]: body["policy"]} if body["policy"] else {}
        return httpx.Response(200, json=self.overrides)

    def status(self):
        """Lags one read behind the requests, as a stale status does."""
        totals = {name: count * self.published for name, count in COUNTS_PER_REQUEST.items()}
        self.published = sum(arm not in ("plain", "peer") for arm in self.arms())
        ours = {"id": "a", "model": self.model, "totals": totals, **self.replica}
        ours["policy"] = self.policy or ours["policy"]
        replicas = [ours, {"id": "b", "model": "small"}]
        return httpx.Response(200, json={"replicas": replicas, "overrides": self.overrides})

    async def answer(self, arm):
        text = self.texts.get(arm, self.texts["plain"])
        events = [
            {"choices": [{"delta": {"content": part}}], "usage": {"completion_tokens": tokens}}
            for part, tokens in [("", 0), (text[:1], 1), (text[1:], 7)]
        ]
        details = {"cached_tokens": self.cached_tokens}
        usage = {"prompt_tokens": 9, "completion_tokens": 7, "prompt_tokens_details": details}
        events.append({"choices": [], "usage": usage})
        if arm not in ("plain", "peer") and self.drafted:
            events[-1]["speculation"] = {"drafted": self.drafted, "accepted": 4, "rounds": 2}
            events[-1]["speculation"] |= self.copies
        lines = [f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events]
        raw = "".join([": keep-alive\n\n", *lines, "data: [DONE]"]).encode()

        async def byte_by_byte():
            for byte in raw:
                yield bytes([byte])

        return httpx.Response(200, content=byte_by_byte())

    def arms(self):
        return [arm for arm, _ in self.chats]


def invoke(*args, charset="utf-8"):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner(charset).invoke(app, [str(arg) for arg in args], catch_exceptions=False)
