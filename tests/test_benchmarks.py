"""The benchmark harness's arithmetic and bookkeeping. Speed itself is never asserted."""

import functools
import json
import math
import sys

import pytest
from scipy.stats import trim_mean

from benchmarks import curves, dreamer, launch, report, scores, solved, speed, stats, trials
from lightning_rl.runs.journal import Journal


@pytest.mark.parametrize("count", [1, 3, 4, 5, 8, 11])
def test_interquartile_mean_matches_scipy(count):
    values = [float((7 * index) % 11) ** 2 for index in range(count)]
    assert stats.interquartile_mean(values) == pytest.approx(trim_mean(values, 0.25))


def test_bootstrap_interval_repeats_and_holds_the_estimate():
    values = [1.0, 4.0, 5.0, 7.0, 30.0]
    low, high = stats.bootstrap_interval(values)
    assert 1 <= low < stats.interquartile_mean(values) < high <= 30
    assert stats.bootstrap_interval(values) == (low, high)
    assert stats.bootstrap_interval([500.0] * 5) == (500, 500)


def test_unsolved_seeds_count_as_the_slowest():
    assert stats.censored_median([1, None, 2, None, 3]) == 3
    assert stats.censored_median([1, None, None]) == math.inf


def test_speed_ratios_are_taken_within_each_repeat():
    def runs(*rates):
        rest = {"env_steps": 10, "updates": 5, "peak_mib": 1, "startup_seconds": 1}
        return [{"steps_per_second": rate, **rest} for rate in rates]

    ours, peer = speed.rows("ppo", {"sb3": runs(10, 40, 20), "ours": runs(40, 80, 100)})
    assert ours["× Stable-Baselines3"] == "4.00 (2.00 to 5.00)"
    assert peer["Steps/s"] == "20 (10 to 40)"


def test_an_unsolved_seed_is_listed_and_its_time_is_not_used():
    def run(seconds, step):
        return {"seconds": seconds, "solved_at_step": step}

    runs = {"ours": [run(10, 500), run(1, None), run(20, 1000)], "sb3": [run(50, 500)] * 3}
    ours, _ = solved.rows("sac/pendulum", runs)
    assert ours["Each seed, s"] == "10.0, unsolved, 20.0"
    assert ours["Speed-up"] == "2.50×"


def test_a_failed_seed_withholds_the_score():
    row = scores.row("zoo/ppo-cartpole", {101: {"score": 500.0, "env_steps": 10}, 102: None})
    assert row["Ours (95% interval)"] == "1 of 2 failed"


def test_table_leaves_missing_cells_empty():
    assert report.table([{"a": "1"}, {"a": "2", "b": "3"}]) == "| a | b |\n| --- | --- |\n| 1 |  |\n| 2 | 3 |"


def noted_trial(log, name):
    with log.open("a") as file:
        print(name, file=file)
    if name == "bad":
        raise launch.RunFailed(name)
    return {"returns": [1, 3]}


def test_finished_trials_are_kept_and_one_failure_does_not_stop_the_rest(tmp_path):
    log = tmp_path / "calls"
    planned = {tmp_path / name: functools.partial(noted_trial, log, name) for name in ("bad", "good")}
    for fresh in (False, False, True):
        assert trials.run_missing(planned, jobs=1, fresh=fresh) == [tmp_path / "bad"]
    assert log.read_text().split() == ["bad", "good", "bad", "bad", "good"]
    assert trials.kept(tmp_path / "good")["score"] == 2


def test_a_crash_is_reported_with_its_message():
    with pytest.raises(launch.RunFailed, match="broken"):
        launch.measure([sys.executable, "-c", "raise SystemExit('bro' + 'ken')"])


def test_curves_are_drawn_even_with_a_run_missing(tmp_path):
    lines = [{"step": step, "metrics": {"eval/return": step / 10}} for step in (100, 200)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    curves.draw({"zoo/ppo-cartpole": [tmp_path, tmp_path / "missing"]}, tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_dreamers_goal_counts_from_the_first_evaluation_that_reaches_it(tmp_path):
    journal = Journal(tmp_path / "metrics.jsonl")
    for step, metrics in enumerate([{"train/return": 9}, *({"eval/return": x} for x in (-300, -250, -100))]):
        journal.write(metrics, 1000 * step, 10.0 * step)
    journal.close()
    (tmp_path / "score.json").write_text('{"score": -120}')
    (tmp_path / "summary.json").write_text('{"format_version": 1, "wall_seconds": 40, "metrics": {}}')
    row = dreamer.row("pendulum", "PPO", [dreamer.measure(tmp_path, goal) for goal in (-250, 0)])
    assert (row["Goal at step"], row["Goal after, s"]) == ("2,000 / –", "20 / –")
