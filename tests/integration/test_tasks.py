import gymnasium as gym
import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback

import lightning_rl as rl
from lightning_rl import Runners, Task
from lightning_rl.envs.builtin.lock import Lock
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.envs.variants import Variants
from lightning_rl.errors import ConfigError
from tests.support.envs import Tagged
from tests.support.helpers import Watch, same_weights, train

TASKS = [Task(set={"level": 10}, scale={"offsets": 3}), Task(kwargs={"level": 20}), Task()]


def setting(weights, tasks=TASKS):
    return lambda trainer, *args, **kwargs: trainer.datamodule.set_tasks(tasks, weights)


@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize(
    "options",
    [{}, {"vectorization": "subprocess"}, {"runners": Runners(2)}, {"runners": Runners(2, max_lag=2)}],
)
def test_tasks_reach_the_environments_at_their_next_reset_and_stamp_their_steps(options):
    watch = Watch({2: setting([1, 0, 0]), 6: setting([0, 1, 0]), 10: setting([0, 0, 1])})
    train(rl.PPO(epochs=1), Tagged, 16 * 14, [watch], num_envs=2, rollout_steps=8, **options)
    # An episode that a change had reached midway would have a mean between two levels.
    seen = {(e.task, e.logs["level_mean"], e.logs["offset_mean"]) for e in watch.episodes}
    assert seen == {(None, 0, 1), (0, 10, 3), (1, 20, 1), (2, 0, 1)}
    assert {key.rpartition("_")[0] for e in watch.episodes for key in e.logs} == {"pid", "level", "offset"}

    lag = options.get("runners", Runners()).max_lag
    rollouts = [batch.rollout for batch in watch.rounds]
    assert rollouts[1 + lag].task is None and (rollouts[2 + lag].task[0] == -1).all()
    changed = rollouts[6 + lag]
    after_reset = changed.done.cumsum(0) - changed.done.long() > 0
    assert changed.task.tolist() == after_reset.long().tolist()


def test_values_reach_the_environment_as_given_and_unused_environments_are_closed():
    class Counted(Tagged):
        def __init__(self, level=0, **given):
            super().__init__(level)
            alive.append(self)
            self.given = given

        def close(self):
            alive.remove(self)

    def raise_level(trainer, *args):
        counts.append(len(alive))
        given.append(alive[-1].given)
        trainer.datamodule.set_tasks([Task(kwargs={"level": len(counts), "goal": (3, 4), "pay": {0: 5.0}})])

    alive, counts, given = [], [], []
    train(
        rl.PPO(epochs=1),
        Counted,
        80,
        [LambdaCallback(on_train_batch_end=raise_level)],
        num_envs=1,
        rollout_steps=8,
    )
    assert max(counts) == 2 and not alive and given[-1] == {"goal": (3, 4), "pay": {0: 5.0}}


def test_tasks_are_drawn_by_weight():
    mix = TaskMix(TASKS, [1, 0, 3])
    counts = np.bincount([mix.draw(seed)[0] for seed in range(4000)])
    assert counts[1] == 0 and counts[2] / 4000 == pytest.approx(0.75, abs=0.03)


@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize("runners", [None, Runners(2, max_lag=1)])
def test_resume_is_exact_in_the_middle_of_an_episode_of_a_task_since_dropped(runners):
    def run(steps, name, **options):
        first = LambdaCallback(setup=setting([1, 1], [Task(kwargs={"g": 2.0}), Task(scale={"m": 2})]))
        change = Watch({} if options else {1: setting([1], [Task(set={"l": 0.5})])})
        model, callbacks = rl.PPO(epochs=1, hidden=[8]), [first, change, rl.Checkpoints()]
        data = {"num_envs": 4, "rollout_steps": 8, "time_limit": 30, "runners": runners}
        train(model, "Pendulum-v1", steps, callbacks, trainer={"default_root_dir": name}, **data, **options)
        return model

    run(64, "parts")
    assert same_weights(run(256, "whole"), run(256, "parts", ckpt_path="parts/checkpoints/last.ckpt"))


def test_values_keep_their_kind_and_are_never_shared_or_stretched():
    env = Tagged(level=24)
    env.goals, env.cells, variants, task = (
        [],
        np.array([3, 5]),
        Variants(env, None),
        Task(set={"goals": [1, 2]}),
    )
    variants.select(task).goals.pop()
    assert variants.select(task).goals == [1, 2]
    assert repr(variants.select(Task(scale={"level": 0.5})).level) == "12"
    for bad in (Task(scale={"cells": 0.5}), Task(set={"offsets": -5})):
        with pytest.raises(ConfigError, match="it is an array of"):
            variants.select(bad)
    with pytest.raises(ConfigError, match="share their spaces"):
        Variants(Lock(), lambda task: Lock(**task.kwargs)).select(Task(kwargs={"size": 5}))


def test_a_simulators_arrays_are_changed_in_place_and_put_back():
    pytest.importorskip("mujoco")
    with gym.make("InvertedPendulum-v5") as env:
        variants, model = Variants(env, None), env.unwrapped.model
        masses = model.body_mass.copy()
        for _ in range(2):
            variants.select(Task(scale={"model.body_mass": 2}, set={"model.opt.gravity": [0, 0, -1]}))
        assert np.array_equal(model.body_mass, 2 * masses) and model.opt.gravity[2] == -1
        variants.select(Task())
        assert np.array_equal(model.body_mass, masses) and model.opt.gravity[2] == -9.81


@pytest.mark.parametrize(
    ("tasks", "weights", "options", "message"),
    [
        ([Task(set={"gravty": 1})], None, {}, "CartPoleEnv has no gravty. Did you mean gravity"),
        ([Task(), Task(scale={"gravity": "x"})], [1, 0], {}, "cannot change gravity"),
        ([Task(env="Acrobot-v1")], None, {}, "share their spaces"),
        ([Task(kwargs={"nope": 1})], None, {}, "Cannot make CartPole-v1"),
        ([Task(kwargs={"pay": len})], None, {}, "holds only numbers, text"),
        ([Task(set={"gravity": "heavy"})], None, {}, "Task 0 cannot change gravity: it is a number"),
        ([Task(set={"action_space": {"n": 3}})], None, {}, "write the whole path with dots"),
        ([Task()], [0], {}, "not all 0"),
        ([Task()], [1, 1], {}, "need as many weights"),
        ([], None, {}, "at least one task"),
        ([Task()], None, {"vectorization": "native"}, "need single Gymnasium environments"),
    ],
)
def test_bad_tasks_are_refused_when_they_are_set(tasks, weights, options, message):
    with pytest.raises(ConfigError, match=message):
        train(rl.PPO(), "CartPole-v1", 9, [LambdaCallback(setup=setting(weights, tasks))], **options)
