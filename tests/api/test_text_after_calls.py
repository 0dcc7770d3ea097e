"""A strict tool binds its calls, and nothing around them."""

import pytest

from spectre_ray.api.job import Dialect, Tools
from spectre_ray.api.parsing import AnswerParser
from spectre_ray.api.tool_formats import TOOL_FORMATS
from tests.api.test_tools import ARGUMENTS, calls_in, chat, tool
from tests.support.templates import BY_FORMAT


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm45"])
def test_a_model_may_say_more_between_its_calls_and_after_them(model_with, name):
    call = TOOL_FORMATS[name].write("weather", ARGUMENTS)
    model = model_with(BY_FORMAT[name], f"{call}\n\nAnd again:\n{call}\n\nDone.")
    response = chat(model, tools=[tool(strict=True)])
    assert calls_in(response) == [("weather", ARGUMENTS)] * 2
    assert response.json()["choices"][0]["message"]["content"].endswith("Done.")


def test_a_call_after_such_text_is_still_held_to_its_schema(model_with):
    good, bad = (TOOL_FORMATS["hermes"].write("weather", each) for each in (ARGUMENTS, {"x": 1}))
    model = model_with(BY_FORMAT["hermes"], f"{good}\n\nAnd again:\n{bad}")
    assert chat(model, tools=[tool(strict=True)]).status_code == 400  # the script broke its grammar


@pytest.mark.parametrize("cut", [1, 5, 10])
@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
def test_a_closing_tag_that_is_cut_short_is_not_text(name, cut):
    parser = AnswerParser(Dialect(name), Tools({"weather": {}}))
    for character in TOOL_FORMATS[name].write("weather", {"city": "Oslo"})[:-cut]:
        parser.feed(character, False)
    parser.feed("", True)
    assert [part.kind for part in parser.parts] == ["call"]
