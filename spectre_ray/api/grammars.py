"""Writes the grammar that holds an answer to a schema, a client's own grammar, or its tools.

It is that of the schemas as they are, or else the nearest that compiles.
"""

import asyncio
from collections.abc import Callable
from itertools import chain

from llguidance.gbnf_to_lark import any_to_lark
from msgspec.structs import replace

from spectre_ray.api.best_effort import relax, trials
from spectre_ray.api.errors import ApiError, quote
from spectre_ray.api.grammar_check import grammar_faults
from spectre_ray.api.job import ANY_OBJECT, Dialect, Job, Json, Tools, Unenforced
from spectre_ray.api.lark import Lark
from spectre_ray.api.tool_formats import TOOL_FORMATS

MAX_NAMED = 64  # of the keywords that are not enforced
_MAX_TRIAL_CHARACTERS = 4 << 20

Schemas = dict[str | None, Json]
"""By tool. The answer's own has no name."""


async def constrain(
    job: Job, dialect: Dialect, token_id: Callable[[str], int | None]
) -> tuple[str | None, tuple[Unenforced, ...]]:
    tools = job.tools
    schemas: Schemas = {} if job.schema is None else {None: job.schema}
    unenforced: list[Unenforced] = []
    if tools and dialect.tool_format:
        for name, schema in tools.bound.items():
            schemas[name] = schema
            keywords = TOOL_FORMATS[dialect.tool_format].unenforced(schema)
            unenforced += (Unenforced(keyword, "#", name) for keyword in keywords)

    async def compile_(schemas: Schemas) -> tuple[str | None, str]:
        held = tools and replace(
            tools, schemas={name: schemas.get(name, each) for name, each in tools.schemas.items()}
        )
        content = schemas.get(None, job.grammar)
        grammar = await asyncio.to_thread(write_grammar, content, held, dialect, token_id)
        return grammar, (await _faults(job, grammar))[0] if grammar else ""

    grammar, fault = await compile_(schemas)
    if fault and schemas:
        relaxed, losses = await _relaxed(job, schemas)
        unenforced = list(dict.fromkeys(unenforced + losses))
    _check_strict(job, unenforced)
    if fault and schemas and relaxed != schemas:
        grammar, fault = await compile_(relaxed)
    if fault:
        raise unenforceable(fault, job.constrained_by)
    return grammar, tuple(unenforced[:MAX_NAMED])


def write_grammar(
    content: Json | str | None,
    tools: Tools | None,
    dialect: Dialect,
    token_id: Callable[[str], int | None],
) -> str | None:
    """`content` is a JSON schema, or a grammar in Lark or GBNF. Thinking before it is free."""
    if content is None and not (tools and tools.bound):
        return None
    lark, answers = Lark(token_id), []
    if content is not None and not (tools and tools.required):
        answers.append(lark.json(content) if isinstance(content, dict) else _nested(lark, content))
    if tools and dialect.tool_format:
        schemas = dict.fromkeys(tools.schemas, ANY_OBJECT) | tools.bound
        may_talk = content is None and not tools.required
        answers += TOOL_FORMATS[dialect.tool_format].answers(
            lark, schemas, tools.parallel, may_talk
        )
    answer = lark.any_of(answers)
    if not (dialect.is_thinking or dialect.may_think):
        return lark.source(answer)
    markers = TOOL_FORMATS[dialect.tool_format].markers if dialect.tool_format else ()
    thought = lark.up_to("</think>", mentioning=markers) + r" /\n{0,2}/"
    if dialect.is_thinking:
        return lark.source(f"{thought} {answer}")
    return lark.source(rf'("\n"? {lark.text("<think>")} {thought})? {answer}')


def _nested(lark: Lark, grammar: str) -> str:
    try:
        return lark.rule(f"%lark {{\n{any_to_lark(grammar)}\n}}")
    except Exception as error:  # the converter has no error of its own
        message = f"the grammar is neither Lark nor GBNF: {str(error)[:200]}"
        raise ApiError(400, message, "structured_outputs") from None


def unenforceable(cause: str, field: str | None) -> ApiError:
    return ApiError(400, f"the schema or grammar cannot be enforced: {cause}", field)


async def _faults(job: Job, *grammars: str) -> list[str]:
    return await grammar_faults(*grammars, cache_salt=job.cache_salt, tenant=job.tenant.name)


async def _relaxed(job: Job, schemas: Schemas) -> tuple[Schemas, list[Unenforced]]:
    grammars = await asyncio.to_thread(_trials, schemas)
    faults = await _faults(job, *grammars) if grammars else []
    sound = {grammar for grammar, fault in zip(grammars, faults, strict=True) if not fault}
    relaxed: Schemas = {}
    unenforced: list[Unenforced] = []
    for name, schema in schemas.items():
        relaxed[name], losses = await asyncio.to_thread(relax, schema, sound.__contains__)
        unenforced += (Unenforced(keyword, path, name) for keyword, path in losses)
    return relaxed, unenforced


def _trials(schemas: Schemas) -> list[str]:
    grammars, characters = dict[str, None](), 0
    for grammar in chain.from_iterable(map(trials, schemas.values())):
        grammars[grammar], characters = None, characters + len(grammar)
        if characters > _MAX_TRIAL_CHARACTERS:
            raise unenforceable("it is too complex", None)
    return list(grammars)


def _check_strict(job: Job, unenforced: list[Unenforced]) -> None:
    strict = job.tools.strict if job.tools else frozenset()
    for each in unenforced:
        if each.tool in strict or (each.tool is None and job.is_strict):
            place = quote(each.path) + (f" of the tool {each.tool}" if each.tool else "")
            message = (
                f"{each.keyword} at {place} cannot be enforced; "
                "remove it, or leave out strict to have the rest enforced"
            )
            raise ApiError(400, message, "tools" if each.tool else "response_format")
