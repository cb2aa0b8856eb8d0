"""`presets`: list the bundled presets, or show one."""

from lightning_rl.cli import program
from lightning_rl.cli.common.parser import Parser
from lightning_rl.config.files import find_config, presets


def parser() -> Parser:
    parser = Parser("presets", "[NAME]")
    parser.add_argument(
        "name", nargs="?", metavar="NAME", help="print the YAML of this preset; default: list them all"
    )
    return parser


def main(args: list[str]) -> None:
    if name := parser().parse(args).name:
        print(find_config(name).read_text(encoding="utf-8"), end="")
        return
    known = presets()
    for name, path in known.items():
        # A preset's first line says what it is.
        about = path.read_text(encoding="utf-8").splitlines()[0].lstrip("# ")
        print(f"{name:<{max(map(len, known)) + 2}}{about}")
    print(f"\nTrain one with: {program()} --config NAME")
