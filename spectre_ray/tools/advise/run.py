"""From logs to advice: tokenise, find the costs, run each drafter, replay."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import msgspec

from spectre_ray.config.machine import usable_cores
from spectre_ray.emulation.costs import Costs, Host, PassCosts
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.plan import Shape
from spectre_ray.kernels.cpu import DRAFTING, CpuKernels
from spectre_ray.kernels.interface import EXACT
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.decoder import Model
from spectre_ray.speculation.translation import Language
from spectre_ray.tools import ToolError
from spectre_ray.tools.advise.examples import Example, choose_examples
from spectre_ray.tools.advise.logs import read_logs
from spectre_ray.tools.advise.options import AdviceOptions
from spectre_ray.tools.advise.pricing import AssumedCosts, open_model, stated_costs, timed_costs
from spectre_ray.tools.advise.replay import Replay
from spectre_ray.tools.advise.report import Stage, progress, show_advice
from spectre_ray.tools.advise.result import AdviceReport, DrafterAdvice, Verdict
from spectre_ray.tools.advise.selection import check_varied, split_by_model
from spectre_ray.tools.advise.teacher_forcing import TeacherForcing, through_text
from spectre_ray.tools.advise.timing import CONTEXT_TOKENS
from spectre_ray.tools.files import OutputFiles, as_json
from spectre_ray.tools.records import Skipped
from spectre_ray.tools.sim.scripts import ScriptedRequest
from spectre_ray.tools.sim.specs import PairSpec, ReplicaSpec
from spectre_ray.tools.traffic.trace import load_trace

_MAX_TAGS = 20
_TOKENS_THROUGH_TEXT = 2  # that a drafter has room for, for each of the target's
_OTHER_VOCABULARY = (
    "it has another vocabulary, and tokens that do not spell bytes cannot pair through text"
)


def run_advise(options: AdviceOptions) -> None:
    files = OutputFiles(options.force, log=options.logs, profile=[options.profile])
    files.claim("--json", options.json)
    options.check()
    with progress() as stage:
        advice = _advise(options, stage)
    show_advice(advice)
    if options.json:
        files.write(options.json, msgspec.json.format(as_json(advice)) + b"\n")


def _advise(options: AdviceOptions, stage: Stage) -> AdviceReport:
    log = read_logs(options.logs)
    if not log.requests:
        _check_not_trace(options.logs, log.skipped)
    _require(log.requests, log.skipped)
    log.requests, other_models = split_by_model(
        log.requests, options.target, options.logged_as or []
    )
    check_varied(log.requests)
    target = open_model("--target", options.target)
    drafters = {name: open_model("--drafter", name) for name in options.drafters}
    outlines = {name: each.outline for name, each in drafters.items()}
    assumed = stated_costs(options, target.outline, outlines)

    window = target.outline.max_positions
    window = min(window, (assumed and assumed.kv_tokens) or window)
    examples, unusable = choose_examples(log, target, window, options.limit)
    _require(examples, unusable)

    vocabulary = target.vocabulary_digest()
    foreign = [name for name, each in drafters.items() if each.vocabulary_digest() != vocabulary]
    able = [
        name
        for name, each in drafters.items()
        if name not in foreign
        or (each.tokenization.spells_bytes and target.tokenization.spells_bytes)
    ]
    found, assumptions = {}, list[str]()
    tags = Counter(tag for example in examples for tag in example.tags)
    if able:
        assumed, scripts = _run_drafters(options, target, able, examples, assumed, stage)
        shared = not assumed.target.on_gpu if options.shared is None else options.shared
        groups = [None, *sorted(tag for tag, _ in tags.most_common(_MAX_TAGS))]
        replays = {tag: Replay(tag, options.concurrency) for tag in groups}
        for name in able:
            pair = PairSpec(
                ReplicaSpec(assumed.target, kv_tokens=assumed.kv_tokens),
                ReplicaSpec(assumed.drafters[name], outlines[name].max_positions),
                shared,
                Host(),
            )
            found[name] = _replay(name, examples, scripts[name], pair, replays, stage)
        assumptions = list(_assumptions(options.target, able, assumed, shared))
        assumptions += [
            f"{name} drafts through text; it is taken to need a step for each target token."
            for name in able
            if name in foreign
        ]
    return AdviceReport(
        target=options.target,
        concurrency=options.concurrency,
        logged_as=sorted({each.model for each in log.requests if each.model}),
        other_models=other_models,
        logged_answers=len(log.requests),
        answers=len(examples),
        sampled_answers=sum(example.was_sampled for example in examples),
        prompt_tokens=sum(len(example.prompt) for example in examples),
        answer_tokens=sum(len(example.answer) for example in examples),
        tags_left_out=max(0, len(tags) - _MAX_TAGS),
        skipped=log.skipped + unusable,
        assumptions=assumptions,
        drafters=[
            found.get(name) or DrafterAdvice(name, Verdict.DONT, _OTHER_VOCABULARY)
            for name in drafters
        ],
    )


def _check_not_trace(paths: Sequence[Path], skipped: Sequence[Skipped]) -> None:
    for path in filter(Path.is_file, paths):  # a pipe cannot be read twice
        try:
            requests = len(load_trace(path))
        except ToolError:
            continue
        # A log with usage reads as a trace too, and its records have a fault of their own.
        cause = "" if path.suffix.lower() in (".csv", ".tsv") or not skipped else f" ({skipped[0]})"
        raise ToolError(
            f"{path} is a trace of {requests:,} requests, with times and lengths but no usable "
            f"text{cause}; give logs of prompts and answers, or play it with "
            f"`spectre simulate SCENARIO --trace {path}`"
        )


def _require(usable: Sequence[object], skipped: Sequence[Skipped]) -> None:
    if not usable:
        first = f"; of {len(skipped)} skipped, {skipped[0]}" if skipped else ""
        raise ToolError(
            f"the logs have no usable answer{first}. Write one a line, as "
            '{"messages": [..., {"role": "assistant", "content": "..."}]}'
        )


def _run_drafters(
    options: AdviceOptions,
    target: Checkpoint,
    names: Sequence[str],
    examples: Sequence[Example],
    assumed: AssumedCosts | None,
    stage: Stage,
) -> tuple[AssumedCosts, dict[str, list[ScriptedRequest]]]:
    kernels = CpuKernels(threads := options.threads or usable_cores())
    longest = max(len(example.prompt) + len(example.answer) for example in examples)
    models, guessers, advance = {}, {}, stage("Loading the drafters")
    for name in names:
        checkpoint = open_model("--drafter", name, weights=True)
        rounding = EXACT if assumed and assumed.drafters[name].on_gpu else DRAFTING
        window = min(_TOKENS_THROUGH_TEXT * longest, checkpoint.outline.max_positions)
        model = load_model(checkpoint, kernels, rounding, max_positions=max(window, CONTEXT_TOKENS))
        models[name] = model, checkpoint.outline
        guessers[name] = _guesser(model, window, checkpoint, target)
        advance(1 / len(names))
    assumed = assumed or timed_costs(target, models, kernels, threads, stage("Timing this machine"))

    scripts: dict[str, list[ScriptedRequest]] = {name: [] for name in names}
    for name, guess in guessers.items():
        advance = stage(f"Running {name}")
        for example in examples:
            scripts[name].append(guess(example))
            advance(1 / len(examples))
    return assumed, scripts


def _guesser(
    model: Model, window: int, drafter: Checkpoint, target: Checkpoint
) -> Callable[[Example], ScriptedRequest]:
    if drafter.vocabulary_digest() == target.vocabulary_digest():
        return TeacherForcing(model, window, target.end_tokens).script
    guesser = TeacherForcing(model, window, drafter.end_tokens)
    theirs, own = (Language.read(each.tokenization, each.end_tokens) for each in (target, drafter))
    return partial(through_text, guesser, target=theirs, own=own)


def _replay(
    name: str,
    examples: Sequence[Example],
    scripts: Sequence[ScriptedRequest],
    pair: PairSpec,
    replays: Mapping[str | None, Replay],
    stage: Stage,
) -> DrafterAdvice:
    advance, findings, likely_end = stage(f"Replaying {name}"), [], None
    for tag, replay in replays.items():
        chosen = [s for e, s in zip(examples, scripts, strict=True) if tag is None or tag in e.tags]
        findings.append(replay.finding(chosen, pair, likely_end))
        likely_end = findings[0].gain_ends_at or pair.target.limits(1, 1).max_running_requests
        advance(1 / len(replays))
    overall, *tags = findings
    return DrafterAdvice(name, overall.verdict, overall.reason, overall, tags)


def _assumptions(
    target: str, able: Sequence[str], assumed: AssumedCosts, shared: bool
) -> Iterator[str]:
    yield _describe(target, assumed.target.exact, assumed.target)
    for name in able:
        costs = assumed.drafters[name]
        yield _describe(name, costs.int8 or costs.exact, costs)
    device = "GPU" if assumed.target.on_gpu else "cores"
    place = f"shares the target's {device}" if shared else f"has its own {device}, at no charge"
    yield f"The drafter is otherwise idle and {place}. No prompt is found in a prefix cache."
    yield f"The host adds {Host().assumptions}."


def _describe(name: str, passes: PassCosts, costs: Costs) -> str:
    times = ", ".join(f"{1e3 * passes.seconds(Shape(tokens)):.1f}" for tokens in (1, 8, 64))
    return f"{name}: {times} ms for 1, 8 and 64 tokens; {costs.assumptions}."
