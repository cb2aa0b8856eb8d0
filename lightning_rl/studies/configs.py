"""Telling configs apart, and naming them."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from lightning_rl.config.aliases import same_default
from lightning_rl.config.files import flatten

#: Options, or their sections, that have no bearing on what a run learns.
INCIDENTAL = (
    "seed",
    "threads",
    "mlflow",
    "checkpoint",
    "log",
    "eval.video",
    "data.info_keys",
    "trainer.enable_progress_bar",
)
#: The options that say which task a run was trained on.
TASK = ("data.env", "data.env_kwargs")


def within(name: str, sections: tuple[str, ...]) -> bool:
    return any(name == section or name.startswith(f"{section}.") for section in sections)


def without(flat: Mapping[str, Any], sections: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in flat.items() if not within(name, sections)}


def essentials(config: Mapping[str, Any]) -> dict[str, Any]:
    """The options that make two runs the same experiment, by their flags' names."""
    return without(flatten(config), INCIDENTAL)


def differences(old: Mapping[str, Any], new: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """The changes between two flat configs, in words.

    An option that `old` lacks came with a later release, so it had its default.
    """
    old = {**{name: defaults[name] for name in new if name in defaults}, **old}
    names = [name for name in {**new, **old} if old.get(name) != new.get(name)]
    names = [name for name in names if not same_default(name, old.get(name), new.get(name))]
    if "model" in names:  # Another algorithm's many options would only be noise.
        names = ["model"]
    return [f"--{name} was {show(old.get(name))} and is now {show(new.get(name))}" for name in names]


def show(value: object) -> str:
    """A value as it would be typed in a flag."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def describe(options: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={show(value)}" for name, value in options.items())


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=str).encode()).hexdigest()[:8]


def folder_name(label: str) -> str:
    """A name that any file system takes, and that differs for different labels even where case is ignored."""
    name = re.sub(r"[^\w.=-]+", "_", label.replace(" ", "+")).lower()[:80]
    return name if name == label else f"{name.strip('_')}-{digest(label)}"


def subject(flat: Mapping[str, Any]) -> str:
    return flat.get("data.env") or flat.get("data.dataset") or ""


def default_name(config: Mapping[str, Any], *more: object) -> str:
    """The same name for the same options, so that repeating a command finds its folder.

    `config` holds only what the user gave, so that a release which adds an option keeps the name.
    """
    flat = essentials(config)
    words = f"{str(flat.get('model', '')).rpartition('.')[2]} {subject(flat)}"
    identity = [flat, flatten(config).get("mlflow.experiment"), *more]
    return "-".join([*re.findall(r"[a-z0-9]+", words.lower()), digest(identity)])
