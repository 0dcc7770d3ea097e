"""Renders a checkpoint's chat template, which is untrusted code, in a sandbox."""

import json
import secrets
from collections.abc import Callable
from copy import copy
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from spectre_ray.api.errors import ApiError
from spectre_ray.api.history import Capabilities
from spectre_ray.api.job import Json, ToolFormatName, Tools
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ChatTemplateError

_DEFAULTS: Json = {"add_generation_prompt": True, "tools": None, "documents": None}


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: dict[str, str], tool_format: ToolFormatName | None = None
    ) -> None:
        """`tool_format` overrides the one that the template is found to write."""
        self._source, self._special_tokens = source, special_tokens
        self._compile(str)
        self.capabilities = Capabilities.probe(self._try, tool_format)
        self.mentions_thinking = "<think>" in source

    @classmethod
    def of(
        cls, checkpoint: Checkpoint, tool_format: ToolFormatName | None = None
    ) -> "ChatTemplate | None":
        named = checkpoint.tokenization.templates
        source = named.get("default")
        if source and "tool_use" in named:
            uses = "tools or messages | selectattr('tool_calls') | first"
            source = f"{{% if {uses} %}}{named['tool_use']}{{% else %}}{source}{{% endif %}}"
        return cls(source, checkpoint.tokenization.special_tokens, tool_format) if source else None

    def with_literals(self, rewrite: Callable[[str], str]) -> "ChatTemplate":
        """A copy in which all of the template's own text has gone through `rewrite`."""
        rewritten = copy(self)
        rewritten._compile(rewrite)
        return rewritten

    def render(
        self,
        messages: list[Json],
        variables: Json,
        tools: Tools | None = None,
        continues: bool = False,
    ) -> str:
        """If the answer `continues` the last message, the text ends where that message does."""
        if variables.get("documents") and "documents" not in self._reads:
            message = "this model's chat template reads no documents; put their text in a message"
            raise ApiError(400, message, "chat_template_kwargs")
        messages = self.capabilities.fit(messages, variables.get("tools", []), tools, self._rewrite)
        if not continues:
            return self._render(messages, variables)
        end = f"{secrets.randbits(128):039}"
        messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + end}]
        rendered = self._render(messages, variables | {"add_generation_prompt": False})
        if end not in rendered:
            message = "the model's chat template drops the last message, so it cannot be continued"
            raise ApiError(400, message, "messages")
        return rendered.partition(end)[0]

    def _render(self, messages: list[Json], variables: Json) -> str:
        try:
            return self._template.render(_DEFAULTS | variables, messages=messages)
        except Exception as error:  # a template can fail in any way that Python can
            message = f"the model's chat template refused the messages: {error}"
            raise ApiError(400, message, "messages") from error

    def _try(self, messages: list[Json], variables: Json) -> str:
        try:
            return self._render(messages, variables)
        except ApiError:
            return ""

    def _compile(self, rewrite: Callable[[str], str]) -> None:
        self._rewrite = rewrite
        # The settings and names that templates on the hub are written against.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals |= {"dict": _Dict(), "namespace": _Namespace}
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        sandbox.globals |= {name: rewrite(token) for name, token in self._special_tokens.items()}
        try:
            tree = sandbox.parse(self._source)
            self._reads = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            for data in tree.find_all(nodes.TemplateData):
                data.data = rewrite(data.data)
            for constant in tree.find_all(nodes.Const):
                if isinstance(constant.value, str):
                    constant.value = rewrite(constant.value)
            self._template = sandbox.from_string(tree)
        except TemplateError as error:
            where = f" (line {error.lineno})" if isinstance(error, TemplateSyntaxError) else ""
            raise ChatTemplateError(f"the chat template does not parse: {error}{where}") from error


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Dict:
    """Makes dictionaries, without handing the type itself to a template."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Namespace(Namespace):
    """Holds no private name, since Python itself looks some of those up."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _refuse(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
