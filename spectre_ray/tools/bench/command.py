"""What `spectre bench` does: runs a sweep or traffic, or opens a saved one, and reports on it."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spectre_ray.controller.policy import Policy
from spectre_ray.terminal import printable
from spectre_ray.tools import ToolError
from spectre_ray.tools.bench.figures import CellFigures, cell_figures, encode_sweep
from spectre_ray.tools.bench.open_loop import bench_traffic
from spectre_ray.tools.bench.options import MAX_TOKENS, BenchOptions, split_numbers, split_words
from spectre_ray.tools.bench.plots import draw_sweep, plot_names
from spectre_ray.tools.bench.record import SWEEP_FORMATS, Sweep, SweepSettings
from spectre_ray.tools.bench.sweep import run_sweep
from spectre_ray.tools.bench.tables import (
    cell_table,
    describe_mismatch,
    sweep_heading,
    sweep_tables,
)
from spectre_ray.tools.client import read_key, root_url
from spectre_ray.tools.files import Formats, read_saved
from spectre_ray.tools.prompts import BUILT_IN, load_dataset
from spectre_ray.tools.report import ReportWriter
from spectre_ray.tools.traffic.record import (
    RUN_FORMATS,
    TrafficRun,
)


def run_bench(options: BenchOptions) -> None:
    options.check()
    formats: Formats[Sweep | TrafficRun] = {**SWEEP_FORMATS, **RUN_FORMATS}
    what = "a file that --json wrote"
    saved = read_saved(options.source, formats, what) if options.source else None
    if isinstance(saved, Sweep):
        options.allow_only(because="--from runs nothing and reports on a sweep")
        _bench_sweep(options, saved)
    elif saved or options.sends_traffic:
        bench_traffic(options, saved)
    else:
        _bench_sweep(options, None)


def _bench_sweep(options: BenchOptions, sweep: Sweep | None) -> None:
    settings = sweep.settings if sweep else _sweep_settings(options)
    files = options.claim_outputs(plot_names(sweep.keys if sweep else settings.grid).values())
    report, figures = ReportWriter(), list[CellFigures]()

    def keep(so_far: Sweep) -> None:
        """Saves it, and shows the cells that are new."""
        shown = len(figures)
        figures.extend(map(cell_figures, so_far.cells[shown:]))
        try:
            if options.json:
                files.write(options.json, encode_sweep(so_far, figures))
        finally:
            report.say([] if shown else sweep_heading(so_far.settings), "bold")
            report.show(*(cell_table(cell, settings) for cell in figures[shown:]))

    if sweep:
        keep(sweep)
    else:
        datasets = {
            name: (load_dataset(path) if path else BUILT_IN)[: settings.limit]
            for name, path in _dataset_paths(options).items()
        }
        sweep = asyncio.run(run_sweep(settings, datasets, read_key(options.api_key_env), keep))

    for table in sweep_tables(figures, settings):
        report.show(replace(table, title=table.title + " (emulated)" * sweep.emulated))
    if (done := len(figures)) < (planned := len(settings.grid)):
        report.say([f"The run was cut after {done} of {planned} cells."], "yellow")
    if options.markdown:
        files.write(options.markdown, report.markdown())
    if options.plots:
        for name, picture in draw_sweep(sweep, figures):
            files.write(options.plots / name, picture)
    _check_texts(figures)


def _sweep_settings(options: BenchOptions) -> SweepSettings:
    usable = [policy for policy in Policy if policy is not Policy.OFF]
    for policy in split_words(options.policy):
        if policy == Policy.OFF:
            raise ToolError(
                "--policy off would drop the model's leases; leave it out, "
                'as the plain arm always runs, with "speculation": false'
            )
        if policy not in usable:
            raise ToolError(f"--policy is {policy!r}; use any of {', '.join(usable)}")
    return SweepSettings(
        url=root_url(options.url, "--url"),
        model=options.model,
        peer_url=None if options.peer_url is None else root_url(options.peer_url, "--peer-url"),
        peer_model=options.peer_model,
        policies=split_words(options.policy),
        datasets=list(_dataset_paths(options)),
        temperatures=split_numbers("--temperature", options.temperature, float, 0.0),
        concurrencies=split_numbers("--concurrency", options.concurrency, int, 1),
        limit=options.limit,
        waves=options.waves,
        max_tokens=options.max_tokens or MAX_TOKENS,
        seed=options.seed,
        repeats=options.repeats,
        timeout_s=options.timeout,
    )


def _dataset_paths(options: BenchOptions) -> dict[str | None, Path | None]:
    """By their names in a sweep. None is the built-in prompts."""
    return {printable(str(path)): path for path in options.dataset or []} or {None: None}


def _check_texts(figures: Sequence[CellFigures]) -> None:
    for cell in figures:
        for arm in cell.must_match:
            if changed := cell.mismatches[arm]:
                raise ToolError(
                    f"speculation changed {len(changed)} of {cell.arms[arm].requests} texts "
                    f"at temperature {cell.temperature:g} and concurrency {cell.concurrency}; "
                    f"{describe_mismatch(arm, changed[0])}"
                )
