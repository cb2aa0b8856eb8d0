"""Which options a resumed run may change."""

import pkgutil
import re
from collections.abc import Callable, Collection
from typing import Any

from lightning_rl.config.aliases import same_default
from lightning_rl.config.files import flatten
from lightning_rl.config.layers import flag_value, model_name
from lightning_rl.config.registry import CALLBACKS
from lightning_rl.core.extension import Extension
from lightning_rl.core.state_keys import data_key
from lightning_rl.errors import ConfigError
from lightning_rl.imports import import_object

FIXED = {"seed", "model", "init_from", "init_weights", "mlflow.experiment", "runners.count", "eval.task"}
FIXED_FOR_AGENTS = {"policies", "central_critic", "self_play", "opponents", "pool_size"}
# These two step the same adapters, so a run can move between them.
INTERCHANGEABLE = {"in_process", "subprocess"}
# Sections that act only through further training.
LEARNING = {
    "steps",
    "model",
    "data",
    "runners",
    "agents",
    "extensions",
    *(key for key, part in CALLBACKS.items() if part.learning),
}


def last_name(path: str) -> str:
    """A class or function without its module, which can be spelled in several ways."""
    return re.split("[.:]", path)[-1]


def _spelled(name: str, value: Any) -> str:
    """As text, in which a NaN equals itself."""
    if name == "extensions":
        value = [(last_name(entry["class_path"]), sorted(entry["init_args"].items())) for entry in value]
    return repr(value)


def _same_tag(name: str, old: Any, new: Any) -> bool:
    """A run may hold as a number or a boolean what the command line reads as text."""
    was_typed = name.startswith("mlflow.tags.") and isinstance(old, int | float)
    return was_typed and isinstance(new, str) and new[:1] not in "[{'\"" and flag_value("", new) == old


def _fixed_parts(extensions: list[dict[str, Any]], kinds: list[type[Extension]]) -> list[Any]:
    return [
        [entry["init_args"].get(name) for name in sorted(kind.fixed_options)]
        for entry, kind in zip(extensions, kinds, strict=True)
    ]


def _is_fixed(name: str, old: Any, new: Any, in_model: Collection[str], adjustable: Collection[str]) -> bool:
    section, _, rest = name.partition(".")
    option = rest.partition(".")[0]
    if name == "data.vectorization":
        return {old, new} != INTERCHANGEABLE
    if section == "data":
        return option not in adjustable
    if section == "agents":
        return option in FIXED_FOR_AGENTS
    if section == "extensions":
        was, now = ([last_name(entry["class_path"]) for entry in listed] for listed in (old, new))
        kinds = [import_object(entry["class_path"]) for entry in new if "<" not in entry["class_path"]]
        return was != now or (len(kinds) == len(new) and _fixed_parts(old, kinds) != _fixed_parts(new, kinds))
    if section in CALLBACKS:
        callback = pkgutil.resolve_name(CALLBACKS[section].callback)
        return name in FIXED or option in getattr(callback, "fixed_options", ())
    return name in FIXED or (section == "model" and option in in_model)


def why_over(checkpoint: dict[str, Any], config: dict[str, Any]) -> str | None:
    step = checkpoint["step"]
    if step >= config["steps"]:
        return f"The run is already at step {step:,}; pass a larger --steps"
    clock, saved = checkpoint[data_key(checkpoint) or ""]["clock"], checkpoint["config"]
    goal = dict.fromkeys(config.get("solved", ())) | saved.get("solved", {})  # Newer options were unset.
    if clock["solved_at_step"] is not None and goal == config.get("solved"):
        return "The run is already solved; pass a higher --solved.at, or --solved.at null"
    if (
        clock.get("stopped_short_of") == config["steps"]
        and saved.get("trainer") == config.get("trainer") != {}
    ):
        return "EarlyStopping has ended the run; leave it out, or pass a larger --steps"
    return None


def check_changes(
    checkpoint: dict[str, Any],
    config: dict[str, Any],
    defaults: dict[str, Any],
    fixed_in_model: Collection[str],
    adjustable_in_data: Collection[str],
    same: Callable[[str, Any, Any], bool] = lambda name, old, new: old == new,
) -> list[str]:
    """Describe the options that differ from the checkpoint's, or refuse them if they cannot take effect."""
    saved = {"extensions": []} | checkpoint["config"]
    old, new = flatten(saved), flatten(config)
    for name in new.keys() & defaults.keys():  # An option that a later release added had its default.
        if not any(known.startswith(f"{name}.") for known in old):
            old.setdefault(name, defaults[name])
    old["model"] = model_name(old["model"])
    changes = {
        name: f"--{name} from {old.get(name)} to {new.get(name)}"
        for name in new | old
        # From Python, a config has only the sections of the callbacks that were given.
        if name.partition(".")[0] in saved.keys() & config.keys()
        and _spelled(name, old.get(name)) != _spelled(name, new.get(name))
        and not _same_tag(name, old.get(name), new.get(name))
        and not same_default(name, old.get(name), new.get(name))
        and not same(name, old.get(name), new.get(name))
    }
    rules = fixed_in_model, adjustable_in_data
    if fixed := [name for name in changes if _is_fixed(name, old.get(name), new.get(name), *rules)]:
        # With another algorithm, its many differing options would only be noise.
        shown = "; ".join(changes[name] for name in (["model"] if "model" in fixed else fixed))
        raise ConfigError(
            f"A resumed run cannot change {shown}. Choose another --run_dir, with --init_from to keep the "
            "weights (from Python, default_root_dir and WarmStart)."
        )
    idle = [line for name, line in changes.items() if name.partition(".")[0] in LEARNING]
    if idle and (reason := why_over(checkpoint, config)):
        raise ConfigError(f"Changing {'; '.join(idle)} would have no effect. {reason}.")
    return list(changes.values())
