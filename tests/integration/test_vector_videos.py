"""Videos of environments that exist as a whole vector."""

import ctypes.util
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from tests.support.helpers import ROOT, command, fit

SHORT = "--steps 16 --data.num_envs 2 --data.rollout_steps 8 --eval.episodes 1 --eval.max_steps 40"
VECTOR_WRAPPER = "--data.wrappers [gymnasium.wrappers.vector.FlattenObservation]"


def blind(num_envs, max_episode_steps=None):
    return CartPoleVectorEnv(num_envs)


@pytest.mark.parametrize(
    ("package", "line", "size"),
    [
        ("gymnasium", f"CartPole-v1 --data.vectorization native {VECTOR_WRAPPER}", (200, 300)),
        ("gymnasium", "OnlyVector-v0 --data.vectorization native", (200, 300)),
        ("gymnasium", "BlindVector-v0 --data.vectorization native", (200, 300)),
        pytest.param("ale_py", "ALE/Pong-v5 --data.vectorization native", (84, 84), marks=pytest.mark.heavy),
        ("envpool", "CartPole-v1 --data.vectorization envpool", (200, 300)),
        pytest.param("envpool", "Pong-v5 --data.vectorization envpool", (210, 160), marks=pytest.mark.heavy),
    ],
)
def test_fit_and_evaluate_film_a_vector_environment(package, line, size, monkeypatch):
    pytest.importorskip(package)
    for name, single, vector in (
        ("OnlyVector-v0", None, CartPoleVectorEnv),
        ("BlindVector-v0", gym.spec("CartPole-v1").entry_point, blind),
    ):
        monkeypatch.setitem(
            gym.registry, name, gym.envs.registration.EnvSpec(name, single, vector_entry_point=vector)
        )
    folder = fit(f"{SHORT} --eval.video end --data.env {line}")
    (during,) = folder.artifacts.rglob("*.gif")
    command("evaluate run --episodes 1 --video again.gif --trust_code")
    for path in (during, "again.gif"):
        frames = imageio.imread(path, index=None)
        assert frames.shape[1:3] == size and (frames[0] != frames[-1]).any()


WALKER = f"{SHORT} --eval.max_steps 6 --eval.video end --data.env WalkerWalk-v1 --data.vectorization envpool"


@pytest.mark.heavy
@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs EGL")
def test_envpools_mujoco_is_filmed_in_a_process_that_has_loaded_no_egl():
    pytest.importorskip("envpool")
    line = f"{WALKER} --mlflow.enabled false --run_dir run".split()
    subprocess.run([sys.executable, ROOT / "run.py", *line], check=True)
    (path,) = Path("run").rglob("*.gif")
    frames = imageio.imread(path, index=None)
    assert frames.shape[1:3] == (480, 480) and (frames[0] != frames[-1]).any()


def test_without_egl_envpools_mujoco_costs_only_the_video(monkeypatch, caplog):
    pytest.importorskip("envpool")
    monkeypatch.setattr("lightning_rl.envs.adapters.envpool._load_egl", lambda: False)
    assert fit(WALKER).read_summary()["status"] == "finished"
    assert "No videos will be recorded. EnvPool's MuJoCo tasks need EGL" in caplog.text
