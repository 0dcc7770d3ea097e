"""Where a gateway's request log goes: into a file among Serve's logs, and a count of tokens."""

import logging
from logging.handlers import RotatingFileHandler
from pathlib import Path

from msgspec import json
from ray.serve._private.logging_utils import get_serve_logs_dir
from ray.util import metrics

from spectre_ray.api.request_log import Line

_FILE_BYTES, _OLDER_FILES = 64 << 20, 3


class Accounts:
    """The file is its own, so that a flood pushes nothing out of the gateway's other log."""

    def __init__(self, gateway_id: str) -> None:
        path = Path(get_serve_logs_dir(), f"requests_{gateway_id}.jsonl")
        self._file = RotatingFileHandler(
            path, maxBytes=_FILE_BYTES, backupCount=_OLDER_FILES, encoding="utf-8"
        )
        self._tokens = metrics.Counter(
            "spectre_key_tokens", "Tokens, by the name of the API key", ("key", "model", "kind")
        )

    def enter(self, line: Line) -> None:
        self._file.handle(logging.makeLogRecord({"msg": json.encode(line).decode()}))
        for kind, count in (("prompt", line.prompt_tokens), ("completion", line.completion_tokens)):
            if count:
                model = str(line.model).encode("ascii", "backslashreplace").decode()  # for Ray
                self._tokens.inc(count, {"key": str(line.key), "model": model, "kind": kind})
