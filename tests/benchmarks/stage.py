"""Runs a benchmark's command line with tiny budgets, and with its files in the test's folder.

Contenders and trials run in this process, since starting one costs more than their training does here.
"""

import contextlib
import dataclasses
import importlib
import io
import math
import os
import pickle
import pkgutil
import re
import shlex
import shutil
import sys
import time
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil
from PIL import Image

import benchmarks
from benchmarks import curves, floors, launch, report, tasks, trials, workloads
from lightning_rl import cli
from lightning_rl.config.files import flatten
from lightning_rl.config.layers import is_offline, read_request

#: Six rounds, since a steady rate leaves out the first three that learn.
COPIES, ROLLOUT_STEPS, STEPS = 2, 8, 96
EPISODES, EPISODE_STEPS = 2, 10
#: Any policy has this return.
LOW = -1e9
REPLAYING = ("DQN", "SAC", "TQC", "CrossQ", "FlashSAC", "TD3", "AWAC", "DreamerV3")
#: The checkout's folders that real runs write to.
OUTPUTS = (report.RECORDED, report.RESULTS, report.IMAGES)


def brief(args):
    """The options that cut the run of `fit`'s arguments to a few rounds."""
    request = read_request(args)
    config = flatten(request.config)
    model, flags = config["model"], {"steps": STEPS, "threads": 1}
    if model != "VAE" and config.get("eval.every") != 0:
        flags |= {"eval.every": STEPS // 2, "eval.episodes": 1, "eval.max_steps": EPISODE_STEPS}
        flags["eval.video"] = "never"
    if config.get("solved.at") is not None:  # A cut episode loses so little that it could count as solved.
        flags["solved.at"] = -LOW
    if config.get("model.compile"):
        flags["model.compile"] = False
    if is_offline(request.config):
        flags |= {"steps": 4, "data.dataset.episodes": 10 if model == "VAE" else 5}
        if model == "MetaAWAC":
            flags |= {"meta.draws": 1, "meta.episodes": 1}
        return flags
    flags |= {"data.num_envs": COPIES, "data.rollout_steps": ROLLOUT_STEPS}
    if model in REPLAYING:
        flags |= {"data.warmup_steps": 16, "data.buffer_size": 1000, "ratio.updates_per_step": 0.0625}
    if model == "DreamerV3":
        flags |= {"model.length": 4, "model.batch_size": 2, "model.horizon": 2}
        if config.get("report.every") != 0:
            flags |= {"report.every": STEPS, "report.batches": 1}
    for name in ("data.prefill.episodes", "data.pretrain_updates", "vae.first_updates"):
        if name in config:
            flags[name] = 2
    if config.get("continual.method") in ("ewc", "dm"):
        flags["continual.episodes"] = 2
    if config.get("agents.self_play"):
        flags["agents.rating_games"] = 2
    return flags


def small(training):
    """A peer's training, with as many rounds as ours."""
    if training.algorithm == "PPO":
        settings = {"n_steps": ROLLOUT_STEPS, "n_epochs": 1}
    else:
        settings = {"learning_starts": 16, "train_freq": ROLLOUT_STEPS, "gradient_steps": 1}
        settings["buffer_size"] = 1000
    changes = {"steps": STEPS, "settings": training.settings | settings | {"batch_size": 8}}
    if isinstance(training, workloads.Task):
        changes |= {"threshold": LOW, "every": STEPS // 2}
    return dataclasses.replace(training, num_envs=min(training.num_envs, COPIES), **changes)


def call(module, args):
    """What `python -m module` prints."""
    with mock.patch.object(sys, "argv", [module, *args]), contextlib.redirect_stdout(io.StringIO()) as out:
        importlib.import_module(module).main()
    return out.getvalue()


@contextlib.contextmanager
def pool_of_this_process(*_):
    # Pickled all the same, as for the real pool.
    yield SimpleNamespace(map=lambda *job: map(*pickle.loads(pickle.dumps([job[0], *map(list, job[1:])]))))


class Stage:
    """Calling it with arguments runs `program`, and returns the rows of the tables that it printed."""

    def __init__(self, program, monkeypatch, folder):
        self.program, self.patch = program, monkeypatch
        self.recorded, self.results, self.images = (
            folder / x for x in ("recorded", "results", "docs/images")
        )
        #: Further options for each of our runs.
        self.flags = {}
        self.printed = ""
        self._measure, train, draw = launch.measure, trials.train, curves.draw
        make_env, seeds = workloads.Training.make_env, trials.seeds

        # Now, since a later import would keep a patched constant for good.
        for module in pkgutil.iter_modules(benchmarks.__path__):
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(f"benchmarks.{module.name}")

        shutil.copytree(report.RECORDED, self.recorded)
        self.images.mkdir(parents=True)
        self.set(RECORDED=self.recorded, RECORD=self.recorded / "agents.json", RESULTS=self.results)
        self.set(IMAGES=self.images, WORK=folder / "work")
        monkeypatch.setenv("SB3_LOGDIR", str(folder / "sb3"))
        self.set(ENVIRONMENT=dict(os.environ))

        self.set(SCORE_EPISODES=EPISODES, SOLVED_EPISODES=EPISODES)
        for table in (
            workloads.SPEED,
            workloads.SOLVED,
            workloads.RACE,
            workloads.CURVES,
            workloads.DEFAULTS,
        ):
            for name, training in table.items():
                monkeypatch.setitem(table, name, small(training))
        monkeypatch.setattr(
            workloads.Training, "make_env", lambda case: gym.wrappers.TimeLimit(make_env(case), EPISODE_STEPS)
        )
        # Not by --seeds, with which a benchmark leaves out what it does for the docs.
        monkeypatch.setattr(trials, "seeds", lambda *args, **kwargs: seeds(*args, **kwargs)[:1])

        def draw_only_full_lines(panels, path):
            empty = [
                name for x in panels for name, lines in x.lines.items() if not all(y.points for y in lines)
            ]
            assert not empty, f"{path.name} has no points for {empty}."
            draw(panels, path)

        monkeypatch.setattr(curves, "draw", draw_only_full_lines)
        monkeypatch.setattr(launch, "measure", self._measure_here)
        monkeypatch.setattr(trials, "ProcessPoolExecutor", pool_of_this_process)
        monkeypatch.setattr(trials, "train", lambda flags, *rest: train(self.shrunk(flags), *rest))
        monkeypatch.setattr(floors, "read_request", lambda flags: read_request(self.shrunk(flags)))
        monkeypatch.setattr(tasks, "subprocess", SimpleNamespace(run=self._study_here))

    def set(self, **constants):
        """In each of the benchmarks' modules that has them."""
        modules = [module for name, module in sys.modules.items() if name.startswith("benchmarks.")]
        for name, value in constants.items():
            owners = [module for module in modules if hasattr(module, name)]
            assert owners, f"No benchmark has {name}."
            for module in owners:
                self.patch.setattr(module, name, value)

    def shrunk(self, args):
        """`fit`'s arguments, then those that cut the run. A later flag wins."""
        args = list(map(str, args))
        return [*args, *(f"--{name}={str(x).lower()}" for name, x in (brief(args) | self.flags).items())]

    def use_processes(self, *peer_flags):
        """Start and measure contenders as the benchmarks do. A peer's process sees none of our patches."""

        def measure(command, limit=None):
            ours = command[1] == "run.py"
            given = [*command[:2], *self.shrunk(command[2:])] if ours else [*command, *peer_flags]
            return self._measure(given, limit)

        self.patch.setattr(launch, "measure", measure)

    def _measure_here(self, command, limit=None):
        _, script, *args = map(str, command)
        started_at, start, printed = time.time(), time.perf_counter(), ""
        if script == "run.py":
            with contextlib.redirect_stdout(sys.stderr):
                cli.run([*self.shrunk(args), "--mlflow.enabled", "false"])
        else:
            printed = call(args[0], args[1:])
        mib = psutil.Process().memory_info().rss / 2**20
        return launch.Finished(started_at, time.perf_counter() - start, mib, printed)

    def _study_here(self, command, stdout, **_):
        name, *args = command[2:]
        with contextlib.redirect_stdout(stdout):
            cli.run([name, *(self.shrunk(args) if name == "sweep" else args)])

    def __call__(self, arguments=""):
        self.printed = call(f"benchmarks.{self.program}", shlex.split(arguments))
        print(self.printed)
        rows = []
        for table in re.findall(r"(?:^\|.*\n)+", self.printed, re.MULTILINE):
            head, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
            rows += [dict(zip(head, cells, strict=True)) for cells in body]
        return rows

    def column(self, rows, label, heading):
        """By each row's `label`, the finite number that its cell under `heading` begins with."""
        found = {}
        for row in rows:
            match = re.match(r"[-−]?\d[\d,]*(\.\d+)?(e[-+]\d+)?", row[heading])
            assert match, f"There is no number under {heading} in {row}."
            found[row[label]] = float(match[0].replace(",", "").replace("−", "-"))
        assert found and all(map(math.isfinite, found.values()))
        return found

    def pictures(self, folder=None):
        """The names of those in the folder, by default the docs'. None may be blank."""
        paths = [path for path in (folder or self.images).iterdir() if path.suffix in (".png", ".gif")]
        for path in paths:
            with Image.open(path) as image:
                assert np.ptp(np.asarray(image.convert("L"))), f"{path.name} is blank."
        return {path.name for path in paths}


def checkout_outputs():
    return {path: path.stat().st_mtime_ns for folder in OUTPUTS for path in folder.rglob("*")}
