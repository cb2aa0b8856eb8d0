"""`commands.md`: every command but `fit`, from its parser."""

import argparse
import importlib
import re
import textwrap
from collections.abc import Iterator

from lightning_rl.cli import COMMANDS
from lightning_rl.cli.common.options import ENV_HELP
from tools.reference.markdown import block, listed, page, prose, sentence
from tools.reference.rows import DEFAULT, REQUIRED, Row, make_row, options_table

PROGRAM = "lightning-rl"
INTRODUCTION = (
    f"`{PROGRAM} COMMAND --help` lists the same options. `python run.py` and "
    "`python -m lightning_rl` are the same program, and `--version` prints its release."
)
FIT = (
    "Its options are in [Options of fit](options.md), and those under `--model` are in "
    "[Algorithm options](model-options.md)."
)
#: The part of an epilog that stands for the options which choose the environment.
ENVIRONMENT = re.compile(rf"the environment(?: \(default: (.+)\))?:\n{re.escape(ENV_HELP)}")


def _row(action: argparse.Action) -> Row:
    name = " ".join(filter(None, [*action.option_strings, str(action.metavar or "")]))
    notes = f"One of {listed(action.choices, 'or')}." if action.choices else ""
    if action.nargs == 0:  # A switch.
        text = action.help or ""
        return make_row(name, text if DEFAULT.search(text) else f"{text}; default: off", None)
    # Python's releases disagree on whether a positional list that may be empty is `required`.
    required = action.required and action.nargs != "*"
    return make_row(name, action.help, REQUIRED if required else action.default, notes)


def _rows(parser: argparse.ArgumentParser) -> Iterator[Row]:
    actions = [action for action in parser._actions if action.dest != "help"]
    yield from (_row(action) for action in actions if action.help != argparse.SUPPRESS)
    if flags := [action.option_strings[0] for action in actions if action.help == argparse.SUPPRESS]:
        found = ENVIRONMENT.search(parser.epilog or "")
        assert found, "Only the options of `ENV_HELP` may be hidden from --help."
        meaning = "The environment, with the [same meanings as for `fit`](options.md#data)."
        yield Row(", ".join(f"`{flag}`" for flag in flags), prose(found[1] or "as for `fit`"), meaning)


def _epilog(text: str) -> Iterator[str]:
    """Its paragraphs are sentences, or a heading above indented lines."""
    for part in filter(None, map(str.strip, text.split("\n\n"))):
        heading, _, rest = part.partition(":\n")
        if heading.startswith("example"):  # The guides have them, where tests run them.
            continue
        if rest:
            yield from (f"{prose(sentence(heading)).removesuffix('.')}:", block(textwrap.dedent(rest)))
        else:
            yield prose(part)


def _section(name: str) -> Iterator[str]:
    yield from (f"## {name}", prose(COMMANDS[name]))
    if name == "fit":
        yield FIT
        return
    parser = importlib.import_module(f"lightning_rl.cli.{name.replace('-', '_')}").parser()
    program = {"prog": f"{PROGRAM} {name}"}
    yield from (block(parser.usage % program), options_table(_rows(parser)))
    yield from _epilog(ENVIRONMENT.sub("", parser.epilog or "") % program)


def text() -> str:
    return page("Commands", [INTRODUCTION, *(part for name in COMMANDS for part in _section(name))])
