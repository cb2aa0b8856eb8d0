"""Learning in each way of scaling out."""

import pytest

from tests.support.helpers import fit

SAC = "--config sac/pendulum"
RUNS = {
    "ppo-sync": "--config scale/async --runners.max_lag 0 --eval.background false",
    "ppo-async": "--config scale/async",
    "ppo-ray": "--config scale/ray",
    "ppo-ddp": "--config scale/ddp",
    "sac-sync": f"{SAC} --runners.count 2",
    "sac-async": f"{SAC} --runners.count 2 --runners.max_lag 1",
    "sac-ray": f"{SAC} --runners.count 2 --runners.max_lag 1 --runners.engine ray",
    "sac-ddp": f"{SAC} --trainer.devices 2",
}


@pytest.mark.slow
@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize("seed", [101, 102, 103])
@pytest.mark.parametrize("name", RUNS)
def test_each_mode_reaches_the_threshold(name, seed):
    summary = fit(f"{RUNS[name]} --seed {seed} --trainer.enable_progress_bar false").read_summary()
    print(name, seed, summary["solved_at_step"], summary["wall_seconds"])
    assert summary["status"] == "solved"
