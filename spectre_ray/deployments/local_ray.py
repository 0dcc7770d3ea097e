"""The environment for a Ray cluster that contacts this machine only. Imports no Ray itself."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # or Ray reports that reporting is off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address loopback
}
_TUNING = {
    "RAY_worker_niceness": "0",  # engines inherit it, and would yield to every Ray daemon
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen replica has nothing to drain
    "RAY_AUTH_SKIP_METRICS": "1",  # or Prometheus would need a token that can run code
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "spectre_ray.deployments.proxy:middlewares",
    # On a small machine, Ray's polling comes straight out of the engines' time.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "2000",
    "RAY_task_events_report_interval_ms": "0",  # no record of each call
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "2",
    "REPORTER_UPDATE_INTERVAL_MS": "15000",
    "METRICS_RECORD_INTERVAL_S": "30",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "2",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",  # spares each chunk two changes of thread
}


@contextlib.contextmanager
def local_ray_environment() -> Iterator[None]:
    """Enter it before Ray is imported, and stay in it while the cluster runs.

    A Ray head asks cloud metadata addresses where it is, whatever its settings, unless
    ~/ray_bootstrap_config.yaml exists. So Ray gets a home that has one, and links to all else.
    """
    home, before = Path.home(), dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="spectre-home-") as folder:
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}\n")
        token: dict[str, str] = {}
        with contextlib.suppress(OSError):  # a home may be read-only, or not there
            (home / ".cache").mkdir(exist_ok=True)
            token = {"RAY_AUTH_TOKEN_PATH": str(_auth_token(home))}
        kept = {"TRITON_HOME": str(home)}  # or its kernels would be compiled anew at every start
        for entry in home.glob("*"):
            if entry.name not in ("ray_bootstrap_config.yaml", ".ray"):
                (Path(folder) / entry.name).symlink_to(entry)
        os.environ.update(_TUNING | token | kept | before | _QUIET | {"HOME": folder})
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


def _auth_token(home: Path) -> Path:
    """Kept in the real home, where the `serve` command and the dashboard's users look for it."""
    path = home / ".ray" / "auth_token"
    if not path.exists():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(secrets.token_hex(32))
    return path
