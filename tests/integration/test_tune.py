import sys
from pathlib import Path

import pytest

from lightning_rl.config.files import parse_yaml
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.runs.folder import RunFolder
from lightning_rl.studies.results import Run
from lightning_rl.studies.space import Choice, Range, read_space
from lightning_rl.studies.tune import objective_value
from tests.support.helpers import command, fit
from tests.support.sweeps import OFFLINE, as_if_older, interrupt, rows, started

TUNE = f"tune {OFFLINE} --space space.yaml --tune_dir t"


@pytest.mark.heavy
def test_a_search_prunes_survives_a_restart_and_confirms_its_preset(capsys):
    Path("space.yaml").write_text("data.env_kwargs.pay: {low: 1.0, high: 2}\nmodel.gamma: {low: 0, high: 1}")
    line = f"{TUNE} --startup_trials 2 --confirm_seeds 1"
    command(f"{line} --trials 2")
    assert started(capsys) == ["trial 0: starting", "trial 1: starting", "seed=0: starting"]
    as_if_older("t", "model.activation", "data.wrappers")
    Path("unpaid").touch()
    interrupt(f"{line} --trials 3")
    command(f"{line} --trials 3")
    assert started(capsys) == ["trial 2: starting", "trial 2: resuming"]

    trials = rows("t/trials.csv")
    assert [row["state"] for row in trials] == ["complete", "complete", "pruned"]
    assert RunFolder("t/trials/trial_002").read_summary()["env_steps"] < 40
    # Fractions, though the ends were whole; and new ones after the restart.
    assert len({float(row["model.gamma"]) for row in trials} - {0, 1}) == 3

    best = max(trials[:2], key=lambda row: float(row["data.env_kwargs.pay"]))
    preset = fit("--config t/best.yaml --steps 8").read_config()
    assert preset["data"]["env_kwargs"] == {"pay": pytest.approx(float(best["value"]))}
    assert preset["model"]["init_args"]["gamma"] == float(best["model.gamma"])

    searched = {RunFolder(path).read_config()["seed"] for path in Path("t/trials").iterdir()}
    confirmed = RunFolder(f"t/confirm/trial_00{best['trial']}/seed_0")
    assert len(searched) == 3 and confirmed.read_config()["seed"] not in searched
    assert confirmed.read_config()["model"] == preset["model"]
    command("compare t --output report --mlflow.enabled false")
    assert [row["run"] for row in rows("report/runs.csv")] == [str(confirmed.path)]


@pytest.mark.heavy
def test_a_search_can_minimise_another_metric(capsys):
    Path("space.yaml").write_text("data.env_kwargs.pay: {low: 1.0, high: 2}")
    line = f"{TUNE} --trials 3 --confirm_seeds 1 --metric train/reward"
    command(f"{line} --minimize")
    pays = [float(row["data.env_kwargs.pay"]) for row in rows("t/trials.csv")]
    assert parse_yaml(Path("t/best.yaml").read_text(), "")["data"]["env_kwargs"] == {"pay": min(pays)}
    assert f"On new seeds:   {min(pays):.2f}" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="--minimize was true"):
        command(line)


def test_a_search_whose_trials_all_fail_says_so_and_keeps_its_space():
    Path("space.yaml").write_text("data.env_kwargs.pay: [1]\n")
    Path("raise 1").touch()
    with pytest.raises(TrainingError, match="None of the 2 trials completed"):
        command(f"{TUNE} --trials 2 --jobs 2")
    assert [row["state"] for row in rows("t/trials.csv")] == ["failed", "failed"]
    Path("space.yaml").write_text("data.env_kwargs.pay: [2]\n")
    with pytest.raises(ConfigError, match=r"holds runs with other options.*data.env_kwargs.pay"):
        command(f"{TUNE} --trials 3")


@pytest.mark.parametrize(
    ("space", "flags", "message"),
    [
        ("model.gamma: {low: 0.9, high: 1.5}", "", "With model.gamma=1.5: --model.gamma must be between"),
        ("model.epochs: [2]", "--eval.every 0", "scored by their evaluations"),
        ("model.epochs: [2]", "--trials 0", "--trials must be at least 1"),
        ("model.epochs: [2]", "--space none.yaml", "Cannot read none.yaml"),
    ],
)
def test_a_bad_search_is_refused_before_it_starts(space, flags, message):
    Path("space.yaml").write_text(space)
    with pytest.raises(ConfigError, match=message):
        command(f"{TUNE} --trials 1 {flags}")
    assert not Path("t").exists()


def test_without_optuna_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ConfigError, match='"tune" extra'):
        command(f"{TUNE} --trials 1")


def space_of(text):
    return read_space(parse_yaml(text, "f") or {}, "f")


def test_a_space_may_be_nested_like_a_config():
    text = "model:\n  init_args:\n    lr: {low: 1e-4, high: 1e-2, log: true}\n    hidden: [[8], [8, 8]]"
    assert space_of(text) == {"model.lr": Range(1e-4, 1e-2, True), "model.hidden": Choice([[8], [8, 8]])}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no option"),
        ("a: 3", "a must be a list of choices"),
        ("a: []", "is empty"),
        ("a: [1, 1]", "lists a choice twice"),
        ("a: {low: 1}", "needs both low and high"),
        ("a: {low: 1, hihg: 2}", "Did you mean high"),
        ("a: {low: x, high: 2}", "needs a number for low"),
        ("a: {low: 1, high: .inf}", "needs a number for high"),
        ("a: {low: 2, high: 1}", "low below high"),
        ("a: {low: 0, high: 1, log: true}", "above 0 for a log scale"),
        ("a: {low: 1, high: 9, log: 10}", "true or false"),
        ("a: {low: 1, high: 9, log: true, step: 1}", "both step and log"),
        ("a: {low: 1, high: 9, step: 0}", "needs a step"),
        ("a.b: [1]\na: {b: [2]}", "a.b is given twice"),
        ("seed: [1, 2]", "cannot be searched"),
    ],
)
def test_a_bad_space_is_explained(text, message):
    with pytest.raises(ConfigError, match=message):
        space_of(text)


def test_the_curve_objective_prefers_the_run_that_is_solved_sooner():
    soon, late = (Run("", {"steps": 100}, curve=[(0, 0.0), (step, 10.0)]) for step in (20, 80))
    assert objective_value(soon, "final") == objective_value(late, "final") == 10
    assert (objective_value(soon, "curve"), objective_value(late, "curve")) == (9, 6)
