"""An actor that stands for a pairing in Ray's dashboard. It only writes a log."""

import logging

import ray

from spectre_ray.deployments.logs import log_to_stderr

logger = logging.getLogger(__name__)


class Pairing:
    def __init__(self, opening: str) -> None:
        log_to_stderr()
        logger.info("%s", opening)

    def log(self, line: str) -> None:
        logger.info("%s", line)

    def end(self, line: str) -> None:
        logger.info("%s", line)
        ray.actor.exit_actor()
