import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from lightning_rl import cli
from lightning_rl.runs import store
from tests.helpers import ROOT, command, fit

# Appended to the tutorial's commands; a later flag wins.
SHORT = "--steps 512 --eval.every 512 --eval.episodes 2"
SMALL = {
    "check-env": "--seconds 0.02 --max_envs 1 --episodes 2",
    "fit": SHORT,
    "evaluate": "--episodes 2",
    "tune": f"{SHORT} --trials 2 --confirm_seeds 1 --mlflow.enabled false",
    "sweep": f"{SHORT} --seeds 2 --mlflow.enabled false",
    "compare": "",
    "export": "--mlflow.enabled true",
}


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("small", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["small", "full"])
def test_the_tutorial(small, tracking_uri, capfd):
    shutil.copytree(ROOT / "examples", "examples")
    lines = "".join(blocks("tutorial.md", "bash")).replace("\\\n", "").splitlines()
    commands = [shlex.split(line) for line in lines]
    assert {args[0] for args in commands} == {"lightning-rl"}
    assert list(dict.fromkeys(args[1] for args in commands)) == list(SMALL)
    for _, name, *args in commands:
        cli.run([name, *args, *(shlex.split(SMALL[name]) if small else [])])
    (flight,) = blocks("tutorial.md", "python")
    exec(flight, {})

    printed = capfd.readouterr().out
    print(printed)
    assert "passes the checks" in printed and "Warning:  " not in printed
    assert Path("runs/docking.mp4").stat().st_size and Path("runs/report/report.html").stat().st_size
    with open("runs/report/runs.csv", encoding="utf-8-sig") as table:
        assert len(list(csv.DictReader(table))) == (4 if small else 10)
    client = store.open_client(tracking_uri)
    assert client.get_model_version("docking", "1").tags["env"] == "examples.docking:Docking-v0"
    run_id = json.loads(Path("runs/docking/summary.json").read_text())["mlflow_run_id"]
    metrics = client.get_run(run_id).data.metrics
    assert {"eval/log/speed_mean", "evaluate/last/return", "evaluate/best_wind_3/return"} <= metrics.keys()
    if not small:
        assert metrics["evaluate/last/return"] > 5 and metrics["eval/end/docked"]
        assert printed.endswith("Docked.\n")


@pytest.mark.slow
def test_the_export_page(tracking_uri, monkeypatch):
    import numpy as np

    from lightning_rl import load_policy

    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    fit(f"--model PPO --data.env Pendulum-v1 {SHORT}", "runs/pendulum")
    for line in blocks("export.md", "bash")[0].splitlines():
        command(line.removeprefix("lightning-rl ") + " --mlflow.enabled true")
    loop, *others = blocks("export.md", "python")
    for example in others:
        exec(example, names := {})
        assert names["actions"].shape == (1, 1)

    fit(f"--model PPO --data.env Pendulum-v1 --model.frame_stack 3 {SHORT}")
    command("export run")
    exec(loop, names := {})
    policy, state = load_policy("run"), None
    for step, observation in enumerate(np.eye(3, dtype=np.float32)):
        wanted, state = policy.predict(observation, state)
        assert names["act"](observation, step == 0) == pytest.approx(wanted, abs=1e-6)
