import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import imageio.v3 as imageio
import imageio_ffmpeg
import numpy as np
import pytest
import scipy.stats
import torch

from lightning_rl.errors import ConfigError, TrainingError, notices
from lightning_rl.evaluation import video
from lightning_rl.runs import store
from lightning_rl.runs.delivery import deliver
from lightning_rl.runs.folder import RunFolder
from tests.support.helpers import ROOT, command, fit

TINY = "--model PPO --steps 64 --data.num_envs 2 --data.rollout_steps 32 --eval.episodes 3"
LOTTERY = f"{__name__}:Lottery"


class Lottery(gym.Env):
    """Three steps, each paying the episode's draw plus `bonus`, and `prize` for action 1."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 20}
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    seeds: ClassVar[list] = []

    def __init__(self, bonus=0.0, prize=0.0, render_mode=None):
        self.bonus, self.prize, self.render_mode = bonus, prize, render_mode
        print("Welcome!")
        os.write(1, b"From C, too.\n")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.draw, self.steps = self.np_random.random(), 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reward = self.draw + self.bonus + self.prize * action
        return np.zeros(1, np.float32), reward, self.steps == 3, False, {}

    def render(self):
        return np.full((31, 45, 3), 80 * self.steps, np.uint8)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    Lottery.seeds.clear()
    folder = fit(f"{TINY} --data.env {LOTTERY}", tmp_path_factory.mktemp("lottery") / "run")
    return folder, set(Lottery.seeds)


@pytest.fixture
def run(trained):
    return RunFolder(shutil.copytree(trained[0].path, "run"))


@pytest.fixture
def evaluate(run, capfd):
    def as_json(options="", target="run"):
        capfd.readouterr()
        command(f"evaluate {target} --trust_code --json {options}")
        return json.loads(capfd.readouterr().out)

    return as_json


@pytest.fixture
def told(monkeypatch):
    messages = []
    monkeypatch.setattr(notices, "warning", messages.append)
    return messages


def rewrite(path, **data):
    saved = torch.load(path, weights_only=True)
    saved["config"]["data"] |= data
    torch.save(saved, path)


def test_the_mean_and_its_interval(evaluate, capfd):
    result = evaluate("--episodes 25")
    returns = result["returns"]
    assert len(set(returns)) == 25 and result["lengths"] == [3] * 25
    assert result["mean"] == pytest.approx(np.mean(returns))
    assert result["interval"] == pytest.approx(scipy.stats.ttest_1samp(returns, 0).confidence_interval())
    assert evaluate("--episodes 1")["interval"] is None
    command("evaluate run --trust_code --episodes 25")
    low, high = result["interval"]
    assert f"{result['mean']:.2f} (95% interval {low:.2f} to {high:.2f})" in capfd.readouterr().out


def test_seeds_are_fresh_and_repeatable(evaluate, trained):
    Lottery.seeds.clear()
    first = evaluate()["returns"]
    # Every environment is reset once with 0, to see whether it gives a mask.
    assert set(Lottery.seeds) & trained[1] <= {0}
    assert evaluate()["returns"] == first
    assert not set(evaluate("--seed 1")["returns"]) & set(first)


def test_overrides_are_spelled_as_for_fit(evaluate):
    base = evaluate()["mean"]
    assert evaluate("--data.env_kwargs.bonus -2e1")["mean"] == pytest.approx(base - 60)
    clip = "'[{gymnasium.wrappers.ClipReward: {max_reward: 2}}]'"
    assert evaluate(f"--data.env_kwargs.bonus=9 --data.wrappers {clip}")["mean"] == 6
    assert evaluate("--data.time_limit 2")["metrics"]["end/time_limit"] == 20


def test_sampled_actions_vary(evaluate):
    def prizes(options):
        return {int(total // 100) for total in evaluate(f"--data.env_kwargs.prize 100 {options}")["returns"]}

    assert len(prizes("")) == 1 < len(prizes("--sampled"))


def test_the_best_checkpoint_or_a_file(evaluate, run):
    rewrite(run.best, env_kwargs={"bonus": 100})
    assert evaluate()["mean"] < 3 < evaluate("--checkpoint best")["mean"] == evaluate("", run.best)["mean"]


def test_long_episodes_are_cut_with_a_notice(evaluate, run, told):
    assert evaluate("--max_steps 2")["lengths"] == [2] * 20
    assert told == ["20 of 20 episodes were cut at 2 steps (--max_steps)."]
    assert [path.name for path in run.artifacts.glob("evaluations/*")] == ["last_max_steps_2"]


@pytest.mark.parametrize(
    "data",
    [
        {"env": "planted:CartPole-v1"},
        {"env": "planted.make"},
        {"env": "planted.py:make"},
        {"wrappers": ["planted.Wrapper"]},
        {"wrappers": [{"planted:Wrapper": {"x": 1}}]},
        {"wrappers": ["gymnasium.wrappers.rendering.deepcopy"]},
    ],
)
def test_code_that_a_checkpoint_names_is_not_imported(run, data):
    Path("planted.py").write_text("open('imported', 'w').close()")
    rewrite(run.last, **{"env": "CartPole-v1"} | data)
    (option,) = data
    with pytest.raises(ConfigError, match=f"--trust_code, or name the code yourself with --data.{option}"):
        command("evaluate run")
    assert not Path("imported").exists()


def test_code_that_the_user_names_needs_no_trust(run, capfd):
    rewrite(
        run.last, env_kwargs={"bonus": 50}, wrappers=[{"gymnasium.wrappers.ClipReward": {"max_reward": 9}}]
    )
    command(f"evaluate run --data.env {LOTTERY} --json")
    assert json.loads(capfd.readouterr().out)["mean"] == 27


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--episodes 0", "--episodes must be at least 1"),
        ("--data.env CartPole-v1", "The policy takes Box.* but CartPole-v1 has"),
        ("--data.env_kwargs.bonsu 1", "Cannot make .*bonsu"),
        ("--data.wrapers []", "Did you mean --data.wrappers"),
        ("--data.wrappers gymnasium.wrappers.ClipAction", "must be a list"),
        ("--data.time_limit soon", "must be a whole number"),
        ("--data.env", "needs a value"),
        ("--video_episodes 2", "needs --video"),
        ("--video clip.avi", "ending in .gif or .mp4"),
        ("--video run/config.yaml/clip.gif", "Cannot write"),
    ],
)
def test_bad_input_gets_one_message(run, options, message):
    with pytest.raises(ConfigError, match=message):
        command(f"evaluate run --trust_code {options}")


def test_a_fault_names_the_environment(evaluate):
    with pytest.raises(TrainingError, match=r"Evaluation in .*Lottery failed: .*nan"):
        evaluate("--data.env_kwargs.bonus .nan")


def test_a_gif_and_an_mp4_show_the_episodes(evaluate):
    evaluate("--video clips/a.gif")
    assert imageio.imread("clips/a.gif")[:, 0, 0, 0].tolist() == [0, 80, 160]
    assert imageio.immeta("clips/a.gif")["duration"] == 50
    evaluate("--video b.mp4 --video_episodes 2")
    meta, *frames = imageio_ffmpeg.read_frames("b.mp4")
    assert (meta["codec"], meta["size"], meta["fps"]) == ("h264", (46, 32), 20)
    assert [frame[0] for frame in frames] == pytest.approx([0, 80, 160] * 2, abs=4)


def test_a_long_fast_gif_is_thinned_and_cut(monkeypatch, told):
    monkeypatch.setattr(video._Gif, "max_frames", 3)
    clip = video.Video(Path("a.gif"), fps=50)
    for step in range(9):
        clip.add(lambda step=step: np.full((10 + step, 960), step, np.uint8))
    clip.write()
    frames = imageio.imread("a.gif")
    assert frames.shape == (3, 5, 480, 3) and frames[:, 0, 0, 0].tolist() == [0, 2, 4]
    assert "ends after 3 frames" in told[0]


def test_render_draws_each_step_in_a_window(evaluate, monkeypatch):
    import pygame

    shown = []
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(pygame.display.get_surface().get_size()))
    assert evaluate("--render --episodes 1")["episodes"] == 1
    assert shown.count((45, 31)) >= 4
    if sys.platform == "linux":
        for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(ConfigError, match="Use --video"):
            evaluate("--render")


def test_results_join_the_training_run(evaluate, run, tracking_uri):
    evaluate()
    assert not run.delivered.exists()  # It was trained with MLflow off.
    run_id, client = deliver(run, tracking_uri), store.open_client(tracking_uri)
    before = client.get_run(run_id)
    curve = client.get_metric_history(run_id, "eval/return")
    plain, changed = evaluate(), evaluate("--sampled --data.env_kwargs.bonus 5 --video a.gif")
    by_id = evaluate("--checkpoint best", run_id)

    after = client.get_run(run_id)
    assert after.data.metrics["evaluate/last/return"] == plain["mean"]
    assert after.data.metrics["evaluate/last_sampled_bonus_5/return_low"] == changed["interval"][0]
    assert after.data.metrics["evaluate/best/return"] == by_id["mean"]
    assert client.get_metric_history(run_id, "eval/return") == curve
    assert (after.info.status, after.info.end_time) == (before.info.status, before.info.end_time)
    files = client.list_artifacts(run_id, "evaluations/last_sampled_bonus_5")
    assert sorted(Path(file.path).suffix for file in files) == [".gif", ".json"]


def test_a_stray_checkpoint_gets_a_run_of_its_own(evaluate, run, tracking_uri):
    result = evaluate("", shutil.copy(run.last, "gift.ckpt"))
    client = store.open_client(tracking_uri)
    (own,) = client.search_runs([store.experiment_id(client, store.DEFAULT_EXPERIMENT)])
    assert own.data.metrics["evaluate/gift/return"] == result["mean"]


def test_an_unreachable_store_costs_a_notice(evaluate, run, told, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = evaluate(f"--mlflow.tracking_uri http://me:secret@127.0.0.1:{deaf.getsockname()[1]}")
    (kept,) = run.artifacts.glob("evaluations/last/*.json")
    assert json.loads(kept.read_text()) == result
    (notice,) = told
    assert "did not get the result" in notice and "sync run" in notice and "secret" not in notice


@pytest.mark.slow
def test_mujoco_is_filmed_with_no_display():
    """Needs EGL or OSMesa."""
    fit(f"{TINY} --data.env InvertedPendulum-v5")
    bare = {name: x for name, x in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")}
    subprocess.run(
        [sys.executable, ROOT / "run.py", "evaluate", "run", "--video", "a.gif"], env=bare, check=True
    )
    assert imageio.imread("a.gif")[0].std() > 5


def test_a_video_of_an_environment_that_cannot_render_says_what_it_lacks():
    fit("--model PPO --data.env tests.support.envs:Match --steps 16 --data.rollout_steps 2")
    with pytest.raises(ConfigError, match="To be filmed or shown, an environment must take render_mode"):
        command("evaluate run --trust_code --video match.gif")
