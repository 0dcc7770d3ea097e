"""What only a simulation reports: its assumptions, a pair's cells and the search for a target."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from spectre_ray.controller.policy import Policy
from spectre_ray.emulation.costs import Host
from spectre_ray.tools.bench.stats import ratio
from spectre_ray.tools.bench.tables import Table
from spectre_ray.tools.bench.traffic.figures import service_of
from spectre_ray.tools.bench.traffic.tables import number, share
from spectre_ray.tools.sim.fleet.model import Model
from spectre_ray.tools.sim.scenario.arms import MOST_CAPACITY, TITLES, Result
from spectre_ray.tools.sim.scenario.pair import Cell
from spectre_ray.tools.sim.scenario.schema import PairStudy, Scenario

_ENTRIES_SHOWN = 16


def assumptions(scenario: Scenario, models: Mapping[str, Model], host: Host) -> Iterator[str]:
    yield "Every figure here is simulated. It assumes:"
    names: dict[str, list[str]] = {}
    for entry in scenario.models:
        model = models[entry.names[0]]
        own = f", and acceptance {model.acceptance:g}" * (entry.acceptance is not None)
        names.setdefault(model.costs.assumptions + own, []).append(entry.name)
    for phrase, named in names.items():
        more = f" and {len(named) - _ENTRIES_SHOWN} more" * (len(named) > _ENTRIES_SHOWN)
        yield f"For {', '.join(named[:_ENTRIES_SHOWN])}{more}: {phrase}."
    yield f"For the host: {host.assumptions}."
    yield (
        f"A draft token is right with chance {scenario.acceptance:g}, compressed or not, "
        "over easy and hard stretches. Nothing is copied from a prompt or found in a cache."
    )
    if scenario.fleet:
        yield (
            "In the fleet, each replica has its device to itself, and none fails. "
            f"Placement and scaling decide every {scenario.fleet.decision_period_s:g} s."
        )


def pair_table(study: PairStudy, models: Mapping[str, Model], cells: Sequence[Cell]) -> Table:
    plain = {cell.concurrency: cell.summary for cell in cells if cell.policy is Policy.OFF}
    rows = []
    for cell in cells:
        summary, base = cell.summary, plain[cell.concurrency]
        rows.append(
            [
                str(cell.concurrency),
                "plain" if cell.policy is Policy.OFF else cell.policy,
                cell.compression or "-",
                number(summary.end_to_end_tokens_per_s),
                _times(summary.end_to_end_tokens_per_s, base.end_to_end_tokens_per_s),
                number(summary.decode_tokens_per_s),
                _times(summary.decode_tokens_per_s, base.decode_tokens_per_s),
                number(summary.accepted_length),
                f"{cell.drafter_busy_share:.0%}",
            ]
        )
    header = ["Concurrency", "Policy", "Compression", "Tokens/s", "Over plain"]
    header += ["Decode tokens/s", "Over plain", "Accepted length", "Drafter busy"]
    remarks = [
        f"{study.prompt_tokens:,} tokens in and {study.answer_tokens:,} out, "
        f"{'in waves' if study.waves else 'with a new request for each that ends'}. "
        f"The two {'take turns on one device' if study.shares_cores else 'have a device each'}.",
        "Tokens/s are end to end, for all requests. Decode tokens/s are one request's.",
    ]
    title = f"{study.target} with {study.drafter} (simulated)"
    return Table(title, header, rows, remarks, list(_crowding(study, models)))


def _crowding(study: PairStudy, models: Mapping[str, Model]) -> Iterator[str]:
    target, most = models[study.target], max(study.concurrency)
    fitting = (target.replica.kv_tokens or 0) // (study.prompt_tokens + study.answer_tokens)
    if 0 < fitting < min(most, target.limits.max_running_requests):
        yield f"{target.name} has KV for {fitting} whole requests; the rest wait or are preempted."
    elif (running := target.limits.max_running_requests) < most:
        yield f"{target.name} runs {running} requests at once; the rest wait."


def hold_table(results: Sequence[Result], heads: Collection[str]) -> Table:
    hours = "GPU-hours" if results[0].economics.on_gpus else "Device-hours"
    base, rows = _awake_hours(results[0]), []
    for result in results:
        run, economics = result.run, result.economics
        of_heads = [request for request in run.requests if request.model in heads]
        head_service = service_of(of_heads, run.settings.target, run.duration_s)
        head_s = sum(result.figures.replica_seconds_by_model.get(head, 0) for head in heads)
        held = result.figures.held
        rows.append(
            [
                TITLES[result.arm],
                "yes" if held else "no",
                share(result.figures.fleet.good_share),
                share(head_service.good_share),
                f"{result.capacity:.2f}",
                number(head_s / run.elapsed_s),
                number(economics.device_hours),
                number(economics.drafting_only_hours),
                number(_awake_hours(result)),
                _times(_awake_hours(result), base) if held and results[0].figures.held else "-",
            ]
        )
    header = ["", "Held", "Good", "Of heads", "Capacity", "Head replicas", hours]
    header += ["Only drafting", "Less idle", "Over the first"]
    remarks = [
        f"The cheapest run that held, in a search of the heads' capacity from {1 / MOST_CAPACITY:g}"
        f" to {MOST_CAPACITY:g} times the scenario's, to within 5%. Head replicas are a mean.",
        "Less idle leaves out the time in which a model could have slept, with no request and no "
        "target. A tail that is awake only to draft is still charged.",
    ]
    warnings = [
        f"{TITLES[result.arm]} never held the target, so its best run is shown."
        for result in results
        if not result.figures.held
    ]
    return Table("To hold the latency target (simulated)", header, rows, remarks, warnings)


def _awake_hours(result: Result) -> float:
    return (result.economics.device_hours or 0) - (result.economics.idle_hours or 0)


def _times(value: float | None, base: float | None) -> str:
    return "-" if (times := ratio(value, base)) is None else f"{times:.2f}"
