"""Runs the manual's commands that are not ours: make, pip, MLflow's servers and curl."""

import contextlib
import importlib
import os
import re
import shlex
import subprocess
import sys
import urllib.request
from pathlib import Path
from unittest import mock

import pytest

from tests.benchmarks.test_rehearsals import REHEARSALS
from tests.support.helpers import ROOT
from tests.support.servers import free_port, serving


def output(*line, **options):
    result = subprocess.run(line, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make(*words):
    """In the working folder, with the environment that runs the tests taken as installed."""
    installed = [f"--assume-old={sys.prefix}/{stamp}" for stamp in (".base", ".dev", ".bench")]
    environment = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "ARGS")}
    return output("make", "-f", ROOT / "Makefile", f"VENV={sys.prefix}", *installed, *words, env=environment)


def check_benchmark(name, *args):
    """Its own test runs it with a tiny budget, so only its flags are left to check."""

    def parse_and_stop(parser):
        assert not parser.parse_known_args(args)[1]
        raise StopIteration

    assert name in REHEARSALS, f"No test runs benchmarks.{name}."
    if args:
        benchmark = importlib.import_module(f"benchmarks.{name}")
        with mock.patch("argparse.ArgumentParser.parse_args", parse_and_stop), pytest.raises(StopIteration):
            benchmark.main()


def check_words(code):
    """For a command in a sentence."""
    if code.startswith("make "):
        assert f"\n{code.split()[1]}:" in (ROOT / "Makefile").read_text(), code
    elif found := re.match(r"python -m benchmarks\.(.*)", code):
        check_benchmark(*shlex.split(found[1]))


class OtherPrograms(contextlib.ExitStack):
    """Servers get a free port in place of the page's, and run until this is closed."""

    def run(self, line):
        program, *words = shlex.split(line)
        getattr(self, program)(*words)

    def make(self, target, *settings):
        if target == "run":
            Path("run.py").symlink_to(ROOT / "run.py")
            assert "Run solved" in make(target, "ARGS=--mlflow.enabled false --eval.video never")
        else:  # These install packages or start the tests, so a test can only expand their recipes.
            assert "uv pip install" in make("--dry-run", "-C", ROOT, "VENV=new", target, *settings)
            if settings:
                environment = os.environ | dict(setting.split("=") for setting in settings)
                line = "uv pip install --dry-run --offline torch"
                output(sys.executable, "-m", *line.split(), env=environment)

    def pip(self, verb, *words):
        """It resolves against what is installed, since tests reach no registry and change no environment."""
        flags = ("--dry-run", "--no-index", "--no-build-isolation")
        printed = output(
            sys.executable, "-m", "pip", verb, *flags, *words, cwd=ROOT, stdin=subprocess.DEVNULL
        )
        provided = re.findall(r"^(\w+) =", (ROOT / "setup.cfg").read_text(), re.MULTILINE)
        assert "Would install lightning_rl" in printed and set(re.findall(r"\w+", words[-1])) <= set(provided)

    def python(self, flag, module, *args):
        check_benchmark(module.removeprefix("benchmarks."), *args)

    def mlflow(self, *words):
        self.port = free_port()
        self.enter_context(serving(["mlflow", *words, "--port", str(self.port), "--workers", "1"], self.port))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://127.0.0.1:{self.port}/health").close()

    def curl(self, address, *words):
        address = re.sub(r"(?<=127\.0\.0\.1:)\d+", str(self.port), address)
        self.answer = output("curl", "--fail", "--noproxy", "*", address, *words)
