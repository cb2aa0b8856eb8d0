"""Presets and YAML files, read as people write them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_rl.config.loader import MAX_BYTES, Loader
from lightning_rl.config.scalars import escape, meant_by
from lightning_rl.errors import ConfigError, suggest

#: The name of a run folder's own config.
RUN_CONFIG = "config.yaml"


def parse_yaml(text: str | bytes, source: str, option: str = "") -> Any:
    """A config, or the value of `option`. `source` names it in errors."""
    try:
        return Loader(text, option).get_single_data()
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
        style = "'" if re.match(r"[-+]?\.?\d", text) or meant_by(text) else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def dump_yaml(config: Mapping[str, Any]) -> str:
    """A resolved config, as a file that resolves to it again."""
    return to_yaml(escape(config))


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
