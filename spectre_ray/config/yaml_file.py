"""Reads a YAML file that a person wrote, within bounds."""

import math
import re
import unicodedata
from pathlib import Path

import yaml

from spectre_ray.config.validation import ConfigError

_MAX_FILE_BYTES = 1 << 20
_MAX_EXPANDED_BYTES = 8 << 20
_NODE_BYTES = 16  # beside its text
_UNSEEN = r"(?:[^\S\x00-\x7f\x85\u2028\u2029]|[\xad\u200b-\u200f\u2060\ufeff])"
# Within unquoted text, these stand where a plain space or quote was meant, and YAML sees a letter.
_LOOKALIKE = re.compile(
    rf"(?:(?<![^\s:,])|(?<=^-)){_UNSEEN}|{_UNSEEN}(?![^\s#])|^[\u2018\u201c](?=.*[\u2019\u201d]$)"
)
_STRAYS = {"\t": "a tab; use spaces", "`": "a backtick; remove any code fence, or quote the text"}


class FileError(ConfigError):
    """Its message quotes none of the file, which may hold secrets."""


def read_yaml(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FileError(f"cannot read the file: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise FileError(f"the file is over {_MAX_FILE_BYTES} bytes")
    try:
        return yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise FileError(
            f"the file is not plain text at position {error.position}; save it as UTF-8"
        ) from None
    # PyYAML lets the last two out of a value that does not suit its tag, such as `!!bool x`.
    except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError) as error:
        if isinstance(error, yaml.scanner.ScannerError) and (mark := error.problem_mark):
            found = str(mark.buffer)[mark.pointer or 0]
            if found in _STRAYS or re.match(_UNSEEN, found):
                raise _mistyped(mark.line, found) from None
        hint = "\nPut quotes around text that begins with *." * ("an alias" in str(error))
        raise ConfigError(f"the file is not valid YAML: {error}{hint}") from None


def _mistyped(line: int, character: str) -> FileError:
    what = _STRAYS.get(character) or (
        f"U+{ord(character):04X}, {unicodedata.name(character).lower()}, as text that is copied "
        "from a page may; type it again"
    )
    return FileError(f"line {line + 1} has {what}")


class _Loader(yaml.SafeLoader):
    def scan_plain(self) -> yaml.ScalarToken:
        token: yaml.ScalarToken = super().scan_plain()
        start, end = token.start_mark, token.end_mark
        text = start.buffer[start.pointer : end.pointer]
        if found := _LOOKALIKE.search(text):
            raise _mistyped(start.line + text.count("\n", 0, found.start()), found[0])
        return token

    def construct_document(self, node: yaml.Node) -> object:
        """Checks before `<<` is merged, which expands aliases, and rightly overrides keys."""
        _checked_size(node, {})
        return super().construct_document(node)


def _checked_size(node: yaml.Node, sizes: dict[yaml.Node, float]) -> float:
    """With every alias written out, as whatever reads the document will meet it."""
    if isinstance(node, yaml.ScalarNode):
        return _NODE_BYTES + len(node.value)
    if node not in sizes:
        sizes[node] = math.inf  # which an alias inside its own anchor will find
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
            children = [child for pair in node.value for child in pair]
        sizes[node] = _NODE_BYTES + sum(_checked_size(child, sizes) for child in children)
    if sizes[node] > _MAX_EXPANDED_BYTES:
        raise ConfigError(
            f"the value at line {node.start_mark.line + 1} is over "
            f"{_MAX_EXPANDED_BYTES >> 20} MiB once its aliases are expanded"
        )
    return sizes[node]


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    """YAML would silently keep the last."""
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise ConfigError(f"line {key.start_mark.line + 1} repeats the key {key.value!r}")
            seen.add(key.value)
