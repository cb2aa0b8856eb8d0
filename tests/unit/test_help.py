import subprocess
import sys

import pytest

from lightning_rl.cli import COMMANDS
from lightning_rl.config.files import presets
from lightning_rl.errors import ConfigError
from tests.support.helpers import ROOT, command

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


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate", "are required: RUN"),
        ("evaluate run --epsiodes 3", "There is no option --epsiodes. Did you mean --episodes"),
        ("export run other", "Unexpected argument other"),
        ("export run --mlflow.enabled maybe", "--mlflow.enabled must be true or false, but is maybe"),
        ("compare run --mlflow.enabled 0", "--mlflow.enabled must be true or false, but is 0"),
        ("record random --output a-v0 --episodes 1.5", "--episodes must be a whole number"),
        (f"record {__file__} --output a-v0 --checkpoint best", "is one checkpoint already"),
        ("tune --space s --trials -1e1", "--trials must be at least 1, but is -10"),
        ("sync run --mlflow.tracking_uri", "--mlflow.tracking_uri needs a value"),
        ("check-env x --mlflow.experiment ' '", "--mlflow.experiment needs a name"),
        ("presets --all", "There is no option --all"),
    ],
)
def test_every_command_refuses_bad_input_alike(line, message):
    with pytest.raises(ConfigError, match=message):
        command(line)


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
