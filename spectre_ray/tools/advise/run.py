"""From logs to advice: tokenise, find the costs, run each drafter, replay."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from spectre_ray.config.machine import usable_cores
from spectre_ray.emulation.costs import Costs, Host
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.plan import Shape
from spectre_ray.kernels.cpu import DRAFTING, CpuKernels
from spectre_ray.kernels.interface import EXACT
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.tools.advise.examples import Example, choose_examples
from spectre_ray.tools.advise.logs import read_logs
from spectre_ray.tools.advise.options import AdviceOptions
from spectre_ray.tools.advise.pricing import AssumedCosts, open_model, stated_costs, timed_costs
from spectre_ray.tools.advise.progress import tracked
from spectre_ray.tools.advise.replay import Replay
from spectre_ray.tools.advise.report import show_advice
from spectre_ray.tools.advise.result import AdviceReport, DrafterAdvice, Verdict
from spectre_ray.tools.advise.selection import check_varied, refuse_unusable, split_by_model
from spectre_ray.tools.advise.teacher_forcing import guesser
from spectre_ray.tools.advise.timing import CONTEXT_TOKENS, Subject, on_this_machine
from spectre_ray.tools.files import OutputFiles, as_json
from spectre_ray.tools.sim.rehearsal import PairSpec, ReplicaSpec

_MAX_TAGS = 20
_TOKENS_THROUGH_TEXT = 2  # that a drafter has room for, for each of the target's
_OTHER_VOCABULARY = (
    "it has another vocabulary, and tokens that do not spell bytes cannot pair through text"
)


def run_advise(options: AdviceOptions) -> None:
    files = OutputFiles(options.force, log=options.logs, profile=[options.profile])
    files.claim("--json", options.json)
    options.check()
    show_advice(advice := _advise(options))
    if options.json:
        files.write(options.json, msgspec.json.format(as_json(advice)) + b"\n")


def _advise(options: AdviceOptions) -> AdviceReport:
    log = read_logs(options.logs)
    if not log.requests:
        refuse_unusable(log.skipped, options.logs)
    log.requests, others = split_by_model(log.requests, options.target, options.logged_as or [])
    check_varied(log.requests)
    target = open_model("--target", options.target)
    drafters = {name: open_model("--drafter", name) for name in options.drafters}
    stated = stated_costs(options, target.outline, drafters)

    window = target.outline.max_positions
    window = min(window, (stated and stated.kv_tokens) or window)
    examples, unusable = choose_examples(log, target, window, options.limit)
    if not examples:
        refuse_unusable(unusable)
    tags = Counter(tag for example in examples for tag in example.tags)
    groups = [None, *sorted(tag for tag, _ in tags.most_common(_MAX_TAGS))]
    replays = [Replay(tag, options.concurrency) for tag in groups]

    vocabulary = target.vocabulary_digest()
    foreign = [name for name, each in drafters.items() if each.vocabulary_digest() != vocabulary]
    translatable = target.tokenization.spells_bytes
    able = {
        name: open_model("--drafter", name, weights=True)
        for name, each in drafters.items()
        if name not in foreign or (translatable and each.tokenization.spells_bytes)
    }
    found, assumptions = (
        _judge(options, target, able, examples, stated, replays) if able else ({}, [])
    )
    assumptions += [
        f"{name} drafts through text; it is taken to need a step for each target token."
        for name in foreign
        if name in able
    ]
    return AdviceReport(
        target=options.target,
        concurrency=options.concurrency,
        logged_as=sorted({each.model for each in log.requests if each.model}),
        other_models=others,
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


def _judge(
    options: AdviceOptions,
    target: Checkpoint,
    drafters: Mapping[str, Checkpoint],
    examples: Sequence[Example],
    stated: AssumedCosts | None,
    replays: Sequence[Replay],
) -> tuple[dict[str, DrafterAdvice], list[str]]:
    """Returns the advice on each drafter, and what it assumes."""
    kernels = CpuKernels(threads := options.threads or usable_cores())
    longest = max(len(example.prompt) + len(example.answer) for example in examples)
    subjects, guessers, found = {}, {}, {}
    for name, each in tracked("Loading the drafters", list(drafters.items())):
        rounding = EXACT if stated and stated.drafters[name].on_gpu else DRAFTING
        window = min(_TOKENS_THROUGH_TEXT * longest, each.outline.max_positions)
        model = load_model(each, kernels, rounding, max_positions=max(window, CONTEXT_TOKENS))
        subjects[name] = Subject(model, each.outline, each.outline)
        guessers[name] = guesser(model, window, each, target)

    costs = stated or timed_costs(target, subjects, kernels, on_this_machine(threads))
    shared = not costs.target.on_gpu if options.shared is None else options.shared
    for name, guess in guessers.items():
        scripts = [(each.tags, guess(each)) for each in tracked(f"Running {name}", examples)]
        drafter = ReplicaSpec(costs.drafters[name], drafters[name].outline.max_positions)
        pair = PairSpec(ReplicaSpec(costs.target, kv_tokens=costs.kv_tokens), drafter, shared)
        findings, likely_end = [], None
        for replay in tracked(f"Replaying {name}", replays):
            chosen = [script for tags, script in scripts if replay.tag in (None, *tags)]
            findings.append(replay.finding(chosen, pair, likely_end))
            likely_end = findings[0].gain_ends_at or pair.target.limits.max_running_requests
        overall, *by_tag = findings
        found[name] = DrafterAdvice(name, overall.verdict, overall.reason, overall, by_tag)
    return found, list(_assumptions(options.target, list(drafters), costs, shared))


def _assumptions(target: str, able: list[str], costs: AssumedCosts, shared: bool) -> Iterator[str]:
    yield _describe(target, costs.target, int8=False)
    yield from (_describe(name, costs.drafters[name], int8=True) for name in able)
    device = "GPU" if costs.target.on_gpu else "cores"
    place = f"shares the target's {device}" if shared else f"has its own {device}, at no charge"
    yield f"The drafter is otherwise idle and {place}. No prompt is found in a prefix cache."
    yield f"The host adds {Host().assumptions}."


def _describe(name: str, costs: Costs, int8: bool) -> str:
    passes = costs.int8 if int8 and costs.int8 else costs.exact
    times = ", ".join(f"{1e3 * passes.seconds(Shape(tokens)):.1f}" for tokens in (1, 8, 64))
    return f"{name}: {times} ms for 1, 8 and 64 tokens; {costs.assumptions}."
