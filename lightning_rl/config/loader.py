"""YAML as people write it, within limits."""

import re
from collections.abc import Hashable
from typing import Any, NoReturn

import yaml

from lightning_rl.config.scalars import COUNTS, NUMBER, as_count, note_lookalike, parse_number, stays_text
from lightning_rl.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"
STR, NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"


def _below(name: str, key: object) -> str:
    """An option's name as its flag has it. Lists, merges and Lightning's levels add nothing to that."""
    if not isinstance(key, yaml.ScalarNode) or key.value in ("<<", "init_args", "class_path"):
        return name
    return f"{name}.{key.value}".lstrip(".-").replace(".init_args.", ".")


def _refuse(name: str, reason: str) -> NoReturn:
    raise ConfigError(f"{'.'.join(name.split('.')[:3])[:80] or 'it'} {reason}")


class Loader(yaml.SafeLoader):
    """YAML 1.1 reads `3e-4` as text, `010` as eight and `1:30` as ninety, and lets a repeated key win.

    `option` names the option that the document is the value of; none for a whole config.
    """

    def __init__(self, text: str | bytes, option: str) -> None:
        super().__init__(text)
        self._names, self._values, self._characters = [option], 0, 0

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            if NUMBER.match(value):
                return "!number"
            if value == "=" or re.match(r"[-+]?\d+[-:]\d", value):
                return STR
        return super().resolve(kind, value, implicit)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._names.append(name := _below(self._names[-1], index))
        self._spend(name, len(self._names) - 2, 0)
        node = super().compose_node(parent, index)
        self._names.pop()
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        self._values = 0
        return super().construct_document(self._expand(node, self._names[0], 0))

    def _spend(self, name: str, depth: int, characters: int) -> None:
        self._values, self._characters = self._values + 1, self._characters + characters
        if depth > MAX_DEPTH:
            _refuse(name, TOO_DEEP)
        if self._values > MAX_VALUES:
            _refuse(name, f"brings it to more than {MAX_VALUES:,} values")
        if self._characters > MAX_BYTES:
            _refuse(name, f"brings it to more than {MAX_BYTES:,} characters")

    def _expand(self, node: yaml.Node, name: str, depth: int) -> yaml.Node:
        """A copy with no aliases: a few lines of them can stand for billions of values, of any option."""
        self._spend(name, depth, len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
        tag, value = node.tag, node.value
        if isinstance(node, yaml.SequenceNode):
            value = [self._expand(part, name, depth + 1) for part in value]
        elif isinstance(node, yaml.MappingNode):
            value = [
                (self._key(key, name, depth + 1), self._expand(part, _below(name, key), depth + 1))
                for key, part in value
            ]
        elif isinstance(node, yaml.ScalarNode) and not node.style and tag != NULL:
            if stays_text(name, value):
                tag = STR
            elif tag == STR and COUNTS.fullmatch(name):
                tag = "!count"
            elif tag == STR:
                note_lookalike(name, value)
        return type(node)(tag, value, node.start_mark, node.end_mark)

    def _key(self, key: yaml.Node, name: str, depth: int) -> yaml.Node:
        """Options and tags are named by text. In an argument's mapping, a key may be a number."""
        if not isinstance(key, yaml.ScalarNode):
            return self._expand(key, name, depth)
        self._spend(name, depth, len(key.value))
        is_text = key.value != "<<" and (not name or stays_text(_below(name, key), ""))
        return yaml.ScalarNode(STR, key.value, key.start_mark, key.end_mark) if is_text else key

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                line = key.start_mark.line + 1
                if key.value in lines:
                    raise ConfigError(f"{key.value} is set twice, on lines {lines[key.value]} and {line}")
                lines[key.value] = line
        return super().construct_mapping(node, deep)


Loader.add_constructor("!number", lambda _, node: parse_number(node.value))
Loader.add_constructor("!count", lambda _, node: as_count(node.value))
