"""Which options a resumed run may change."""

import pkgutil
from typing import Any

from lightning_rl.config.files import flatten
from lightning_rl.config.layers import is_offline, model_name
from lightning_rl.config.registry import CALLBACKS
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.data.offline import OfflineDataModule
from lightning_rl.data.online import EnvDataModule
from lightning_rl.errors import ConfigError

FIXED = {"seed", "model", "init_from", "init_weights", "mlflow.experiment", "runners.count", "eval.task"}
# These two step the same adapters, so a run can move between them.
INTERCHANGEABLE = {"in_process", "subprocess"}
# Sections that act only through further training.
LEARNING = {"steps", "model", "data", "runners", *(key for key, part in CALLBACKS.items() if part.learning)}


def _is_fixed(name: str, old: Any, new: Any, algorithm: type[Algorithm]) -> bool:
    section, _, rest = name.partition(".")
    option = rest.partition(".")[0]
    if name == "data.vectorization":
        return {old, new} != INTERCHANGEABLE
    if section == "data":
        return option not in EnvDataModule.adjustable_options
    if section in CALLBACKS:
        callback = pkgutil.resolve_name(CALLBACKS[section].callback)
        return name in FIXED or option in getattr(callback, "fixed_options", ())
    return name in FIXED or (section == "model" and option in algorithm.fixed_options)


def why_over(checkpoint: dict[str, Any], config: dict[str, Any]) -> str | None:
    step = checkpoint["step"]
    if step >= config["steps"]:
        return f"The run is already at step {step:,}; pass a larger --steps"
    data = OfflineDataModule if is_offline(checkpoint["config"]) else EnvDataModule
    solved = checkpoint[data.__qualname__]["clock"]["solved_at_step"] is not None
    if solved and checkpoint["config"].get("solved") == config["solved"]:
        return "The run is already solved; pass a higher --solved.at, or --solved.at null"
    return None


def check_changes(
    checkpoint: dict[str, Any], config: dict[str, Any], algorithm: type[Algorithm], defaults: dict[str, Any]
) -> list[str]:
    """Describe the options that differ from the checkpoint's, or refuse them if they cannot take effect."""
    saved = checkpoint["config"]
    old, new = flatten(saved), flatten(config)
    for name in new.keys() & defaults.keys():  # An option that a later release added had its default.
        if not any(known.startswith(f"{name}.") for known in old):
            old.setdefault(name, defaults[name])
    old["model"] = model_name(old["model"])
    changes = {
        name: f"--{name} from {old.get(name)} to {new.get(name)}"
        for name in new | old
        # A run begun in Python has no callback options to compare with.
        if name.partition(".")[0] in saved and old.get(name) != new.get(name)
    }
    if fixed := [name for name in changes if _is_fixed(name, old.get(name), new.get(name), algorithm)]:
        # With another algorithm, its many differing options would only be noise.
        shown = "; ".join(changes[name] for name in (["model"] if "model" in fixed else fixed))
        raise ConfigError(
            f"A resumed run cannot change {shown}. Choose another --run_dir, with --init_from to keep the "
            "weights."
        )
    idle = [line for name, line in changes.items() if name.partition(".")[0] in LEARNING]
    if idle and (reason := why_over(checkpoint, config)):
        raise ConfigError(f"Changing {'; '.join(idle)} would have no effect. {reason}.")
    return list(changes.values())
