"""One line for each POST: who sent it, what served it and where its time went. It has no text."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime

from msgspec import Struct
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import Job, Taken
from spectre_ray.engine.request import Output, Service, Usage

HUNG_UP = 499

_MAX_CHARACTERS = 128  # of anything that the caller wrote
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Line(Struct, omit_defaults=True):
    """docs/teams.md describes each field."""

    time: datetime
    route: str
    request_id: str | None = None
    response_id: str | None = None
    traceparent: str | None = None
    key: str | None = None
    status: int = 0
    code: str | None = None
    change: dict[str, str | None] | None = None
    model: str | None = None
    adapter: str | None = None
    priority: int = 0
    emulated: bool = False
    replicas: tuple[str, ...] = ()
    drafters: tuple[str, ...] = ()
    total_s: float | None = None
    dispatch_s: float | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None
    choices: int = 1
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    copied: int = 0
    copied_accepted: int = 0
    preemptions: int = 0
    resumes: int = 0


class Trace:
    """Gathers a request's line while it runs. Its phases turn on its first choice."""

    def __init__(self, line: Line, clock: Callable[[], float] = time.monotonic) -> None:
        self.line, self._clock = line, clock
        self._arrived_at = clock()
        self._taken_at: float | None = None
        self._first_token_at: float | None = None
        self._queue_s = 0.0
        self._jobs: Sequence[Job] = ()
        self._usages: dict[int, Usage] = {}  # by choice, once it has been prefilled
        self._services: dict[tuple[int, int], Service] = {}  # by choice and attempt
        self._attempts: dict[int, int] = {}  # by choice
        self._drafters: set[str] = set()

    def fail(self, error: ApiError) -> None:
        self.line.status, self.line.code = error.status, error.code

    async def follow(
        self, jobs: Sequence[Job], arrivals: AsyncGenerator[tuple[int, Output], None]
    ) -> AsyncGenerator[tuple[int, Output], None]:
        self._jobs, unfinished = jobs, len(jobs)
        self.line.status = HUNG_UP  # unless it ends otherwise; a stream's 200 says nothing
        try:
            async with aclosing(arrivals):
                async for index, output in arrivals:
                    self._note(index, output)
                    if not (unfinished := unfinished - bool(output.finish_reason)):
                        self.line.status = 200
                    yield index, output
        except ApiError as error:
            self.fail(error)
            raise

    def finish(self) -> Line:
        line, now = self.line, self._clock()
        line.total_s = round(now - self._arrived_at, 4)
        if self._taken_at is not None:
            line.dispatch_s = round(self._taken_at - self._arrived_at, 4)
            if self._first_token_at is None:  # and so no word of when it left the queue
                line.queue_s = round(now - self._taken_at, 4)
            else:
                wait_s = self._first_token_at - self._taken_at
                line.queue_s = round(min(self._queue_s, wait_s), 4)
                line.prefill_s = round(max(0.0, wait_s - self._queue_s), 4)
                line.decode_s = round(now - self._first_token_at, 4)
        for index, usage in self._usages.items():
            if not self._jobs[index].sampling["choice"]:  # a prompt counts once, as in `usage`
                line.prompt_tokens += usage.prompt_tokens
                line.cached_tokens += usage.cached_tokens
            line.completion_tokens += usage.completion_tokens
            line.drafted += usage.drafted
            line.accepted += usage.accepted
            line.copied += usage.copied
            line.copied_accepted += usage.copied_accepted
        line.choices = len(self._jobs) or 1
        line.drafters = tuple(sorted(self._drafters)) if line.drafted else ()
        line.preemptions = sum(service.preemptions for service in self._services.values())
        line.resumes = sum(self._attempts.values()) - len(self._attempts)
        return line

    def _note(self, index: int, output: Output) -> None:
        is_awaited = index == 0 and self._first_token_at is None
        if isinstance(output, Taken):
            self._attempts[index] = self._attempts.get(index, 0) + 1
            self.line.emulated = output.is_emulated
            if output.replica not in self.line.replicas:
                self.line.replicas += (output.replica,)
            if is_awaited:
                self._taken_at = self._clock()
            return
        self._usages[index] = output.usage
        if service := output.service:
            self._services[index, self._attempts[index]] = service
            self._drafters.update(service.drafters)
        if is_awaited:
            self._first_token_at, self._queue_s = self._clock(), service.queue_s if service else 0.0


class RequestLog:
    """Middleware. It puts a `Trace` in the scope, and writes its line however the request ends."""

    def __init__(self, app: ASGIApp, write: Callable[[Line], None]) -> None:
        self._app, self._write = app, write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":  # probes and the fleet page would drown the rest
            await self._app(scope, receive, send)
            return
        line = _opening(scope)
        trace = scope["trace"] = Trace(line)

        async def send_noting_status(message: Message) -> None:
            line.status = line.status or message.get("status", 0)
            await send(message)

        try:
            await self._app(scope, receive, send_noting_status)
        except asyncio.CancelledError:
            line.status = line.status or HUNG_UP
            raise
        except Exception:
            line.status = 500
            raise
        finally:
            line.key = scope["caller"].tenant.name if "caller" in scope else None
            self._write(trace.finish())


def _opening(scope: Scope) -> Line:
    headers = Headers(scope=scope)
    traceparent = _TRACEPARENT.match(headers.get("traceparent", ""))
    return Line(
        datetime.now(UTC),
        scope["path"][:_MAX_CHARACTERS],
        headers.get("x-request-id", "")[:_MAX_CHARACTERS] or None,  # Serve's proxy sees to one
        traceparent=traceparent[0] if traceparent else None,
    )
