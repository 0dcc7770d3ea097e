"""Lets a vLLM server borrow a fleet's drafters, as the speculative method "spectre".

vLLM loads this in each of its processes, whether or not that method is asked for.
"""

import logging
from importlib.metadata import version

METHOD = "spectre"
_VLLM = "0.36"


def register() -> None:
    try:
        from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method
    except ImportError:  # which must not stop a server that has no use for us
        logging.getLogger("vllm").error("%s", wrong_version() or f"{METHOD!r} cannot register")
    else:
        register_speculative_method(METHOD, "spectre_ray.vllm_plugin.config.SpectreConfig")


def wrong_version() -> str | None:
    """vLLM marks the interface as experimental, and has changed it between minor versions."""
    installed = version("vllm")
    if installed.startswith(f"{_VLLM}."):
        return None
    return (
        f"the speculative method {METHOD!r} needs vLLM {_VLLM}, and this is {installed}; "
        f"install vllm=={_VLLM}.*, or leave that method out"
    )
