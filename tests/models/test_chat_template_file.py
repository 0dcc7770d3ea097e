"""A model's `chat_template`, as people save such files."""

import pytest

from spectre_ray.api.job import Chat
from spectre_ray.api.prompts import PromptEncoder
from spectre_ray.models.checkpoint import Checkpoint
from spectre_ray.models.fields import ModelError

TEMPLATE = "{% for m in messages %}\n[{{ m.content }}]é\n{% endfor %}\n<|im_start|>"


def rendered(folder, path):
    encoder = PromptEncoder(Checkpoint(folder).with_template(str(path)), 100)
    return encoder.decode(encoder.encode(Chat([{"role": "user", "content": "hi"}])))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_it_replaces_the_checkpoints_own(tiny, tmp_path, encoding, newline):
    (path := tmp_path / "chat.jinja").write_text(TEMPLATE + "\n", encoding, newline=newline)
    assert rendered(tiny, path) == "[hi]é\n<|im_start|>"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEMPLATE.encode("utf-16"), "as UTF-8 text"),
        (TEMPLATE.encode("cp1252"), "as UTF-8 text"),
        (b"", "not a Jinja template"),
        (b'{\n  "chat_template": "{{ messages }}"\n}', "not a Jinja template"),
        (b"{% for m in messages %}", "does not parse"),
    ],
)
def test_a_file_that_is_no_template_is_refused_with_the_cause(tiny, tmp_path, content, cause):
    (path := tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        rendered(tiny, path)
