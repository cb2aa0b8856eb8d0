"""The public interface: what belongs to it, and its lines for the snapshot test."""

import argparse
import importlib
import inspect
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import gymnasium
from lightning import Callback

import lightning_rl
from lightning_rl import kit
from lightning_rl.algorithms.advantages import Advantages
from lightning_rl.backend.ranks import Ranks
from lightning_rl.cli import COMMANDS
from lightning_rl.cli.common.lightning_cli import model_parser
from lightning_rl.cli.fit import parse
from lightning_rl.config.files import presets
from lightning_rl.config.layers import read_request
from lightning_rl.config.registry import ALGORITHMS, MODELS, POLICIES
from lightning_rl.config.schema import members
from lightning_rl.core.clock import Clock
from lightning_rl.core.meter import Meter
from lightning_rl.envs import controllers, wrappers
from lightning_rl.features.navigation.navigator import Navigator
from lightning_rl.imports import import_object, path_of, plain
from tools.combinations import verdicts

#: Classes that users are handed and never name, by how they get one.
HANDED = {
    "algorithm.clock": Clock,
    "algorithm.clock.ranks": Ranks,
    "algorithm.meter": Meter,
    "judge(…)": Advantages,
    "load_navigator(…)": Navigator,
}
#: The public methods and attributes, besides Lightning's, torch's and the fields of a record.
MEMBERS = {
    "Algorithm": "refusal build update held_out anneal learn minimize own_parameters report needs policy "
    "policy_options fixed_options learns_as_it_acts extensions clock meter",
    "EnvDataModule": "set_tasks spaces",
    "Extension": "refusal build configure_optimizers observe rewrite penalty snapshot restore "
    "log log_dict fixed_options optimizers name",
    "Policy": "predict latents adapt encode decide initial_state spaces features options preprocess encoder",
    "kit.Bonus": "of_rollout of_transitions scale",
    "kit.Critics": "forward",
    "kit.DeterministicPolicy": "head",
    "kit.GreedyPolicy": "index allowed head epsilon",
    "kit.Rollout": "done",
    "kit.Round": "rollout steps episodes updates",
    "kit.Spaces": "continuous choices masked",
    "kit.SquashedGaussianPolicy": "gaussian head",
    "kit.StochasticPolicy": "distribution action_distribution head",
    "algorithm.clock": "step env_steps updates budget progress ranks",
    "algorithm.clock.ranks": "mean rank size",
    "algorithm.meter": "add",
    "judge(…)": "advantage target value log_prob obs",
    "load_navigator(…)": "set_goal",
}
#: Only the library makes these, so their constructors are not public.
GIVEN = {"Episode", "kit.Rollout", "kit.Round", "kit.Spaces", *HANDED}
RECORDS = {"Episode", "kit.Rollout", "kit.Transitions"}


def public() -> dict[str, Any]:
    named = {name: getattr(lightning_rl, name) for name in dir(lightning_rl)}
    return named | {f"kit.{name}": getattr(kit, name) for name in kit.__all__} | HANDED


def environments() -> list[str]:
    return [name for name in gymnasium.registry if name.startswith("LightningRL/")]


def named_by_path() -> list[Any]:
    """The wrappers and controllers, which configs name by their import paths."""
    return [
        part
        for module in (wrappers, controllers)
        for name, part in vars(module).items()
        if getattr(part, "__module__", "") == module.__name__ and not name.startswith("_")
    ]


def parameters(thing: Any) -> list[inspect.Parameter]:
    if thing is lightning_rl.Extension or (isinstance(thing, type) and issubclass(thing, Exception)):
        return []
    # Keyword-only arguments are for the library's own use.
    listed = inspect.signature(thing).parameters.values()
    return [part for part in listed if part.name != "self" and part.kind != part.KEYWORD_ONLY]


def arguments(thing: Any) -> list[str]:
    shown = (
        part.replace(
            annotation=part.empty, default=part.empty if part.default is part.empty else _Shown(part)
        )
        for part in parameters(thing)
    )
    return list(map(str, shown))


class _Shown:
    """A default, without the addresses and module paths of its `repr`."""

    def __init__(self, parameter: inspect.Parameter) -> None:
        self.value = parameter.default

    def __repr__(self) -> str:
        text = repr(self.value)
        return "…" if "<" in text else text


def members_of(name: str, thing: Any) -> dict[str, Any]:
    """Each one's function, or None for an attribute."""
    names = MEMBERS.get(name, "").split()
    if name in RECORDS:
        names = [*inspect.signature(thing).parameters, *names]
    return {key: value if callable(value := getattr(thing, key, None)) else None for key in names}


def attributes(name: str) -> list[str]:
    """Those that only an instance can show to exist."""
    return [key for key, function in members_of(name, public()[name]).items() if function is None]


def _call_lines(path: str, function: Any) -> Iterator[str]:
    yield path
    for place, argument in enumerate(arguments(function) if function else ()):
        yield f"{path}({argument})" if argument[0] == "*" else f"{path}({place}: {argument})"


def _python_lines() -> Iterator[str]:
    for name, thing in public().items():
        calls = {f"{name}.{key}": function for key, function in members_of(name, thing).items()}
        for path, function in ({name: None if name in GIVEN else thing} | calls).items():
            yield from _call_lines(path, function)
        for base in inspect.getmro(thing)[1:] if isinstance(thing, type) else ():
            if base in public().values() or base in (Callback, ValueError):
                yield f"{name} is a {base.__name__}"


def _option_lines(prefix: str, parser: argparse.ArgumentParser, skip: tuple[str, ...] = ()) -> Iterator[str]:
    for action in parser._actions:
        # These are jsonargparse's own.
        if action.dest.rpartition(".")[2] in ("help", "print_shtab") or action.dest.startswith(skip):
            continue
        hints = members(getattr(action, "_typehint", None))
        literals = [choice for hint in hints if get_origin(hint) is Literal for choice in get_args(hint)]
        for flag in action.option_strings or [f"argument {action.dest}"]:
            yield f"{prefix} {flag} (default {plain(action.default)})"
            yield from (f"{prefix} {flag} {choice}" for choice in action.choices or literals)


def _command_lines() -> Iterator[str]:
    for name in COMMANDS.keys() - {"fit"}:
        module = importlib.import_module(f"lightning_rl.cli.{name.replace('-', '_')}")
        yield from _option_lines(name, module.parser())
    for source in ("--data.env", "--data.dataset"):  # `--trainer` is Lightning's.
        yield from _option_lines("fit", parse(read_request([source, "any"])).parser, ("trainer", "model"))
    for name in ALGORITHMS:
        yield from _option_lines(f"fit --model {name}", model_parser(getattr(lightning_rl, name)))
    yield from (f"fit --model {alias} is {name}" for alias, name in MODELS.items())


def _stored_lines() -> Iterator[str]:
    """Names that configs and checkpoints hold."""
    yield from (f"preset {name}" for name in presets())
    for name in environments():
        yield from _call_lines(f"environment {name}", import_object(str(gymnasium.spec(name).entry_point)))
    yield from (f"path {path}" for path in POLICIES)
    for part in named_by_path():
        yield from _call_lines(f"path {path_of(part)}", part)


def _pairing_lines() -> Iterator[str]:
    return (f"works: {' with '.join(sorted(pair))}" for pair, works in verdicts().items() if works)


def lines() -> set[str]:
    """One fact each, so that an addition leaves the other lines as they are."""
    return {*_python_lines(), *_command_lines(), *_stored_lines(), *_pairing_lines()}
