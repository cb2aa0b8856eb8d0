"""Positions, coverage and its pictures."""

import gymnasium as gym
import numpy as np
import pytest
from mlflow import MlflowClient
from PIL import Image

import lightning_rl as rl
from benchmarks.navigation import Atlas
from lightning_rl.envs.builtin.rooms import Rooms
from lightning_rl.errors import ConfigError
from lightning_rl.runs.folder import RunFolder
from tests.support.exploration import PPO_IN_MAZE
from tests.support.helpers import Watch, command, fit, train


class March(gym.Env):
    """Four steps along y = 1, to x = 1, 2, 3 and 4."""

    observation_space, action_space = gym.spaces.Box(0, 4, (1,)), gym.spaces.Discrete(2)

    def __init__(self, report=lambda x: (x, 1)):
        self.report = report

    def reset(self, *, seed=None, options=None):
        self.x = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.x += 1
        return np.full(1, self.x, np.float32), 0.0, self.x == 4, False, {"position": self.report(self.x)}


def native(num_envs):
    return gym.wrappers.vector.ClipReward(gym.vector.SyncVectorEnv([lambda: March()] * num_envs), 0, 1)


@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize(
    "data",
    [
        {"env": March},
        {"env": March, "runners": rl.Runners(count=1, max_lag=1)},
        {"env": native},
    ],
    ids=["in process", "runner", "a vector environment"],
)
def test_every_step_counts_once_in_its_cell(data):
    model, coverage = (
        rl.RandomAgent(),
        rl.Coverage(cell=[2, 1], bounds=[[0, 10], [0, 2]], pictures=0, every=1),
    )
    train(model, steps=48, callbacks=[coverage, rl.TrainingMetrics()], num_envs=2, rollout_steps=3, **data)
    assert coverage.visits == {(0, 1): 12, (1, 1): 24, (2, 1): 12}
    latest = model.clock.latest
    assert (latest["explore/coverage"], latest["explore/cells"], latest["explore/episode_cells"]) == (
        0.3,
        3,
        3,
    )
    assert not [name for name in latest if "/log/" in name]


@pytest.mark.parametrize("value", ["long", {"x": 1}, []])
def test_a_position_that_means_something_else_is_ignored(value):
    watch = Watch()
    train(rl.RandomAgent(), lambda: March(lambda x: value), 4, [watch], num_envs=1, rollout_steps=4)
    assert watch.rollout.position is None


def test_a_wrapper_takes_the_position_from_the_observation(caplog):
    wrapper = "--data.wrappers '[{lightning_rl.envs.wrappers.Position: {x: 0, y: 1}}]'"
    line = "--model RandomAgent --data.env MountainCar-v0 --steps 1024 --eval.every 0 --coverage.enabled true"
    with pytest.raises(ConfigError, match="add the wrapper"):
        fit(line, "refused")
    run = fit(f"{line} {wrapper} --coverage.cell [0.05,0.005] --coverage.pictures 1")
    metrics = run.read_summary()["metrics"]
    assert metrics["explore/cells"] > 10 and "explore/coverage" not in metrics
    assert "needs --coverage.bounds" in caplog.text and len(list(run.artifacts.glob("explore/*/*.png"))) == 2


@pytest.mark.parametrize(
    "options",
    [{"cell": 0}, {"cell": [1, 1, 1]}, {"bounds": [[1, 0], [0, 1]]}, {"bounds": [[0, 1e6], [0, 1e6]]}],
)
def test_a_grid_that_cannot_be_is_refused(options):
    with pytest.raises(ConfigError, match=f"--coverage.{next(iter(options))}"):
        rl.Coverage(**options)


def test_minigrid_needs_no_options():
    model, coverage = rl.RandomAgent(), rl.Coverage(pictures=0)
    train(model, "MiniGrid-Empty-5x5-v0", 1024, [coverage])
    assert set(coverage.visits) == {(x, y) for x in (1, 2, 3) for y in (1, 2, 3)}
    assert model.clock.latest["explore/coverage"] == 1


def test_the_cells_of_every_task_count():
    model, tasks = rl.RandomAgent(), [{"name": str(n), "kwargs": {"rooms": n}} for n in (1, 2)]
    train(
        model, "LightningRL/Rooms-v0", 1024, [rl.Coverage(pictures=0)], env_kwargs={"rooms": 1}, tasks=tasks
    )
    assert model.clock.latest["explore/coverage"] == model.clock.latest["explore/cells"] / (4 * 16 + 3)


def test_the_pictures_and_the_curve_reach_mlflow(tracking_uri):
    command(f"fit --run_dir run {PPO_IN_MAZE} --explore.bonus landmarks --steps 512 --coverage.pictures 1")
    client, run_id = MlflowClient(tracking_uri), RunFolder("run").read_summary()["mlflow_run_id"]
    assert [point.step for point in client.get_metric_history(run_id, "explore/coverage")] == [256, 512]
    for kind in ("heat_map", "paths", "landmarks"):
        picture = Image.open(client.download_artifacts(run_id, f"explore/{kind}/step_000000512.png"))
        assert np.ptp(np.asarray(picture.convert("RGB")), axis=-1).max() > 100  # More than the grey walls.


def test_the_maze_is_connected_and_pays_only_at_its_goal():
    atlas = Atlas(Rooms(rooms=3, layout=5))
    assert atlas.free.sum() == 9 * 16 + 8 and np.isfinite(atlas.lengths).all()
    assert not [cell for cell in Rooms().grid.grid if cell and cell.type == "goal"]
    assert len([cell for cell in Rooms(goal=6).grid.grid if cell and cell.type == "goal"]) == 1
    with pytest.raises(ConfigError, match="goal must be from 0 to"):
        fit("--config explore/sparse --data.env_kwargs.goal 99")
