"""Spaces that format 1 read by other rules. Run on that release's package, this stores their checkpoints."""

import functools
import json
from pathlib import Path
from typing import Any

import gymnasium as gym
import lightning
from lightning.pytorch.callbacks import LambdaCallback

import lightning_rl
from tests.parts import Arm, Board, Gates

STORED = Path(__file__).resolve().parents[1] / "stored" / "format_1" / "readings"
READINGS: dict[str, Any] = {
    "unsorted-keys": Arm,
    "transposed-board": functools.partial(Board, (7, 5, 5)),
    "flattened-board": functools.partial(Board, (17, 17, 17)),
    "mask-as-input": functools.partial(Gates, "dict", "observation", lenient=True),
}
options: dict[str, Any] = {
    "model": {"hidden": [2], "epochs": 2, "lr": 0.01, "encoder_kwargs": {"image_features": 2}},
    "data": {"num_envs": 2, "rollout_steps": 8},
}


def answers(policy: lightning_rl.Policy, make: Any) -> list[float]:
    """Its actions on some observations, and its returns."""
    env = make()
    actions = [policy.predict(env.reset(seed=seed)[0])[0] for seed in range(8)]
    flat = [float(x) for action in actions for x in gym.spaces.flatten(env.action_space, action)]
    return flat + [episode.total_reward for episode in lightning_rl.evaluate_policy(policy, make, 3)]


def _store(name: str) -> None:
    path, model = STORED / f"{name}.ckpt", lightning_rl.PPO(**options["model"])

    def save(trainer: lightning.Trainer, *_: Any) -> None:
        if model.clock.step == 32:
            trainer.save_checkpoint(path)

    callbacks: Any = [LambdaCallback(on_train_batch_end=save)]
    trainer = lightning.Trainer(callbacks=callbacks, logger=False, enable_checkpointing=False)
    trainer.fit(
        model, lightning_rl.EnvDataModule(make := READINGS[name], steps=64, seed=0, **options["data"])
    )
    expected = {"before": answers(lightning_rl.load_policy(path), make), "after": answers(model.policy, make)}
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for missing in (name for name in READINGS if not (STORED / f"{name}.ckpt").exists()):
        _store(missing)
