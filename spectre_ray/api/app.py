"""The routes."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from msgspec.structs import replace

from spectre_ray.api.access import Caller, Guard, Keys
from spectre_ray.api.backend import Action, Backend, Listing, Question
from spectre_ray.api.choices import run_choices, until_admitted
from spectre_ray.api.errors import ApiError, quote
from spectre_ray.api.fleet_page import page_routes
from spectre_ray.api.http import EventStream, JsonRoute, shape_errors, unless_hung_up
from spectre_ray.api.job import Json
from spectre_ray.api.request_bodies import (
    Detokenize,
    GenerationRequest,
    ModelChange,
    PolicyChange,
    ReplicaChange,
    Tokenize,
    TokenizeChat,
)
from spectre_ray.api.request_log import HUNG_UP, Line, RequestLog, Trace
from spectre_ray.api.resuming import Losses, run_job
from spectre_ray.api.wire.anthropic import MessagesPrompt, MessagesRequest
from spectre_ray.api.wire.completions import ChatRequest, CompletionRequest
from spectre_ray.api.wire.responses import ResponsesRequest
from spectre_ray.controller.policy import Policy

logger = logging.getLogger(__name__)

_NAMES_QUOTED, _SUBJECT_CHARACTERS = 20, 128


def create_app(
    backend: Backend,
    resume_timeout_s: float,
    keys: Keys,
    cors_origins: Sequence[str],
    log: Callable[[Line], None] = lambda line: None,
) -> FastAPI:
    app = FastAPI(title="spectre-ray", docs_url=None, redoc_url=None)  # those pages need a CDN
    shape_errors(app)
    app.add_middleware(Guard, keys=keys, cors_origins=cors_origins)
    app.add_middleware(RequestLog, write=log)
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


async def _find(backend: Backend, request: Request, name: str) -> Listing:
    """The model that a client means by this name. Every route asks here."""
    models = await backend.models(unless_known=name)
    if name not in models or not request.scope["caller"].may_use(name, models[name]):
        raise _no_such_model(name, _usable(models, request))
    listing = models[name]
    if trace := request.scope.get("trace"):
        trace.line.model, trace.line.adapter = listing.model, name if listing.adapter else None
    return listing


def _usable(models: Mapping[str, Listing], request: Request) -> dict[str, Listing]:
    """To a caller, the others do not exist."""
    caller: Caller | None = request.scope.get("caller")
    return {name: each for name, each in models.items() if caller and caller.may_use(name, each)}


def _no_such_model(name: str, usable: Mapping[str, Listing]) -> ApiError:
    more = f" and {len(usable) - _NAMES_QUOTED} more" * (len(usable) > _NAMES_QUOTED)
    served = f"; this fleet serves {', '.join(islice(usable, _NAMES_QUOTED))}{more}" * bool(usable)
    return ApiError(404, f"there is no model {quote(name)}{served}", "model", "model_not_found")


async def _query(
    backend: Backend, request: Request, name: str, question: Question, *arguments: object
) -> Json:
    return await backend.query((await _find(backend, request, name)).model, question, *arguments)


def _generation_routes(backend: Backend, resume_timeout_s: float) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    async def answer(body: GenerationRequest, request: Request, losses: Losses) -> Response:
        caller: Caller = request.scope["caller"]
        trace: Trace = request.scope["trace"]
        model, _, adapter = await _find(backend, request, body.model)
        jobs = body.jobs(caller.cache_salt)
        jobs = [replace(job, adapter=adapter, tenant=caller.tenant) for job in jobs]
        run = partial(run_job, backend, model, resume_timeout_s, losses)
        arrivals, writer = trace.follow(jobs, run_choices(jobs, run)), body.writer(jobs)
        trace.line.response_id, trace.line.priority = writer.id, body.priority
        if not body.stream:
            return Response(await writer.whole(arrivals), media_type="application/json")
        early = await until_admitted(jobs, arrivals)  # so that a refusal keeps its status
        return EventStream(writer.events(early, arrivals), arrivals)

    async def respond(body: GenerationRequest, request: Request) -> Response:
        losses = Losses()
        try:
            response = await unless_hung_up(request.receive, answer(body, request, losses))
        except ApiError as error:
            error.is_final = bool(losses.replicas)  # a retry would have replicas to lose anew
            error.param = error.param and body.params.get(error.param, error.param)
            raise
        return response or Response(status_code=HUNG_UP)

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
        response = await respond(body, request)
        if request_id := request.headers.get("x-request-id"):
            response.headers["request-id"] = request_id  # where Anthropic's SDK looks for it
        return response

    @routes.post("/messages/count_tokens")
    async def count_tokens(body: MessagesPrompt, request: Request) -> dict[str, int]:
        tokenized = await _query(backend, request, body.model, "tokenize", body.chat(), False)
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
            | ({"alias_of": model} if name != model and not adapter else {})
            for name, (model, _, adapter) in names.items()
        ]

    @routes.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        return {"object": "list", "data": await cards(_usable(await backend.models(), request))}

    @routes.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> dict[str, Any]:
        await backend.models()  # a card says what is so now
        (card,) = await cards({name: await _find(backend, request, name)})
        return card

    @routes.post("/tokenize")
    async def tokenize(either: Tokenize, request: Request) -> Response:
        body = either.root
        query = partial(_query, backend, request, body.model, "tokenize")
        if isinstance(body, TokenizeChat):
            return JSONResponse(await query(body.chat(), False))
        return JSONResponse(await query(body.prompt, body.add_special_tokens))

    @routes.post("/detokenize")
    async def detokenize(body: Detokenize, request: Request) -> Response:
        return JSONResponse(await _query(backend, request, body.model, "detokenize", body.tokens))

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
    async def model_health(name: str, request: Request) -> Response:
        """A probe has no key. It may ask about any name, and is told of no others."""
        if name not in (models := await backend.models()):
            raise _no_such_model(name, _usable(models, request))
        return report({name: models[name].is_ready})

    return routes


def _fleet_routes(backend: Backend) -> APIRouter:
    routes = APIRouter(prefix="/fleet", route_class=JsonRoute)

    @routes.get("/status")
    async def status(models: bool = True) -> Response:
        return JSONResponse(await backend.status(models))

    async def change(
        request: Request, action: Action, subject: str | None, policy: Policy | None = None
    ) -> dict[str, Any]:
        line: Line = request.scope["trace"].line  # first, as a call that times out may yet apply
        named = subject and subject[:_SUBJECT_CHARACTERS]
        line.change = {"action": action, "subject": named, "policy": policy and policy.value}
        result = await backend.change(action, subject, policy)
        logger.info("%s changed the fleet: %r", request.scope["caller"].tenant.name, line.change)
        return result

    async def is_outside(name: str) -> bool:
        if name in await backend.models(unless_known=name):
            return False
        status = await backend.status(with_models=False)
        changed = status["overrides"]["paused_models"], status["overrides"]["policies"]
        return name in chain((each["model"] for each in status["replicas"]), *changed)

    async def change_model(
        request: Request, action: Action, model: str | None, policy: Policy | None = None
    ) -> dict[str, Any]:
        if model is not None and not await is_outside(model):
            model = (await _find(backend, request, model)).model
        return await change(request, action, model, policy)

    @routes.post("/pause")
    async def pause(body: ModelChange, request: Request) -> dict[str, Any]:
        return await change_model(request, "pause", body.model)

    @routes.post("/resume")
    async def resume(body: ModelChange, request: Request) -> dict[str, Any]:
        return await change_model(request, "resume", body.model)

    @routes.post("/policy")
    async def policy(body: PolicyChange, request: Request) -> dict[str, Any]:
        return await change_model(request, "policy", body.model, body.policy)

    @routes.post("/cordon")
    async def cordon(body: ReplicaChange, request: Request) -> dict[str, Any]:
        return await change(request, "cordon", body.replica)

    @routes.post("/uncordon")
    async def uncordon(body: ReplicaChange, request: Request) -> dict[str, Any]:
        return await change(request, "uncordon", body.replica)

    @routes.put("/targets")
    async def borrow(request: Request) -> Response:
        """The vLLM plugin reports its load here twice a second, and is given its lease."""
        return JSONResponse(await backend.borrow(request.scope["caller"], await request.json()))

    return routes
