"""A soak's requests and clients. Each request has one right answer, whatever befalls the fleet."""

import asyncio
import json
import random
import secrets
from collections import Counter, defaultdict
from enum import StrEnum
from typing import Any, NamedTuple

import httpx2

from spectre_ray.tools import ToolError
from spectre_ray.tools.client import Server, StatusError, TooSlowError
from spectre_ray.tools.completions import error_message
from spectre_ray.tools.prompts import BUILT_IN
from spectre_ray.tools.soak.fleet import DRAFTER, TARGET

_REQUEST_TIMEOUT_S = 600.0
_SLOW_READ_S = 0.03  # for each event
_GARBLED = (ToolError, ValueError, LookupError, TypeError)

_PROMPT_CHARS = 120
_SCHEMA = {
    "type": "object",
    "properties": {"topic": {"type": "string", "maxLength": 40}},
    "required": ["topic"],
    "additionalProperties": False,
}
_FEATURES: list[dict[str, Any]] = [
    {"ignore_eos": True},
    {"ignore_eos": True, "temperature": 0.8, "top_p": 0.9},
    {"temperature": 0.7, "n": 2},
    {"stop": [". ", "\n\n"]},
    {"ignore_eos": True, "frequency_penalty": 1.0, "logprobs": 2},
    {
        "temperature": 0.6,
        "response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}},
    },
]

_Texts = dict[int, str]  # by choice


class ClientKind(StrEnum):
    WAITS = "waits for the whole"
    STREAMS = "streams"
    READS_SLOWLY = "reads slowly"
    HANGS_UP = "hangs up"


class Ending(StrEnum):
    RIGHT = "answered as the reference"
    HUNG_UP = "hung up, right so far"
    REFUSED = "refused with a 429"
    ERROR = "ended with a clear error"
    WRONG = "DIFFERENT from the reference"
    UNCLEAR = "NO answer and no clear error"


class Case(NamedTuple):
    name: str
    body: dict[str, Any]  # for /v1/completions, so that a model needs no chat template


def draw_cases(draw: random.Random) -> list[Case]:
    """Every feature on both models, and twice on the target."""
    cases: list[Case] = []
    for model in (TARGET, TARGET, DRAFTER):
        for feature in _FEATURES:
            prompt = draw.choice(BUILT_IN).messages[0]["content"][: draw.randint(20, _PROMPT_CHARS)]
            usual = {"model": model, "prompt": prompt, "temperature": 0}
            varied = {"max_tokens": draw.randint(8, 64), "seed": draw.randrange(1000)}
            cases.append(Case(f"case {len(cases)}", usual | varied | feature))
    return cases


class Clients:
    def __init__(self, server: Server) -> None:
        self.endings: Counter[Ending] = Counter()
        self.remarks: Counter[str] = Counter()  # on every request that was not simply right
        self.accepted = 0
        self._server = server
        self._references: dict[str, _Texts] = {}

    async def learn_references(self, cases: list[Case]) -> None:
        """Plainly decoded, one at a time."""
        for case in cases:
            texts = self._references[case.name] = defaultdict[int, str](str)
            try:
                await self._ask(case.body | {"speculation": False}, texts, ClientKind.WAITS)
            except _GARBLED as error:
                raise ToolError(f"{case.name} has no reference: {error!r}") from None

    async def visit(self, case: Case, kind: ClientKind, draw: random.Random) -> Ending:
        texts: _Texts = defaultdict(str)
        reference, remark = self._references[case.name], ""
        patience_s = draw.uniform(0, 3) if kind is ClientKind.HANGS_UP else _REQUEST_TIMEOUT_S
        try:
            await self._ask(case.body, texts, kind, patience_s)
            ending = Ending.RIGHT if texts == reference else Ending.WRONG
        except TooSlowError:
            ending = Ending.HUNG_UP if kind is ClientKind.HANGS_UP else Ending.UNCLEAR
        except StatusError as error:
            ending, remark = _ending_of(error), str(error)
        except _GARBLED as error:
            ending, remark = Ending.UNCLEAR, repr(error)
        if not all(reference.get(index, "").startswith(text) for index, text in texts.items()):
            ending = Ending.WRONG
        self.endings[ending] += 1
        if ending in (Ending.ERROR, Ending.WRONG, Ending.UNCLEAR):
            self.remarks[f"{ending}: {remark or f'{case.name}, for a client that {kind}'}"] += 1
        return ending

    async def _ask(
        self,
        body: dict[str, Any],
        texts: _Texts,
        kind: ClientKind,
        patience_s: float = _REQUEST_TIMEOUT_S,
    ) -> None:
        streams = kind is not ClientKind.WAITS
        body = body | {"stream": streams, "stream_options": {"include_usage": True}}
        if streams:  # or every answer would be copied, and no drafter asked
            body["cache_salt"] = secrets.token_hex(8)
        async with self._server.request("/v1/completions", body, patience_s) as response:
            if not streams:
                self._read((await response.aread()).decode(), texts)
                return
            async for event in httpx2.EventSource(response):
                if event.data == "[DONE]":
                    return
                self._read(event.data, texts)
                await asyncio.sleep(_SLOW_READ_S * (kind is ClientKind.READS_SLOWLY))
        raise ValueError("the stream was cut off")

    def _read(self, data: str, texts: _Texts) -> None:
        if "error" in (event := json.loads(data)):
            raise StatusError("the stream", 500, data)
        for choice in event["choices"]:
            texts[choice["index"]] += choice["text"]
        self.accepted += event.get("speculation", {}).get("accepted", 0)


def _ending_of(error: StatusError) -> Ending:
    if error_message(error.body) is None:
        return Ending.UNCLEAR
    if error.status >= 500:
        return Ending.ERROR
    # Every case is valid, so no other 4xx is a fair answer.
    return Ending.REFUSED if error.status == 429 else Ending.UNCLEAR
