"""Small chat templates that write tool calls as each family's own do."""

_LISTING = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_VALUE = "{{ value if value is string else value | tojson }}"


def _calling(calls):
    return f"{_LISTING}{_TURN}{calls}<|im_end|>\n{{% endfor %}}{_PROMPT}"


def _each(call):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"


def _tagged(argument):
    return "{% for key, value in f.arguments | items %}" + argument + "{% endfor %}"


NO_TOOLS = f"{_TURN}<|im_end|>\n{{% endfor %}}{_PROMPT}"
UNKNOWN_FORMAT = _calling(_each("call {{ f.name }} with {{ f.arguments }}"))
BY_FORMAT = {
    "hermes": _calling(_each("<tool_call>\n{{ f | tojson }}\n</tool_call>")),
    "llama3": _calling(_each('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')),
    "qwen3_coder": _calling(
        _each(
            "<tool_call>\n<function={{ f.name }}>\n"
            + _tagged("<parameter={{ key }}>\n" + _VALUE + "\n</parameter>\n")
            + "</function>\n</tool_call>"
        )
    ),
    "glm45": _calling(
        _each(
            "<tool_call>{{ f.name }}\n"
            + _tagged("<arg_key>{{ key }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
            + "</tool_call>"
        )
    ),
    "mistral": _calling(
        _each(
            "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}"
            "{% endif %}[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
        )
    ),
}

THINKER = (
    "<|im_start|>system\n{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
    "{% if tools %}{{ tools | string }} Answer with <tool_call>\n{...}\n</tool_call>{% endif %}"
    "<|im_end|>\n{% for m in messages if m.role != 'system' %}"
    "<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}{% endif %}"
)
"""Like SmolLM3's: it thinks by default, and drops a history's calls and later system messages."""
