"""Serves the files of the fleet page and its manual. They hold no data, so they need no key."""

from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

from spectre_ray.api import manual

PAGE = "/fleet"

_TYPES = {
    ".html": "text/html",
    ".md": "text/html",
    ".png": "image/png",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_FILES: dict[str, Callable[[], bytes]] = {
    PAGE if file.name == "index.html" else f"{PAGE}/page/{file.name}": cache(file.read_bytes)
    for file in files("spectre_ray.api").joinpath("page").iterdir()
    if PurePath(file.name).suffix in _TYPES
} | {f"{PAGE}/docs/{name}": partial(manual.read, name) for name in sorted(manual.NAMES)}


def is_page(path: str) -> bool:
    return path.rstrip("/") in _FILES


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    def add(path: str, read: Callable[[], bytes], media_type: str) -> None:
        @routes.get(path)
        async def send() -> Response:
            return Response(read(), media_type=media_type, headers=_HEADERS)

    for path, read in _FILES.items():
        add(path, read, _TYPES[PurePath(path).suffix or ".html"])
    return routes
