"""Write tiny half-trained runs into `tests/stored/`, in the present format. Those already there stay."""

import contextlib
import io
import json
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback

import lightning_rl
from lightning_rl import cli
from lightning_rl.cli.fit import fit
from lightning_rl.config.layers import read_request
from lightning_rl.data.replay import shelf
from lightning_rl.imports import plain
from lightning_rl.policies.random import RandomPolicy
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder, read_json, write_json
from lightning_rl.runs.journal import read_entries
from lightning_rl.version import FORMAT_VERSION

STORED = Path(__file__).resolve().parents[1] / "tests" / "stored"
GOALS = "--data.tasks '[{name: a, kwargs: {angle: 0}}, {name: b, kwargs: {angle: 90}}, {name: c}]'"
DATA = {
    "pendulum": "--data.env Pendulum-v1 --episodes 3 --max_steps 8",
    "point": f"--data.env LightningRL/Point-v0 {GOALS} --episodes 1 --max_steps 8",
}
BRIEF = "--mlflow.enabled false --eval.every 16 --log.every 16"
PLAYED = "--eval.episodes 1 --eval.max_steps 200 --data.time_limit 6"
ONLINE = f"--steps 64 --data.num_envs 2 --data.rollout_steps 8 {PLAYED}"
NETWORK = "--model.hidden [2] --model.batch_size 4"
REPLAY = f"{ONLINE} --data.warmup_steps 8 --data.buffer_size 24 --ratio.updates_per_step 0.2"
POLE, PENDULUM = "--data.env CartPole-v1", "--data.env Pendulum-v1"
TWO = "--data.tasks '[{name: a, solved_at: -1e4}, {name: b, scale: {max_speed: 2}}]'"
TRAILS = "--{0}.hidden [2] --{0}.features 2 --{0}.buffer_size 140 --{0}.batch_size 2"
WANDER = "--steps 1024 --data.num_envs 2 --data.rollout_steps 256 --eval.every 512 " + PLAYED
OFFLINE = f"{NETWORK} --steps 40 --data.dataset data/pendulum"
RUNS = {
    "ppo": f"--model PPO {NETWORK} {ONLINE} {POLE} --solved.at 475 --model.kl_target 0.01",
    "ppo-solved": f"--model PPO {NETWORK} {ONLINE} {POLE} --solved.at 1 --solved.window 1",
    "ppo-recurrent-rnd": f"--model PPO {NETWORK} {ONLINE} {PENDULUM} --model.recurrent true "
    "--model.memory_size 2 --explore.bonus rnd --explore.hidden [2] --explore.features 2",
    "ppo-landmarks": f"--model PPO {NETWORK} {ONLINE} {PENDULUM} --explore.bonus landmarks "
    f"--distance.enabled true {TRAILS.format('distance')} --coverage.enabled true --coverage.pictures 0 "
    "--coverage.bounds [[-1,1],[-1,1]] "
    "--data.wrappers '[{lightning_rl.envs.wrappers.Position: {x: 0, y: 1}}]'",
    "ppo-ranks": f"--model PPO {NETWORK} {ONLINE} {POLE} --trainer.devices 2",
    "pg-ewc": f"--model PolicyGradient --model.hidden [2] {ONLINE} {PENDULUM} {TWO} --continual.method ewc "
    "--continual.episodes 1 --solved.window 1 --schedule.start.g 0.5",
    "dqn-goals": f"--model DQN {NETWORK} {REPLAY} --data.env LightningRL/BitFlip-v0 --goals.relabel future "
    "--model.prioritized true --model.frame_stack 2",
    "sac-vae": f"--model SAC {NETWORK} {REPLAY} {PENDULUM} --vae.latents 1 --vae.hidden [2] "
    "--vae.first_updates 1 --vae.updates 1 --vae.every 16",
    "td3-runners": f"--model TD3 {NETWORK} {REPLAY} {PENDULUM} {TWO} --curriculum.teacher ordered "
    "--curriculum.episodes 1 --log.every 24 "
    "--runners.count 1 --runners.max_lag 1 --explore.bonus icm --explore.hidden [2] --explore.features 2",
    "dreamer": f"--model DreamerV3 {REPLAY} {POLE} --model.batch_size 2 --model.length 2 --model.horizon 1 "
    "--model.deter 8 --model.hidden 2 --model.layers 1 --model.latents 1 --model.classes 2 --model.bins 3 "
    "--report.every 32 --report.batches 1",
    "random": f"--model RandomAgent --model.repeat 2 {ONLINE} {POLE}",
    "distance": f"--model Distance {TRAILS.format('model')} --model.near 2 --model.far 2 {WANDER} {POLE}",
    "locomotion": f"--model Locomotion {TRAILS.format('model')} {WANDER} {POLE}",
    "awac-prefill": f"--model AWAC {NETWORK} {REPLAY} {PENDULUM} --data.prefill data/pendulum",
    "distillation": f"--model Distillation {NETWORK} {ONLINE} {PENDULUM} --model.teacher data/teacher.ckpt",
    "sac-groups": f"--model SAC {NETWORK} {REPLAY} --data.env LightningRL/Reach-v0 "
    "--model.actor_obs [observation] --model.critic_obs [observation,desired_goal]",
    "sac-choices": f"--model SAC {NETWORK} {REPLAY} {POLE} --model.critic_count 3 --model.layer_norm true",
    "tqc": f"--model TQC {NETWORK} {REPLAY} {PENDULUM} --model.quantiles 3",
    "crossq": f"--model CrossQ {NETWORK} {REPLAY} {PENDULUM} --model.critic_hidden [2]",
    "flashsac": f"--model FlashSAC {REPLAY} {PENDULUM} --model.batch_size 4 --model.width 2 "
    "--model.critic_width 2 --model.blocks 1 --model.atoms 5",
    "pqn": f"--model PQN --model.hidden [2] {ONLINE} {POLE}",
    "bc": f"--model BC {OFFLINE}",
    "iql": f"--model IQL {OFFLINE} {PENDULUM} {PLAYED}",
    "vae": f"--model VAE {OFFLINE} --model.latents 1",
    "meta": f"--model MetaAWAC {NETWORK} --model.context_size 2 --steps 40 --data.dataset data/point "
    f"--data.env LightningRL/Point-v0 {GOALS} {PLAYED} --meta.every 20 --meta.draws 1 "
    "--meta.episodes 1 --data.holdout 0.6",
}
#: These keep even their tiny replays in segments.
SHELVED = {"dqn-segments": RUNS["dqn-goals"], "dreamer-segments": RUNS["dreamer"]}
SPACE = "model.lr: {low: 1e-4, high: 1e-2}\n"
SWEEP = f"sweep {RUNS['ppo']} {BRIEF} --sweep_dir sweep"
SEARCH = f"tune {RUNS['ppo']} {BRIEF} --tune_dir search --space space.yaml --confirm_seeds 1"


def _halt(trainer: lightning.Trainer, algorithm: Any, *args: Any) -> None:
    trainer.should_stop |= algorithm.clock.progress >= 0.5


def _with_segments(path: Path) -> None:
    """`replay.pt` has what the segments hold, in the form of a self-contained checkpoint."""

    def keep(trainer: Any, algorithm: Any) -> None:
        torch.save(trainer.datamodule.replay.state_dict(), path / "replay.pt")

    line = f"{BRIEF} {SHELVED[path.name]} --checkpoint.every 16 --run_dir {path}"
    with mock.patch.object(shelf, "INLINE_BYTES", 1):
        fit(read_request(shlex.split(line)), [LambdaCallback(on_train_batch_end=_halt, on_train_end=keep)])


def _from_python(path: Path) -> None:
    """Its config holds class paths, where the command line's holds short names."""
    callbacks = [
        lightning_rl.RunRecord(),
        LambdaCallback(on_train_batch_end=_halt),
        lightning_rl.Checkpoints(),
    ]
    data = lightning_rl.EnvDataModule("CartPole-v1", num_envs=2, steps=64, seed=0, rollout_steps=8)
    trainer = lightning.Trainer(default_root_dir=path, callbacks=callbacks, logger=False, max_epochs=-1)
    trainer.fit(lightning_rl.PPO(hidden=[2]), data)


def answers(run: Path, observation: Any) -> Any:
    """What a run's policy makes of an observation."""
    policy = lightning_rl.load_policy(run)
    if isinstance(policy, RandomPolicy):
        return []
    return plain(
        [*policy.latents(observation).values()] if run.name == "vae" else policy.predict(observation)[0]
    )


def written(run: Path) -> set[str]:
    """The names of a run's metrics, summary entries and files."""
    folder = RunFolder(run)
    files = (path.relative_to(run).as_posix() for path in run.rglob("*.*") if path.name[0] != ".")
    metrics = (name for entry, _ in read_entries(folder.metrics) for name in entry["metrics"])
    return {*files, *metrics, *folder.read_summary()}


def reported() -> set[str]:
    """What the other commands name in their JSON and in MLflow. It works in the present folder."""
    names, uri = set[str](), f"sqlite:///{Path('mlflow.db').resolve()}"
    Path("space.yaml").write_text(SPACE)
    for line in (f"fit {RUNS['ppo']} --run_dir run", f"{SWEEP} --seeds 2", f"{SEARCH} --trials 1"):
        cli.run(shlex.split(f"{line} --mlflow.enabled true --mlflow.tracking_uri {uri}"))
    cli.run(["compare", "sweep", "--output", "report"])
    checking = "check-env CartPole-v1 --seconds 0.01 --max_envs 1"
    for line in ("evaluate run --episodes 2", "export run --output policy.pt2", checking):
        with contextlib.redirect_stdout(printed := io.StringIO()):
            cli.run(shlex.split(f"{line} --json --mlflow.tracking_uri {uri}"))
        names |= {f"{line.split()[0]} --json {key}" for key in json.loads(printed.getvalue())}
    client = store.open_client(uri)
    for run in client.search_runs([experiment.experiment_id for experiment in client.search_experiments()]):
        # Which ways of stepping were tried depends on the machine, as does lasting until it is sampled.
        by_chance = ("check/steps_per_second/", "system/")
        names |= {name for name in run.data.metrics if not name.startswith(by_chance)}
    for table in (*Path("report").glob("*.csv"), *Path("search").glob("*.csv")):
        columns = table.read_text(encoding="utf-8-sig").splitlines()[0].split(",")
        names |= {f"{table.as_posix()} {column}" for column in columns}
    return names


def _tidy(path: Path) -> None:
    """Leave out pictures, and all that tells where it was written."""
    for unwanted in [*path.rglob(".lock"), *path.rglob("*.png"), *path.rglob("*.log")]:
        unwanted.unlink()
    for request in (RunFolder(config.parent).tracking for config in path.rglob("config.yaml")):
        if request.exists():
            write_json(request, read_json(request) | {"tags": {}, "home": None})


def main() -> None:
    (root := STORED / f"format_{FORMAT_VERSION}").mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(root):
        for name, options in DATA.items():
            if not Path("data", name).exists():
                cli.run(shlex.split(f"record random --output data/{name} {options}"))
        for name in [*RUNS, *SHELVED, "python"]:
            if (path := Path("runs", name)).exists():
                continue
            if name == "distillation":  # Beside the data sets, which go wherever a run is copied.
                shutil.copy(RunFolder("runs/ppo-recurrent-rnd").best, "data/teacher.ckpt")
            if name == "python":
                _from_python(path)
            elif name in SHELVED:
                _with_segments(path)
            else:
                request = read_request(shlex.split(f"{BRIEF} {RUNS[name]} --run_dir {path}"))
                fit(request, [LambdaCallback(on_train_batch_end=_halt)])
            (space := lightning_rl.load_policy(path).spaces.observation.space).seed(0)
            observation = plain(space.sample())
            expected = {"observation": observation, "answer": answers(path, observation)}
            with tempfile.TemporaryDirectory() as whole:
                config = RunFolder(path).config
                cli.run(shlex.split(f"--config {config} --run_dir {whole} --mlflow.enabled false"))
                write_json(path / "expected.json", expected | {"names": sorted(written(Path(whole)))})
            if name != "ppo":  # It has the form of best.ckpt.
                shutil.rmtree(RunFolder(path).artifacts)
            _tidy(path)
        if not Path("sweep").exists():
            cli.run(shlex.split(f"{SWEEP} --seeds 1"))
            _tidy(Path("sweep"))
        if not Path("search").exists():
            Path("space.yaml").write_text(SPACE)
            cli.run(shlex.split(f"{SEARCH} --trials 1 --confirm_seeds 0"))
            _tidy(Path("search"))
    if not (names := root / "reported.json").exists():
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            write_json(names, sorted(reported()))


if __name__ == "__main__":
    main()
