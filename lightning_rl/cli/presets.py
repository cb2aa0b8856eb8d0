"""`presets`: list the bundled presets, or show one."""

import argparse

from lightning_rl.cli import COMMANDS, program
from lightning_rl.cli.config import find_config, presets


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser(
        f"{program()} presets", description=COMMANDS["presets"], allow_abbrev=False
    )
    parser.add_argument("name", nargs="?", help="print this preset's YAML")
    if name := parser.parse_args(args).name:
        print(find_config(name).read_text(encoding="utf-8"), end="")
        return
    known = presets()
    for name, path in known.items():
        # A preset's first line says what it is.
        about = path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ")
        print(f"{name:<{max(map(len, known)) + 2}}{about}")
    print(f"\nTrain one with: {program()} --config NAME")
