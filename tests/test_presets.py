import pytest

from lightning_rl.cli.config import presets, read_yaml
from tests.helpers import fit

BASELINES = ("curriculum/uniform", "curriculum/hardest", "schedule/nominal")  # These are meant to fail.
# The presets that learn from data sets are started by the tests of their algorithms.
ONLINE = [name for name in presets() if not name.startswith(("offline/", "meta/", "vae/"))]
SOLVABLE = [name for name in ONLINE if "solved" in read_yaml(presets()[name]) and name not in BASELINES]


@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize("name", ONLINE)
def test_every_preset_starts_and_learns_from_a_round(name):
    preset = read_yaml(presets()[name])
    if preset["data"].get("vectorization") == "envpool":
        pytest.importorskip("envpool")
    model = preset["model"]["class_path"]
    small = (
        "--data.warmup_steps 2 --data.buffer_size 50" if model in ("DQN", "SAC", "TD3", "DreamerV3") else ""
    )
    if model == "DreamerV3":
        small += " --model.size cpu --model.length 2 --model.batch_size 2 --model.horizon 1 --report.every 0"
        small += " --ratio.updates_per_step 0.2"
    if name.startswith("explore/") and model in ("DQN", "SAC"):
        small += " --ratio.updates_per_step 1"
    steps = 8
    if model in ("Distance", "Locomotion"):  # They learn in bursts.
        steps = 512
    if name.startswith("scale/"):  # Ray and ranks take long to start, and have tests of their own.
        small = "--runners.count 1 --runners.engine process --trainer.devices 1"
    brief = "--eval.episodes 1 --eval.max_steps 2 --eval.video never"
    if "compile" in preset["model"].get("init_args", {}):
        brief += " --model.compile false"
    run = fit(f"--config {name} --steps {steps} --data.num_envs 1 --data.rollout_steps 8 {small} {brief}")
    summary = run.read_summary()
    assert summary["env_steps"] == steps and (summary["updates"] > 0) == (model != "RandomAgent")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [101, 102, 103])
@pytest.mark.parametrize("name", SOLVABLE)
def test_presets_reach_their_threshold(name, seed):
    summary = fit(f"--config {name} --seed {seed} --eval.video never").read_summary()
    print(name, seed, summary["solved_at_step"], summary["wall_seconds"])
    assert summary["status"] == "solved"
