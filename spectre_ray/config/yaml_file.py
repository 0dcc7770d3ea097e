"""Reads a YAML file that a person wrote, within bounds."""

import math
from pathlib import Path

import yaml

from spectre_ray.config.schema import ConfigError

_MAX_FILE_BYTES = 1 << 20
_MAX_EXPANDED_BYTES = 8 << 20
_NODE_BYTES = 16  # beside its text


def read_yaml(path: Path) -> object:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the file: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise ConfigError(f"the file is over {_MAX_FILE_BYTES} bytes")
    try:
        return yaml.load(content, _Loader)
    # PyYAML lets the last two out of a value that does not suit its tag, such as `!!bool x`.
    except (yaml.YAMLError, ValueError, RecursionError, LookupError, AttributeError) as error:
        hint = "\nPut quotes around text that begins with *." * ("an alias" in str(error))
        raise ConfigError(f"the file is not valid YAML: {error}{hint}") from None


class _Loader(yaml.SafeLoader):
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
