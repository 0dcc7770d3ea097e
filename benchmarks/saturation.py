"""Each policy against plain decoding on an emulated fleet: over HTTP, unstreamed, at a GPU's pace.

Serve one of serve_configs/emulated*.yaml, and then:

    python -m benchmarks.saturation CONFIG --rows 1,16,64,128 --json RESULT
    python -m benchmarks.saturation --plot SVG RESULT...

A wave is `rows` requests at once, with one prompt and a seed each. The prompt is cached first, so
what is timed is decoding, and HTTP. Each wave goes to every policy, in a rotating order.
"""

import argparse
import asyncio
import time
from pathlib import Path
from typing import Any

import msgspec
from matplotlib.figure import Figure

from benchmarks.ceiling import Side, ceiling
from benchmarks.driver import Driver
from spectre_ray.config.footprint import Footprint
from spectre_ray.config.survey import survey
from spectre_ray.controller.policy import Policy, rollback_threshold
from spectre_ray.deployments.serve_file import ServeFile
from spectre_ray.speculation.compression import compressed_length
from spectre_ray.speculation.settings import Compression
from spectre_ray.tools.measurement import rotated, speed_up_interval, spell
from spectre_ray.tools.plotting import styled, svg

_SETTLE_S = 1.2  # for the status to have the last round


class Arm(msgspec.Struct):
    waves: list[tuple[int, float]] = []  # tokens, and a request's mean seconds
    totals: dict[str, float] = {}  # of the target's rounds

    @property
    def tokens_per_s(self) -> float:
        return sum(tokens for tokens, _ in self.waves) / sum(seconds for _, seconds in self.waves)


class Case(msgspec.Struct):
    model: str
    rows: int
    context: int
    gamma: int
    pass_limit: float  # tokens a second of plain decoding, if its passes were all
    ceiling: float
    arms: dict[Policy, Arm]


class Result(msgspec.Struct):
    cases: list[Case]
    version: int = 1


def new_case(pair: list[Footprint], rows: int, context: int, options: argparse.Namespace) -> Case:
    (target, drafter), settings = pair, pair[0].config.speculation
    assert target.emulation, "the config's models must be emulated"
    assert drafter.emulation
    is_short = settings.compression is Compression.ON
    seen = int(compressed_length(context, drafter.max_positions)) if is_short else context
    verifying = Side(target.emulation.costs.exact, context + options.tokens / 2)
    drafting = Side(drafter.emulation.costs.exact, seen + options.tokens / 2)
    best = ceiling(verifying, drafting, rows, drafter.emulation.acceptance)
    arms = {policy: Arm() for policy in options.policies}
    limit = rows / verifying.seconds(rows, rows)
    return Case(target.config.name, rows, context, settings.gamma, limit, best, arms)


async def run_wave(driver: Driver, case: Case, policy: Policy, seed: int, tokens: int) -> list[str]:
    async def complete(seed: int, tokens: int) -> tuple[str, float]:
        prompt, started = list(range(1000, 1000 + case.context)), time.monotonic()
        body = {"model": case.model, "prompt": prompt, "max_tokens": tokens, "seed": seed}
        answer = await driver.server.http.post(f"{driver.server.url}/v1/completions", json=body)
        return answer.raise_for_status().json()["choices"][0]["text"], time.monotonic() - started

    async def totals() -> Any:
        await asyncio.sleep(_SETTLE_S)
        return (await driver.replica(case.model))["totals"]

    await driver.set_policy(case.model, policy)
    await complete(0, 16)
    before, arm = await totals(), case.arms[policy]
    answers = await asyncio.gather(*(complete(seed + row, tokens) for row in range(case.rows)))
    arm.waves.append((case.rows * tokens, sum(seconds for _, seconds in answers) / case.rows))
    after = await totals()
    arm.totals = {key: arm.totals.get(key, 0) + after[key] - before[key] for key in after}
    return [text for text, _ in answers]


def report(case: Case) -> str:
    plain = case.arms[Policy.OFF]
    share = plain.tokens_per_s / case.pass_limit
    parts = [f"plain {plain.tokens_per_s:.0f} tokens/s, {share:.0%} of its passes' limit"]
    for policy, arm in case.arms.items():
        if policy is not Policy.OFF:
            interval = speed_up_interval(plain.waves, arm.waves)
            ratio = f"{policy} {arm.tokens_per_s / plain.tokens_per_s:.2f}"
            parts.append(f"{ratio} {spell(interval, '.2f')}" if interval else ratio)
    title = f"Emulated {case.model}, {case.rows} rows, context {case.context}"
    return f"{title}: {'; '.join(parts)}; ceiling {case.ceiling:.2f}"


async def measure(options: argparse.Namespace) -> None:
    (fleet,) = ServeFile.read(options.files[0]).fleets.values()
    models, driver, result = {m.config.name: m for m in survey(fleet)}, Driver(), Result([])
    target = models[options.model or fleet.models[0].name]
    pair = [target, models[(target.config.speculation.drafters or [fleet.models[1].name])[0]]]
    for context in options.context:
        for rows in options.rows:
            case = new_case(pair, rows, context, options)
            for wave in range(options.waves):
                order, seed = rotated([*case.arms], wave), 1 + wave * rows
                texts = [await run_wave(driver, case, each, seed, options.tokens) for each in order]
                assert all(each == texts[0] for each in texts), "a policy changed an answer"
            print(report(case), flush=True)
            result.cases.append(case)
    await driver.set_policy(pair[0].config.name, None)
    if options.json:
        with options.json.open("xb") as file:
            file.write(msgspec.json.encode(result))


def crossing(cases: list[Case]) -> bytes:
    """The paper says that `parallel` beats `ordinary` exactly where r is below r*."""
    with styled():
        axes = (figure := Figure(figsize=(6, 3.6))).subplots()
        for model in dict.fromkeys(case.model for case in cases):
            points = [_point(case) for case in cases if case.model == model]
            axes.plot(*zip(*points, strict=True), "o", label=model)
        axes.axhline(1, color="0.5", linewidth=0.8)
        axes.axvline(1, color="0.5", linewidth=0.8)
        axes.set(xlabel="Rollback ratio r, over r*", ylabel="Speed of parallel, over ordinary")
        axes.set_title("Emulated devices: each point is one batch size and context")
        axes.legend()
        return svg(figure)


def _point(case: Case) -> tuple[float, float]:
    waiting, going_on = case.arms[Policy.ORDINARY], case.arms[Policy.PARALLEL]
    sums = waiting.totals
    pass_s, step_s = sums["pass_s"] / sums["rounds"], sums["draft_s"] / sums["draft_steps"]
    length = 1 + sums["accepted"] / sums["drafted_rows"]
    r_star = rollback_threshold(case.gamma, pass_s, step_s, length)
    r = going_on.totals["rollbacks"] / going_on.totals["rows"]
    return r / r_star, going_on.tokens_per_s / waiting.tokens_per_s


def main() -> None:
    def listed(kind: Any) -> Any:
        return lambda text: list(map(kind, text.split(",")))

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--model", help="the target, if it is not the config's first model")
    parser.add_argument("--rows", type=listed(int), default=[1, 16, 64, 128])
    parser.add_argument("--context", type=listed(int), default=[32])
    parser.add_argument("--policies", type=listed(Policy), default=list(Policy))
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--waves", type=int, default=2)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    if options.json and options.json.exists():
        parser.error(f"{options.json} exists; remove it, or name another file")
    if not options.plot:
        asyncio.run(measure(options))
        return
    results = (msgspec.json.decode(path.read_bytes(), type=Result) for path in options.files)
    picture = crossing([case for result in results for case in result.cases])
    with options.plot.open("xb") as file:
        file.write(picture)


if __name__ == "__main__":
    main()
