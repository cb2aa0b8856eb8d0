import gymnasium as gym
import numpy as np
import pytest

import lightning_rl as rl
from tests.support.helpers import train


class Signed(gym.Env):
    """One step. The task is to repeat, or with `sign` −1 to invert, the sign shown in its own `slot`."""

    observation_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, continuous):
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(2)
        self.slot, self.sign = 0, 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice([-1, 1])
        # The second task also shows its cue in the first's slot, so learning it undoes the first.
        return np.array([self.cue, self.cue * self.slot], np.float32), {}

    def step(self, action):
        value = action[0] if np.ndim(action) else action - 0.5
        return np.zeros(2, np.float32), float(1 - abs(value - 0.5 * self.cue * self.sign)), True, False, {}


@pytest.mark.heavy
@pytest.mark.parametrize("algorithm", ["discrete", "continuous", "sac"])
def test_each_penalty_keeps_what_plain_fine_tuning_forgets(algorithm):
    def run(method, strength=None):
        if algorithm == "sac":
            model = rl.SAC(lr=2e-2, hidden=[16], batch_size=32, temperature=0.05, auto_temperature=False)
            data = {"steps": 700, "num_envs": 2, "rollout_steps": 8, "warmup_steps": 32}
        else:
            model = rl.PPO(
                lr=2e-2,
                hidden=[],
                epochs=4,
                normalize_observations=False,
                log_std_init=-1,
                entropy_coef=0.05 * (algorithm == "discrete"),
            )
            data = {"steps": 3200, "num_envs": 4, "rollout_steps": 16}
        sequence = rl.TaskSequence(method, strength, data["steps"] // 3, episodes=40)
        tasks = [{"name": "first"}, {"name": "second", "set": {"slot": 1, "sign": -1}}]
        kwargs = {"continuous": algorithm != "discrete"}
        train(
            model,
            Signed,
            callbacks=[rl.Evaluation(every=0), sequence],
            tasks=tasks,
            env_kwargs=kwargs,
            **data,
        )
        assert model.clock.latest["task/second/eval_return"] > 0.7
        return model.clock.latest["continual/forgetting"]

    plain = run("finetune")
    assert plain > 0.25
    assert run("ewc", 30) < plain / 2 and run("dm", 3) < plain / 2
