"""`python.md`: the public names, from their signatures and docstrings."""

import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium
from lightning import Callback

import lightning_rl
from lightning_rl.config.registry import ALGORITHMS, CALLBACKS
from lightning_rl.config.schema import defaults_of
from lightning_rl.imports import import_object, path_of
from tools import interface
from tools.reference import models
from tools.reference.docstrings import Undocumented, description, of_arguments, of_attributes
from tools.reference.markdown import listed, page, prose, table
from tools.reference.rows import REQUIRED, Row, argument_rows, defaults, make_row, options_table

INTRODUCTION = (
    "These names are in `lightning_rl`, or in `lightning_rl.kit` where they begin with `kit.`, and "
    "`help(NAME)` prints the same text. Other modules, members and keyword-only arguments are private.\n\n"
    "Many arguments are also [options of `fit`](options.md), so their text may name flags, and says `null` "
    "for `None`. The *budget* is the datamodule's `steps`, and a *round* is one Lightning batch: a rollout "
    "with the updates that follow it."
)
HANDED = "Objects that you are handed"
HEADINGS = ["Data and policies", "Algorithms", "Callbacks", "Errors", "Writing your own", HANDED]
WRAPPERS = "Name a wrapper in `--data.wrappers`, and a controller wherever a function may act as a policy."
ENVIRONMENTS = "Name one in `--data.env`, and give its arguments in `--data.env_kwargs`."


def _heading(name: str, thing: Any) -> str:
    if name in interface.HANDED:
        return HANDED
    if name.startswith("kit.") or name in ("Algorithm", "Extension"):
        return "Writing your own"
    kinds = {"Algorithms": lightning_rl.Algorithm, "Callbacks": Callback, "Errors": Exception}
    bases = inspect.getmro(thing) if isinstance(thing, type) else ()
    return next((heading for heading, base in kinds.items() if base in bases), "Data and policies")


def _passed_on(thing: Any) -> str | None:
    """The meaning of `**kwargs`, where they are options that another page has."""
    name = thing.__name__
    if name in ALGORITHMS:
        names, link = list(models.rows_of(thing)), f"model-options.md#{name.lower()}"
    elif key := next((key for key, section in CALLBACKS.items() if section.name == name), None):
        names, link = list(defaults_of(thing)), f"options.md#{key}"
    else:
        return None
    own = defaults(thing)
    return f"Its [other options]({link}): {listed(x for x in names if x not in own)}."


def _call(name: str, thing: Any) -> Iterator[str]:
    """Its signature, its description and the table of its arguments."""
    rows, values, shown = list(argument_rows(thing).values()), defaults(thing), []
    for part in interface.parameters(thing):
        if part.kind in (part.VAR_POSITIONAL, part.VAR_KEYWORD):
            shown.append(starred := "*" * (1 + (part.kind == part.VAR_KEYWORD)) + part.name)
            text = of_arguments(thing).get(part.name)
            meaning = _passed_on(thing) or make_row(f"{name}({starred})", text, REQUIRED).meaning
            rows.append(Row(f"`{starred}`", "", meaning))
        else:
            value = values[part.name]
            shown.append(part.name if value is REQUIRED else f"{part.name}={value!r}")
    yield f"`{name}({', '.join(shown)})`" + ", a class method" * inspect.ismethod(thing)
    yield from (*description(thing), options_table(rows, "Argument"))


def _attributes(name: str, thing: Any) -> Iterator[str]:
    texts, given, names = of_attributes(thing), of_arguments(thing), interface.attributes(name)
    if missing := [key for key in names if not (texts.get(key) or given.get(key))]:
        raise Undocumented(f"{name}'s docstring needs {listed(missing)} under `Attributes:`.")
    yield table(["Attribute", "Meaning"], ([f"`{key}`", prose(texts[key])] for key in names if key in texts))
    if kept := [key for key in names if key not in texts]:
        yield f"It keeps {listed(kept)} as {'attributes' if kept[1:] else 'an attribute'}."


def _entry(name: str, thing: Any) -> Iterator[str]:
    # The function's own heading has the anchor that `name` would give.
    yield f"### The result of {name.removesuffix('(…)')}" if name.endswith("(…)") else f"### {name}"
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    yield from description(thing) if name in interface.GIVEN or is_error else _call(name, thing)
    yield from _attributes(name, thing)
    for key, function in interface.members_of(name, thing).items():
        if function is not None:
            owner = thing.__name__ if name.endswith("(…)") else name
            yield from (f"#### {owner}.{key}", *_call(key, function))


def _environments() -> Iterator[str]:
    """Ids that differ only in their arguments share the first one's table."""
    first: dict[str, str] = {}
    for name in interface.environments():
        spec = gymnasium.spec(name)
        kind = import_object(entry := str(spec.entry_point))
        yield f"### {name}"
        if first.setdefault(entry, name) != name:
            yield f"`{first[entry]}` with {listed(f'{key}={value!r}' for key, value in spec.kwargs.items())}."
            continue
        _, *parts = _call(name, kind)
        yield from parts
        if spec.max_episode_steps:
            yield f"An episode is truncated after {spec.max_episode_steps} steps."


def text() -> str:
    parts = [INTRODUCTION]
    for heading in HEADINGS:
        chosen = [
            (name, thing) for name, thing in interface.public().items() if _heading(name, thing) == heading
        ]
        parts += [f"## {heading}", *(part for pair in chosen for part in _entry(*pair))]
    parts += ["## Wrappers and controllers", WRAPPERS]
    for thing in interface.named_by_path():
        parts += [f"### {thing.__name__}", *_call(path_of(thing), thing)]
    return page("Python API", [*parts, "## Built-in environments", ENVIRONMENTS, *_environments()])
