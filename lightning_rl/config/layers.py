"""Merging `fit`'s presets, files and flags, before LightningCLI checks their types."""

import copy
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lightning_rl.config.files import RUN_CONFIG, find_config, parse_yaml, read_yaml
from lightning_rl.config.loader import MAX_DEPTH, TOO_DEEP
from lightning_rl.config.registry import CALLBACKS, MODELS
from lightning_rl.config.scalars import VERBATIM, note_lookalike
from lightning_rl.errors import ConfigError

DEFAULT_PRESET = "ppo/cartpole"
DEFAULT_MODEL, DEFAULT_OFFLINE_MODEL = "PPO", "IQL"
#: Options that hold whatever the user puts in them.
FREE_FORM = (
    "data.env_kwargs",
    "model.encoder_kwargs",
    "model.critic_encoder_kwargs",
    "mlflow.tags",
    "agents.policies",
)
#: Data options that only make sense with the algorithm that they were written for.
TIED_TO_MODEL = {
    "num_envs",
    "rollout_steps",
    "rollout_episodes",
    "warmup_steps",
    "buffer_size",
    "buffer_device",
}
#: Lightning's names for options of ours.
ALIASES = {"trainer.default_root_dir": "run_dir", "trainer.log_every_n_steps": "log.every"}
EXTENSIONS = "extensions"
#: Flags that refer to the class named by the flag before them.
CLASS_ARGUMENTS = ("trainer.callbacks.", "trainer.logger.")
#: The headings besides `model`, and an option of each.
SECTIONS = {"data": "env", "runners": "count", "agents": "self_play", "trainer": "accelerator"}
SECTIONS |= {key: section.example for key, section in CALLBACKS.items()}


@dataclass
class Request:
    """What the user asked for. `extra` holds the flags that only LightningCLI understands."""

    config: dict[str, Any] = field(default_factory=dict)
    extra: list[str] = field(default_factory=list)
    #: The arguments as they were typed, if they were.
    typed: list[str] | None = None


def split_flags(args: list[str]) -> list[tuple[str, str | None]]:
    """`--name value` and `--name=value` as pairs. A value may begin with a minus, as in `-2e2`."""
    pairs: list[tuple[str, str | None]] = []
    for arg in args:
        if arg.startswith("--") or arg == "-c":
            name, equals, value = ("--config" if arg == "-c" else arg)[2:].partition("=")
            pairs.append((name, value if equals else None))
        elif pairs and pairs[-1][1] is None:
            pairs[-1] = (pairs[-1][0], arg)
        else:
            raise ConfigError(f"Unexpected argument {arg}. Options are written --name value; quote a list.")
    return pairs


def is_offline(config: dict[str, Any]) -> bool:
    return config.get("data", {}).get("dataset") is not None


def model_name(name: str) -> str:
    """A built-in algorithm's own name from any spelling of it; other class paths as they are."""
    short = name.rpartition(".")[2] if name.startswith("lightning_rl.") else name
    return MODELS.get(short.lower(), name)


def class_section(key: str, section: Any) -> dict[str, Any]:
    """`SAC`, `{lr: 1e-3}` and `{class_path: SAC, init_args: {lr: 1e-3}}`, all in the last form."""
    if isinstance(section, str):
        section = {"class_path": section}
    if not isinstance(section, dict) or not isinstance(section.get("init_args") or {}, dict):
        what = "an algorithm's name" if key == "model" else "a class path"
        raise ConfigError(f"{key} must be {what} or hold its options, but is {section}.")
    section = dict(section)
    named = {"class_path": model_name(str(section.pop("class_path")))} if "class_path" in section else {}
    return named | {"init_args": (section.pop("init_args", None) or {}) | section}


def _lay_extensions(listed: list[dict[str, Any]], given: Any, add: bool) -> list[dict[str, Any]]:
    """Classes replace the list, or `add` to it. Options alone are for the last of the list."""
    entries = [class_section(EXTENSIONS, x) for x in (given if isinstance(given, list) else [given]) if x]
    if isinstance(given, dict) and given and "class_path" not in given:
        if not listed:
            option = next(iter(entries[0]["init_args"]), "init_args")
            raise ConfigError(f"--extensions.{option} needs a class path in --extensions, before it.")
        _merge(listed[-1], entries[0])
        return listed
    for entry in entries:
        if "class_path" not in entry:
            raise ConfigError(
                f"Each of the extensions needs a class_path, and {entry['init_args']} has none."
            )
    if add:
        return listed + entries
    if len(entries) == len(listed) == 1 and entries[0]["class_path"] == listed[0]["class_path"]:
        return _lay_extensions(listed, {"init_args": entries[0]["init_args"]}, False)
    return entries


def _nest(name: str, value: Any) -> dict[str, Any]:
    parts = name.split(".")
    if free := next((free for free in FREE_FORM if name.startswith(f"{free}.")), None):
        rest = name.removeprefix(f"{free}.")
        parts = [*free.split("."), *([rest] if free == "mlflow.tags" else rest.split("."))]
    if len(parts) > MAX_DEPTH:
        raise ConfigError(f"--{'.'.join(parts[:3])[:80]} {TOO_DEEP}.")
    for part in reversed(parts):
        value = {part: value}
    return value


def _merge(base: dict[str, Any], layer: dict[str, Any]) -> None:
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            _merge(base[key], value)
        else:
            base[key] = copy.deepcopy(value)


def _without_aliases(given: dict[str, Any]) -> dict[str, Any]:
    given = dict(given)
    if isinstance(trainer := given.get("trainer"), dict):
        given["trainer"] = {key: value for key, value in trainer.items() if f"trainer.{key}" not in ALIASES}
        given |= {name: value for key, value in trainer.items() if (name := f"trainer.{key}") in ALIASES}
    for alias, name in ALIASES.items():
        if (value := given.pop(alias, None)) is not None and given.setdefault(name, value) != value:
            raise ConfigError(f"--{alias} is another name for --{name}. Give only one.")
    return given


def apply_layer(config: dict[str, Any], given: dict[str, Any]) -> None:
    """Lay options, whose keys may be dotted, over `config`. A new algorithm drops the old one's options."""
    layer: dict[str, Any] = {}
    for key, value in _without_aliases(given).items():
        if (heading := str(key).partition(".")[0]) in (EXTENSIONS, f"{EXTENSIONS}+"):
            listed = config.get(EXTENSIONS, [])
            config[EXTENSIONS] = _lay_extensions(listed, _nest(key, value)[heading], heading.endswith("+"))
            continue
        if value is None and (key == "model" or key in SECTIONS):
            continue  # A heading whose lines are all commented out.
        if key in SECTIONS and not isinstance(value, dict):
            raise ConfigError(f"{key} holds options, such as --{key}.{SECTIONS[key]}, but is set to {value}.")
        part = _nest(str(key), value)
        _merge(layer, {"model": class_section("model", part["model"])} if "model" in part else part)
    old, new = (source.get("model", {}).get("class_path") for source in (config, layer))
    if old and new and old != new:
        config["model"] = {}
        config.pop("ratio", None)
        config.pop("report", None)
        for name in TIED_TO_MODEL:
            config.get("data", {}).pop(name, None)
    if isinstance(data := layer.get("data"), dict):  # The two ways to size a round exclude each other.
        for name, other in (("rollout_steps", "rollout_episodes"), ("rollout_episodes", "rollout_steps")):
            if data.get(name):
                config.get("data", {}).pop(other, None)
    if isinstance(ratio := layer.get("ratio"), dict) and any(ratio.values()):  # So do its two units.
        config.pop("ratio", None)
    _merge(config, layer)
    for key, section in CALLBACKS.items():  # Turning a section off drops the options written for it.
        if set(section.switches) & set(layer.get(key) or ()) and not section.is_on(config[key]):
            config[key] = copy.deepcopy(layer[key])


def flag_value(name: str, text: str) -> Any:
    """Words, numbers, quoted text, lists and mappings are YAML. Other text, such as `#fff`, is as typed."""
    if VERBATIM.fullmatch(name):
        return text
    if not re.fullmatch(r"""\s*([-+]?[\w.][\w.+-]*|["'\[{].*)\s*""", text, re.DOTALL):
        note_lookalike(name, text)
        return text
    try:
        return parse_yaml(text, f"--{name}", name.removesuffix("+"))
    except ConfigError as error:
        if "${" in text and isinstance(error.__context__, yaml.MarkedYAMLError):
            return text  # YAML only once it is resolved, as in `[${seed}, 2]`.
        raise


def read_request(args: list[str]) -> Request:
    """Files in order, then flags, wherever they stand.

    With no file, algorithm or environment, the base is the run folder's own config or the default preset.
    """
    request, flags = Request(typed=args), dict[str, Any]()
    files, extensions = [], list[dict[str, Any]]()
    for name, text in split_flags(args):
        name = EXTENSIONS if name == f"{EXTENSIONS}.help" and text else name
        if re.match(rf"{EXTENSIONS}\b", name) and text is not None:  # In order, and the flag may repeat.
            again = name == EXTENSIONS and any(EXTENSIONS in layer for layer in extensions)
            extensions.append({name + "+" * again: flag_value(name, text)})
        elif name.endswith(("+", ".help")) or name.startswith(CLASS_ARGUMENTS):
            request.extra += [f"--{name}"] if text is None else [f"--{name}={text}"]
        elif text is None:
            raise ConfigError(f"--{name} needs a value, as in --{name} true.")
        elif name == "config":
            files.append(read_yaml(find_config(text)))
        else:
            flags[name] = flag_value(name, text)
    flags = _without_aliases(flags)
    if not files and not {"model", "data.env", "data.tasks", "data.dataset"} & flags.keys():
        stored = Path(flags["run_dir"], RUN_CONFIG).expanduser() if "run_dir" in flags else None
        files = [read_yaml(stored if stored and stored.is_file() else find_config(DEFAULT_PRESET))]
    for layer in [*files, flags, *extensions]:
        apply_layer(request.config, layer)
    if "env" not in (data := request.config.get("data", {})) and isinstance(data.get("tasks"), list):
        first = next(iter(data["tasks"]), None)
        if env := first.get("env") if isinstance(first, dict) else first:
            data["env"] = env
    if not is_offline(request.config):
        data.pop("dataset", None)  # `--data.dataset null` takes an offline preset online.
    model = DEFAULT_OFFLINE_MODEL if is_offline(request.config) else DEFAULT_MODEL
    request.config.setdefault("model", {}).setdefault("class_path", model)
    return request
