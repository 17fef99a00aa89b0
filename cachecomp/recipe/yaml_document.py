"""A YAML file as plain data that remembers where each value stands."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
import yaml

from cachecomp.errors import CacheError, suggest

Place = tuple[str | int, ...]
Struct = TypeVar("Struct", bound=msgspec.Struct)
# Under these keys, `no`, `007` and `1.10` are names, whatever YAML makes of them.
_TEXT = {"output", "imagefolder", "images", "csv", "root", "suffix", "version", "fit_on"}
_TEXT |= {"column", "columns", "names", "classes", "omit", "sample", "part_by", "separator", "tokenizer", "encoding"}
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # PyYAML takes 1e-3 for text.
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.0|\.[0-9]{0,14}[1-9])?")
_MOST_VALUES = 1_000_000  # Aliases can multiply without end.


def _is_code(node: yaml.Node, place: Place) -> bool:
    """Whether a scalar stands for a cell, and YAML would lose its spelling: 0117 is 79 to it, and 12:30 is 750."""
    if place[:1] == ("fields",) and place[2:3] == ("missing",) and len(place) == 4:
        return not node.tag.endswith(":null")
    if place[:1] != ("splits",) or place[2:3] != ("where",) or node.tag.endswith((":bool", ":null")):
        return False
    return not _PLAIN_NUMBER.fullmatch(node.value)


class YamlDocument:
    """Holds a file's content as `data`, and makes errors that name the line of a value."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Place, int] = {}
        try:
            self._loader = yaml.SafeLoader(path.read_bytes())
            root = self._loader.get_single_node()
            self.data = root and self._data(root, (), text=False)
        except OSError as error:
            raise CacheError(f"Cannot read the recipe {path}: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            hint = " Indent with spaces, not tabs." if r"'\t'" in str(error.problem) else ""
            raise CacheError(f"{path}{line}: this is not valid YAML: {error.problem}.{hint}") from None
        except yaml.YAMLError as error:
            raise CacheError(f"{path} is not UTF-8 text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
        except RecursionError:
            raise CacheError(f"{path}: an alias contains itself, or the nesting is too deep.") from None

    def _data(self, node: yaml.Node, place: Place, text: bool) -> Any:
        """Turn a node into plain data. With `text`, scalars stay as they are spelled."""
        self._lines.setdefault(place, node.start_mark.line + 1)
        if len(self._lines) > _MOST_VALUES:
            raise self.error((), f"it holds more than {_MOST_VALUES:,} values, which is the limit")
        if node.tag not in self._loader.yaml_constructors:
            raise self.error(place, f"the tag {node.tag} is not understood. If this is text, put it in quotes")
        if isinstance(node, yaml.SequenceNode):
            return [self._data(each, (*place, number), text) for number, each in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if _is_code(node, place):
            return node.value
        if node.tag.endswith(":timestamp") or (text and not node.tag.endswith(":null")):
            return node.value
        if isinstance(node, yaml.ScalarNode) and node.style is None and _EXPONENT.fullmatch(node.value):
            return float(node.value)
        if node.tag.endswith(":int") and place[-1:] == ("missing",) and re.fullmatch(r"[-+]?[0-9]+", node.value):
            return int(node.value)  # Not octal.
        return self._loader.construct_object(node)

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        seen = set()
        own_entries = [] if hasattr(node, "merged") else node.value  # An alias can bring one mapping here twice.
        for key, _ in own_entries:
            self._lines[*place, str(key.value)] = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise self.error((*place, str(key.value)), "this key is given twice, or is not a name. Keep one")
            seen.add(key.value)
        self._loader.flatten_mapping(node)
        node.merged = True  # type: ignore[attr-defined]
        is_own = place[2:3] not in (("transforms",), ("args",))
        return {k.value: self._data(v, (*place, k.value), is_own and k.value in _TEXT) for k, v in node.value}

    def error(self, place: Place, message: str) -> CacheError:
        """An error that names the file, and the line and keys of a place in it."""
        line = next((self._lines[place[:n]] for n in range(len(place), 0, -1) if place[:n] in self._lines), None)
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
        where = f"{self.path}, line {line} ({path})" if line else str(self.path)
        return CacheError(f"{where}: {message}{'' if message.endswith(('.', '?')) else '.'}")

    def convert(self, data: Any, kind: type[Struct], place: Place) -> Struct:
        """Turn a mapping into a struct, or raise an error for its first unknown key or wrong value."""
        if not isinstance(data, Mapping):
            raise self.error(place, f"expected keys with values, such as `{kind.__struct_fields__[0]}: ...`")
        valid = {field.name: field.type for field in msgspec.structs.fields(kind)}
        for key in data:
            if key not in valid and key != kind.__struct_config__.tag_field:
                raise self.error((*place, key), f"unknown key {key!r}. {suggest(key, valid)}")
        try:
            return msgspec.convert(data, kind)
        except msgspec.ValidationError as error:
            message, _, at = str(error).partition(" - at `$.")
            key = re.split(r"[\[.`]", at)[0]
            if message.startswith("Invalid enum"):
                message = f"unknown {key} {data[key]!r}. {suggest(data[key], _literals(valid[key]))}"
            message = message.replace("Object missing required field", "it lacks the key")
            raise self.error((*place, key) if key else place, message) from None


def _literals(annotation: Any) -> list[str]:
    """The strings that a type such as `Literal["a", "b"] | None` allows."""
    if isinstance(annotation, str):
        return [annotation]
    return [choice for argument in get_args(annotation) for choice in _literals(argument)]
