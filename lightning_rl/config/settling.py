"""Between the merged layers and LightningCLI: what `${...}` may refer to, and values by their annotations."""

import copy
from collections.abc import Mapping
from typing import Any

from lightning_rl.config.scalars import TEXT, escape, with_counts


def with_defaults(config: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Every option's value. The algorithm's are under `model.init_args`, and under `model` as in flags."""
    full = copy.deepcopy(config)
    for name, default in defaults.items():
        section, _, option = name.partition(".")
        if not option:
            full.setdefault(name, escape(default))
        elif "." not in option:
            full.setdefault(section, {})
            holder = full["model"].setdefault("init_args", {}) if section == "model" else full[section]
            holder.setdefault(option, escape(default))
    full["model"] |= {name: f"${{.init_args.{name}}}" for name in full["model"].get("init_args", ())}
    return full


def settle(value: Any, hints: Mapping[str, Any], name: str = "") -> Any:
    """With counts as integers, and as text a number that a reference brought to an option for text."""
    if isinstance(value, dict):
        return {
            key: settle(part, hints, name if key == "init_args" else f"{name}.{key}".lstrip("."))
            for key, part in value.items()
        }
    if type(value) in (int, float) and name != "eval.task" and name in hints and TEXT.fullmatch(name):
        return str(value)
    return with_counts(value, hints[name]) if name in hints else value
