"""Presets and YAML files, read as people write them."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_rl.errors import ConfigError, suggest

#: The name of a run folder's own config.
RUN_CONFIG = "config.yaml"
MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$")


def parse_number(text: str) -> int | float:
    """`1e6` and `1_000` are integers, `3e-4` and `2.0` are floats, and `010` is ten."""
    if not re.search(r"[.eE]", text):
        return int(text)
    value = float(text)
    return int(value) if "e" in text.lower() and value.is_integer() and abs(value) < 2**53 else value


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads `3e-4` as text, `010` as eight and `1:30` as ninety, and lets a repeated key win."""

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            if NUMBER.match(value):
                return "!number"
            if re.match(r"[-+]?\d+[-:]\d", value):
                return "tag:yaml.org,2002:str"
        return super().resolve(kind, value, implicit)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                line = key.start_mark.line + 1
                if key.value in lines:
                    raise ConfigError(f"{key.value} is set twice, on lines {lines[key.value]} and {line}")
                lines[key.value] = line
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        # Counted with aliases expanded: a few lines of them can stand for billions of values.
        pending, count = [(node, 0)], 0
        while pending:
            part, depth = pending.pop()
            count += 1
            if depth > MAX_DEPTH:
                raise RecursionError
            if count > MAX_VALUES:
                raise ConfigError(f"it holds more than {MAX_VALUES:,} values")
            if isinstance(part, yaml.MappingNode):
                pending += [(child, depth + 1) for pair in part.value for child in pair]
            elif isinstance(part, yaml.SequenceNode):
                pending += [(child, depth + 1) for child in part.value]
        return super().construct_document(node)


_Loader.add_constructor("!number", lambda _, node: parse_number(node.value))


def parse_yaml(text: str | bytes, source: str) -> Any:
    """YAML from a file or a flag; `source` names it in errors."""
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise ConfigError(f"Cannot read {source}: it is nested more than {MAX_DEPTH} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raw = text if isinstance(text, bytes) else text.encode(errors="replace")
        odd = b"\t" in raw or "\N{NO-BREAK SPACE}".encode() in raw
        hint = " Replace its tabs and no-break spaces with plain spaces." if odd else ""
        raise ConfigError(f"Cannot read {source}{line}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError:
        raise ConfigError(f"Cannot read {source}: it is not UTF-8 text.") from None
    except ValueError as error:
        raise ConfigError(f"Cannot read {source}: {error}.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise ConfigError(f"Cannot read {path}: it is larger than {MAX_BYTES:,} bytes.")
    config = parse_yaml(text, str(path))
    if config is not None and not isinstance(config, dict):
        raise ConfigError(f"{path} must hold `option: value` lines.")
    return config or {}


def presets() -> dict[str, Path]:
    """The bundled presets by name. They are inside an installed package, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    root = package / "conf" if (package / "conf").is_dir() else package.parent / "conf"
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(root.glob("*/*.yaml"))}


def find_config(name: str) -> Path:
    """A YAML file's path, or a bundled preset's."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    known = presets()
    if name.removesuffix(".yaml") in known:
        return known[name.removesuffix(".yaml")]
    hint = suggest(name, [*known, *map(str, path.parent.glob("*.y*ml"))])
    raise ConfigError(f"{name} is neither a file nor a preset.{hint or ' The presets command lists them.'}")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave the text `1e3` bare, and our readers take that for a number.
        style = "'" if re.match(r"[-+]?\.?\d", text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(config: Mapping[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested config under the names of its flags: `model`, `model.lr`, `data.env_kwargs.g`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key == "class_path" and prefix:
            flat[prefix[:-1]] = value
        elif isinstance(value, Mapping):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
