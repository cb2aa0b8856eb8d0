"""`options.md`: the options of `fit`, from its parser."""

import pkgutil
from collections.abc import Iterator
from typing import Any

from lightning_rl import Agents, EnvDataModule, OfflineDataModule, Runners, Task
from lightning_rl.cli.fit import parse
from lightning_rl.config.layers import DEFAULT_MODEL, DEFAULT_OFFLINE_MODEL, DEFAULT_PRESET, read_request
from lightning_rl.config.registry import CALLBACKS
from lightning_rl.envs.agents.options import Player
from lightning_rl.policies.behaviour import Behaviour
from tools.reference.docstrings import description
from tools.reference.markdown import listed, page
from tools.reference.rows import Row, argument_rows, flag_rows, options_table

INTRODUCTION = (
    "`fit` trains an agent or resumes a run. Each option here is a flag, or a key of a config file; "
    "`--help-all` prints the same text. The options under `--model` are in "
    "[Algorithm options](model-options.md), and those under `--trainer` are "
    "[Lightning's](lightning.md#trainer-options).\n\n"
    "A *round* is one turn of the training loop: it collects a rollout, then makes the updates. "
    "The *budget* is `--steps`. An interval in steps falls due at the end of the round that crosses a "
    "multiple of it; if an interval in seconds is set too, either one triggers. A default in words is what "
    "happens while the option is unset, or `null`."
)
#: The page's order. A section that is not listed comes last.
ORDER = (
    "data eval solved ratio log checkpoint mlflow runners agents explore coverage goals vae continual "
    "curriculum schedule distance locomotion meta report"
)
#: These are read before the parser exists, so it has no help of ours for them.
CHOOSING = [
    Row(
        "`--config`, `-c`",
        f"the `config.yaml` in `--run_dir`, else `{DEFAULT_PRESET}`",
        "A YAML file, or the name of a [preset](presets.md). It may be repeated: later files override "
        "earlier ones, and flags override them all. The default applies only if none of `--model`, "
        "`--data.env`, `--data.tasks` and `--data.dataset` is given.",
    ),
    Row(
        "`--model`",
        f"`{DEFAULT_MODEL}`; with a data set, `{DEFAULT_OFFLINE_MODEL}`",
        "The name of a built-in [algorithm](model-options.md), or the import path of your own subclass of "
        "[`Algorithm`](python.md#algorithm).",
    ),
]
PRINTING = [
    Row("`--print_config`", "off", "Print the resolved options as a valid config file, and do not train."),
    Row("`--help`, `--help-all`", "off", "Print the common options, or all of them."),
    Row("`--model.help NAME`", "off", "Print the options of an algorithm."),
    Row("`--extensions.help PATH`", "off", "Print the options of an extension."),
]
#: Mappings inside options: the heading, where they are written, and the class whose fields they are.
MAPPINGS = [
    ("Task fields", "These are the keys of an entry of `--data.tasks`.", Task),
    ("Player fields", "These are its keys in `--agents.policies` or `--agents.opponents`.", Player),
    (
        "Recorded policy fields",
        "These are its keys when it is given to [`record`](commands.md#record), or listed under `policies` "
        "in a recipe for `--data.dataset`.",
        Behaviour,
    ),
]


def _in_python(kind: type) -> str:
    return f"From Python, these are the arguments of [`{kind.__name__}`](python.md#{kind.__name__.lower()})."


def _data(parser: Any) -> Iterator[str]:
    online = flag_rows(parser, "data")
    offline = flag_rows(parse(read_request(["--data.dataset", "any"])).parser, "data")
    yield from (*description(EnvDataModule), _in_python(EnvDataModule), options_table(online.values()))
    yield from ("### With a data set", *description(OfflineDataModule), _in_python(OfflineDataModule))
    yield options_table(row for name, row in offline.items() if row != online.get(name))
    same = (f"--data.{name}" for name, row in offline.items() if row == online.get(name))
    yield f"These are as above: {listed(same)}. The others concern collecting, and are refused."


def _section(parser: Any, key: str) -> Iterator[str]:
    yield f"## {key}"
    if key == "data":
        yield from _data(parser)
        return
    section = CALLBACKS.get(key)
    kind = pkgutil.resolve_name(section.callback) if section else {"runners": Runners, "agents": Agents}[key]
    switches = section.switches if section else ()
    flags = [f"--{key}.{name}" for name in switches]
    yield from description(kind)
    yield f"It is off until {listed(flags, 'or')} is set. {_in_python(kind)}" if flags else _in_python(kind)
    rows = flag_rows(parser, key, switches)
    yield options_table(({name: rows[name] for name in switches} | rows).values())


def text() -> str:
    parser = parse(read_request(["--data.env", "any"])).parser
    parts = [
        INTRODUCTION,
        "## General",
        options_table([*CHOOSING, *flag_rows(parser, "").values(), *PRINTING]),
    ]
    for key in dict.fromkeys([*ORDER.split(), *CALLBACKS]):
        parts += _section(parser, key)
    for heading, where, kind in MAPPINGS:
        fields = options_table(argument_rows(kind, python=False).values(), "Field")
        parts += [f"## {heading}", " ".join([*description(kind), where]), fields]
    return page("Options of fit", parts)
