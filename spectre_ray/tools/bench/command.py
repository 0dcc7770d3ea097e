"""What `spectre bench` does: runs a sweep or traffic, or opens a saved one, and reports on it."""

import asyncio
from collections.abc import Iterable, Sequence

from msgspec import structs

from spectre_ray.terminal import announce
from spectre_ray.tools import ToolError
from spectre_ray.tools.bench import settings
from spectre_ray.tools.bench.figures import CellFigures
from spectre_ray.tools.bench.options import BenchOptions
from spectre_ray.tools.bench.plots import draw_sweep, plot_names
from spectre_ray.tools.bench.record import SWEEP_FORMATS, Sweep
from spectre_ray.tools.bench.sweep import run_sweep
from spectre_ray.tools.bench.tables import cell_table, sweep_heading, sweep_tables
from spectre_ray.tools.client import connect, read_key
from spectre_ray.tools.files import Formats, OutputFiles, as_json, read_saved
from spectre_ray.tools.prompts import BUILT_IN, Prompt, load_dataset
from spectre_ray.tools.report import ReportWriter
from spectre_ray.tools.traffic import tables
from spectre_ray.tools.traffic.driver import OpenLoopDriver
from spectre_ray.tools.traffic.figures import RunFigures, encode_run
from spectre_ray.tools.traffic.plots import TRAFFIC_PLOT, draw_traffic
from spectre_ray.tools.traffic.prompt_maker import PromptMaker
from spectre_ray.tools.traffic.record import RUN_FORMATS, Outcome, TrafficRun, load_run
from spectre_ray.tools.traffic.trace import load_trace

_FORMATS: Formats[Sweep | TrafficRun] = {**SWEEP_FORMATS, **RUN_FORMATS}


def run_bench(options: BenchOptions) -> None:
    options.check()
    what = "a file that --json wrote"
    saved = read_saved(options.source, _FORMATS, what) if options.source else None
    if isinstance(saved, Sweep):
        options.allow_only(because="--from runs nothing and reports on a sweep")
        _bench_sweep(options, saved)
    elif saved or options.sends_traffic:
        _bench_traffic(options, saved)
    else:
        _bench_sweep(options, None)


def _bench_sweep(options: BenchOptions, sweep: Sweep | None) -> None:
    wanted = sweep.settings if sweep else settings.sweep_settings(options)
    keys = [cell.key for cell in sweep.cells] if sweep else wanted.grid
    files = _claim_outputs(options, plot_names(keys).values())
    report, figures = ReportWriter(), list[CellFigures]()

    def keep(so_far: Sweep) -> None:
        """Shows the cells that are new, and saves all, with their figures for other programs."""
        shown = len(figures)
        figures.extend(map(CellFigures, so_far.cells[shown:]))
        try:
            if options.json:
                files.write(options.json, as_json(structs.asdict(so_far) | {"figures": figures}))
        finally:
            report.say([] if shown else sweep_heading(so_far.settings), "bold")
            report.show(*(cell_table(cell, so_far) for cell in figures[shown:]))

    if sweep:
        keep(sweep)
    else:
        datasets, key = _datasets(options), read_key(options.api_key_env)
        sweep = asyncio.run(run_sweep(wanted, datasets, key, keep))
    report.show(*sweep_tables(figures, sweep))
    if len(figures) < len(wanted.grid):
        report.say([f"The run was cut after {len(figures)} of {len(wanted.grid)} cells."], "yellow")
    if options.markdown:
        files.write(options.markdown, report.markdown())
    if options.plots:
        for name, picture in draw_sweep(sweep, figures).items():
            files.write(options.plots / name, picture)
    for cell in figures:
        for arm in cell.must_match:
            if changed := cell.mismatches[arm]:
                raise ToolError(
                    f"speculation changed {len(changed)} of {cell.arms[arm].requests} texts "
                    f"at temperature {cell.temperature:g} and concurrency {cell.concurrency}; "
                    f"{changed[0].describe(arm)}"
                )


def _bench_traffic(options: BenchOptions, saved: TrafficRun | None) -> None:
    others = [load_run(path) for path in options.against or []]
    files = _claim_outputs(options, [TRAFFIC_PLOT])
    if saved:
        models = {model: None for each in (saved, *others) for model in RunFigures(each).models}
        settings.check_prices(options, models)
        run = structs.replace(saved, settings=settings.judged(saved.settings, options))
    else:
        run = asyncio.run(_send_traffic(options))
    columns, report = tables.compare_runs([*others, run]), ReportWriter()
    try:
        if options.json:
            files.write(options.json, encode_run(run))
    finally:
        report.say(map(tables.describe_run, columns), "bold")
        report.show(tables.service_table(columns), tables.economics_table(columns))
        report.show(*map(tables.model_table, columns))
        if options.markdown:
            files.write(options.markdown, report.markdown())
        if options.plots:
            files.write(options.plots / TRAFFIC_PLOT, draw_traffic(columns))
    if not saved and run.cut:
        raise KeyboardInterrupt
    if not (saved or any(request.outcome is Outcome.OK for request in run.requests)):
        raise ToolError("no request was answered; see the failures above")


async def _send_traffic(options: BenchOptions) -> TrafficRun:
    wanted, key = settings.run_settings(options), read_key(options.api_key_env)
    trace = load_trace(options.trace, options.time_scale) if options.trace else []
    prompts = PromptMaker([p for own in _datasets(options).values() for p in own], options.seed)
    async with connect(wanted.url or "", options.timeout, key) as server:
        planned, arrivals = settings.plan(options, wanted, trace, await server.models())
        announce(f"sending {len(arrivals)} requests, the last at {arrivals[-1].at_s:.4g} s")
        return await OpenLoopDriver(server, planned, prompts).run(arrivals)


def _datasets(options: BenchOptions) -> dict[str | None, Sequence[Prompt]]:
    paths = settings.dataset_paths(options)
    return {name: load_dataset(path) for name, path in paths.items()} or {None: BUILT_IN}


def _claim_outputs(options: BenchOptions, plots: Iterable[str]) -> OutputFiles:
    results, datasets = [options.source, *(options.against or [])], options.dataset or []
    files = OutputFiles(options.force, result=results, dataset=datasets, trace=[options.trace])
    files.claim_in("--plots", options.plots, plots)
    files.claim("--json", options.json)
    files.claim("--markdown", options.markdown)
    return files
