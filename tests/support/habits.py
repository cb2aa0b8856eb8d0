"""What a Lightning user might write, by import path."""

import gymnasium as gym
import lightning
import numpy as np
import torch
from gymnasium import spaces

import lightning_rl as rl
from lightning_rl import kit
from tests.support.envs import BOX, Constant


class Scripted(Constant):
    """Its evaluation copies pay `pays[k]` a step in the k-th evaluation, of one episode."""

    def __init__(self, pays=(0, 1, 5, 3, 2, 1, 9, 9, 9, 9, 9)):
        super().__init__()
        self.pays = pays

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.pays[min(Position.step // 32, len(self.pays) - 1)]), *rest


class Position(lightning.Callback):
    """Tells `Scripted` where the run is."""

    step = 0

    def on_fit_start(self, trainer, model):
        Position.step = model.clock.step

    def on_train_batch_start(self, trainer, model, *args):
        Position.step = model.clock.step


class Talker(lightning.Callback):
    def on_train_batch_end(self, trainer, model, *args):
        self.log("callback/step", model.clock.step)
        self.log("callback/mean", model.clock.step, on_step=False, on_epoch=True)
        if model.clock.step == 24:
            self.log_dict({"callback/once": torch.tensor(7.0)})

    def on_validation_epoch_end(self, trainer, model):
        self.log("callback/doubled", 2 * trainer.callback_metrics["eval/return"])


class TalkingPPO(rl.PPO):
    def step(self, *args):
        results = super().step(*args)
        self.log("model/policy_loss", results["loss/policy"])
        self.log("model/constant", 3)
        return results


class Decay(rl.Extension):
    """Adds weight decay, and learns a number of its own."""

    fixed_options = frozenset({"width"})

    def __init__(self, strength: float = 0.1, width: int = 1):
        super().__init__()
        self.strength, self.own = strength, torch.nn.Parameter(torch.ones(width))

    def configure_optimizers(self):
        return [kit.Adam([self.own], 0.01)]

    def rewrite(self, algorithm, batch):
        algorithm.minimize(self.own.sum(), self.optimizers[0])
        self.log_dict({"decay/strength": self.strength, "decay/lr": self.optimizers[0].param_groups[0]["lr"]})
        return batch

    def penalty(self, params):
        return None if params[0] is self.own else self.strength * sum(x.square().sum() for x in params)


class Bare(rl.Extension):
    pass


class PayForOne(kit.Bonus):
    def of_rollout(self, algorithm, rollout):
        return self.scale * (rollout.action[..., 0] == 1)


class PayForOneWhenDrawn(kit.Bonus):
    def of_transitions(self, algorithm, steps):
        return self.scale * (steps.action[:, 0] == 1)


class Reporter(gym.Env):
    """Every third episode succeeds at its last step. The others claim it too early, or say nothing."""

    observation_space, action_space = BOX, spaces.Discrete(2)

    def __init__(self, key="is_success"):
        self.key, self.episode = key, -1

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {self.key: True, "reward_run": 100.0}

    def step(self, action):
        self.episode += self.t == 0
        self.t += 1
        info = {"reward_run": 1.0, "stats": {"speed": np.float32(self.t), "name": "x"}, "other": 5}
        if (self.episode % 3, self.t) in ((0, 4), (1, 2)):
            info[self.key] = np.True_
        return np.zeros(1, np.float32), 0.0, self.t == 4, False, info


class Tempted(gym.Env):
    """One step. Action 0 pays, and action 1 succeeds."""

    observation_space, action_space = BOX, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action == 0), True, False, {"success": float(action == 1)}
