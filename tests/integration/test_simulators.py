"""Batched simulators, as they come."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from lightning_rl import DQN, PPO, SAC, TD3, DreamerV3, Evaluation, SolvedAt, load_policy
from lightning_rl.envs.adapters.opening import open_batch
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.runs.journal import read_curve
from tests.support.helpers import Watch, command, fit, same_weights, train
from tests.support.simulators import Arrays, Native, Only, OnlySaved, Rsl, Saved, Vector
from tests.support.user_code import points

SIMS = "tests.support.simulators"
SMALL = "--model.hidden [8] --data.num_envs 4 --data.rollout_steps 5 --log.every 20 --eval.episodes 2"
#: Each form, and whether it shows a final observation.
FORMS = {
    "rsl_rl": (Rsl, False),
    "rsl_rl with finals": (partial(Rsl, finals=True), True),
    "isaac": (Vector, False),
    "isaac, sparse": (partial(Vector, sparse=True), False),
    "maniskill": (partial(Vector, finals=True), True),
    "next step": (partial(Vector, mode="next_step"), True),
    "next step, sparse": (partial(Vector, mode="next_step", sparse=True), True),
    "disabled": (partial(Vector, mode="disabled", declared=True), True),
    "torchrl": (Native, True),
    "arrays": (Arrays, False),
    "arrays with finals": (partial(Arrays, finals=True), True),
    "arrays, next step": (partial(Arrays, mode="next_step"), True),
}


@pytest.fixture(autouse=True)
def a_new_process(monkeypatch):
    monkeypatch.setattr(Only, "made", 0)


def tiny_ppo(**options):
    return PPO(hidden=[8], epochs=1, **options)


def collect(env, steps=100, **data):
    trainer = train(tiny_ppo(), env, steps, [watch := Watch()], **{"num_envs": 4, "rollout_steps": 5} | data)
    return watch, trainer.lightning_module.clock.latest


def only(obs):
    (part,) = obs.values()
    return part


@pytest.mark.parametrize("form", FORMS)
def test_every_step_of_every_episode_is_kept_with_its_true_ending(form):
    env, finals = FORMS[form]
    watch, _ = collect(env)
    rollout = watch.rollout
    for copy, length in enumerate([4, 3, 4, 3]):
        valid = rollout.valid[:, copy]
        age, following = only(rollout.obs)[valid, copy, 0], only(rollout.next_obs)[valid, copy, 0]
        last = age == length - 1
        assert age.tolist() == [t % length for t in range(len(age))]
        assert torch.equal(following, age + (~last | finals))
        assert torch.equal(rollout.first[valid, copy], age == 0)
        assert torch.equal(rollout.terminated[valid, copy], last & (length == 3))
        assert torch.equal(rollout.truncated[valid, copy], last & (length == 4))
        ended = [(x.total_reward, x.length, x.end_reason) for x in watch.episodes if x.env == copy]
        expected = 1 if "sparse" in form else length, length, "terminated" if length == 3 else "time_limit"
        assert ended == [expected] * int(last.sum())


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("form", ["rsl_rl", "maniskill", "arrays"])
def test_the_replay_leaves_out_a_time_limit_with_no_final_observation(form, n_step):
    env, finals = FORMS[form]
    options = {"num_envs": 4, "action_bounds": 1, "warmup_steps": 10**4, "buffer_size": 120}
    replay = train(SAC(hidden=[8], n_step=n_step, gamma=0.5), env, 208, **options).datamodule.replay
    batch = next(replay.draw(1, 0)).batch
    (age, copy, _), following = only(batch.obs).T, only(batch.next_obs)[:, 0]
    limited = copy % 2 == 0
    assert set(age[limited].tolist()) == set(range(4 if finals else 3))
    steps = (following - age)[limited]
    assert steps.min() >= 1 and steps.max() == n_step
    assert torch.equal(batch.discount[limited], 0.5**steps)
    assert torch.equal(batch.reward[limited], 2 - 2 * 0.5**steps)
    assert not batch.discount[~limited & (age == 2)].any()


class Endless(Rsl):
    """Every copy looks the same and is only ever cut short, so its value is 1 / (1 − γ)."""

    def show(self):
        self.number.zero_()
        return self.shown


@pytest.mark.parametrize("finals", [False, True])
def test_a_time_limit_does_not_lower_the_value(finals):
    model = PPO(hidden=[8], gamma=0.8, lr=0.02, epochs=4, batch_size=256, normalize_rewards=False)
    train(model, partial(Endless, finals=finals), 256 * 40, [watch := Watch()], num_envs=32, rollout_steps=8)
    assert model.prepare(watch.rounds[-1].rollout)["target"].mean() == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize("form", ["isaac", "next step, sparse", "arrays", "arrays, next step"])
def test_a_mode_that_was_found_by_trial_is_told(form, caplog):
    collect(FORMS[form][0], 20)
    assert f"A trial shows {'next_step' if 'next' in form else 'same_step'}" in caplog.text


def test_a_mode_that_no_trial_shows_is_asked_for():
    with pytest.raises(ConfigError, match=r"ends again on the next step.*--data.autoreset"):
        collect(partial(Vector, mode="disabled"))
    watch, _ = collect(partial(Vector, mode="disabled"), autoreset="disabled")
    assert {x.length for x in watch.episodes} == {3, 4}


class Aged(Vector):
    episode_length_buf = property(lambda self: self.age)


class AlwaysPaid(Vector):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 1, *rest


class Passing(Vector):
    """It never resets by itself, and a copy may leave the state that ended its episode."""

    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        return obs, reward, self.age == 2, truncated, info


@pytest.mark.parametrize("mode", ["same_step", "next_step", "disabled"])
def test_the_copies_ages_show_each_mode(mode, caplog):
    watch, _ = collect(partial(Aged, mode=mode), 20)
    assert f"A trial shows {mode}" in caplog.text and {x.length for x in watch.episodes} == {3, 4}


def test_a_reward_after_an_end_does_not_prove_a_reset(caplog):
    collect(partial(AlwaysPaid, mode="next_step", sparse=True), 20)
    assert "A trial shows next_step" in caplog.text
    with pytest.raises(ConfigError, match="ends again on the next step"):
        collect(partial(Passing, mode="disabled"))


def test_a_reset_of_too_many_copies_is_a_fault():
    class Deaf(Aged):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    with pytest.raises(TrainingError, match="must reset only the copies"):
        collect(partial(Deaf, mode="disabled"))


def test_a_numpy_vector_that_no_trial_explains_keeps_gymnasiums_default(caplog):
    class Unseeded(Arrays):
        def step(self, action):
            obs, *rest = super().step(action)
            return {"policy": obs["policy"] + np.random.default_rng().random(dtype=np.float32)}, *rest

    watch, _ = collect(partial(Unseeded, mode="next_step", sparse=True), 20)
    assert "which may be wrong" in caplog.text and {x.length for x in watch.episodes} == {3, 4}


def test_a_module_that_keeps_no_state_is_not_taken_to_be_restorable():
    class Stateless(Rsl, torch.nn.Module):
        def __init__(self, num_envs):
            torch.nn.Module.__init__(self)
            super().__init__(num_envs)

    assert open_batch(EnvSource(Stateless), 2).not_restorable


def test_where_evaluations_cut_every_episode_they_alone_decide_what_is_solved():
    callbacks = [Evaluation(every=4, episodes=2), SolvedAt(at=3)]
    model = PPO(hidden=[8], epochs=1)
    train(model, Vector, 64, callbacks, num_envs=2, rollout_steps=2, single_instance=True)
    assert model.clock.solved_at_step == 4 and "train/return" not in model.clock.latest


class InTensors(gym.vector.VectorWrapper):
    def reset(self, **options):
        obs, info = super().reset(**options)
        return torch.from_numpy(obs), info

    def step(self, action):
        *arrays, info = super().step(action.numpy())
        return *map(torch.from_numpy, arrays), info


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode)[:2])
def test_gymnasiums_own_vector_in_tensors_gives_the_same_rollouts(mode):
    def vector(num_envs):
        makers = [partial(gym.make, "Pendulum-v1", max_episode_steps=3)] * num_envs
        return gym.vector.VectorWrapper(gym.vector.SyncVectorEnv(makers, autoreset_mode=mode))

    arrays, tensors = (
        collect(env, 15)[0].rollout for env in (vector, lambda num_envs: InTensors(vector(num_envs)))
    )
    assert torch.equal(only(arrays.next_obs), only(tensors.next_obs))


def test_the_simulators_own_numbers_are_logged():
    _, logged = collect(Rsl)
    assert (logged["env/terrain/level"], logged["env/gain"]) == (1.5, 2)
    watch, logged = collect(partial(Vector, finals=True))
    assert logged["env/gain"] == 2
    for episode in watch.episodes:
        assert episode.success == (episode.length == 4)
        total = sum(range(episode.length + 1))
        assert episode.logs == {
            "age_mean": total / episode.length,
            "age_max": episode.length,
            "age_sum": total,
        }


def test_a_nan_is_named_by_its_step_and_copy():
    with pytest.raises(TrainingError, match="failed at step 28: the reward of copy 2 holds nan"):
        collect(partial(Rsl, nan_at=7))


def test_random_ages_spread_the_time_limits_and_leave_the_statistics_true():
    watch, _ = collect(Rsl, 64 * 10, num_envs=64, random_ages=True)
    assert watch.rollout.truncated.any(1).all()
    assert {(x.env % 2, x.length) for x in watch.episodes} == {(0, 4), (1, 3)}


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_unbounded_actions_can_be_given_bounds(algorithm):
    with pytest.raises(ConfigError, match=r"--data.action_bounds"):
        train(algorithm(), Rsl, 8)
    made = []
    model, env = algorithm(hidden=[8], batch_size=8), lambda num_envs: made.append(Rsl(num_envs)) or made[-1]
    train(model, env, 128, num_envs=16, action_bounds=(2, 3), warmup_steps=100)
    assert model.clock.updates
    assert 2 <= made[0].last_action.min() < made[0].last_action.max() <= 3


def test_bounds_narrow_any_environment_and_need_numbers():
    model = train(tiny_ppo(), "Pendulum-v1", 8, rollout_steps=1, action_bounds=0.5).lightning_module
    assert model.policy.spaces.action.space == gym.spaces.Box(-0.5, 0.5, (1,))
    with pytest.raises(ConfigError, match="needs continuous actions"):
        train(DQN(), "CartPole-v1", 8, action_bounds=1)


def test_a_world_model_refuses_to_guess_final_observations():
    with pytest.raises(ConfigError, match="gives none"):
        train(DreamerV3(), Rsl, 100, num_envs=2, action_bounds=1)


def test_a_lone_simulator_is_evaluated_and_solved_in_its_training_copies(caplog):
    callbacks = [Evaluation(every=20, episodes=4), SolvedAt(3.5, by="evaluation"), watch := Watch()]
    model = tiny_ppo()
    train(model, Only, 200, callbacks, num_envs=4, rollout_steps=5)
    assert (model.clock.solved_at_step, model.clock.latest["eval/return"]) == (20, 3.5)
    assert "Simulation context already exists" in caplog.text
    assert "Evaluation plays in the training copies" in caplog.text
    assert {(x.env % 2, x.length) for x in watch.episodes} <= {(0, 4), (1, 3)}


def test_evaluating_in_restorable_training_copies_leaves_no_trace_on_training():
    shared, alone = tiny_ppo(), tiny_ppo()
    options = {"num_envs": 4, "rollout_steps": 5}
    train(shared, OnlySaved, 100, [Evaluation(every=20, episodes=6)], single_instance=True, **options)
    train(alone, Saved, 100, **options)
    assert "eval/return" in shared.clock.latest
    assert same_weights(shared, alone)


@pytest.mark.parametrize(
    "model",
    [
        "PPO",
        "SAC --model.batch_size 8 --data.action_bounds 1 --data.warmup_steps 20 --ratio.updates_per_step 0.1",
    ],
)
def test_a_simulator_with_a_state_dict_resumes_exactly(model):
    line = f"--model {model} {SMALL} --data.env {SIMS}:Saved --eval.every 20 --data.random_ages true"
    fit(f"{line} --steps 60")
    resumed, reference = fit(f"{line} --steps 120"), fit(f"{line} --steps 120", "reference")
    assert same_weights(resumed, reference)
    assert points(resumed) == points(reference)


def test_without_one_the_learner_resumes_and_says_what_is_lost(caplog):
    line = f"--model PPO {SMALL} --data.env {SIMS}:Rsl"
    fit(f"{line} --steps 60")
    assert fit(f"{line} --steps 120").read_summary()["step"] == 120
    assert "4 of 4 environments could not be restored" in caplog.text


class Unsavable(Saved):
    def state_dict(self):
        return {"handle": object()}


def test_a_state_that_no_checkpoint_could_hold_is_refused_at_the_start():
    with pytest.raises(TrainingError, match="its state_dict holds a object"):
        fit(f"--model PPO {SMALL} --data.env {__name__}:Unsavable --steps 20")


@pytest.mark.parametrize("name", ["Only", "Vector", "Native"])
def test_the_commands_take_a_simulator(name, capsys):
    command(f"check-env {SIMS}:{name} --seconds 0.02 --json --mlflow.enabled false")
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and (report["random"]["min"], report["random"]["max"]) == (3, 4)
    Only.made = 0
    run = fit(f"--model PPO {SMALL} --data.env {SIMS}:{name} --steps 40")
    assert {value for _, value in read_curve(run.metrics, "eval/return")} == {3.5}
    Only.made, _ = 0, capsys.readouterr()
    command("evaluate run --episodes 30 --trust_code --json --mlflow.enabled false")
    assert json.loads(capsys.readouterr().out)["returns"] == [4, 3] * 15
    observation = [0.0, 1.0, 0.0] if name == "Native" else {"policy": [0.0, 1.0, 0.0]}
    assert load_policy("run").predict(observation)[0].shape == (1,)


@pytest.mark.heavy
def test_a_simulators_policy_is_exported_without_making_it_again(tmp_path):
    fit(f"--model PPO {SMALL} --data.env {SIMS}:Only --steps 40")
    command("export run --output policy.onnx --mlflow.enabled false")
    assert (tmp_path / "policy.onnx").stat().st_size


def test_runners_step_simulators_of_their_own(quick_workers):
    run = fit(f"--model PPO {SMALL} --data.env {SIMS}:Rsl --steps 40 --runners.count 2")
    assert run.read_summary()["metrics"]["env/terrain/level"] == 0.5
