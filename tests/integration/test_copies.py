"""We step what the user built, copies share nothing, and a seed repeats however they are run."""

import functools
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from torchrl.envs import GymWrapper

import lightning_rl as rl
from tests.support.envs import BlindDice, Counter, Dice, Paid, Tagged
from tests.support.helpers import Watch, same_weights, train

SMALL = {"num_envs": 2, "rollout_steps": 8}
VECTORS = [SyncVectorEnv, pytest.param(AsyncVectorEnv, marks=pytest.mark.heavy)]


def returns(env, steps=32, seed=0, callbacks=(), **data):
    train(rl.RandomAgent(), env, steps, [watch := Watch(), *callbacks], seed, **SMALL | data)
    return [(episode.env, episode.total_reward) for episode in watch.episodes]


class Jobs(gym.Wrapper):
    """Pays 1 for each job on its list, which it refills at every reset."""

    def __init__(self, env=None, jobs=(), **others):
        super().__init__(env or Paid())
        self.jobs, self.every, self.others = jobs, list(jobs), others

    def reset(self, **kwargs):
        self.jobs[:] = self.every
        return self.env.reset(**kwargs)

    def step(self, action):
        return np.zeros(1, np.float32), float(self.jobs.pop()) if self.jobs else 0.0, not self.jobs, False, {}


gym.register("Jobs-v0", Jobs)


@pytest.mark.parametrize("way", ["kwargs", "id", "wrapper", "partial", "task"])
def test_copies_do_not_share_a_mutable_argument(way):
    jobs = [1] * 4
    env, data = {
        "kwargs": (Jobs, {"env_kwargs": {"jobs": jobs}}),
        "id": ("Jobs-v0", {"env_kwargs": {"jobs": jobs}}),
        "wrapper": (Paid, {"wrappers": [{Jobs: {"jobs": jobs}}]}),
        "partial": (functools.partial(Jobs, None, jobs), {}),
        "task": (Jobs, {"env_kwargs": {"jobs": [2]}, "tasks": [{"kwargs": {"jobs": jobs}}]}),
    }[way]
    assert {score for _, score in returns(env, callbacks=[rl.Evaluation(episodes=2)], **data)} == {4}
    assert jobs == [1] * 4


def test_what_cannot_be_written_or_copied_is_shared_and_the_latter_is_named(caplog):
    table, lock, made = np.zeros(3), threading.Lock(), []
    table.flags.writeable = False

    def make(**kwargs):
        made.append(Jobs(**kwargs))
        return made[-1]

    returns(make, env_kwargs={"jobs": [1], "table": table, "lock": lock})
    assert all(env.others["table"] is table and env.others["lock"] is lock for env in made)
    assert caplog.text.count("cannot be copied") == 1 and "argument lock" in caplog.text


@pytest.mark.parametrize("kind", VECTORS)
def test_what_was_done_to_a_vector_environment_counts_in_training_and_evaluation(kind):
    def make():
        vector = kind([Paid] * 2)
        vector.set_attr("pay", [3, 5])
        return vector

    assert set(returns(make, callbacks=[evaluation := rl.Evaluation(episodes=2, every=32)])) == {
        (0, 3),
        (1, 5),
    }
    assert evaluation.score == 4


@pytest.mark.parametrize("kind", VECTORS)
def test_the_users_vector_environment_steps_as_our_own_copies_do_and_resumes_exactly(kind):
    def run(env, *callbacks, **how):
        model, limits = rl.PPO(epochs=1), {"action_repeat": 2, "time_limit": 5}
        train(model, env, 64, callbacks, **SMALL, **limits, **how)
        return model

    whole = run(lambda: kind([Counter] * 2), Watch({2: lambda trainer: trainer.save_checkpoint("half.ckpt")}))
    assert same_weights(whole, run(Counter))
    assert same_weights(whole, run(lambda: kind([Counter] * 2), ckpt_path="half.ckpt"))


@pytest.mark.heavy
def test_a_fault_in_the_users_own_worker_is_named_and_ends_the_others():
    vector = AsyncVectorEnv([Tagged, functools.partial(Tagged, fail_at=3)])
    with pytest.raises(rl.TrainingError, match="failed at step 6: ZeroDivisionError: no luck"):
        returns(lambda: vector)
    assert [process.join(5) or process.is_alive() for process in vector.processes] == [False, False]


def test_one_environment_returned_twice_is_never_stepped_by_both_training_and_evaluation(caplog):
    vector = SyncVectorEnv([Paid] * 2)
    vector.set_attr("pay", 3)
    assert {score for _, score in returns(lambda: vector, callbacks=[rl.Evaluation(episodes=2)])} == {3}
    assert "rebuilt from its env_fns, without whatever was done to it" in caplog.text
    for env in (VectorWrapper(SyncVectorEnv([Paid] * 2)), GymWrapper(Paid())):
        with pytest.raises(rl.ConfigError, match="one environment twice"):
            returns(lambda env=env: env, callbacks=[rl.Evaluation(episodes=2)])


def torchrl_dice():
    return GymWrapper(BlindDice())


FAIR = [functools.partial(Dice, False)] * 2
WAYS = {
    "in_process": (Dice, {}),
    "sync": (lambda: SyncVectorEnv([Dice] * 2), {}),
    "subprocess": (Dice, {"vectorization": "subprocess"}),
    "runners": (Dice, {"runners": rl.Runners(2)}),
    "async": (lambda: AsyncVectorEnv(FAIR), {}),
    "wrapped async": (lambda: VectorWrapper(AsyncVectorEnv(FAIR)), {}),
    "torchrl": (torchrl_dice, {"vectorization": "subprocess"}),
}


@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[pytest.mark.heavy] * (at > 2)) for at, way in enumerate(WAYS)]
)
def test_a_seed_repeats_where_an_environment_draws_from_the_global_generators(way):
    env, data = WAYS[way]
    played = returns(env, **data)
    assert played == returns(env, **data)
    assert len({score for _, score in played}) == len(played) > 8  # No copy repeats another.
    if way in ("subprocess", "async"):
        assert played != returns(env, seed=1, **data)


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_each_copy_has_a_stream_of_its_own_and_a_method_still_reaches_its_owner(kind):
    def draws():
        drawn = []

        def make(generator, report):
            report(generator.random())
            return Paid()

        returns(make, env_kwargs={"generator": kind(0), "report": drawn.append})
        return drawn

    assert len(set(first := draws())) == 2 and first == draws()
