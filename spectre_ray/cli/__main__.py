"""The `spectre` command, for a caller that knows only which Python to run."""

from spectre_ray.cli import app

app(prog_name="spectre")
