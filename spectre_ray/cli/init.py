"""`spectre init`."""

from pathlib import Path
from typing import Annotated

import typer

STARTER = """\
# A Ray Serve config. Only `name` and `source` are required: the smaller models draft for the
# larger ones. `spectre check` validates this file without starting anything.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      # api_keys_env: SPECTRE_API_KEYS    # this or keys_file is needed to listen beyond loopback
      models:
        - name: smollm2-1.7b    # the OpenAI "model"
          source: HuggingFaceTB/SmolLM2-1.7B-Instruct    # a hub id or a folder
        - name: smollm2-135m
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          # replicas: {min: 0, max: 2}    # sleep until it is asked, or wanted for drafts
"""


def init(
    config: Annotated[Path, typer.Argument(help="The file to write.")] = Path("fleet.yaml"),
) -> None:
    """Write a starter config: a target and a drafter that fit two cores."""
    try:
        with config.open("x") as file:
            file.write(STARTER)
    except OSError as error:
        typer.echo(f"error: cannot write {config}: {error.strerror}; name another file", err=True)
        raise typer.Exit(1) from None
    typer.echo(f"Wrote {config}. Start it with: spectre serve {config}")
