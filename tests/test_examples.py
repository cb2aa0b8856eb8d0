from tests.helpers import ROOT, fit, same_weights

A2C = f"--model {ROOT / 'examples/a2c.py'}:A2C --data.env tests.envs:Detour"


def test_an_algorithm_in_one_file_learns_and_resumes():
    run = fit(f"{A2C} --steps 6400")
    assert run.read_summary()["metrics"]["eval/return"] == 1
    fit(f"{A2C} --steps 640", "halves")
    assert same_weights(fit(f"{A2C} --steps 6400", "halves"), run)
