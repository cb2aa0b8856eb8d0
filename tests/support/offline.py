"""For the tests that learn from data sets."""

import lightning
import numpy as np

from lightning_rl.data.offline import OfflineDataModule


def train_offline(model, dataset, steps, callbacks=(), ckpt_path=None, **data):
    """Train through the Python interface with a bare trainer, and return the trainer."""
    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    trainer = lightning.Trainer(callbacks=list(callbacks), accelerator="cpu", max_epochs=-1, **quiet)
    trainer.fit(model, OfflineDataModule(dataset, steps=steps, seed=0, **data), ckpt_path=ckpt_path)
    return trainer


def columns(dataset):
    """A Minari data set's steps under D4RL's keys."""
    parts = [
        {
            "observations": episode.observations[:-1],
            "next_observations": episode.observations[1:],
            "actions": episode.actions,
            "rewards": episode.rewards,
            "terminals": episode.terminations,
            "timeouts": episode.truncations,
        }
        for episode in dataset
    ]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
