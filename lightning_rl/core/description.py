"""The config of a run that was put together in Python, as the command line would have written it."""

import inspect
import pkgutil
from typing import Any

from lightning.pytorch import Trainer

from lightning_rl.config.files import flatten
from lightning_rl.config.layers import model_name
from lightning_rl.config.registry import CALLBACKS
from lightning_rl.config.schema import defaults_of
from lightning_rl.core.resuming import check_changes, last_name
from lightning_rl.core.run import Run
from lightning_rl.errors import notices
from lightning_rl.imports import path_of, plain

#: The options that may name code.
CODE = ("data.env", "data.wrappers", "model.encoder", "model.critic_encoder", "explore.bonus")


def _defaults(kind: type) -> dict[str, Any]:
    return plain({name: x for name, x in defaults_of(kind).items() if x is not inspect.Parameter.empty})


def _section_defaults(key: str) -> dict[str, Any]:
    section = CALLBACKS[key]
    return _defaults(pkgutil.resolve_name(section.callback)) | dict.fromkeys(section.switches)


def _trainer_options(trainer: Trainer) -> dict[str, Any]:
    """Those that change what is learned, and that no section holds."""
    options: dict[str, Any] = {}
    if trainer.gradient_clip_val:
        options["gradient_clip_val"] = trainer.gradient_clip_val
    if trainer.gradient_clip_algorithm == "value":
        options["gradient_clip_algorithm"] = "value"
    if trainer.precision != "32-true":
        options["precision"] = trainer.precision
    return options


def describe(run: Run) -> dict[str, Any]:
    """A section that is always on from the command line is left out if the trainer has no such callback."""
    algorithm, given = run.algorithm, run.options
    config: dict[str, Any] = {
        "seed": run.data.seed,
        "steps": run.clock.budget,
        "init_from": None,
        "init_weights": "*",
    }
    model = {"class_path": model_name(path_of(type(algorithm))), "init_args": plain(dict(algorithm.hparams))}
    config |= {
        "threads": None,
        "extensions": [],
        "trainer": _trainer_options(algorithm.trainer),
        "model": model,
    } | run.data.describe()
    config |= {key: _section_defaults(key) for key, section in CALLBACKS.items() if section.switches}
    for key, options in given.items():
        switched = key in CALLBACKS and "enabled" in CALLBACKS[key].switches
        config[key] = options | {"enabled": True} if switched else options
    return config


def check_resume(run: Run, checkpoint: dict[str, Any]) -> None:
    """Name the options that differ from the checkpoint's, or refuse them."""
    algorithm, config = run.algorithm, describe(run)
    del config["trainer"]
    saved = {last_name(entry["class_path"]) for entry in checkpoint["config"].get("extensions", ())}
    # They may have been put in the algorithm's `extensions` by hand.
    if "extensions" not in run.options and saved <= {type(x).__name__ for x in algorithm.extensions.values()}:
        del config["extensions"]
    parts = {"model": _defaults(type(algorithm)), "data": _defaults(run.data.kind)}
    defaults = flatten(parts | {key: _section_defaults(key) for key in CALLBACKS})
    ancestors = {kind.__name__ for kind in type(algorithm).__mro__}

    def same(name: str, old: Any, new: Any) -> bool:
        if name == "model":
            return last_name(old) in ancestors
        if name == "seed":
            return old == new or not run.data.seeded
        if name.startswith("init_"):  # A resumed run needs no WarmStart.
            return old == new or "init_from" not in run.options
        if name.endswith(".enabled") and name != "mlflow.enabled":  # The sections' other switches imply it.
            return True
        # A lambda or an object has no name that lasts.
        return "<" in f"{old}{new}" or (_names(old) == _names(new) if name in CODE else old == new)

    rules = algorithm.fixed_options, run.data.adjustable_options
    changes = check_changes(checkpoint, config, defaults, *rules, same)
    if changes and not run.clock.ranks.rank:
        notices.warning("\n  changing ".join([f"Resuming from step {checkpoint['step']:,}", *changes]))


def _names(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_names, value))
    if isinstance(value, dict):
        return {_names(path): arguments for path, arguments in value.items()}
    return last_name(value) if isinstance(value, str) else value
