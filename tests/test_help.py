import subprocess
import sys

import pytest

from lightning_rl.cli import COMMANDS
from lightning_rl.cli.config import presets
from tests.helpers import ROOT, command

SHOW_EVERY_HELP = """
import contextlib, sys
from lightning_rl import cli
for args in [["--help"], ["presets"], *([name, "--help"] for name in cli.COMMANDS)]:
    with contextlib.suppress(SystemExit):
        cli.run(args)
    heavy = {"torch", "mlflow", "lightning", "optuna", "matplotlib", "scipy", "onnx"} & sys.modules.keys()
    assert not heavy, f"{args} imported {heavy}"
"""


def test_help_and_presets_import_nothing_slow():
    done = subprocess.run([sys.executable, "-c", SHOW_EVERY_HELP], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage:") == len(COMMANDS) + 1


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_fits_a_screen(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "110")
    try:
        command(f"{name} --help")
    except SystemExit as stop:
        assert stop.code == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("usage:") and name in lines[0]
    assert len(lines) <= 50
    assert max(map(len, lines)) <= 110


def test_the_overview_lists_every_command(capsys):
    command("--help")
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert listed == list(COMMANDS)


def test_presets_lists_each_with_a_description(capsys):
    command("presets")
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)
    assert "ppo/cartpole" in presets()
    for name, path in presets().items():
        assert path.read_text().startswith(f"# {rows[name]}\n")
