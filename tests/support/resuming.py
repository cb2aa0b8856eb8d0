"""Shared by the tests of resuming."""

import shlex

from lightning_rl.cli import fit as fit_command
from lightning_rl.config.layers import read_request
from tests.support.user_code import StopAt


def fit_with(line, *callbacks):
    args = shlex.split(f"--mlflow.enabled false --run_dir run {line}")
    return fit_command.fit(read_request(args), callbacks)


def stop_at(step, line, *callbacks):
    summary = fit_with(line, StopAt(step), *callbacks)
    assert (summary["status"], summary["env_steps"]) == ("interrupted", step)
