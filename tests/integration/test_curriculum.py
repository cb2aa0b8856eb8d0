import math
from collections import Counter

import numpy as np
import pytest

import lightning_rl as rl
from lightning_rl.errors import ConfigError
from lightning_rl.features.tasks.scores import chances, slope
from lightning_rl.runs.journal import read_curve
from tests.support.envs import Paid
from tests.support.helpers import Watch, fit, same_weights, train


def test_the_slope_is_least_squares_also_at_large_steps():
    steps, returns = 10**12 + np.array([0, 5, 5, 9, 30]), [1.0, 4.0, 2.0, 3.0, 11.0]
    assert slope(list(zip(steps, returns, strict=True))) == pytest.approx(
        np.polyfit(steps - 10**12, returns, 1)[0]
    )
    assert slope([(1, 0.1), (4, 0.1), (9, 0.1)]) == 0
    assert slope([]) is slope([(3, 1)]) is slope([(3, 1), (3, 5)]) is None


def test_ties_share_the_chance_and_untried_tasks_come_first():
    assert chances([0, 2, 2, 1], 0.2, None) == pytest.approx([0.05, 0.45, 0.45, 0.05])
    assert chances([0, 0, 0, 0], 0.2, None) == pytest.approx([0.25] * 4)
    assert chances([9, None, None], 0, None) == chances([9, None, None], 0, 1.0) == [0, 0.5, 0.5]
    assert chances([1e6, 1e6 + 2 * math.log(3)], 0, 2.0) == pytest.approx([0.25, 0.75])


def taught(curriculum, tasks, *callbacks, model=None, **data):
    model, watch = model or rl.PPO(hidden=[4], epochs=1), Watch()
    train(
        model, Paid, 640, [*callbacks, curriculum, watch], tasks=tasks, num_envs=2, rollout_steps=16, **data
    )
    return model, watch


def shares(watch):
    late = watch.episodes[len(watch.episodes) // 2 :]
    counts = Counter(episode.task for episode in late)
    return [counts[task] / len(late) for task in range(3)]


FLAT, RISING, FALLING = {"set": {"pay": 100}}, {"set": {"gain": 1}}, {"set": {"gain": -1}}


@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize("how", ["ppo", "dqn", "asynchronous"])
def test_the_teacher_favours_the_task_that_is_improving(how):
    options = {"runners": rl.Runners(2, max_lag=1)} if how == "asynchronous" else {}
    if how == "dqn":
        options = {"model": rl.DQN(hidden=[4], batch_size=4), "warmup_steps": 600}
    model, watch = taught(
        rl.Curriculum(epsilon=0.3), [FLAT, RISING, {}], rl.TrainingMetrics(every=640), **options
    )
    assert shares(watch) == pytest.approx([0.1, 0.8, 0.1], abs=0.06)
    latest, total = model.clock.latest, sum(episode.task == 1 for episode in watch.episodes)
    assert latest["task/1/slope"] > 0 == latest["task/0/slope"] and latest["task/0/return"] == 100
    assert (latest["task/1/episodes"], latest["task/1/share"]) == (total, total / 640)


@pytest.mark.parametrize(("absolute", "expected"), [(True, [0, 1, 0]), (False, [0.5, 0, 0.5])])
def test_a_task_that_is_being_forgotten_comes_back(absolute, expected):
    _, watch = taught(rl.Curriculum(epsilon=0, absolute=absolute), [FLAT, FALLING, {}])
    assert shares(watch) == pytest.approx(expected, abs=0.08)


def test_old_episodes_leave_the_window():
    curriculum = rl.Curriculum("uniform", window=100)
    taught(curriculum, [FLAT, RISING])
    assert {step for step, _ in curriculum._points[1]} == {544, 576, 608, 640}


@pytest.mark.parametrize(
    ("teacher", "target", "expected"),
    [
        ("uniform", None, [1 / 3] * 3),
        ("hardest", None, [0, 0, 1]),
        ("hardest", "0", [1, 0, 0]),
        ("ordered", None, [0, 1, 0]),
    ],
)
def test_the_baselines(teacher, target, expected):
    tasks = [FLAT, {"set": {"pay": 100}, "solved_at": 101}, RISING]
    _, watch = taught(
        rl.Curriculum(teacher, threshold=50 if teacher == "ordered" else None),
        tasks,
        rl.Evaluation(every=0, task=target),
    )
    assert shares(watch) == pytest.approx(expected, abs=0.08)


LINE = (
    "--model PPO --model.hidden [8] --model.epochs 1 --data.env CartPole-v1 "
    "--data.num_envs 4 --data.rollout_steps 16 "
    "--data.tasks '[{name: a}, {name: b, scale: {length: 3}}, {name: c, scale: {force_mag: 0}}]' "
    "--eval.every 0 --log.every 64"
)


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize(
    "options",
    [
        "--curriculum.teacher slope --curriculum.window 256",
        "--curriculum.teacher slope --curriculum.temperature 50 --runners.count 2 --runners.max_lag 1",
        "--curriculum.teacher ordered --curriculum.threshold 5 --curriculum.episodes 12",
    ],
)
def test_resume_in_the_middle_of_a_curriculum_is_exact(options):
    whole = fit(f"{LINE} {options} --steps 960", "whole")
    fit(f"{LINE} {options} --steps 448", "parts")
    parts = fit(f"{LINE} {options} --steps 960", "parts")
    chance = read_curve(whole.metrics, "task/b/chance")
    assert same_weights(whole, parts) and chance == read_curve(parts.metrics, "task/b/chance")
    assert len({value for _, value in chance}) > 1


def test_a_resumed_run_can_change_its_teacher_but_not_lose_it():
    fit(f"{LINE} --curriculum.teacher hardest --steps 64")
    with pytest.raises(ConfigError, match=r"cannot turn off --curriculum\.teacher"):
        fit(f"{LINE} --steps 960")
    resumed = fit(f"{LINE} --curriculum.teacher uniform --steps 960")
    assert resumed.read_summary()["metrics"]["task/a/episodes"] > 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--curriculum.teacher ordered", "Task a needs a solved_at"),
        ("--curriculum.epsilon 0.5", "needs --curriculum.teacher"),
        ("--curriculum.teacher uniform --curriculum.temperature 1", "needs --curriculum.teacher slope"),
        ("--data.tasks '[{solved_at: 1}]'", "solved_at counts in a sequence"),
        ("--eval.task bb", "not among --data.tasks. Did you mean b"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        fit(f"{LINE} {options}")
