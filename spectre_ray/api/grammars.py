"""Writes the grammar that holds an answer to a JSON schema or to its tools."""

import json
from collections.abc import Callable

from spectre_ray.api.job import Dialect, Json, Tools

# Free whitespace would let a model go on for ever without breaking the grammar.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANYTHING = "/(?s:.*)/"


def write_grammar(
    schema: Json | None,
    tools: Tools | None,
    dialect: Dialect,
    token_id: Callable[[str], int | None],
) -> str | None:
    """In llguidance's Lark. `token_id` finds the markers that a tokenizer has as one token."""
    if schema is None and not (tools and (tools.required or tools.strict)):
        return None

    def marker(text: str) -> str:
        return json.dumps(text) if (token := token_id(text)) is None else f"<[{token}]>"

    def up_to(rule: str, text: str) -> str:
        """Free text, and then the marker."""
        return f"{rule}{'[lazy]' * (token_id(text) is None)}: ANYTHING {marker(text)}"

    rules, answers = [f"ANYTHING: {_ANYTHING}"], []
    if schema is not None and not (tools and tools.required):
        answers.append(_json(schema))
    if tools:
        may_talk = schema is None and not tools.required
        if dialect.tool_format == "hermes":
            rules.append(f"function: {_functions(tools, 'arguments')}")
            rules.append(f'rest: "\\n" function "\\n" {marker("</tool_call>")}')
            rules.append(f"call: {marker('<tool_call>')} rest")
            if may_talk:
                rules.append(up_to("talk", "<tool_call>"))
                answers += ["ANYTHING", "talk rest" + ' ("\\n" call)*' * tools.parallel]
            else:
                answers.append("call" + ' ("\\n" call)*' * tools.parallel)
        else:
            rules.append(f"function: {_functions(tools, 'parameters')}")
            tag = f"{marker('<|python_tag|>')}? " if token_id("<|python_tag|>") is not None else ""
            answers.append(f"{tag}function" + ' ("; " function)*' * tools.parallel)
            answers += [r"/[^{\s](?s:.*)/"] * may_talk
    rules.append(f"answer: {' | '.join(answers)}")
    thinking = r"thought /\n{0,2}/"
    if dialect.is_thinking:
        rules += [up_to("thought", "</think>"), f"start: {thinking} answer"]
    elif token_id("<think>") is not None:
        rules += [up_to("thought", "</think>"), f"start: ({marker('<think>')} {thinking})? answer"]
    else:
        rules.append("start: answer")
    return "\n".join(rules)


def _functions(tools: Tools, arguments_key: str) -> str:
    def opening(name: str) -> str:
        return json.dumps(f'{{"name": "{name}", "{arguments_key}": ')

    return " | ".join(f'{opening(name)} {_json(each)} "}}"' for name, each in tools.schemas.items())


def _json(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT})
