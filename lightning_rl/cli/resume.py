"""Which options a resumed run may change."""

from typing import Any

from lightning_rl.cli.options import model_name
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.data.datamodule import EnvDataModule
from lightning_rl.errors import ConfigError
from lightning_rl.runs.folder import flatten

FIXED = {"seed", "model", "init_from", "init_weights", "mlflow.experiment"}
# These two step the same adapters, so a run can move between them.
INTERCHANGEABLE = {"in_process", "subprocess"}


def _is_fixed(name: str, old: Any, new: Any, algorithm: type[Algorithm]) -> bool:
    section, _, rest = name.partition(".")
    option = rest.partition(".")[0]
    if name == "data.vectorization":
        return {old, new} != INTERCHANGEABLE
    if section == "data":
        return option not in EnvDataModule.adjustable_options
    return name in FIXED or (section == "model" and option in algorithm.fixed_options)


def check_changes(saved: dict[str, Any], config: dict[str, Any], algorithm: type[Algorithm]) -> list[str]:
    """Describe the options that differ from the checkpoint's, or refuse them if they cannot take effect."""
    old, new = flatten(saved), flatten(config)
    old["model"] = model_name(old["model"])
    changed, refused = list[str](), list[str]()
    for name in new | old:
        # A run begun in Python has no callback options to compare with.
        if name.partition(".")[0] in saved and old.get(name) != new.get(name):
            fixed = _is_fixed(name, old.get(name), new.get(name), algorithm)
            (refused if fixed else changed).append(f"--{name} from {old.get(name)} to {new.get(name)}")
    if refused:
        # With another algorithm, its many differing options would only be noise.
        shown = [line for line in refused if line.startswith("--model ")] or refused
        raise ConfigError(
            f"A resumed run cannot change {'; '.join(shown)}. Choose another --run_dir, with --init_from "
            "to keep the weights."
        )
    return changed
