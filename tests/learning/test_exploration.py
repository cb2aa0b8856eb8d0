import pytest

from tests.support.helpers import fit


@pytest.mark.slow
@pytest.mark.parametrize("bonus", ["rnd", "icm", "episodic", "landmarks"])
def test_a_default_bonus_does_not_keep_an_agent_from_an_easy_goal(bonus):
    # ICM delays the goal, on some CPUs past the preset's budget: see docs/results/exploration.md.
    longer = "--steps 300000" if bonus == "icm" else ""
    run = fit(f"--config ppo/minigrid --explore.bonus {bonus} --seed 101 {longer}")
    assert run.read_summary()["status"] == "solved"


@pytest.mark.slow
def test_every_bonus_covers_more_than_no_bonus():
    def coverage(name):
        return fit(f"--config explore/{name} --seed 101", name).read_summary()["metrics"]["explore/coverage"]

    baseline = max(map(coverage, ("none", "random")))
    assert min(map(coverage, ("icm", "rnd", "episodic", "landmarks"))) > baseline
