"""The routes."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse

from spectre_ray.api.backend import Action, Backend
from spectre_ray.api.errors import ApiError, quote
from spectre_ray.api.http import EventStream, JsonRoute, shape_errors, unless_hung_up
from spectre_ray.api.responses import Writer
from spectre_ray.api.resuming import run_job
from spectre_ray.api.schemas import (
    ChatRequest,
    CompletionRequest,
    ModelChange,
    PolicyChange,
    ReplicaChange,
)
from spectre_ray.controller.controller import Policy


def create_app(backend: Backend, resume_timeout_s: float) -> FastAPI:
    app = FastAPI(title="spectre-ray", docs_url=None, redoc_url=None)  # those pages need a CDN
    shape_errors(app)
    app.include_router(_health_routes(backend))
    app.include_router(_openai_routes(backend, resume_timeout_s))
    app.include_router(_fleet_routes(backend))
    return app


def _require(model: str, models: Mapping[str, bool]) -> None:
    if model not in models:
        message = f"there is no model {quote(model)}; this fleet serves {', '.join(models)}"
        raise ApiError(404, message, "model", "model_not_found")


def _openai_routes(backend: Backend, resume_timeout_s: float) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    async def answer(body: ChatRequest | CompletionRequest) -> Response:
        _require(body.model, await backend.models(unless_known=body.model))
        outputs, writer = run_job(backend, body.model, body.job(), resume_timeout_s), Writer(body)
        if not body.stream:
            return JSONResponse(await writer.whole(outputs))
        first = await anext(outputs)  # before any header is sent, so a refusal keeps its status
        return EventStream(writer.events(first, outputs), outputs)

    @routes.post("/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await unless_hung_up(request.receive, answer(body)) or Response(status_code=499)

    @routes.post("/completions")
    async def complete(body: CompletionRequest, request: Request) -> Response:
        return await unless_hung_up(request.receive, answer(body)) or Response(status_code=499)

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in await backend.models()]}

    @routes.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        _require(name, await backend.models())
        return {"id": name, "object": "model", "created": 0, "owned_by": "spectre-ray"}

    return routes


def _health_routes(backend: Backend) -> APIRouter:
    routes = APIRouter(prefix="/health")

    def report(models: dict[str, bool]) -> Response:
        ready = bool(models) and all(models.values())
        return JSONResponse({"ready": ready, "models": models}, 200 if ready else 503)

    @routes.get("")
    async def fleet_health() -> Response:
        return report(dict(await backend.models()))

    @routes.get("/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @routes.get("/{name:path}")
    async def model_health(name: str) -> Response:
        models = await backend.models()
        _require(name, models)
        return report({name: models[name]})

    return routes


def _fleet_routes(backend: Backend) -> APIRouter:
    routes = APIRouter(prefix="/fleet", route_class=JsonRoute)

    @routes.get("/status")
    async def status() -> dict[str, Any]:
        return await backend.status()

    async def change_model(
        action: Action, model: str | None, policy: Policy | None = None
    ) -> dict[str, Any]:
        if model is not None:
            _require(model, await backend.models())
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
