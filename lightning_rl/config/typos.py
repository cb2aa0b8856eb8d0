"""Refusing a mistyped option at once. The parser knows best, but it needs torch, which takes seconds."""

import ast
import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from lightning_rl.config.files import flatten
from lightning_rl.config.layers import is_offline
from lightning_rl.config.registry import ALGORITHMS, BASE, CALLBACKS
from lightning_rl.errors import PACKAGE, ConfigError, suggest

TOP_LEVEL = ("seed", "steps", "run_dir", "init_from", "init_weights", "extensions", "threads")
ONLINE, OFFLINE = "lightning_rl.data.online:EnvDataModule", "lightning_rl.data.offline:OfflineDataModule"
#: Arguments that the command line fills from other options.
LINKED = ("data.seed", "data.steps", "data.runners", "data.agents")
RUNNERS = "lightning_rl.data.collect.runners:Runners"
AGENTS = "lightning_rl.envs.agents.options:Agents"


def no_such_option(name: str, known: Collection[str], algorithm: str) -> ConfigError:
    section, last = name.partition(".")[0], name.rpartition(".")[2]
    moved = [flag for flag in known if flag.rpartition(".")[2] == last and not flag.startswith("trainer.")]
    if f"model.{last}" in moved and section not in CALLBACKS:  # Not also an add-on's of that name.
        moved = [flag for flag in moved if flag.partition(".")[0] not in CALLBACKS]
    close = suggest(f"--{name}", (f"--{flag}" for flag in known))
    if section == "model" and len(moved) > 1:  # Add-ons train networks too, but theirs were not meant.
        add_ons = CALLBACKS.keys() - BASE.sections.keys()
        moved = [flag for flag in moved if flag.partition(".")[0] not in add_ons]
        close = f" `--model.help {algorithm}` lists its options."
    hint = f" Did you mean --{' or --'.join(moved)}?" if moved else close
    return ConfigError(f"{algorithm if section == 'model' else 'fit'} has no option --{name}.{hint}")


def refuse_typos(config: dict[str, Any]) -> None:
    """Only what is surely wrong. Lightning's options and a user's classes are left to the parser."""
    if (algorithm := config["model"]["class_path"]) not in ALGORITHMS:
        return
    owners = {key: section.callback for key, section in CALLBACKS.items()}
    owners |= {"data": OFFLINE if is_offline(config) else ONLINE, "runners": RUNNERS, "agents": AGENTS}
    owners["model"] = ALGORITHMS[algorithm]
    for name in flatten(config):
        section, option, *_ = [*name.split("."), ""]
        if section in (*TOP_LEVEL, "trainer") or (section in owners and not option):
            continue
        if section == "data" and option in (*arguments(ONLINE), *arguments(OFFLINE)):
            continue
        if section in owners and option in _options(section, owners[section]):
            continue
        known = [f"{key}.{option}" for key, path in owners.items() for option in _options(key, path)]
        known = [*TOP_LEVEL, *(flag for flag in dict.fromkeys(known) if flag not in LINKED)]
        error = no_such_option(name, known, algorithm)
        # What resembles nothing of ours may resemble an option of Lightning's.
        if section in owners or ("Did you mean" in str(error) and not suggest(section, ["trainer"])):
            raise error


def _options(section: str, path: str) -> list[str]:
    return [*arguments(path), *(CALLBACKS[section].switches if section in CALLBACKS else ())]


@functools.cache
def arguments(path: str) -> tuple[str, ...]:
    """Of one of our classes, read from its source; with those of the class that gets its `**kwargs`."""
    module, _, name = path.partition(":")
    body = ast.parse(Path(PACKAGE.parent, *module.split(".")).with_suffix(".py").read_bytes()).body
    homes = {x.name: node.module for node in body if isinstance(node, ast.ImportFrom) for x in node.names}
    (kind,) = (node for node in body if isinstance(node, ast.ClassDef) and node.name == name)
    init = next((x for x in kind.body if isinstance(x, ast.FunctionDef) and x.name == "__init__"), None)
    heirs = list(map(ast.unparse, kind.bases))
    if init is None:  # A dataclass has its arguments as fields.
        own = [ast.unparse(node.target) for node in kind.body if isinstance(node, ast.AnnAssign)]
    else:
        own = [argument.arg for argument in (*init.args.args[1:], *init.args.kwonlyargs)]
        calls = [x for x in ast.walk(init) if isinstance(x, ast.Call) and any(not k.arg for k in x.keywords)]
        named = [call.func.id for call in calls if isinstance(call.func, ast.Name)]
        heirs = (named or heirs) if init.args.kwarg else []
    for heir in heirs:
        if (home := homes.get(heir) or module).startswith(f"{PACKAGE.name}."):
            own += arguments(f"{home}:{heir}")
    return tuple(own)
