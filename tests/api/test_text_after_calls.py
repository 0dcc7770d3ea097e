"""What may follow a call."""

import pytest

from spectre_ray.api.job import Dialect, Tools
from spectre_ray.api.parsing import AnswerParser
from spectre_ray.api.tool_formats import TOOL_FORMATS
from tests.api.test_tools import ARGUMENTS, calls_in, chat, tool
from tests.support.templates import BY_FORMAT


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm45"])
def test_after_strict_calls_a_new_paragraph_ends_the_answer(model_with, name):
    call, tools = TOOL_FORMATS[name].write("weather", ARGUMENTS), [tool(strict=True)]
    model = model_with(BY_FORMAT[name], f"{call}\n{call}\n\n")
    response = chat(model, tools=tools)
    assert calls_in(response) == [("weather", ARGUMENTS)] * 2
    assert not response.json()["choices"][0]["message"]["content"]
    model.script = f"{call}\n\n{call}"
    assert chat(model, tools=tools).status_code == 400  # the script broke its grammar


@pytest.mark.parametrize("cut", [1, 5, 10])
@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_a_closing_tag_that_is_cut_short_is_not_text(name, cut):
    parser = AnswerParser(Dialect(name), Tools({"weather": {}}))
    for character in TOOL_FORMATS[name].write("weather", {"city": "Oslo"})[:-cut]:
        parser.feed(character, False)
    parser.feed("", True)
    assert [part.kind for part in parser.parts] == ["call"]
