"""The routes."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from msgspec.structs import replace

from spectre_ray.api.access import Guard, Keys
from spectre_ray.api.backend import Action, Backend, Listing, Question
from spectre_ray.api.choices import run_choices, until_admitted
from spectre_ray.api.errors import ApiError, quote
from spectre_ray.api.fleet_page import page_routes
from spectre_ray.api.http import EventStream, JsonRoute, shape_errors, unless_hung_up
from spectre_ray.api.job import Json
from spectre_ray.api.resuming import Losses, run_job
from spectre_ray.api.schemas import (
    Detokenize,
    GenerationRequest,
    ModelChange,
    PolicyChange,
    ReplicaChange,
    Tokenize,
    TokenizeChat,
)
from spectre_ray.api.wire.anthropic import MessagesPrompt, MessagesRequest
from spectre_ray.api.wire.completions import ChatRequest, CompletionRequest
from spectre_ray.api.wire.responses import ResponsesRequest
from spectre_ray.controller.policy import Policy

_NAMES_QUOTED = 20


def create_app(
    backend: Backend, resume_timeout_s: float, keys: Keys, cors_origins: Sequence[str]
) -> FastAPI:
    app = FastAPI(title="spectre-ray", docs_url=None, redoc_url=None)  # those pages need a CDN
    shape_errors(app)
    app.add_middleware(Guard, keys=keys, cors_origins=cors_origins)
    if cors_origins:  # outermost, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-ID", "Retry-After", "X-Should-Retry"],
        )
    app.include_router(_health_routes(backend))
    app.include_router(_generation_routes(backend, resume_timeout_s))
    app.include_router(_model_routes(backend))
    app.include_router(_fleet_routes(backend))
    app.include_router(page_routes())
    return app


def _find(name: str, models: Mapping[str, Listing]) -> Listing:
    """The model that a client means by this name. Every route asks here."""
    if name not in models:
        more = f" and {len(models) - _NAMES_QUOTED} more" * (len(models) > _NAMES_QUOTED)
        served = ", ".join(islice(models, _NAMES_QUOTED)) + more
        message = f"there is no model {quote(name)}; this fleet serves {served}"
        raise ApiError(404, message, "model", "model_not_found")
    return models[name]


async def _query(backend: Backend, name: str, question: Question, *arguments: object) -> Json:
    listing = _find(name, await backend.models(unless_known=name))
    return await backend.query(listing.model, question, *arguments)


def _generation_routes(backend: Backend, resume_timeout_s: float) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    async def answer(body: GenerationRequest, caller: bytes, losses: Losses) -> Response:
        model, _, adapter = _find(body.model, await backend.models(unless_known=body.model))
        jobs = [replace(job, adapter=adapter) for job in body.jobs(caller)]
        arrivals = run_choices(jobs, partial(run_job, backend, model, resume_timeout_s, losses))
        writer = body.writer(jobs)
        if not body.stream:
            return Response(await writer.whole(arrivals), media_type="application/json")
        early = await until_admitted(jobs, arrivals)  # so that a refusal keeps its status
        return EventStream(writer.events(early, arrivals), arrivals)

    async def respond(body: GenerationRequest, request: Request) -> Response:
        losses = Losses()
        try:
            answering = answer(body, request.scope["caller"], losses)
            response = await unless_hung_up(request.receive, answering)
        except ApiError as error:
            error.is_final = bool(losses.replicas)  # a retry would have replicas to lose anew
            error.param = error.param and body.params.get(error.param, error.param)
            raise
        return response or Response(status_code=499)

    @routes.post("/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await respond(body, request)

    @routes.post("/completions")
    async def complete(body: CompletionRequest, request: Request) -> Response:
        return await respond(body, request)

    @routes.post("/responses")
    async def responses(body: ResponsesRequest, request: Request) -> Response:
        return await respond(body, request)

    @routes.post("/messages")
    async def messages(body: MessagesRequest, request: Request) -> Response:
        return await respond(body, request)

    @routes.post("/messages/count_tokens")
    async def count_tokens(body: MessagesPrompt) -> dict[str, int]:
        tokenized = await _query(backend, body.model, "tokenize", body.chat(), False)
        return {"input_tokens": tokenized["count"]}

    return routes


def _model_routes(backend: Backend) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    async def describe(model: str) -> Json:
        with suppress(ApiError):  # a model that cannot answer is listed all the same
            return await backend.query(model, "describe")
        return {}

    async def cards(names: Mapping[str, Listing]) -> list[Json]:
        ready = list({each.model for each in names.values() if each.is_ready})
        described = dict(zip(ready, await asyncio.gather(*map(describe, ready)), strict=True))
        return [
            {"id": name, "object": "model", "created": 0, "owned_by": "spectre-ray", "root": model}
            | described.get(model, {})
            | ({"root": adapter.source, "parent": model} if adapter else {})
            for name, (model, _, adapter) in names.items()
        ]

    async def query(model: str, question: Question, *arguments: object) -> Response:
        return JSONResponse(await _query(backend, model, question, *arguments))

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": await cards(await backend.models())}

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        (card,) = await cards({name: _find(name, await backend.models())})
        return card

    @routes.post("/tokenize")
    async def tokenize(either: Tokenize) -> Response:
        body = either.root
        if isinstance(body, TokenizeChat):
            return await query(body.model, "tokenize", body.chat(), False)
        return await query(body.model, "tokenize", body.prompt, body.add_special_tokens)

    @routes.post("/detokenize")
    async def detokenize(body: Detokenize) -> Response:
        return await query(body.model, "detokenize", body.tokens)

    return routes


def _health_routes(backend: Backend) -> APIRouter:
    routes = APIRouter(prefix="/health")

    def report(models: dict[str, bool]) -> Response:
        ready = bool(models) and all(models.values())
        return JSONResponse({"ready": ready, "models": models}, 200 if ready else 503)

    @routes.get("")
    async def fleet_health() -> Response:
        return report({each.model: each.is_ready for each in (await backend.models()).values()})

    @routes.get("/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @routes.get("/{name:path}")
    async def model_health(name: str) -> Response:
        return report({name: _find(name, await backend.models()).is_ready})

    return routes


def _fleet_routes(backend: Backend) -> APIRouter:
    routes = APIRouter(prefix="/fleet", route_class=JsonRoute)

    @routes.get("/status")
    async def status(models: bool = True) -> Response:
        return JSONResponse(await backend.status(models))

    async def change_model(
        action: Action, model: str | None, policy: Policy | None = None
    ) -> dict[str, Any]:
        if model is not None:
            model = _find(model, await backend.models()).model
        return await backend.change(action, model, policy)

    @routes.post("/pause")
    async def pause(body: ModelChange) -> dict[str, Any]:
        return await change_model("pause", body.model)

    @routes.post("/resume")
    async def resume(body: ModelChange) -> dict[str, Any]:
        return await change_model("resume", body.model)

    @routes.post("/policy")
    async def policy(body: PolicyChange) -> dict[str, Any]:
        return await change_model("policy", body.model, body.policy)

    @routes.post("/cordon")
    async def cordon(body: ReplicaChange) -> dict[str, Any]:
        return await backend.change("cordon", body.replica, None)

    @routes.post("/uncordon")
    async def uncordon(body: ReplicaChange) -> dict[str, Any]:
        return await backend.change("uncordon", body.replica, None)

    return routes
