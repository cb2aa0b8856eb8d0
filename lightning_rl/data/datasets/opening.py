"""From what a user names as a data set to its `Table`."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lightning_rl.data.collect.whole_episodes import MAX_EPISODE_STEPS
from lightning_rl.data.datasets import minari_files
from lightning_rl.data.datasets.cache import cached, digest, progress_bar
from lightning_rl.data.datasets.columns import OPTION, Columns
from lightning_rl.data.datasets.d4rl_files import D4RLFile
from lightning_rl.data.datasets.recording import id_for, record_into
from lightning_rl.data.datasets.table import REVISION, Table
from lightning_rl.data.datasets.writing import Steps, Unusable, write_table
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, LightningRLError, notices, suggest
from lightning_rl.imports import plain
from lightning_rl.policies.behaviour import RANDOM, read_behaviours
from lightning_rl.spaces import Spaces
from lightning_rl.version import __version__

#: A recipe's entries, which are `record`'s arguments, and their defaults.
RECIPE: dict[str, Any] = {"policies": [RANDOM], "episodes": 100, "seed": 0, "max_steps": MAX_EPISODE_STEPS}
#: How code and objects with no name of their own are written, so that two would be taken for one.
UNNAMED = re.compile(r"<(lambda|locals)>| at 0x[0-9a-f]+>")


def open_table(
    dataset: str | os.PathLike[str] | Mapping[str, Any],
    source: EnvSource | None = None,
    spaces: Spaces | None = None,
    use_masks: bool = True,
    like: Spaces | None = None,
    columns: Mapping[str, Any] | None = None,
) -> Table:
    """Check and convert a data set on first use, and map the cached result.

    Args:
        dataset: A Minari id or folder, a file of arrays, a table, or a recipe to record in `source`.
        source: The run's environment, if it has one.
        spaces: That environment's, which the data must fit.
        use_masks: Without `spaces`, whether to heed any action masks in the data.
        like: Without `spaces`, what the weights that will read it were trained on.
        columns: What a file's arrays or columns hold, as for `--data.columns`.
    """
    mapping = Columns.read(columns)
    if columns and (isinstance(dataset, Mapping) or _find(os.fspath(dataset)).is_dir()):
        raise ConfigError(f"{OPTION} applies to a file, and not to a recipe or a Minari data set.")
    path = _follow(dataset, source) if isinstance(dataset, Mapping) else _find(os.fspath(dataset))
    name = str(path if isinstance(dataset, Mapping) else dataset)
    with _blaming(name):
        reader = minari_files.MinariFiles(path) if path.is_dir() else D4RLFile(path, mapping, spaces)
        read_as = reader.spaces(spaces, use_masks, like)
        stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in reader.files]

    def chunks(scratch: Path) -> Iterator[Steps]:
        with _blaming(name), progress_bar(f"Reading {name}", reader.steps) as advance:
            for chunk in reader.read(read_as, scratch):
                yield chunk
                advance(len(chunk.done))

    def convert(folder: Path) -> None:
        for outdated in folder.parent.glob(f"{origin}-*"):
            shutil.rmtree(outdated, ignore_errors=True)
        with _blaming(name, Unusable):
            write_table(folder, read_as, chunks(folder))

    origin = digest(path.resolve(), read_as.describe(), *([vars(mapping)] if columns else []))
    folder = cached("tables", f"{origin}-{digest(stamps, __version__, REVISION)}", convert)
    read_as = replace(read_as, declared=spaces.declared) if spaces else read_as
    table = Table(folder, name, read_as, reader.env, reader.lacks)
    if table.clipped:
        notices.warning(
            f"{table.clipped:,} actions of {name} are outside {read_as.action.space}, and are clipped."
        )
    return table


@contextmanager
def _blaming(name: str, caught: type[Exception] = Exception) -> Iterator[None]:
    """A damaged file can make its library raise anything."""
    try:
        yield
    except caught as error:
        if isinstance(error, LightningRLError) and not isinstance(error, Unusable):
            raise
        reason = str(error) if isinstance(error, Unusable) else f"{type(error).__name__}: {error}"
        ending = "" if reason.endswith((".", "?")) else "."
        raise ConfigError(f"Cannot use the data set {name}: {reason}{ending}") from error


def _find(name: str) -> Path:
    if (path := Path(name).expanduser()).exists():
        return path
    if minari_files.ID.fullmatch(name):
        return minari_files.fetch(name)
    hint = suggest(str(path), map(str, path.parent.glob("*")))
    raise ConfigError(f"{name} is not a file, a folder or a Minari id such as arm/mixed-v0.{hint}")


def _follow(recipe: Mapping[str, Any], source: EnvSource | None) -> Path:
    """The folder of a recipe's data set, which is recorded on first use."""
    for key, value in recipe.items():
        if key not in RECIPE:
            hint = suggest(key, RECIPE) or f" It has {', '.join(RECIPE)}."
            raise ConfigError(f"A data set's recipe has no {key}.{hint}")
        if key != "policies" and type(value) is not int:
            raise ConfigError(f"A recipe's {key} must be a whole number, but is {value}.")
    if source is None:
        raise ConfigError("A recipe is recorded in the run's environment. Name it with --data.env.")
    options = RECIPE | dict(recipe)
    behaviours = read_behaviours(options.pop("policies"))
    # Only what shapes the episodes, and in one way of stepping, so that runs share what they can.
    stepping = "in_process" if source.vectorization == "subprocess" else source.vectorization
    source = replace(source, time_limit_jitter=0.0, lifelong=None, vectorization=stepping, like=None)
    setting = {field.name: getattr(source, field.name) for field in fields(source)}
    del setting["like"]
    if source.raw_returns is None:  # So that the default finds what format 1 cached.
        del setting["raw_returns"]
    identity = plain([setting, [vars(behaviour) for behaviour in behaviours], options, __version__])
    if (
        any(not isinstance(part.policy, str) for part in behaviours)
        or "<" in source.name
        or UNNAMED.search(str(identity))
    ):
        raise ConfigError(
            "A recipe is cached by its text, so it names code by import path. Or call record()."
        )
    name = id_for(f"{source.name[-40:]}.{digest(identity)}")
    return cached("recorded", name, lambda folder: record_into(folder, name, source, behaviours, **options))
