"""On a partly observed task, what only training may see makes a better policy."""

import statistics

import pytest

from benchmarks.privileged import VARIANTS


@pytest.mark.slow
def test_a_privileged_critic_and_a_student_each_beat_plain_ppo_at_equal_steps(tmp_path):
    def score(name, trial, *args):
        runs = [trial(*args, seed, tmp_path / f"{name}-{seed}") for seed in range(101, 106)]
        return statistics.fmean(value for run in runs for value in run["returns"])

    plain, *others = (score(name, *trial) for name, trial in VARIANTS.items())
    assert min(others) > plain + 20
