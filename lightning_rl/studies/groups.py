"""Deciding which runs are repeats of one another, and what to call each group."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_rl.errors import CheckpointError, ConfigError, notices, suggest
from lightning_rl.runs.folder import RunFolder
from lightning_rl.studies import configs
from lightning_rl.studies.folder import read_manifest
from lightning_rl.studies.results import Run, read_or_skip, read_sweep

Groups = dict[str, list[Run]]
#: A label names at most this many of the options that set its group apart.
LABEL_OPTIONS = 3


def method(run: Run) -> dict[str, Any]:
    """How a run was trained, whatever its seed, its task and that task's goal."""
    options = configs.without(configs.essentials(run.options), (*configs.TASK, "solved"))
    return {name: value for name, value in options.items() if value is not None}


def group_runs(runs: Sequence[Run]) -> Groups:
    """Group runs by their options, and name each group by its algorithm and what sets it apart."""
    alike: Groups = {}
    for run in runs:
        alike.setdefault(configs.digest(method(run)), []).append(run)
    methods = [method(members[0]) for members in alike.values()]
    groups: Groups = {}
    for options, members in zip(methods, alike.values(), strict=True):
        rivals = [other for other in methods if other.get("model") == options.get("model")]
        names = dict.fromkeys(name for rival in rivals for name in rival)
        apart = [name for name in names if any(rival.get(name) != options.get(name) for rival in rivals)]
        shown = configs.describe({name: options.get(name) for name in apart[:LABEL_OPTIONS]})
        label = f"{str(options.get('model')).rpartition('.')[2]} {shown}".strip()
        groups[_unused(label, groups)] = members
    return groups


def read_groups(sources: Sequence[str], metric: str) -> Groups:
    """Read `PATH` or `LABEL=PATH` for each source. Sources with the same label form one group."""
    parsed = [_parse(source) for source in sources]
    names = [path.resolve().name for label, path in parsed if not label]
    groups: Groups = {}
    loose: list[Run] = []
    seen: set[Path] = set()
    for label, path in parsed:
        name = path.resolve().name
        for variant, runs in _read(path, metric):
            for run in runs:
                if Path(run.source).resolve() in seen:
                    raise ConfigError(f"The run {run.source} is named twice.")
                seen.add(Path(run.source).resolve())
            if variant is None and not label:
                loose += runs
                continue
            # A lone sweep's variants need no prefix; folders of the same name need their paths.
            prefix = "" if variant and len(parsed) == 1 else name if names.count(name) == 1 else str(path)
            groups.setdefault(f"{label or prefix} {variant or ''}".strip(), []).extend(runs)
    for label, runs in group_runs(loose).items():
        groups[_unused(label, groups)] = runs
    if not groups:
        raise ConfigError("None of the runs can be read.")
    return groups


def _unused(label: str, groups: Groups) -> str:
    candidates = (label if count == 1 else f"{label} ({count})" for count in range(1, len(groups) + 2))
    return next(candidate for candidate in candidates if candidate not in groups)


def _parse(source: str) -> tuple[str, Path]:
    # A grid's folders have = in their names, so a path that exists is taken whole.
    splits = [("", source)] + [(source[:at], source[at + 1 :]) for at, c in enumerate(source) if c == "="]
    for label, text in splits:
        if text and Path(text).expanduser().is_dir():
            return label, Path(text).expanduser()
    path = Path(splits[-1][1])
    hint = suggest(str(path), (str(other) for other in path.parent.glob("*") if other.is_dir()))
    raise ConfigError(f"There is no folder {source}.{hint or ' For an experiment, use --experiment.'}")


def _read(path: Path, metric: str) -> list[tuple[str | None, list[Run]]]:
    """The runs in a folder, by variant. The variant is None for runs that no sweep has grouped."""
    try:
        manifest = read_manifest(path)
    except CheckpointError as error:
        notices.warning(f"The study {path} is left out. {error}")
        return []
    if manifest.get("kind") == "tune":
        if "confirmation" not in manifest:
            raise ConfigError(
                f"The search in {path} has no confirmation runs. Run tune with --confirm_seeds."
            )
        return _read(path / manifest["confirmation"], metric)
    if manifest:
        # The environments of a grid are tasks of one group, not groups of their own.
        return [
            (configs.describe(configs.without(manifest["variants"][label]["point"], configs.TASK)), runs)
            for label, runs in read_sweep(path, metric).items()
        ]
    for candidates in ([path], sorted(path.iterdir())):
        if folders := [folder for folder in map(RunFolder, candidates) if folder.metrics.is_file()]:
            runs = [run for folder in folders if (run := read_or_skip(folder.path, metric))]
            return [(None, runs)] if runs else []
    raise ConfigError(f"{path} is not a sweep, a search, a run or a folder of runs.")
