"""Writes the grammar that holds an answer to a schema, a client's own grammar, or its tools."""

from collections.abc import Callable

from llguidance.gbnf_to_lark import any_to_lark

from spectre_ray.api.errors import ApiError
from spectre_ray.api.job import ANY_OBJECT, Dialect, Json, Tools
from spectre_ray.api.lark import Lark
from spectre_ray.api.tool_formats import TOOL_FORMATS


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
