"""Sends this package's log lines to a Ray worker's own log."""

import logging


def log_to_stderr() -> None:
    logger = logging.getLogger("spectre_ray")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
