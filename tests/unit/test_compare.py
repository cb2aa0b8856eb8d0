import base64
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lightning_rl.errors import ConfigError
from lightning_rl.studies.comparison import compare
from lightning_rl.studies.folder import StudyFolder
from lightning_rl.studies.groups import read_groups
from lightning_rl.studies.results import METRIC, run_path
from tests.support.helpers import command
from tests.support.runs import Page, write_run, write_runs
from tests.support.sweeps import rows


def compared(*sources, bounds=None):
    return compare(read_groups(sources, METRIC), METRIC, bounds)


def scores(section):
    return {row.label: row.iqm.value for row in section.rows}


def test_runs_are_grouped_by_their_options_and_ranked():
    write_runs("slow", [1, 2, 3, 4, 100])
    write_runs("fast", [5, 6, 7, 8, 9], lr=0.2, threads=2)
    result = compared("slow", *(f"fast/{seed}" for seed in range(5)))
    assert list(scores(result.sections[0]).items()) == [("PPO model.lr=0.2", 7), ("PPO model.lr=0.1", 3)]
    (pair,) = result.improvements
    assert (pair.better, pair.probability.value, pair.clear) == ("PPO model.lr=0.2", 0.8, False)
    assert pair.probability.low < 0.8 < pair.probability.high
    assert result.warnings == []


def test_solved_runs_give_times_and_stay_in_the_curve():
    for seed, solved in enumerate([20, 40, None]):
        write_run(f"r/{seed}", 10 if solved else 4, seed, solved=solved)
    (row,) = compared("r").sections[0].rows
    assert (row.solved, row.steps_to_solved, row.seconds_to_solved) == (2, 40, 4)
    assert (row.curve.steps[-1], row.curve.value[-1]) == (100, 8)


def test_a_grid_of_environments_is_one_group_over_normalised_tasks():
    variants = {}
    for env, scale in (("A-v0", 1), ("B-v0", 1000)):
        for lr in (1, 2):
            label = f"data.env={env} model.lr={lr}"
            variants[label] = {"point": {"data.env": env, "model.lr": lr}, "seeds": [0, 1]}
            for seed in (0, 1):
                write_run(run_path(Path("runs"), label, seed), scale * (2 * lr + seed), seed, lr, env)
    with StudyFolder(Path("s"), "sweep") as study:
        study.save(variants=variants)
    shutil.copytree("runs", "s", dirs_exist_ok=True)
    overall, a, b = compared("s").sections
    assert scores(overall) == pytest.approx({"model.lr=2": 5 / 6, "model.lr=1": 1 / 6})
    assert (scores(a)["model.lr=1"], scores(b)["model.lr=1"]) == (2.5, 2500)
    bounded = compared("s", bounds={"A-v0": [0, 10], "B-v0": [0, 10_000]})
    assert scores(bounded.sections[0]) == pytest.approx({"model.lr=2": 0.45, "model.lr=1": 0.25})
    with pytest.raises(ConfigError, match="no entry for B-v0"):
        compared("s", bounds={"A-v0": [0, 10]})


def test_what_makes_a_comparison_unfair_is_said():
    write_runs("a", [1, 2])
    write_run("a/again", 2, seed=1)
    write_run("a/broken", 50, seed=2, status="failed")
    write_runs("b", [1, 2], steps=200)
    write_runs("c", [1, 2], steps=200, env="B-v0")
    result = compared("X=a", "Y=b", "Y=c")
    assert result.sections[0].rows[0].scores == [1, 2, 2]
    assert result.improvements[0].clear is None
    expected = [
        "X: 1 of 4 runs are left out (1 failed)",
        "Unequal budgets (--steps) on A-v0: X has 100; Y has 200.",
        "X repeats a seed",
        "With only 2 runs",
        "Not every group ran on B-v0",
    ]
    assert [
        warning[: len(start)] for warning, start in zip(result.warnings, expected, strict=True)
    ] == expected


def test_users_text_stays_text(capsys):
    labels = ["<script>alert(1)</script>", "[/bold] $\\frac$ 日本", "_x\x1b[2J"]
    for index in range(3):
        write_runs(f"r{index}", [-1, -2], env='"><b onload=x>', lr="=1+1")
    sources = shlex.join(f"{label}=r{index}" for index, label in enumerate(labels))
    command(f"compare {sources} --output out --mlflow.enabled false")
    output = capsys.readouterr().out
    assert labels[1] in output and "\x1b" not in output

    page = Page("out/report.html")
    assert labels[0] in page.text and not {"script", "b"} & page.tags
    assert len(page.sources) == 2
    for source in page.sources:
        svg = base64.b64decode(re.fullmatch(r"data:image/svg\+xml;base64,(.*)", source)[1])
        assert {*labels[:2], "_x [2J"} <= set(ElementTree.fromstring(svg).itertext())

    table = rows("out/runs.csv")
    assert len(table) == 6
    assert (table[0]["model.lr"], table[0][METRIC], table[0]["seed"]) == ("'=1+1", "-1", "0")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Name the folders"),
        ("good --experiment e", "but not both"),
        ("goood", "There is no folder goood. Did you mean good"),
        ("empty", "is not a sweep"),
        ("good good/0", "named twice"),
        ("broken", "None of the runs is complete"),
        ("good --metric eval/retrun", "Did you mean eval/return"),
        ("good --bounds bounds.yaml", "low below high"),
        ("good --output bounds.yaml", "Cannot write to --output"),
        ("--experiment e", "There is no MLflow store"),
    ],
)
def test_bad_input_is_explained(line, message):
    write_runs("good", [1])
    write_runs("broken", [1], status="interrupted")
    Path("empty").mkdir()
    Path("bounds.yaml").write_text("A-v0: [2, 1]")
    with pytest.raises(ConfigError, match=message):
        command(f"compare {line}")


def test_a_metric_can_be_minimised(capsys):
    for env in ("A-v0", "B-v0"):
        write_runs(f"low{env}", [1, 2], lr=1, env=env)
        write_runs(f"high{env}", [7, 8], lr=2, env=env)
    folders = [f"{name}={name}{env}" for name in ("high", "low") for env in ("A-v0", "B-v0")]
    result = compare(read_groups(folders, METRIC), METRIC, {"A-v0": [0, 10], "B-v0": [0, 10]}, minimize=True)
    assert list(scores(result.sections[0]).items()) == [
        ("low", pytest.approx(0.85)),
        ("high", pytest.approx(0.25)),
    ]
    command(f"compare {' '.join(folders)} --minimize --output report --mlflow.enabled false")
    shown = capsys.readouterr().out
    assert "-eval/return" in shown and shown.index("low ") < shown.index("high ")
