"""Lightning's own loggers get a run's scalars, options, pictures and videos."""

import csv
import json
from pathlib import Path

import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_rl as rl
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support.helpers import fit, train

ROOMS = "LightningRL/Rooms-v0"
LOGGERS = "lightning.pytorch.loggers"


def from_python(uri):
    loggers = [TensorBoardLogger("tb"), CSVLogger("csv"), MLFlowLogger("own", tracking_uri=uri)]
    loggers.append(WandbLogger(offline=True, save_dir="."))
    callbacks = rl.default_callbacks(
        mlflow={"enabled": False},
        eval={"every": 32, "episodes": 1, "max_steps": 5, "video": "end"},
        coverage=True,
    )
    options = {"logger": loggers, "default_root_dir": "run"}
    train(rl.PPO(hidden=[4], lr=0.125), ROOMS, 64, callbacks, trainer=options, num_envs=1, rollout_steps=32)


def from_the_command_line(uri):
    loggers = [
        {"class_path": f"{LOGGERS}.TensorBoardLogger", "init_args": {"save_dir": "tb"}},
        {"class_path": f"{LOGGERS}.CSVLogger", "init_args": {"save_dir": "csv"}},
        {
            "class_path": f"{LOGGERS}.MLFlowLogger",
            "init_args": {"experiment_name": "own", "tracking_uri": uri},
        },
        {"class_path": f"{LOGGERS}.WandbLogger", "init_args": {"offline": True}},
    ]
    line = f"--model PPO --data.env {ROOMS} --steps 64 --model.hidden [4] --model.lr 0.125 --data.num_envs 1"
    line += " --data.rollout_steps 32 --eval.every 32 --eval.episodes 1 --eval.max_steps 5 --eval.video end"
    fit(f"{line} --coverage.enabled true --trainer.logger '{json.dumps(loggers)}'")


@pytest.mark.heavy
@pytest.mark.parametrize("start", [from_python, from_the_command_line])
def test_four_loggers_at_once(start, tracking_uri):
    import mlflow
    import wandb

    try:
        start(tracking_uri)
        summary, config = dict(wandb.run.summary), dict(wandb.run.config)
    finally:
        wandb.finish()
        wandb.teardown()
        mlflow.set_tracking_uri(None)
    curve = read_curve(RunFolder("run").metrics, "eval/length")
    assert curve == [(0, 5), (32, 5), (64, 5)]

    events = EventAccumulator("tb/lightning_logs/version_0").Reload()
    assert [(x.step, x.value) for x in events.Scalars("eval/length")] == curve
    assert events.Images("videos")[0].encoded_image_string.startswith(b"GIF")
    (picture,) = (x for x in events.Images("explore/heat_map") if x.step == 64)
    assert picture.encoded_image_string.startswith(b"\x89PNG")

    with open("csv/lightning_logs/version_0/metrics.csv") as file:
        assert [
            (int(x["step"]), float(x["eval/length"])) for x in csv.DictReader(file) if x["eval/length"]
        ] == curve
    kept = [
        yaml.safe_load(Path(name, "lightning_logs/version_0/hparams.yaml").read_bytes())
        for name in ("tb", "csv")
    ]
    for options in (*kept, config):
        assert (options["lr"], options["data.env"], options["steps"]) == (0.125, ROOMS, 64)

    client = store.open_client(tracking_uri)
    (run,) = client.search_runs([client.get_experiment_by_name("own").experiment_id])
    assert [(x.step, x.value) for x in client.get_metric_history(run.info.run_id, "eval/length")] == curve
    assert (run.data.params["lr"], run.data.params["data.env"]) == ("0.125", ROOMS)
    assert [x.path for x in client.list_artifacts(run.info.run_id, "videos")] == ["videos/step_000000064.gif"]

    assert (summary["eval/length"], summary["trainer/global_step"]) == (5, 64)
    assert {path.suffix for path in Path("wandb").glob("offline-*/files/media/**/*.*")} == {".png", ".gif"}
