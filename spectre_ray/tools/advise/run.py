"""From logs to advice: tokenise, find the costs, run each drafter, replay."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from spectre_ray.emulation.costs import Costs, Host, PassCosts
from spectre_ray.engine.loading import load_model
from spectre_ray.engine.plan import Shape
from spectre_ray.kernels.cpu import DRAFTING, CpuKernels
from spectre_ray.kernels.interface import EXACT
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.decoder import Model
from spectre_ray.models.fields import ModelError
from spectre_ray.speculation.translation import Language
from spectre_ray.tools.advise.examples import Example, choose_examples
from spectre_ray.tools.advise.guessing import Guesser, through_text
from spectre_ray.tools.advise.hardware import Advance, Assumed, Hardware, measured, stated
from spectre_ray.tools.advise.logs import read_logs
from spectre_ray.tools.advise.replay import Replay
from spectre_ray.tools.advise.result import Advice, DrafterAdvice, Verdict
from spectre_ray.tools.advise.selection import check_varied, split_by_model
from spectre_ray.tools.advise.timing import CONTEXT_TOKENS
from spectre_ray.tools.bench.dataset import Skipped
from spectre_ray.tools.bench.errors import BenchError
from spectre_ray.tools.bench.traffic.trace import load_trace
from spectre_ray.tools.sim.rehearsal import Replica, Rig
from spectre_ray.tools.sim.transcripts import Transcript

MAX_TAGS = 20
_TOKENS_THROUGH_TEXT = 2  # that a drafter has room for, for each of the target's
_OTHER_VOCABULARY = (
    "it has another vocabulary, and tokens that do not spell bytes cannot pair through text"
)

Stage = Callable[[str], Advance]  # starts a progress bar


@dataclass(frozen=True)
class Question:
    logs: Sequence[Path]
    target: str
    logged_as: Sequence[str]
    drafters: Sequence[str]
    hardware: Hardware
    concurrency: int
    limit: int
    threads: int


def advise(question: Question, stage: Stage) -> Advice:
    hardware = question.hardware
    hardware.check(len(question.drafters))
    if repeated := [name for name, count in Counter(question.drafters).items() if count > 1]:
        raise BenchError(f"--drafter {repeated[0]} is given twice; drop one")
    log = read_logs(question.logs)
    if not log.exchanges:
        _check_not_trace(question.logs, log.skipped)
    _require(log.exchanges, log.skipped)
    log.exchanges, other_models = split_by_model(log.exchanges, question.target, question.logged_as)
    check_varied(log.exchanges)
    target = open_model("--target", question.target)
    drafters = {name: open_model("--drafter", name) for name in question.drafters}
    outlines = {name: each.outline for name, each in drafters.items()}
    assumed = stated(hardware, (question.target, target.outline), outlines)

    window = target.outline.max_positions
    window = min(window, (assumed and assumed.kv_tokens) or window)
    examples, unusable = choose_examples(log, target, window, question.limit)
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
        assumed, transcripts = _run_drafters(question, target, able, examples, assumed, stage)
        shared = not assumed.target.on_gpu if hardware.shared is None else hardware.shared
        groups = [None, *sorted(tag for tag, _ in tags.most_common(MAX_TAGS))]
        replays = {tag: Replay(tag, question.concurrency) for tag in groups}
        for name in able:
            rig = Rig(
                Replica(assumed.target, kv_tokens=assumed.kv_tokens),
                Replica(assumed.drafters[name], outlines[name].max_positions),
                shared,
                Host(),
            )
            found[name] = _replay(name, examples, transcripts[name], rig, replays, stage)
        assumptions = list(_assumptions(question.target, able, assumed, shared))
        assumptions += [
            f"{name} drafts through text; it is taken to need a step for each target token."
            for name in able
            if name in foreign
        ]
    return Advice(
        target=question.target,
        concurrency=question.concurrency,
        logged_as=sorted({each.model for each in log.exchanges if each.model}),
        other_models=other_models,
        logged_answers=len(log.exchanges),
        answers=len(examples),
        sampled_answers=sum(example.was_sampled for example in examples),
        prompt_tokens=sum(len(example.prompt) for example in examples),
        answer_tokens=sum(len(example.answer) for example in examples),
        tags_left_out=max(0, len(tags) - MAX_TAGS),
        skipped=log.skipped + unusable,
        assumptions=assumptions,
        drafters=[
            found.get(name) or DrafterAdvice(name, Verdict.DONT, _OTHER_VOCABULARY)
            for name in drafters
        ],
    )


def open_model(option: str, source: str, weights: bool = False) -> Checkpoint:
    if source.encode(errors="replace").decode() != source:
        raise BenchError(f"{option} {source}: its name is not valid UTF-8; rename it")
    try:
        checkpoint = Checkpoint.fetch(source, weights=weights)
        _ = checkpoint.outline
    except ModelError as error:
        raise BenchError(f"{option} {source}: {error}") from None
    return checkpoint


def _check_not_trace(paths: Sequence[Path], skipped: Sequence[Skipped]) -> None:
    for path in filter(Path.is_file, paths):  # a pipe cannot be read twice
        try:
            requests = len(load_trace(path))
        except BenchError:
            continue
        # A log with usage reads as a trace too, and its records have a fault of their own.
        cause = "" if path.suffix.lower() in (".csv", ".tsv") or not skipped else f" ({skipped[0]})"
        raise BenchError(
            f"{path} is a trace of {requests:,} requests, with times and lengths but no usable "
            f"text{cause}; give logs of prompts and answers, or play it with "
            f"`spectre simulate SCENARIO --trace {path}`"
        )


def _require(usable: Sequence[object], skipped: Sequence[Skipped]) -> None:
    if not usable:
        first = f"; of {len(skipped)} skipped, {skipped[0]}" if skipped else ""
        raise BenchError(
            f"the logs have no usable answer{first}. Write one a line, as "
            '{"messages": [..., {"role": "assistant", "content": "..."}]}'
        )


def _run_drafters(
    question: Question,
    target: Checkpoint,
    names: Sequence[str],
    examples: Sequence[Example],
    assumed: Assumed | None,
    stage: Stage,
) -> tuple[Assumed, dict[str, list[Transcript]]]:
    kernels = CpuKernels(question.threads)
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
    assumed = assumed or measured(
        target, models, kernels, question.threads, stage("Timing this machine")
    )

    transcripts: dict[str, list[Transcript]] = {name: [] for name in names}
    for name, guess in guessers.items():
        advance = stage(f"Running {name}")
        for example in examples:
            transcripts[name].append(guess(example))
            advance(1 / len(examples))
    return assumed, transcripts


def _guesser(
    model: Model, window: int, drafter: Checkpoint, target: Checkpoint
) -> Callable[[Example], Transcript]:
    if drafter.vocabulary_digest() == target.vocabulary_digest():
        return Guesser(model, window, target.end_tokens).transcript
    guesser = Guesser(model, window, drafter.end_tokens)
    return partial(through_text, guesser, target=Language.read(target), own=Language.read(drafter))


def _replay(
    name: str,
    examples: Sequence[Example],
    transcripts: Sequence[Transcript],
    rig: Rig,
    replays: Mapping[str | None, Replay],
    stage: Stage,
) -> DrafterAdvice:
    advance, findings, likely_end = stage(f"Replaying {name}"), [], None
    for tag, replay in replays.items():
        chosen = [
            s for e, s in zip(examples, transcripts, strict=True) if tag is None or tag in e.tags
        ]
        findings.append(replay.finding(chosen, rig, likely_end))
        likely_end = findings[0].gain_ends_at or rig.target.limits(1, 1).max_running_requests
        advance(1 / len(replays))
    overall, *tags = findings
    return DrafterAdvice(name, overall.verdict, overall.reason, overall, tags)


def _assumptions(target: str, able: Sequence[str], assumed: Assumed, shared: bool) -> Iterator[str]:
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
