"""Errors as OpenAI's and Anthropic's clients expect them."""

from collections.abc import Iterable
from typing import Any

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {404: "not_found_error", 408: "timeout_error", 503: "overloaded_error"}


class ApiError(Exception):
    """A refusal for the client. It crosses from replica to gateway as a value."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status, self.message, self.param, self.code = status, message, param, code
        self.is_final = False  # tells a client not to send the request again

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _KINDS.get(self.status, kind)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_KINDS.get(self.status, kind)
        return {"type": "error", "error": {"type": kind, "message": self.message}}


def queue_full(model: str) -> ApiError:
    return ApiError(429, f"the queue of {model} is full", code="queue_full")


def quote(text: str) -> str:
    """A client's text, made short and printable for a message."""
    return repr(text if len(text) <= 100 else text[:100] + "...")


def field_path(steps: Iterable[str | int]) -> str:
    """The place of a fault that pydantic found, such as `models[1].name`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)[1:]
