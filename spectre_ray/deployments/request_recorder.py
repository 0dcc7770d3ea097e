"""Where a gateway's request log goes: into a file among Serve's logs, and a count of tokens."""

import logging
from logging.handlers import RotatingFileHandler
from pathlib import Path

from msgspec import json
from ray.serve._private.logging_utils import get_serve_logs_dir
from ray.util import metrics

from spectre_ray.api.request_log import Line
from spectre_ray.deployments.metrics import label

_FILE_BYTES, _KEYLESS_BYTES, _OLDER_FILES = 64 << 20, 1 << 20, 3


class RequestRecorder:
    """The file is its own, so that a flood pushes nothing out of the gateway's other log."""

    def __init__(self, gateway_id: str) -> None:
        self._file = _rotating(f"requests_{gateway_id}.jsonl", _FILE_BYTES)
        self._strangers = _rotating(f"requests_{gateway_id}_keyless.jsonl", _KEYLESS_BYTES)
        self._tokens = metrics.Counter(
            "spectre_key_tokens", "Tokens, by the name of the API key", ("key", "model", "kind")
        )

    def enter(self, line: Line) -> None:
        file = self._file if line.key else self._strangers  # who could otherwise erase the log
        file.handle(logging.makeLogRecord({"msg": json.encode(line).decode()}))
        for kind, count in (("prompt", line.prompt_tokens), ("completion", line.completion_tokens)):
            if count:
                model = label(str(line.model))
                self._tokens.inc(count, {"key": str(line.key), "model": model, "kind": kind})


def _rotating(name: str, size: int) -> RotatingFileHandler:
    path = Path(get_serve_logs_dir(), name)
    return RotatingFileHandler(path, "a", size, _OLDER_FILES, "utf-8", delay=True)
