import pytest

from lightning_rl.config.files import presets, read_yaml
from tests.support.helpers import UNINSTALLED, fit

BASELINES = ("curriculum/uniform", "curriculum/hardest", "schedule/nominal")  # These are meant to fail.
SOLVABLE = [name for name, path in presets().items() if "solved" in read_yaml(path) and name not in BASELINES]


def shrunk(name):
    """Flags under which a preset trains three short rounds, and its budget then."""
    preset = read_yaml(presets()[name])
    model, data = preset["model"]["class_path"], preset["data"]
    flags = ["--eval.episodes 1 --eval.max_steps 2 --eval.video never"] * (model != "VAE")
    if preset.get("solved", {}).get("at") is not None:  # Episodes that are cut could pass.
        flags.append("--solved.at 1e9")
    if "compile" in preset["model"].get("init_args", {}):
        flags.append("--model.compile false")
    if "dataset" in data:
        flags += [
            "--data.dataset.episodes 2 --meta.sizes []"
            if model == "MetaAWAC"
            else "--data.dataset.episodes 4"
        ]
        return " ".join(flags), 30
    flags.append("--data.num_envs 1 --data.rollout_steps 8")
    if "prefill" in data:
        flags.append("--data.prefill.episodes 2 --data.pretrain_updates 2")
    if model in ("DQN", "SAC", "TQC", "CrossQ", "FlashSAC", "TD3", "AWAC", "DreamerV3"):
        flags.append("--data.warmup_steps 2 --data.buffer_size 50 --ratio.updates_per_step 0.15")
    if model == "DreamerV3":
        flags.append(
            "--model.size cpu --model.length 2 --model.batch_size 2 --model.horizon 1 --report.every 0"
        )
    if "vae" in preset and not preset["vae"].get("frozen"):
        flags.append("--vae.first_updates 2")
    if name.startswith("scale/"):  # Ray and ranks take long to start, and have tests of their own.
        flags.append("--runners.count 1 --runners.engine process --trainer.devices 1")
    if model in ("Distance", "Locomotion"):  # They learn in bursts.
        return " ".join([*flags, "--data.rollout_steps 200"]), 600
    return " ".join(flags), 24


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize("name", presets())
def test_every_preset_starts_and_trains_a_few_rounds(name, caplog):
    flags, steps = shrunk(name)
    if read_yaml(presets()[name])["data"].get("vectorization") == "envpool":
        pytest.importorskip("envpool")
    if name in UNINSTALLED:
        pytest.importorskip(UNINSTALLED[name])
    summary = fit(f"--config {name} --steps {steps} {flags}").read_summary()
    assert summary["step"] == steps and (summary["updates"] > 0) == (name != "explore/random")
    assert "has no effect" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("seed", [101, 102, 103])
@pytest.mark.parametrize("name", SOLVABLE)
def test_presets_reach_their_threshold(name, seed):
    summary = fit(f"--config {name} --seed {seed} --eval.video never").read_summary()
    print(name, seed, summary["solved_at_step"], summary["wall_seconds"])
    assert summary["status"] == "solved"
