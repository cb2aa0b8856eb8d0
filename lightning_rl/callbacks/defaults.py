"""The callbacks of the command line, for a Trainer of your own."""

import os
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback

from lightning_rl.callbacks.extensions import Extensions
from lightning_rl.callbacks.threads import Threads
from lightning_rl.callbacks.warm_start import WarmStart
from lightning_rl.config.registry import CALLBACKS
from lightning_rl.errors import ConfigError, suggest


def default_callbacks(
    extensions: Sequence[Any] = (),
    init_from: str | os.PathLike[str] | None = None,
    init_weights: str = "*",
    threads: int | None = None,
    **sections: Mapping[str, Any] | bool,
) -> list[Callback]:
    """Return the command line's callbacks, so that your own `Trainer` makes the same run folder.

    Args:
        extensions: `Extension` objects, their import paths, or mappings of `class_path` and `init_args`.
        init_from: A run folder, checkpoint or MLflow run id whose weights the run starts from. Default:
            random weights.
        init_weights: Take only the weights whose names match this shell pattern.
        threads: The number of threads that torch uses. Default: `OMP_NUM_THREADS` if set, else by the size of
            the networks.
        sections: The callbacks' options under their prefixes on the command line, as in
            `eval={"every": 1000}`. False leaves a callback out, and True adds it with its defaults.
    """
    for key in sections.keys() - CALLBACKS.keys():
        hint = suggest(key, CALLBACKS) or f" They are {', '.join(CALLBACKS)}."
        raise ConfigError(f"There is no section {key}.{hint}")
    if init_weights != "*" and not init_from:
        raise ConfigError("--init_weights needs --init_from.")
    if sections.get("mlflow") is False:  # Its callback also writes the run folder.
        sections["mlflow"] = {"enabled": False}
    callbacks: list[Callback] = []
    for key, section in CALLBACKS.items():
        if (given := sections.get(key, {})) is False:
            continue
        options = {} if given is True else dict(given)
        if given is True or section.is_on(options):
            if "enabled" in section.switches:
                options.pop("enabled", None)
            callbacks.append(pkgutil.resolve_name(section.callback)(**options))
        elif stranded := [name for name in options if name not in section.switches]:
            raise ConfigError(f"--{key}.{stranded[0]} needs --{key}.{section.switches[0]}.")
    callbacks += [Extensions(extensions)] if extensions else []
    return [
        *callbacks,
        Threads(threads),
        *([WarmStart(os.fspath(init_from), init_weights)] if init_from else []),
    ]
