import shlex
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch

from lightning_rl import EnvDataModule, cli
from lightning_rl.core.batches import Rollout
from lightning_rl.runs.folder import RunFolder

ROOT = Path(__file__).resolve().parents[2]
#: What a preset needs that may be missing. MinAtar is GPL, and dm_control wants Python 3.12 at most.
UNINSTALLED = {"pqn/minatar": "minatar", "sac/dmc": "dm_control", "dreamer/balance": "dm_control"}
#: But for Lightning's advice on a machine that has SLURM.
no_warnings = pytest.mark.filterwarnings("error::UserWarning", "ignore:The `srun` command")


def command(line):
    """Run a command line in this process, raising its errors."""
    cli.run(shlex.split(line))


def fit(line, run_dir="run"):
    """Run `fit` without MLflow, and return the run's folder."""
    command(f"fit --mlflow.enabled false --run_dir {run_dir} {line}")
    return RunFolder(run_dir)


def train(model, env, steps, callbacks=(), seed=0, ckpt_path=None, trainer=None, **data):
    """Train through the Python interface with a bare trainer, and return the trainer."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = quiet | {"accelerator": "cpu", "max_epochs": -1} | (trainer or {})
    saves = any(isinstance(callback, lightning.pytorch.callbacks.Checkpoint) for callback in callbacks)
    trainer = lightning.Trainer(callbacks=list(callbacks), enable_checkpointing=saves, **options)
    trainer.fit(model, EnvDataModule(env, steps=steps, seed=seed, **data), ckpt_path=ckpt_path)
    return trainer


def weights(source):
    """The weights of a model, or of a run folder's last checkpoint."""
    if isinstance(source, RunFolder):
        return torch.load(source.last, weights_only=True)["state_dict"]
    return source.state_dict()


def same_weights(a, b):
    a, b = weights(a), weights(b)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def traced_only():
    """A context in which compiling does everything but Inductor itself, which takes long."""
    return mock.patch("torch._inductor.standalone_compile", lambda graph, *_, **__: torch.no_grad()(graph))


class Watch(lightning.Callback):
    """Keeps every round. `actions` maps a round's number to a function of the trainer to call after it."""

    def __init__(self, actions=None):
        self.rounds, self.actions = [], actions or {}

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.rounds.append(batch)
        self.actions.get(len(self.rounds), lambda trainer: None)(trainer)

    @property
    def episodes(self):
        return [episode for batch in self.rounds for episode in batch.episodes]

    @property
    def rollout(self):
        return Rollout.chain([batch.rollout for batch in self.rounds])

    def pid(self, env):
        """Of the process in which a `Tagged` environment last ended an episode."""
        return int([episode for episode in self.episodes if episode.env == env][-1].logs["pid_max"])


def assert_replay_is_true(replay):
    """Every stored one-step transition of a `Counter` leads to the next step of its own episode."""
    stored = replay.gather(torch.arange(len(replay)).numpy())
    (before,), (after,) = stored.obs.values(), stored.next_obs.values()
    assert torch.equal(after, before + torch.tensor([0, 1]))


def batches(replay, count, progress=0.0):
    return (drawn.batch for drawn in replay.draw(count, progress))
