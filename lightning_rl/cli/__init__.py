"""The command line. A command is a module with `main(args)`, imported only when it runs."""

import contextlib
import gc
import importlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning_rl.backend.sentinel import guarded
from lightning_rl.errors import ConfigError, LightningRLError, notices, suggest
from lightning_rl.imports import allow_local_imports
from lightning_rl.runs.credentials import hide
from lightning_rl.version import __version__

COMMANDS = {
    "fit": "Train an agent, or resume a run (the default command).",
    "evaluate": "Score or watch a trained policy.",
    "export": "Write a policy as ONNX or .pt2, or register it in MLflow.",
    "record": "Write a Minari data set of a policy's, random or mixed play.",
    "sweep": "Train over seeds and a grid of options.",
    "tune": "Search for hyperparameters with Optuna.",
    "compare": "Compare sweeps or runs, with intervals and curves.",
    "check-env": "Check an environment and measure its speed.",
    "presets": "List the bundled presets.",
    "sync": "Deliver a run folder to MLflow.",
}


def program() -> str:
    """How the user started us, for the commands that we suggest."""
    name = Path(sys.argv[0]).name
    return {"run.py": f"python {sys.argv[0]}", "__main__.py": "python -m lightning_rl"}.get(
        name, "lightning-rl"
    )


def _overview() -> str:
    lines = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: {program()} [COMMAND] [OPTIONS]\n\n{lines}\n\n"
        f"With no arguments, trains the preset ppo/cartpole. For options: {program()} COMMAND --help"
    )


def run(args: Sequence[str]) -> None:
    """Run one command, raising its errors."""
    args = list(args)
    if args[:1] in (["-h"], ["--help"]):
        print(_overview())
    elif args == ["--version"]:
        print(f"lightning_rl {__version__}")
    else:
        command = "fit" if not args or args[0].startswith("-") else args.pop(0)
        if command not in COMMANDS:
            hint = (
                f" For a preset or file, pass --config {command}." if "/" in command or "." in command else ""
            )
            raise ConfigError(f"There is no command {command}.{hint or suggest(command, COMMANDS)}")
        allow_local_imports()
        importlib.import_module(f"{__name__}.{command.replace('-', '_')}").main(args)


def main() -> None:
    """Our errors become a message and an exit code."""
    try:
        with as_program(), guarded():
            run(sys.argv[1:])
    except LightningRLError as error:
        print(hide(f"Error: {error}"), *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)


@contextlib.contextmanager
def as_program() -> Iterator[None]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        # As when it is redirected on Windows, where it cannot encode a λ or a −.
        sys.stdout.reconfigure(errors="backslashreplace")
    notices.addHandler(logging.StreamHandler(_Stderr()))
    notices.propagate = False
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.collect()  # Closed environments, of which ALE's bindings would else report a leak.
        gc.freeze()  # Spares the interpreter's exit a second's walk over torch's objects.


class _Stderr:
    """Whatever `sys.stderr` is now: the progress bar swaps it, to print above itself."""

    def write(self, text: str) -> int:
        return sys.stderr.write(text)

    def flush(self) -> None:
        sys.stderr.flush()
