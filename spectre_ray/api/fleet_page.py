"""Serves the files of the fleet page. They hold no data, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

PAGE = "/fleet"

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_FILES = {
    PAGE if file.name == "index.html" else f"{PAGE}/page/{file.name}": file
    for file in files("spectre_ray.api").joinpath("page").iterdir()
    if PurePath(file.name).suffix in _TYPES
}


def is_page(path: str) -> bool:
    return path.rstrip("/") in _FILES


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    def add(path: str, content: bytes, media_type: str) -> None:
        @routes.get(path)
        async def send() -> Response:
            return Response(content, media_type=media_type, headers=_HEADERS)

    for path, file in _FILES.items():
        add(path, file.read_bytes(), _TYPES[PurePath(file.name).suffix])
    return routes
