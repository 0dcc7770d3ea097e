"""Clients of every temper, and the verdict on what each was given."""

import asyncio
import json
import random
import secrets
from collections import Counter, defaultdict
from enum import StrEnum
from typing import Any

import httpx

from spectre_ray.tools.soak.cases import Case
from spectre_ray.tools.soak.fleet import SoakError

REQUEST_TIMEOUT_S = 600.0
_SLOW_READ_S = 0.3
_GARBLED = (httpx.HTTPError, ValueError, LookupError, TypeError)

Texts = dict[int, str]  # by choice


class Temper(StrEnum):
    WAITS = "waits for the whole"
    STREAMS = "streams"
    DAWDLES = "reads slowly"
    HANGS_UP = "hangs up"


class Outcome(StrEnum):
    RIGHT = "answered as the reference"
    HUNG_UP = "hung up, right so far"
    REFUSED = "refused with a 429"
    ERROR = "ended with a clear error"
    WRONG = "DIFFERENT from the reference"
    UNCLEAR = "NO answer and no clear error"


class _FleetError(Exception):
    def __init__(self, status: int, body: Any) -> None:
        super().__init__(f"{status}: {body['error']['message']}")
        self.status = status


class Users:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self.remarks: Counter[str] = Counter()  # on every request that was not simply right
        self.accepted = 0
        self._http = http
        self._references: dict[str, Texts] = {}

    async def learn_references(self, cases: list[Case]) -> None:
        """Plainly decoded, one at a time."""
        for case in cases:
            texts = self._references[case.name] = defaultdict[int, str](str)
            try:
                async with asyncio.timeout(REQUEST_TIMEOUT_S):
                    await self._ask(case.body | {"speculation": False}, texts, Temper.WAITS)
            except (TimeoutError, _FleetError, *_GARBLED) as error:
                raise SoakError(f"{case.name} has no reference: {error!r}") from None

    async def visit(self, case: Case, temper: Temper, draw: random.Random) -> Outcome:
        texts: Texts = defaultdict(str)
        reference, remark = self._references[case.name], ""
        patience_s = draw.uniform(0, 3) if temper is Temper.HANGS_UP else REQUEST_TIMEOUT_S
        try:
            async with asyncio.timeout(patience_s):
                await self._ask(case.body, texts, temper)
            outcome = Outcome.RIGHT if texts == reference else Outcome.WRONG
        except TimeoutError:
            outcome = Outcome.HUNG_UP if temper is Temper.HANGS_UP else Outcome.UNCLEAR
        except _FleetError as error:
            # Every case is valid, so no other 4xx is a fair answer.
            if_4xx = Outcome.REFUSED if error.status == 429 else Outcome.UNCLEAR
            outcome, remark = Outcome.ERROR if error.status >= 500 else if_4xx, str(error)
        except _GARBLED as error:
            outcome, remark = Outcome.UNCLEAR, repr(error)
        if not all(reference.get(index, "").startswith(text) for index, text in texts.items()):
            outcome = Outcome.WRONG
        self.outcomes[outcome] += 1
        if outcome in (Outcome.ERROR, Outcome.WRONG, Outcome.UNCLEAR):
            self.remarks[f"{outcome}: {remark or f'{case.name}, for a client that {temper}'}"] += 1
        return outcome

    async def _ask(self, body: dict[str, Any], texts: Texts, temper: Temper) -> None:
        streams = temper is not Temper.WAITS
        body = body | {"stream": streams, "stream_options": {"include_usage": True}}
        if temper is not Temper.WAITS:  # or every answer would be copied, and no drafter asked
            body["cache_salt"] = secrets.token_hex(8)
        async with self._http.stream("POST", "/v1/completions", json=body) as response:
            if not (streams and response.is_success):
                self._read(json.loads(await response.aread()), response.status_code, texts)
                return
            pending = b""
            async for block in response.aiter_bytes():
                *events, pending = (pending + block).split(b"\n\n")
                for data in (event.removeprefix(b"data: ") for event in events):
                    if data == b"[DONE]":
                        return
                    self._read(json.loads(data), 500, texts)
                await asyncio.sleep(_SLOW_READ_S * (temper is Temper.DAWDLES))
        raise ValueError("the stream was cut off")

    def _read(self, event: Any, status: int, texts: Texts) -> None:
        if "error" in event:
            raise _FleetError(status, event)
        for choice in event["choices"]:
            texts[choice["index"]] += choice["text"]
        self.accepted += event.get("speculation", {}).get("accepted", 0)
