"""One task with a known answer, in each form that a batched simulator may have.

A copy shows its age and its number. Each step pays 1.
Even copies reach a time limit at age 4, and odd ones fail at 3.
"""

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase


class Core:
    def __init__(self, num_envs, device="cpu", sparse=False, nan_at=None):
        self.num_envs, self.device, self.sparse, self.nan_at, self.steps = num_envs, device, sparse, nan_at, 0
        self.number = torch.arange(num_envs, device=device)
        self.age = torch.zeros(num_envs, dtype=torch.long, device=device)
        # Reused, as simulators do.
        self.shown, self.paid = torch.zeros(num_envs, 3, device=device), torch.zeros(num_envs, device=device)

    def show(self):
        self.shown[:, 0], self.shown[:, 1] = self.age, self.number
        self.shown[:, 2] *= self.age > 0
        return self.shown

    def move(self, action):
        assert isinstance(action, torch.Tensor) and action.shape == (self.num_envs, 1)
        assert action.device == self.age.device
        self.steps, self.last_action = self.steps + 1, action
        self.age += 1
        failed, timed_out = (self.age >= 3) & (self.number % 2 == 1), self.age >= 4
        self.paid[:] = failed | timed_out if self.sparse else 1
        self.shown[:, 2] = action[:, 0].tanh() * self.sparse
        if self.steps == self.nan_at:
            self.paid[2] = torch.nan
        return failed, timed_out

    def restart(self, done):
        self.age.masked_fill_(done, 0)


class Rsl(Core):
    """With no `reset`, as rsl_rl's `VecEnv`."""

    num_actions, max_episode_length, cfg = 1, 4, None

    def __init__(self, num_envs, finals=False, **options):
        super().__init__(num_envs, **options)
        self.finals, self.episode_length_buf = finals, self.age

    def get_observations(self):
        return TensorDict({"policy": self.show()}, [self.num_envs])

    def step(self, actions):
        failed, timed_out = self.move(actions)
        extras = {"time_outs": timed_out, "log": {"/terrain/level": self.number.float(), "gain": 2}}
        extras |= {"final_obs": self.get_observations().clone()} if self.finals else {}
        self.restart(done := failed | timed_out)
        return self.get_observations(), self.paid, done.long(), extras


class Saved(Rsl):
    """It has noise and a state of its own."""

    def __init__(self, num_envs, **options):
        super().__init__(num_envs, **options)
        self.generator, self.drift = torch.Generator().manual_seed(3), np.zeros(1)

    def step(self, actions):
        obs, reward, done, extras = super().step(actions)
        self.drift += 0.01
        noise = torch.rand(self.num_envs, generator=self.generator).to(self.device)
        return obs, reward * noise + actions[:, 0].tanh() + self.drift.item(), done, extras

    def state_dict(self):
        return {"age": self.age, "generator": self.generator.get_state(), "drift": self.drift}

    def load_state_dict(self, state):
        self.age.copy_(state["age"])
        self.generator.set_state(state["generator"])
        self.drift = state["drift"]


class Vector(Core, gym.Env):
    """Isaac Lab's form; or with `finals`, ManiSkill's. It declares its mode only if asked to."""

    single_observation_space = gym.spaces.Dict({"policy": gym.spaces.Box(-np.inf, np.inf, (3,))})
    single_action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, num_envs, mode="same_step", finals=False, declared=False, **options):
        super().__init__(num_envs, **options)
        self.mode, self.finals = mode, finals
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode[mode.upper()]} if declared else {}

    def reset(self, *, seed=None, options=None):
        self.pending = torch.zeros_like(self.age, dtype=torch.bool)
        self.restart((options or {}).get("reset_mask", ~self.pending))
        return {"policy": self.show()}, {}

    def step(self, action):
        failed, timed_out = self.move(action)
        info = {"success": timed_out.clone(), "log/age": self.age.clone(), "log": {"gain": torch.tensor(2.0)}}
        if self.mode == "next_step":
            self.restart(self.pending)
            self.paid *= ~self.pending
            failed, timed_out = failed & ~self.pending, timed_out & ~self.pending
            self.pending = failed | timed_out
        elif self.mode == "same_step":
            if self.finals:
                info = {"final_observation": {"policy": self.show().clone()}, "final_info": info} | info
                info["success"] = torch.zeros_like(failed)
            self.restart(failed | timed_out)
        return {"policy": self.show()}, self.paid, failed, timed_out, info


class Arrays(gym.vector.VectorEnv):
    """`Vector` in NumPy."""

    single_observation_space, single_action_space = (
        Vector.single_observation_space,
        Vector.single_action_space,
    )

    def __init__(self, num_envs, **options):
        self.inner, self.num_envs = Vector(num_envs, **options), num_envs

    def reset(self, **options):
        return _arrays(self.inner.reset(**options))

    def step(self, action):
        return _arrays(self.inner.step(torch.from_numpy(action)))


def _arrays(value):
    if isinstance(value, dict):
        return {key: _arrays(part) for key, part in value.items()}
    return tuple(map(_arrays, value)) if isinstance(value, tuple) else value.numpy().copy()


class Native(EnvBase):
    """A TorchRL environment that is a batch."""

    def __init__(self, num_envs, device="cpu"):
        super().__init__(batch_size=[num_envs], device=device)
        self.core = Core(num_envs, device)
        self.observation_spec = Composite(policy=Unbounded((num_envs, 3)), shape=[num_envs])
        self.action_spec, self.reward_spec = Bounded(-1, 1, (num_envs, 1)), Unbounded((num_envs, 1))

    def _reset(self, data):
        every = torch.ones_like(self.core.age, dtype=torch.bool)
        self.core.restart(every if data is None or "_reset" not in data else data["_reset"][:, 0])
        return TensorDict({"policy": self.core.show().clone()}, self.batch_size)

    def _step(self, data):
        failed, timed_out = (flag[:, None] for flag in self.core.move(data["action"]))
        flags = {"done": failed | timed_out, "terminated": failed}
        return TensorDict(
            {"policy": self.core.show().clone(), "reward": self.core.paid[:, None], **flags}, self.batch_size
        )

    def _set_seed(self, seed):
        pass


class Only(Rsl):
    """As Isaac Lab, which allows a process one."""

    made = 0

    def __init__(self, num_envs, **options):
        if Only.made:
            raise RuntimeError("Simulation context already exists.")
        Only.made += 1
        super().__init__(num_envs, **options)


class OnlySaved(Only, Saved):
    pass
