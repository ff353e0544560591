"""Reads options from a YAML file whose keys are flags, with hyphens or underscores."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from forerun.config.fields import Option, unknown_name
from forerun.config.lora import as_word
from forerun.errors import OptionError, first_line
from forerun.utils.textfiles import read_text


def read_options(path: Path, known: Mapping[str, Option]) -> dict[str, Any]:
    loader = _loader_of(path)
    try:
        root = loader.get_single_node()
    except (yaml.YAMLError, RecursionError) as error:
        raise _invalid(path, error) from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise OptionError(f"{path} must hold one `option: value` a line, such as `port: 8000`.")
    options: dict[str, Any] = {}
    for key, node in root.value:
        try:
            if not isinstance(key, yaml.ScalarNode):
                raise OptionError("An option's name must be plain text.")
            flag, *path_within = key.value.split(".")
            if path_within:
                name, value = _nested_entry(flag, path_within, node, loader, known)
            else:
                name, value = _entry(flag, node, loader, known)
            _merge(options, name, value)
        except OptionError as error:
            raise OptionError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
        except yaml.YAMLError as error:
            raise _invalid(path, error) from None
    return options


def _loader_of(path: Path) -> yaml.SafeLoader:
    try:
        return yaml.SafeLoader(read_text(path))
    except yaml.YAMLError as error:
        raise _invalid(path, error) from None


def _invalid(path: Path, error: Exception) -> OptionError:
    mark = getattr(error, "problem_mark", None)
    place = f"{path}, line {mark.line + 1}," if mark else path
    reason = getattr(error, "problem", None) or first_line(error)
    return OptionError(f"{place} is not valid YAML ({reason}).")


def _entry(
    key: str, node: yaml.Node, loader: yaml.SafeLoader, known: Mapping[str, Option]
) -> tuple[str, Any]:
    name = key.lstrip("-").replace("-", "_")
    opposite = known.get(name.removeprefix("no_"))
    negated = name not in known and opposite is not None and opposite.kind is bool
    name = name.removeprefix("no_") if negated else name
    if name not in known:
        raise unknown_name("option", name, known)
    # Null stands for the default, but a key whose value was lost must not open the server.
    if _is_null(node) and node.value and name != "api_key":
        return name, None
    if any(map(_is_null, node.value if isinstance(node, yaml.SequenceNode) else [node])):
        raise OptionError(f"{name} has no value; give one, or remove the line.")
    try:
        value = _value(node, known[name].kind, loader)
    except (ValueError, LookupError, AttributeError, RecursionError):  # all from PyYAML's tags too
        if not isinstance(node, yaml.ScalarNode):
            raise OptionError(f"{name} holds a value that cannot be read; check it.") from None
        value = node.value  # the check then says what was expected
    if name == "lora_modules" and isinstance(value, list):
        value = list(map(as_word, value))
    value = known[name].checked(name, value)
    return name, not value if negated else value


def _nested_entry(
    flag: str,
    keys: list[str],
    node: yaml.Node,
    loader: yaml.SafeLoader,
    known: Mapping[str, Option],
) -> tuple[str, Any]:
    """Reads an entry whose key has dots.

    `speculative-config.method: ngram` stands for `speculative-config: {method: ngram}`.
    """
    for key in reversed(keys):
        key_node = yaml.ScalarNode("tag:yaml.org,2002:str", key)
        node = yaml.MappingNode("tag:yaml.org,2002:map", [(key_node, node)])
    return _entry(flag, node, loader, known)


def _merge(options: dict[str, Any], name: str, value: Any) -> None:
    if name not in options:
        options[name] = value
    elif isinstance(options[name], dict) and isinstance(value, dict):
        for key, item in value.items():
            _merge(options[name], key, item)
    else:
        raise OptionError(f"{name} is given twice; keep one.")


def _is_null(node: yaml.Node) -> bool:
    return str(node.tag).endswith(":null")


def _value(node: yaml.Node, kind: type, loader: yaml.SafeLoader) -> Any:
    """A node's value, with a scalar read as its flag would be.

    YAML itself would turn the key 0123 into 83.
    """
    if isinstance(node, yaml.ScalarNode) and kind is not bool:
        if kind is dict:
            return json.loads(node.value)
        return [node.value] if kind is list else kind(node.value)
    if isinstance(node, yaml.SequenceNode) and all(item.id == "scalar" for item in node.value):
        items = [item.value for item in node.value]
        # Without quotes, the drafter [ngram] is a list to YAML.
        return f"[{items[0]}]" if kind is str and node.flow_style and len(items) == 1 else items
    return loader.construct_object(node, deep=True)
