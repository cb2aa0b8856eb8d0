"""Training, `predict`, export and a recorded data set agree on generated spaces, encoders and wrappers."""

import copy
import functools
import tempfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces as S
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import lightning_rl as rl
from lightning_rl.data.datasets.opening import open_table
from lightning_rl.export import formats
from lightning_rl.export.graph import PolicyGraph
from lightning_rl.spaces import Layout
from tests.support.helpers import train
from tests.support.offline import train_offline
from tests.support.spaces import boxes, integers, keys

STEPS = 3
odd_keys = keys | st.sampled_from([".", "%7", "7", -1, "a/b", "_index_0", "\n", "observation"])
boards = st.builds(
    lambda shape, dtype: S.Box(0, 1, shape, dtype),
    st.permutations([5, 5, 7]).map(tuple),
    st.sampled_from([np.uint8, np.bool_, np.float32]),
)
narrow = st.builds(S.Discrete, st.integers(1, 4), start=st.integers(0, 9), dtype=st.just(np.int16))


def nested(leaves, fillers=st.nothing()):  # noqa: B008
    def parents(part):
        named = st.dictionaries(odd_keys, part, min_size=1, max_size=3)
        return st.lists(part, min_size=1, max_size=3).map(S.Tuple) | named.map(
            lambda x: S.Dict(list(x.items()))
        )

    def has_numbers(space):
        if isinstance(space, S.Dict | S.Tuple):
            return any(map(has_numbers, space.values() if isinstance(space, S.Dict) else space))
        return not isinstance(space, S.Text)

    return st.recursive(leaves | fillers, parents, max_leaves=4).filter(has_numbers)


def reversed_keys(space):
    if isinstance(space, S.Dict):
        return S.Dict([(key, reversed_keys(part)) for key, part in reversed(space.spaces.items())])
    return S.Tuple(map(reversed_keys, space)) if isinstance(space, S.Tuple) else space


def per_leaf(space, function):
    """`function` of every leaf, in the space's structure. The order of its keys does not matter."""
    if isinstance(space, S.Dict):
        return {key: per_leaf(space[key], function) for key in sorted(space.spaces, key=repr)}
    return tuple(per_leaf(x, function) for x in space) if isinstance(space, S.Tuple) else function(space)


def options_of(leaf):
    return Layout(leaf).leaves[0].counts if not isinstance(leaf, S.Box) else []


class World(gym.Env):
    """Shows noise, insists on its masks, and pays a number that depends on every part of the action."""

    def __init__(self, observation, action, masks, flipped=False):
        turn = reversed_keys if flipped else copy.deepcopy
        self.shown, self.action_space, self.masks = copy.deepcopy(observation), turn(action), masks
        self.observation_space, layout = turn(observation), Layout(self.action_space)
        self.layout = layout
        if masks == "observation":
            flags = S.MultiBinary(sum(sum(leaf.counts) for leaf in layout.leaves if leaf.kind == "discrete"))
            self.observation_space = S.Dict(seen=self.observation_space, action_mask=flags)
        if masks == "parts":
            self.action_masks = lambda: self.open

    def sample(self, leaf):
        leaf.seed(int(self.np_random.integers(2**30)))
        return leaf.sample()

    def allow(self, leaf):
        if not (counts := options_of(leaf)):
            return None
        return np.concatenate([self.np_random.permutation(count) < max(count - 1, 1) for count in counts])

    def look(self):
        observation, self.open = per_leaf(self.shown, self.sample), per_leaf(self.action_space, self.allow)
        if self.masks in (None, "parts"):
            return observation, {}
        flat = {"action_mask": np.concatenate([x for x in self.layout.flatten(self.open) if x is not None])}
        return ({"seen": observation} | flat, {}) if self.masks == "observation" else (observation, flat)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action), action
        parts, reward = (
            zip(self.layout.leaves, *map(self.layout.flatten, (action, self.open)), strict=True),
            0.0,
        )
        for leaf, part, open_ in parts:
            if self.masks and open_ is not None:
                assert open_[np.ravel(part - leaf.low) + np.cumsum([0, *leaf.counts[:-1]])].all()
            reward += np.sin(np.asarray(part, float) + sum(repr(leaf.path).encode())).sum()
        self.t += 1
        observation, info = self.look()
        return observation, float(reward), False, self.t == STEPS, info


class Taped(gym.Wrapper):
    """Keeps each episode's observations, masks and actions."""

    def __init__(self, env, tape):
        super().__init__(env)
        self.tape = tape

    def see(self, observation, info):
        has_method = self.env.has_wrapper_attr("action_masks")
        self.seen = (
            observation,
            self.env.get_wrapper_attr("action_masks")() if has_method else info.get("action_mask"),
        )

    def reset(self, **kwargs):
        self.see(*(result := self.env.reset(**kwargs)))
        self.tape.append(episode := [])
        self.episode = episode
        return result

    def step(self, action):
        self.episode.append((*self.seen, copy.deepcopy(action)))
        result = self.env.step(action)
        self.see(result[0], result[4])
        return result


class Encoder(nn.Module):
    def __init__(self, shapes, pictures):
        super().__init__()
        self.names = list(shapes)
        self.parts = nn.ModuleList(
            nn.Sequential(nn.Conv2d(shape[0], 2, 1), nn.Flatten()).to(memory_format=torch.channels_last)
            if pictures and len(shape) == 3
            else nn.Flatten()
            for shape in shapes.values()
        )
        self.head = nn.Sequential(nn.LazyLinear(6), nn.BatchNorm1d(6), nn.Dropout(0.5))

    def forward(self, inputs):
        return self.head(
            torch.cat([part(inputs[x]) for x, part in zip(self.names, self.parts, strict=True)], 1)
        )


encoders = st.just({}) | st.fixed_dictionaries(
    {
        "encoder": st.just(Encoder),
        "encoder_kwargs": st.fixed_dictionaries({"pictures": st.booleans()}),
        "keep_shapes": st.booleans(),
    }
)
WRAPPERS = {
    "none": lambda env: env,
    "rewards": lambda env: gym.wrappers.TransformReward(env, np.sign),
    "normalised": lambda env: gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(env)),
}
VECTORS = {
    "single": lambda make: make(),
    "sync": lambda make: gym.vector.SyncVectorEnv([make] * 2),
}


def assert_same_action(layout, got, wanted):
    for leaf, a, b in zip(layout.leaves, layout.flatten(got), layout.flatten(wanted), strict=True):
        assert (np.shape(a), np.asarray(a).dtype) == (leaf.shape, leaf.dtype)
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), atol=2e-3, rtol=2e-3)


def agree(observation, action, masks, encoder, stack, wrapper, vector, suffix):
    layout, tape = Layout(action), []
    masks = masks if any(leaf.kind == "discrete" for leaf in layout.leaves) else None
    world = functools.partial(World, observation, action, masks)

    def make(flipped=False):
        return VECTORS[vector](lambda: Taped(WRAPPERS[wrapper](world(flipped)), tape))

    def returns(policy, env):
        return [episode.total_reward for episode in rl.evaluate_policy(policy, env, 2)]

    with tempfile.TemporaryDirectory() as folder:
        model = rl.PPO(epochs=2, hidden=[4], lr=0.05, frame_stack=stack, **encoder)
        train(model, make, 12, num_envs=2, rollout_steps=3).save_checkpoint(f"{folder}/run.ckpt")
        policy = rl.load_policy(f"{folder}/run.ckpt", trust_code=True)
        # The score is the task's, whatever wraps it and however it orders its keys.
        assert returns(policy, lambda: make(True)) == pytest.approx(returns(model.policy, world), abs=1e-5)

        tape.clear()
        rl.record(f"{folder}/data", functools.partial(make, True), [policy], episodes=2)
        episodes = [episode[:STEPS] for episode in tape if len(episode) >= STEPS][:2]
        table = open_table(f"{folder}/data", like=policy.spaces)
        stored = table.gather(np.arange(2 * STEPS), 1.0, stack=stack)
        replayed = policy.action_map(policy.action_distribution(stored.obs).sample(True))
        for at, episode in enumerate(episodes):
            state = None
            for t, (shown, mask, taken) in enumerate(episode):
                flipped = copy.copy(policy)
                flipped.spaces = (
                    table.spaces
                )  # A flat mask follows the order of the environment that gave it.
                predicted, state = flipped.predict(shown, state, action_masks=mask)
                assert_same_action(layout, predicted, taken)
                for leaves in (replayed, policy.action_map(stored.action)):
                    row = [leaf[at * STEPS + t].numpy() for leaf in leaves]
                    assert_same_action(layout, policy.spaces.action.unflatten(row), taken)

        for named in ({}, {"env": world}):
            train_offline(clone := rl.BC(hidden=[2], batch_size=2), f"{folder}/data", 1, holdout=0, **named)
            assert len(returns(clone.policy, world)) == 2
    if suffix:  # It raises unless the file acts as the policy does.
        formats.export(PolicyGraph(policy), suffix)


@pytest.mark.heavy
@pytest.mark.parametrize(("suffix", "examples"), [(None, 40), (".pt2", 6), (".onnx", 3)])
def test_training_predict_export_and_recorded_data_agree(suffix, examples):
    cases = given(
        nested(boxes() | integers | boards | narrow, st.just(S.Text(3))),
        nested(boxes() | integers | narrow),
        st.sampled_from([None, "info", "observation", "parts"]),
        encoders,
        st.integers(1, 2),
        st.sampled_from(list(WRAPPERS)),
        st.sampled_from(list(VECTORS)),
        st.just(suffix),
    )
    quick = {
        "derandomize": True,
        "database": None,
        "deadline": None,
        "suppress_health_check": list(HealthCheck),
    }
    settings(max_examples=examples, **quick)(cases(agree))()
