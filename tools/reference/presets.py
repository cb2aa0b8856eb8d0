"""`presets.md`: the bundled presets, from their files."""

import itertools
from pathlib import Path

from lightning_rl.config.files import presets
from lightning_rl.config.layers import is_offline, read_request
from tools.reference.docstrings import Undocumented
from tools.reference.markdown import page, prose, table

INTRODUCTION = (
    "A preset is a bundled config file: `--config NAME` trains with it, and the command `presets NAME` "
    "prints it. The budget is its `--steps`; one that sets `--solved.at` stops sooner on reaching that score."
)


def _row(name: str, path: Path) -> list[str]:
    comments = itertools.takewhile(lambda x: x.startswith("#"), path.read_text(encoding="utf-8").splitlines())
    lines = [line.lstrip("# ") for line in comments]
    if not (lines and lines[0].endswith(".")):  # The `presets` command prints only that line.
        raise Undocumented(
            f"The preset {name} must begin with a comment whose first line is whole sentences."
        )
    config = read_request(["--config", str(path)]).config
    model, env = config["model"]["class_path"], config["data"].get("env")
    return [
        f"`{name}`",
        prose(" ".join(lines)),
        f"[{model}](model-options.md#{model.lower()})",
        f"`{env}`" if env else "none",
        f"{int(config['steps']):,} {'updates' if is_offline(config) else 'steps'}",
    ]


def text() -> str:
    rows = (_row(name, path) for name, path in sorted(presets().items()))
    header = ["Preset", "Description", "Algorithm", "Environment", "Budget"]
    return page("Presets", [INTRODUCTION, table(header, rows)])
