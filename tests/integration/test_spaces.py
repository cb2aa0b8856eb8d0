"""Any space: generated ones must run, and a cue must be learned through each kind."""

import enum
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces as S
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_rl import DQN, PPO, SAC, TD3, Checkpoints, evaluate_policy, load_policy
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.spaces import Layout, Spaces
from tests.support.envs import Cue
from tests.support.helpers import train
from tests.support.spaces import ACTIONS, boxes, integers, keys, learned, quick_ppo

images = st.builds(
    lambda sides, channels, order: S.Box(
        0, 255, [sides, (*sides, channels), (channels, *sides)][order], np.uint8
    ),
    st.tuples(st.integers(5, 70), st.integers(5, 70)),
    st.integers(1, 4),
    st.integers(0, 2),
)


def nested(leaves):
    return st.recursive(
        leaves,
        lambda part: (
            st.lists(part, min_size=1, max_size=3).map(S.Tuple)
            | st.dictionaries(keys, part, min_size=1, max_size=3).map(
                lambda parts: S.Dict(list(parts.items()))
            )
        ),
        max_leaves=4,
    )


class Sampled(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        return self.observation_space.sample(), np.float32(self.t), self.t == 3, False, {}


@pytest.mark.heavy
@pytest.mark.filterwarnings("error:.*Casting input")
@settings(
    max_examples=30, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(nested(boxes() | integers | images), nested(boxes() | integers), st.integers(1, 2), st.booleans())
def test_generated_spaces_train_and_get_only_valid_actions(observation, action, stack, recurrent):
    spaces = Spaces(Layout(observation), Layout(action))
    restored = Spaces.from_description(json.loads(json.dumps(spaces.describe())))
    assert (restored.observation.space, restored.action.space) == (observation, action)
    common = {"hidden": [4], "frame_stack": stack, "batch_size": 4}
    models = [PPO(epochs=1, log_std_init=2, recurrent=recurrent, memory_size=4, **common)]
    models += [kind(**common) for kind in (DQN, TD3 if recurrent else SAC) if kind.refusal(spaces) is None]
    for model in models:
        replay = {"warmup_steps": 8, "buffer_size": 20} if model.needs.replay else {}
        train(model, lambda: Sampled(observation, action), 16, num_envs=2, rollout_steps=4, **replay)
        assert model.clock.updates > 0
        assert action.contains(model.policy.predict(observation.sample(), deterministic=False)[0])
        batch = gym.vector.utils.batch_space(observation, 3).sample()
        assert gym.vector.utils.batch_space(action, 3).contains(model.policy.predict(batch)[0])


@pytest.mark.parametrize(
    ("model", "kind", "message"),
    [
        (DQN, "asymmetric", "needs discrete actions. Use SAC"),
        (DQN, "mixed", "Use PPO"),
        (TD3, "discrete", "needs continuous actions. Use PPO, DQN or SAC"),
        (TD3, "infinite", "needs finite action bounds. Use PPO"),
    ],
)
def test_an_algorithm_that_cannot_serve_a_space_names_one_that_can(model, kind, message):
    with pytest.raises(ConfigError, match=message):
        train(model(), lambda: Cue(action_space=ACTIONS[kind][0]), 10, buffer_size=10)


def test_a_space_of_no_fixed_size_is_refused():
    with pytest.raises(ConfigError, match=r"space\['items'\] is a Sequence"):
        Layout(S.Dict(items=S.Sequence(S.Discrete(2))))


class Masked(gym.Env):
    """Pays the action's number for two steps. Two of four are allowed, and none once it is over."""

    action_space = S.Discrete(4, start=1)

    def __init__(self, way, stuck=False):
        self.way, self.stuck = way, stuck
        parts = {"action_mask": S.MultiBinary(4)} if way == "observation" else {}
        self.observation_space = S.Dict(t=S.Discrete(3), **parts)
        if way == "method":
            self.action_masks = lambda: self.mask.tolist()

    def show(self):
        self.mask = self.np_random.permutation([1, 1, 0, 0]).astype(np.int8) * (self.t < 2 - self.stuck)
        mask = {"action_mask": self.mask}
        return {"t": self.t} | (mask if self.way == "observation" else {}), mask if self.way == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action):
        assert self.mask[action - 1]
        best, self.t = action - 1 == self.mask.nonzero()[0].max(), self.t + 1
        observation, info = self.show()
        return observation, float(best), self.t == 2, False, info


@pytest.mark.parametrize("way", ["observation", "info", "method"])
def test_masks_are_obeyed_in_warm_up_training_and_prediction(way):
    for model, data in ((quick_ppo(), {}), (DQN(lr=3e-3, hidden=[32], n_step=1), {"warmup_steps": 128})):
        assert learned(model, lambda: Masked(way), 768, **data) == 2
        mask = np.array([0, 1, 0, 0])
        observation = {"t": 0, "action_mask": mask}
        assert model.policy.predict(observation, action_masks=None if way == "observation" else mask)[0] == 2


def test_a_mask_that_allows_nothing_is_a_fault():
    with pytest.raises(TrainingError, match="allows nothing"):
        train(PPO(), lambda: Masked("info", stuck=True), 10)


class Wide(nn.Module):
    def __init__(self, shapes, width):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(shapes["observation"][0], width), nn.BatchNorm1d(width))

    def forward(self, inputs):
        return self.net(inputs["observation"])


def test_an_encoder_by_class_path_is_trained_and_acts_in_evaluation_mode(monkeypatch):
    def noting(self, inputs, forward=Wide.forward):
        passes.add((torch.is_grad_enabled(), self.net[1].training))
        if not initial:
            initial.extend(param.detach().clone() for param in self.parameters())
        return forward(self, inputs)

    passes, initial = set(), []
    monkeypatch.setattr(Wide, "forward", noting)
    model = DQN(encoder="tests.integration.test_spaces.Wide", encoder_kwargs={"width": 5}, target_every=10)
    assert learned(model, Cue, 512, num_envs=1, warmup_steps=64, buffer_size=500) == 1
    assert model.policy.features == 5
    assert not any(map(torch.equal, model.policy.encoder.parameters(), initial))
    evaluate_policy(model.train().policy, Cue)
    assert passes == {(True, True), (False, False)}  # In train mode exactly when it takes gradients.
    with pytest.raises(ConfigError, match=r"The encoder tests.integration.test_spaces.Wide must.*width"):
        train(PPO(encoder=Wide), Cue, 8)


class Part(enum.StrEnum):
    ARM = "arm"


def test_enum_keys_are_saved_as_plain_ones_and_other_keys_refused():
    space = S.Dict({Part.ARM: S.Discrete(2)})
    train(PPO(epochs=1), lambda: Sampled(space, space), 8, [Checkpoints()], rollout_steps=1)
    assert space.contains(load_policy(".").predict({Part.ARM: 1})[0])
    with pytest.raises(ConfigError, match="neither text nor a whole number"):
        Layout(S.Dict({(1, 2): S.Discrete(2)}))


def test_the_default_buffer_shrinks_to_fit_images():
    space = S.Box(0, 255, (96, 96, 3), np.uint8)
    trainer = train(DQN(), lambda: Sampled(space, S.Discrete(2)), 1)
    assert trainer.datamodule.replay.capacity == 2**31 // (96 * 96 * 3)


def test_evaluation_refuses_a_discrete_space_with_another_start():
    train(model := PPO(epochs=1), lambda: Sampled(S.Discrete(3), S.Discrete(2)), 8, rollout_steps=1)
    with pytest.raises(ConfigError, match="start=50"):
        evaluate_policy(model.policy, lambda: Sampled(S.Discrete(3, start=50), S.Discrete(2)))
