"""Environments as users write them."""

import functools
import os
import sys

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torchrl.envs import GymWrapper, PendulumEnv, StepCounter, TransformedEnv

from lightning_rl import DQN, PPO, SAC, Checkpoints, Evaluation, TrainingMetrics, evaluate_policy
from lightning_rl.data.collect.collector import Collector
from lightning_rl.data.collect.episodes import summarize
from lightning_rl.envs import restorable as adapter
from lightning_rl.envs.adapters.opening import open_batch
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.policies.stochastic import StochasticPolicy
from tests.support.envs import Constant, Counter, Match
from tests.support.helpers import train
from tests.support.vectors import VECTORS, Copying

close = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


KINDS = VECTORS | {
    "copies": Counter,
    "plain_sync_vector": lambda: SyncVectorEnv([Counter] * 3),
    "torchrl": lambda: GymWrapper(Copying(Counter())),
}


def collector_for(env, num_envs=3, **options):
    torch.manual_seed(0)
    envs = open_batch(EnvSource(env, **options), num_envs)
    collector = Collector(envs, StochasticPolicy(envs.spaces, [4], "tanh"))
    collector.begin(0)
    return collector


@pytest.mark.parametrize("kind", KINDS)
def test_final_observations_and_end_flags_are_the_true_ones(kind):
    collector = collector_for(KINDS[kind])
    for rollout in (collector.collect(17), collector.collect(1), collector.collect(episodes=4)):
        valid = rollout.valid
        obs, after = rollout.obs["observation"][valid], rollout.next_obs["observation"][valid]
        length, terminates = Counter.decode(obs[:, 0])
        close(after, obs + torch.tensor([0, 1]))
        close(rollout.reward[valid], after[:, 1])
        close(rollout.first[valid], obs[:, 1] == 0)
        close(rollout.terminated[valid], (after[:, 1] == length) & terminates)
        close(rollout.truncated[valid], (after[:, 1] == length) & ~terminates)
        assert len(rollout.episodes) == rollout.done[valid].sum()
        assert all(e.total_reward == e.length * (e.length + 1) / 2 for e in rollout.episodes)
    assert len(rollout.episodes) >= 4 and rollout.done[-1].any()


class Reporting(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        t = int(self.shown[1])
        info = {"ragged": [0] * t, "log/text": "no", **({"log/even": np.int8(t)} if t % 2 == 0 else {})}
        return *result, info | ({"end_reason": "crash"} if result[2] else {})


def test_subprocesses_give_the_same_experience_and_restore_too(request):
    # Or each worker would import this module, and torch with it.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    request.addfinalizer(lambda: cloudpickle.unregister_pickle_by_value(sys.modules[__name__]))
    collectors = [collector_for(Reporting, 2, vectorization=mode) for mode in ("in_process", "subprocess")]
    rollouts = []
    for collector in collectors:
        torch.manual_seed(0)
        collector.collect(5)
        saved = collector.snapshot()
        collector.begin(9)
        assert collector.start(0, None, saved) == 0
        rollouts.append(vars(collector.collect(30)))
    assert rollouts[0].pop("episodes") == rollouts[1].pop("episodes")
    close(*rollouts)
    workers = collectors[1].envs.vector.processes
    workers[0].kill()
    with pytest.raises(TrainingError, match="died"):
        collectors[1].collect(2)
    collectors[1].close()
    assert not any(worker.is_alive() for worker in workers)


def test_episode_statistics():
    episodes = collector_for(Reporting).collect(40).episodes
    for episode in episodes:
        evens = range(2, episode.length + 1, 2)
        expected = (
            {"even_mean": np.mean(evens), "even_max": max(evens), "even_sum": sum(evens)} if evens else {}
        )
        assert episode.logs == expected
        assert episode.reward_rate == (episode.length > 1)
    metrics, lengths = summarize(episodes, "train"), [episode.length for episode in episodes]
    assert (
        metrics["train/end/crash"] + metrics["train/end/time_limit"]
        == len(episodes)
        > metrics["train/end/crash"]
    )
    assert [metrics[f"train/length{s}"] for s in ("", "_median", "_min", "_max")] == pytest.approx(
        [np.mean(lengths), np.median(lengths), 1, 6]
    )


def test_action_repeat_sums_rewards_and_stops_at_the_end():
    rollout = collector_for(Constant, 1, action_repeat=3).collect(4)
    assert rollout.reward.flatten().tolist() == [3, 1, 3, 1]
    trainer = train(PPO(epochs=1), Constant, 8, [TrainingMetrics()], action_repeat=3, rollout_steps=1)
    assert trainer.datamodule.clock.latest["train/frames"] == 24


def test_a_time_limit_replaces_the_registered_one_and_jitters():
    assert collector_for("Pendulum-v1", 1, time_limit=210).collect(episodes=1).episodes[0].length == 210
    episodes = collector_for("Pendulum-v1", time_limit=10, time_limit_jitter=0.2).collect(200).episodes
    assert {episode.length for episode in episodes} == {8, 9, 10, 11, 12}


def test_an_endless_environment_trains_and_is_evaluated_with_bounded_memory(monkeypatch):
    monkeypatch.setattr(adapter, "MAX_RECORDED_STEPS", 10)
    endless = functools.partial(Constant, truncate=False)
    train(model := PPO(epochs=1), endless, 64, rollout_steps=8)
    played = evaluate_policy(model.policy, endless, episodes=3, max_steps=25)
    assert [(episode.length, episode.end_reason) for episode in played] == [(25, "cut")] * 3
    collector = collector_for(endless)
    collector.collect(11)
    assert collector.start(0, None, collector.snapshot()) == 3


class Unequal(Constant):
    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.left = self.np_random.choice([1, 60])
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.ones(1, np.float32), 1, self.left == 0, False, {}


def test_evaluation_does_not_favour_short_episodes():
    policy = collector_for(Unequal).policy
    played = [episode for seed in range(6) for episode in evaluate_policy(policy, Unequal, 25, seed)]
    assert len(played) == 150
    assert np.mean([episode.total_reward for episode in played]) == pytest.approx(30.5, abs=6)


@pytest.mark.parametrize("model", [PPO, DQN])
def test_native_vectors_count_only_real_steps(model):
    trainer = train(model(), "CartPole-v1", 300, num_envs=4, rollout_steps=16, vectorization="native")
    steps = trainer.datamodule.clock.env_steps
    assert 300 <= steps < 364 and steps < 64 * trainer.fit_loop.total_batch_idx + 64


def test_a_torchrl_environment_is_learned_from_and_evaluated():
    def make():
        return GymWrapper(Match(), categorical_action_encoding=False)

    train(model := PPO(lr=0.01), make, 256, num_envs=4, rollout_steps=16)
    assert [episode.total_reward for episode in evaluate_policy(model.policy, make, 6)] == [1] * 6

    def pendulum():
        return TransformedEnv(PendulumEnv(), StepCounter(5))

    train(model := SAC(hidden=[8], batch_size=4), pendulum, 12, warmup_steps=8, num_envs=2)
    assert [episode.length for episode in evaluate_policy(model.policy, pendulum, 2)] == [5, 5]


@pytest.mark.parametrize("name", ["arm_a:Arm-v0", "arm_b:make", "arm_c.Arm", "arm_d.py:Arm"])
def test_an_environment_in_the_working_directory(name, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with open(f"{name[:5]}.py", "w") as file:
        file.write(
            "import gymnasium\nfrom tests.support.envs import Match as Arm\nmake = lambda **k: Arm(**k)\n"
        )
        file.write("gymnasium.register('Arm-v0', Arm)" * name.endswith("v0"))
    assert open_batch(EnvSource(name, {"continuous": True}), 1).spaces.continuous == 1
    assert os.getcwd() in sys.path


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": "Cartpole-v1"}, "Did you mean CartPole-v1"),
        ({"env": "tests.support.envs:Mach"}, "Did you mean Match"),
        ({"env": "nowhere:Arm-v0"}, "Cannot import nowhere"),
        ({"env": "CartPole-v1", "env_kwargs": {"gravty": 1}}, "Cannot make CartPole-v1.*gravty"),
        ({"env": "CartPole-v1", "wrappers": ["gymnasium.wrappers.TimeLimt"]}, "Did you mean TimeLimit"),
        ({"env": "Pendulum-v1", "vectorization": "native"}, "no native vector form"),
        ({"env": "CartPole-v1", "vectorization": "native", "action_repeat": 2}, "--data.action_repeat needs"),
        ({"env": dict}, "not a Gymnasium, PettingZoo, TorchRL or rsl_rl environment"),
    ],
)
def test_a_bad_recipe_gets_a_clear_message(options, message):
    with pytest.raises(ConfigError, match=message):
        open_batch(EnvSource(**options), 1)


@pytest.mark.parametrize(
    ("env", "package", "extra"),
    [
        ("ALE/Pong-v5", "ale_py", "atari"),
        ("MiniGrid-Empty-5x5-v0", "minigrid", "minigrid"),
        ("LunarLander-v3", "Box2D", "box2d"),
        ("Hopper-v5", "mujoco", "mujoco"),
    ],
)
def test_a_missing_extra_gives_its_command(env, package, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    for name in [name for name in sys.modules if name.startswith(f"gymnasium.envs.{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ConfigError, match=f'"{extra}" extra. Run: pip install "'):
        open_batch(EnvSource(env), 1)


class Faulty(gym.Env):
    observation_space = spaces.Dict(angle=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3))
    action_space = spaces.Discrete(2)

    def __init__(self, fault):
        self.fault, self.steps = fault, 0

    def reset(self, *, seed=None, options=None):
        return {"angle": [0.0, 0.0], "gear": 0}, {}

    def step(self, action):
        self.steps += 1
        result = {"angle": [0.0, 0.0], "gear": 1, "reward": 1} | (self.fault() if self.steps == 21 else {})
        return result, result.pop("reward"), self.steps % 3 == 0, False, {}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: {"angle": [0.0, np.nan]}, r"step 21: the observation\['angle'\] of copy 0 holds nan"),
        (lambda: {"angle": [np.inf, -np.inf]}, "step 21: .*holds inf"),
        (
            lambda: {"angle": [0.0]},
            r"step 21: observation\['angle'\] has shape \(1,\), but its space says \(2,\)",
        ),
        (lambda: {"gear": 3}, "step 21: .*holds 3 outside its space"),
        (lambda: {"gear": 0.5}, "step 21: .*holds values that its space's int64 cannot"),
        (lambda: {"reward": np.nan}, "step 21: its reward is nan"),
        (lambda: {"reward": 1e30}, "PPO's loss/.* became (inf|nan) at step 24|PPO's train/.* at step 24"),
        (
            lambda: 1 / 0,
            r"Faulty failed at step 21: ZeroDivisionError: division by zero \(test_envs.py, line",
        ),
    ],
)
def test_a_fault_stops_the_run_by_name_and_keeps_the_last_good_checkpoint(fault, message):
    model = PPO(epochs=1, normalize_rewards=False)
    with pytest.raises(TrainingError, match=message):
        train(
            model,
            Faulty,
            100,
            [Checkpoints(every=4)],
            env_kwargs={"fault": fault},
            num_envs=1,
            rollout_steps=4,
        )
    saved = torch.load("checkpoints/last.ckpt", weights_only=True)
    assert saved["env_steps"] == 20
    assert all(value.isfinite().all() for value in saved["state_dict"].values())


def test_a_file_that_another_module_would_shadow_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "v2").mkdir()
    for name in ("shadowed.py", "v2/shadowed.py"):
        (tmp_path / name).write_text("from tests.support.envs import Match")
    with pytest.raises(ConfigError, match="another module named shadowed"):
        open_batch(EnvSource("v2/shadowed.py:Match"), 1)


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_factory_that_returns_one_instance_is_refused(num_envs):
    env = Match()
    with pytest.raises(ConfigError, match="one environment twice"):
        train(PPO(), lambda: env, 8, [Evaluation()], num_envs=num_envs)


class Changed(Match):
    def __init__(self, step):
        super().__init__()
        self.step = step


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.zeros(1), 0.0, True, {}), r"step\(\) must return \(observation, reward, terminated"),
        ((np.zeros(1), 0.0, True, False, {"action_mask": [1, 0]}), r"but reset\(\) gave none"),
    ],
)
def test_a_step_that_breaks_the_contract_is_named(result, message):
    with pytest.raises(TrainingError, match=message):
        train(PPO(), lambda: Changed(lambda action: result), 8)


def test_a_resume_with_other_spaces_is_refused():
    train(PPO(epochs=1), Match, 8, [Checkpoints()], rollout_steps=1)
    wider = lambda: gym.wrappers.RescaleObservation(Match(), -2, 2)  # noqa: E731
    with pytest.raises(ConfigError, match=r"spaces have changed.*Box\(-1.0.*Box\(-2.0"):
        train(PPO(), wider, 16, ckpt_path="checkpoints/last.ckpt")


def test_a_checkpoint_from_a_gpu_resumes_without_one():
    train(PPO(epochs=1), Match, 8, [Checkpoints()], rollout_steps=1)
    saved = torch.load("checkpoints/last.ckpt", weights_only=True)
    saved["EnvDataModule"]["ranks"][0]["rng"]["torch_cuda"] = [torch.zeros(16, dtype=torch.uint8)] * 4
    torch.save(saved, "gpu.ckpt")
    train(model := PPO(epochs=1), Match, 16.0, ckpt_path="gpu.ckpt", rollout_steps=1.0)
    assert model.clock.updates == 2


def test_what_would_surprise_gets_a_notice(caplog):
    train(DQN(), "CartPole-v1", 16, wrappers=[gym.wrappers.NormalizeReward], buffer_size=1e2)
    assert "NormalizeReward keeps statistics" in caplog.text and "makes no updates" in caplog.text
