"""A YAML file that was copied from a page, or saved by another editor."""

import re

import pytest
import yaml

from spectre_ray.config.validation import ConfigError
from spectre_ray.config.yaml_file import read_yaml

CLEAN = """\
models:
  - name: a # the target
    aliases: [b, "c"]
    replicas: &usual {min: 0, max: 2}
  - name: 'd'
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "file.yaml").write_bytes(text.encode(encoding))
        return read_yaml(path)

    return read


@pytest.mark.parametrize(
    ("odd", "name"),
    [("\xa0", "no-break space"), ("\u3000", "ideographic space"), ("\u200b", "zero width space")],
)
def test_another_space_in_place_of_any_plain_one_is_harmless_or_named_with_its_line(
    read, odd, name
):
    places = [found.span() for found in re.finditer(" |$", CLEAN, re.MULTILINE)]
    for start, end in places:
        text, line = CLEAN[:start] + odd + CLEAN[end:], CLEAN.count("\n", 0, start) + 1
        if "#" in CLEAN[:start].rpartition("\n")[2]:
            assert read(text) == yaml.safe_load(CLEAN)
        else:
            with pytest.raises(ConfigError, match=f"^line {line} has U.{ord(odd):04X}, {name}"):
                read(text)


@pytest.mark.parametrize(
    "text", ["a: 10\xa0km", "a: '\xa0b'", "a: |\n \xa0b", "a: \u201cb\u201d c"]
)
def test_such_characters_stay_where_they_are_text(read, text):
    assert read(text) == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("a: b\nc: \u201cd\u201d", "utf-8", "line 2 has U.201C, left double quotation mark"),
        ("a:\n\tb: c", "utf-8", "line 2 has a tab"),
        (f"```yaml\n{CLEAN}```", "utf-8", "line 1 has a backtick; remove any code fence"),
        ("a: é b", "cp1252", "save it as UTF-8"),
    ],
)
def test_what_an_editor_or_a_chat_has_added_is_named(read, text, encoding, cause):
    with pytest.raises(ConfigError, match=cause):
        read(text, encoding)
