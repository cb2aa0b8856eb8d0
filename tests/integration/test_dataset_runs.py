"""Runs on demonstrations and on logs train the weights that a clean file does."""

from pathlib import Path

import numpy as np
import pytest

import lightning_rl as rl
from lightning_rl.errors import ConfigError
from tests.support.helpers import command, fit, same_weights, train
from tests.support.logs import episodes, frame, joined, saved, written
from tests.support.offline import train_offline

PARTS = episodes()
CLEAN = joined(PARTS)
DEMONSTRATIONS = {key: CLEAN[key] for key in ("observations", "actions")}
SMALL = "--model.hidden [8] --model.batch_size 8 --eval.every 0"
ODD = {"action": "u", "terminated": "fell", "episode": "trial"}
COLUMNS = {"observations": "obs_*", "actions": ["u"], "terminals": "fell", "episodes": "trial", "tasks": None}
FLAGS = (
    "--data.columns.observations 'obs_*' --data.columns.actions [u] --data.columns.terminals fell "
    "--data.columns.episodes trial --data.columns.tasks null"
)


def odd_log(path="log.csv"):
    return written(frame(PARTS).sort_values(["step", "episode"]).rename(columns=ODD), path)


def small(algorithm, **options):
    return algorithm(hidden=[8], batch_size=8, **options)


def test_demonstrations_clone_as_the_whole_file_does():
    bare, whole = (
        train_offline(small(rl.BC), saved(arrays), 10, holdout=0) for arrays in (DEMONSTRATIONS, CLEAN)
    )
    assert same_weights(bare.model, whole.model) and bare.datamodule.table.metrics == {"dataset/steps": 28}


def test_demonstrations_hold_out_their_last_stretch():
    rows = np.arange(100)
    saved({"observations": rows[:, None] * 1.0, "actions": rows % 2})
    data = train_offline(small(rl.BC), "steps.npz", 1).datamodule
    for sampler, expected in ((data.sampler, range(90)), (data.held_out, range(90, 100))):
        assert {int(x) for batch in sampler.batches(200) for x in batch.obs["observation"]} == set(expected)
    summary = fit("--model BC --model.hidden [8] --data.dataset steps.npz --steps 10").read_summary()
    assert "holdout/loss" in summary["metrics"] and "dataset/return" not in summary["metrics"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--data.dataset bare.npz", "IQL needs rewards and terminals, which bare.npz lacks.* --model BC"),
        (
            "--model AWAC --data.dataset endless.npz",
            "AWAC needs terminals, .* null if no episode .* --model BC",
        ),
        ("--model SAC --data.env Pendulum-v1 --data.prefill bare.npz", "SAC needs rewards .* --model BC"),
        (
            "--model BC --model.frame_stack 2 --data.dataset bare.npz",
            "frame_stack needs to know where episodes end",
        ),
        ("--model VAE --model.set_size 2 --data.dataset bare.npz", "VAE needs to know where episodes end"),
        (
            "--data.env Pendulum-v1 --data.columns.actions u",
            "--data.columns needs --data.dataset or --data.prefill",
        ),
        (
            "--data.env Pendulum-v1 --data.dataset.episodes 1 --data.columns.actions u",
            "--data.columns applies to a file",
        ),
        ("--data.dataset bare.npz --data.columns u", "--data.columns"),
    ],
)
def test_what_needs_more_than_the_file_has_is_refused(line, message):
    saved(DEMONSTRATIONS, "bare.npz")
    saved(DEMONSTRATIONS | {"rewards": CLEAN["rewards"]}, "endless.npz")
    with pytest.raises(ConfigError, match=message):
        fit(f"{line} --steps 10")


def test_a_task_with_no_terminations_can_say_so():
    saved(DEMONSTRATIONS | {"rewards": CLEAN["rewards"]})
    fit(f"{SMALL} --data.dataset steps.npz --data.columns.terminals null --steps 10")
    assert fit("--steps 20").read_summary()["metrics"]["dataset/steps"] == 27


def test_a_log_trains_resumes_evaluates_and_exports_as_a_clean_file(capsys):
    line = f"{SMALL} --data.env Pendulum-v1 --data.time_limit 5"
    clean = fit(f"{line} --data.dataset {saved(CLEAN)} --steps 20", "clean")
    fit(f"{line} --data.dataset {odd_log()} {FLAGS} --steps 10")
    with pytest.raises(ConfigError, match=r"cannot change --data\.columns\.terminals from fell to truncated"):
        fit("--steps 20 --data.columns.terminals truncated")
    assert same_weights(fit("--steps 20"), clean)
    for run in ("clean", "run"):
        command(f"evaluate {run} --episodes 1 --mlflow.enabled false")
    first, second = (x for x in capsys.readouterr().out.splitlines() if "Mean return" in x)
    assert first == second
    command("export run --output policy.pt2")
    assert Path("policy.pt2").stat().st_size


def test_a_log_prefills_and_resumes_as_a_clean_file():
    line = f"--model SAC {SMALL} --data.env Pendulum-v1 --data.pretrain_updates 3"
    clean = fit(f"{line} --data.prefill {saved(CLEAN)} --steps 8", "clean")
    fit(f"{line} --data.prefill {odd_log('log.parquet')} {FLAGS} --steps 4")
    assert same_weights(fit("--steps 8"), clean)


def test_python_takes_the_same_option():
    pairs = ((saved(CLEAN), None), (Path(odd_log()), COLUMNS))
    assert same_weights(*(train_offline(small(rl.IQL), x, 5, columns=names).model for x, names in pairs))
    online = (train(small(rl.SAC), "Pendulum-v1", 4, prefill=x, columns=names).model for x, names in pairs)
    assert same_weights(*online)


def test_evaluating_a_meta_learner_reads_its_context_through_the_option(capsys):
    log = frame(PARTS).rename(columns=ODD)
    written(log.assign(planet=np.where(log.trial < 4, "moon", "mars")))
    tasks = "[{name: moon, set: {g: 1.6}}, {name: mars, set: {g: 3.7}}]"
    fit(
        f"--model MetaAWAC {SMALL} --model.context_size 2 --data.env Pendulum-v1 --data.time_limit 3 "
        f"--data.tasks '{tasks}' --data.dataset log.csv {FLAGS.replace('null', 'planet')} --meta.every 0 "
        "--steps 1"
    )
    command("evaluate run --episodes 1 --mlflow.enabled false")
    assert "Mean return" in capsys.readouterr().out
