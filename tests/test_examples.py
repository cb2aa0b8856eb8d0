import re

from lightning_rl.cli.fit import parse
from lightning_rl.cli.options import read_request
from lightning_rl.runs.folder import flatten
from tests.helpers import ROOT, fit, same_weights
from tests.test_tutorial import blocks

A2C = f"--model {ROOT / 'examples/a2c.py'}:A2C --data.env tests.envs:Detour"


def test_an_algorithm_in_one_file_learns_and_resumes():
    run = fit(f"{A2C} --steps 6400")
    assert run.read_summary()["metrics"]["eval/return"] == 1
    fit(f"{A2C} --steps 640", "halves")
    assert same_weights(fit(f"{A2C} --steps 6400", "halves"), run)


def test_the_page_for_stable_baselines3_users_runs_and_names_real_options():
    (snippet,), found = blocks("from-sb3.md", "python"), {}
    exec(snippet, found)
    assert found["mean"] > 50
    known = set()
    for model in ("PPO", "DQN"):
        known |= set(flatten(parse(read_request(["--model", model, "--data.env", "x"])).resolved()))
    named = set(re.findall(r"`--([\w.]+)", (ROOT / "docs" / "from-sb3.md").read_text(encoding="utf-8")))
    assert len(named) > 20 and named - known == {"run_dir", "trainer.logger"}
