"""The parser of every command but `fit`, whose conventions it follows. No torch here."""

import argparse
import difflib
import re
from collections.abc import Callable
from typing import NoReturn

import yaml

from lightning_rl.backend.arguments import FlagParser
from lightning_rl.cli import COMMANDS, program
from lightning_rl.config.layers import split_flags
from lightning_rl.config.scalars import NUMBER, parse_number, with_counts
from lightning_rl.config.schema import Count, Repeats, Whole, broken_rule, members
from lightning_rl.errors import ConfigError, suggest


def number(hint: object) -> Callable[[str], float]:
    """Reads a flag by an annotation of the schema. A whole number may be written as `1e3` or `1k`."""

    def read(text: str) -> float:
        whole = members(hint) == (int,)
        value = with_counts(parse_number(text) if NUMBER.match(text) else text, hint)
        if not isinstance(value, int if whole else int | float):
            raise argparse.ArgumentTypeError(f"must be a {'whole ' * whole}number, but is {text}")
        if broken := broken_rule(hint, value):
            raise argparse.ArgumentTypeError(broken)
        return value

    return read


count, whole, repeats = number(Count), number(Whole), number(Repeats)


def boolean(text: str) -> bool:
    if (value := yaml.SafeLoader.bool_values.get(text.lower())) is None:
        raise argparse.ArgumentTypeError(f"must be true or false, but is {text}")
    return value


class Parser(FlagParser):
    """Its errors are `ConfigError`s. In `epilog`, `%(prog)s` is the command as the user starts it."""

    def __init__(self, command: str, usage: str, epilog: str | None = None) -> None:
        super().__init__(
            f"{program()} {command}",
            f"%(prog)s {usage}",
            COMMANDS[command],
            epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        message = message.replace("expected one argument", "needs a value")
        message = re.sub(r"^argument (\S+): (?=must|needs)", r"\1 ", message)
        raise ConfigError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def parse(self, args: list[str]) -> argparse.Namespace:
        options, rest = self.parse_known_intermixed_args(args)
        for flag in (arg.partition("=")[0] for arg in rest if arg.startswith("--")):
            hint = suggest(flag, self.flags) or f" See {self.prog} --help."
            raise ConfigError(f"There is no option {flag}.{hint}")
        if rest:
            self.error(f"unexpected argument {rest[0]}")
        return options

    def split(self, args: list[str], replaced: dict[str, str]) -> tuple[argparse.Namespace, list[str]]:
        """Our options and `fit`'s. `replaced` maps those of `fit` that do not apply to what does."""
        options, rest = self.parse_known_args(args)
        for name, _ in split_flags(rest):
            if name in replaced:
                raise ConfigError(f"--{name} is for a single run. Use {replaced[name]}.")
            if name == "print_config" or name.endswith((".help", "help-all")):
                raise ConfigError(f"--{name} is an option of the fit command.")
            # Only a near miss: anything else may be an option of fit.
            if close := difflib.get_close_matches(f"--{name}", self.flags, 1, 0.85):
                raise ConfigError(f"There is no option --{name}. Did you mean {close[0]}?")
        return options, rest
