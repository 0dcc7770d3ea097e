"""A mock fleet and peer, and the command that runs against them."""

import json

import httpx2
import typer
from typer.testing import CliRunner

from spectre_ray.cli.tools import bench

EVENT_STREAM = {"Content-Type": "text/event-stream"}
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


def replica_status(id_, model, **fields):
    counts = dict.fromkeys(["pid", "running", "waiting", "kv_blocks_used", "draft_sessions"], 0)
    usual = {"device": "cpu", "policy": "hybrid", "gamma": 5, "verification": "shared_noise"}
    return {"id": id_, "model": model, "totals": {}, "load": {}} | counts | usual | fields


def model_status(name, **fields):
    return {"name": name, "running": 1, "starting": 0, "stopping": 0, "gpus": 0} | fields


def fleet_status(**parts):
    empty = {"replicas": [], "models": [], "pairings": [], "decisions": []}
    return empty | {"overrides": {"paused": False, "paused_models": [], "policies": {}}} | parts


class MockServer:
    """Answers as a fleet does, and as a peer on any port but 8000."""

    def __init__(self):
        self.chats = []
        self.keys = {}
        self.texts = {"plain": "one\u2028two", "speculative": "one\u2028two", "peer": "uno"}
        self.model, self.card = "big", {}
        self.replica = {"policy": "hybrid", "gamma": 5, "running": 0}
        self.drafted = 8
        self.cached_tokens = 0
        self.copies = {}
        self.published = 0
        self.overrides = fleet_status()["overrides"]
        self.admin_key = None
        self.changes = []
        self.piece_bytes = 64

    async def __call__(self, request):
        self.keys[request.url.port] = request.headers.get("authorization")
        match request.url.path:
            case "/v1/models":
                return httpx2.Response(200, json={"data": [{"id": self.model}, {"id": "small"}]})
            case "/v1/models/other-name":
                return httpx2.Response(200, json=self.card)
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
        return httpx2.Response(404)

    @property
    def policy(self):
        return self.overrides["policies"].get(self.model)

    def change(self, body, headers):
        if self.admin_key and headers.get("authorization") != f"Bearer {self.admin_key}":
            return httpx2.Response(403, json={"error": {"message": "not an admin"}})
        self.changes.append(body["policy"])
        self.overrides["policies"] = {body["model"]: body["policy"]} if body["policy"] else {}
        return httpx2.Response(200, json=self.overrides)

    def status(self):
        """Lags one read behind the requests, as a stale status does."""
        totals = {name: count * self.published for name, count in COUNTS_PER_REQUEST.items()}
        self.published = sum(arm not in ("plain", "peer") for arm in self.arms())
        ours = replica_status("a", self.model, totals=totals, **self.replica)
        ours["policy"] = self.policy or ours["policy"]
        replicas = [ours, replica_status("b", "small")]
        models = [model_status(each["model"]) for each in replicas]
        body = fleet_status(replicas=replicas, models=models, overrides=self.overrides)
        return httpx2.Response(200, json=body)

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
        raw = "".join([": keep-alive\n\n", *lines, "data: [DONE]\n\n"]).encode()

        async def in_pieces():
            for start in range(0, len(raw), self.piece_bytes):
                yield raw[start : start + self.piece_bytes]

        return httpx2.Response(200, content=in_pieces(), headers=EVENT_STREAM)

    def arms(self):
        return [arm for arm, _ in self.chats]


def invoke(*args, charset="utf-8"):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner(charset).invoke(app, [str(arg) for arg in args], catch_exceptions=False)
