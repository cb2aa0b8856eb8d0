"""The benchmark harness's arithmetic and bookkeeping. Speed itself is never asserted."""

import json
import sys
from argparse import Namespace

import pytest

from benchmarks import curves, dreamer, launch, report, speed, trials
from lightning_rl.config.files import presets, read_yaml
from lightning_rl.envs.controllers import minimax
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import Journal


def test_speed_ratios_are_taken_within_each_repeat():
    def runs(*rates):
        rest = {"env_steps": 10, "updates": 5, "peak_mib": 1, "startup_seconds": 1}
        return [{"steps_per_second": rate, **rest} for rate in rates]

    ours, peer = speed.rows("ppo", {"sb3": runs(10, 40, 20), "ours": runs(40, 80, 100)})
    assert ours["× Stable-Baselines3"] == "4.00 (2.00 to 5.00)"
    assert peer["Steps/s"] == "20 (10 to 40)"


def test_an_unsolved_seed_is_listed_and_its_time_is_not_used():
    from benchmarks import solved  # It needs SciPy, and the trials' processes import this module.

    def run(seconds, step):
        return {"seconds": seconds, "solved_at_step": step}

    runs = {"ours": [run(10, 500), run(1, None), run(20, 1000)], "sb3": [run(50, 500)] * 3}
    ours, _ = solved.rows("sac/pendulum", runs)
    assert ours["Each seed, s"] == "10.0, unsolved, 20.0"
    assert ours["Speed-up"] == "2.50×"


def test_a_failed_seed_withholds_the_score():
    from benchmarks import scores

    row = scores.row("zoo/ppo-cartpole", {101: {"score": 500.0, "env_steps": 10}, 102: {}})
    assert row["Ours (95% interval)"] == "1 of 2 failed"


def test_table_leaves_missing_cells_empty():
    assert report.table([{"a": "1"}, {"a": "2", "b": "3"}]) == "| a | b |\n| --- | --- |\n| 1 |  |\n| 2 | 3 |"


def noted_trial(log, name, seed, folder):
    with log.open("a") as file:
        print(name, file=file)
    if name == "bad":
        raise launch.RunFailed(name)
    return {"returns": [1, 3]}


def test_finished_trials_are_kept_and_one_failure_does_not_stop_the_rest(tmp_path):
    log = tmp_path / "calls"
    for fresh in (False, False, True):
        plan = trials.Plan(Namespace(work=tmp_path, jobs=1, fresh=fresh))
        for name in ("bad", "good"):
            plan.add(f"{name}/seed_", [7], noted_trial, log, name)
        assert plan.run() == [tmp_path / "bad/seed_7"]
    assert log.read_text().split() == ["bad", "good", "bad", "bad", "good"]
    assert trials.kept(tmp_path / "good/seed_7")["score"] == 2


def test_a_crash_is_reported_with_its_message():
    with pytest.raises(launch.RunFailed, match="broken"):
        launch.measure([sys.executable, "-c", "raise SystemExit('bro' + 'ken')"])


def test_curves_are_drawn_even_with_a_run_missing(tmp_path):
    lines = [{"step": step, "metrics": {"eval/return": step / 10}} for step in (100, 200)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    read = curves.read({"PPO": [RunFolder(tmp_path), RunFolder(tmp_path / "missing")]})
    assert [line.points for line in read["PPO"]] == [[(100, 10), (200, 20)], []]
    curves.draw([curves.Panel(read, {"title": "CartPole"}, ("Goal", 15))], tmp_path / "curves.png")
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


def results(page):
    return (launch.ROOT / "docs" / "results" / f"{page}.md").read_text(encoding="utf-8")


def test_the_page_of_published_scores_shows_the_recorded_runs():
    from benchmarks import published

    kept = published.recorded()
    assert kept and all(kept[name]["command"] == published.command(published.CASES[name]) for name in kept)
    assert published.table() in results("scores")


@pytest.mark.parametrize(
    ("scores", "verdict"), [((9, 10, 14), "met"), ((2, 10, 14), "**missed**"), ((None, 14, 14), "**missed**")]
)
def test_a_published_target_is_judged_on_all_seeds(scores, verdict):
    from benchmarks import published

    runs = {seed: {"score": score, "steps": 5, "seconds": 60} for seed, score in enumerate(scores)}
    row = published.row(
        published.Case("Task", "Agent", "--steps 5", (10, "aim")), {"seeds": runs, "command": ""}
    )
    assert row["Target"] == f"10 (aim): {verdict}"


@pytest.mark.parametrize(
    ("stopped", "median", "each"),
    [(None, "20", "10; 20; 30"), (30, "20", "10; 20; over 30"), (10, "over 20", "over 10; 20; 30")],
)
def test_a_stopped_racer_gives_only_a_bound_on_its_time(stopped, median, each):
    from benchmarks import race

    row = race.row(
        "sac", [{"seconds": x, "solved_at_step": None if x == stopped else 5} for x in (10, 20, 30)]
    )
    assert (row["Median, s"], row["Each seed, s"]) == (median, each)


def test_every_game_that_tictactoe_can_be_lost_in_is_counted():
    from benchmarks.agents import games_lost

    def policy(choose):
        return Namespace(predict=lambda seen: (choose(seen), None))

    assert games_lost(policy(minimax)) == 0
    assert games_lost(policy(lambda seen: seen["action_mask"].argmax())) > 100


def test_the_peer_on_the_particle_world_has_the_presets_settings():
    from benchmarks.workloads import SPREAD

    preset = read_yaml(presets()["marl/spread"])
    ours = preset["model"]["init_args"] | preset["data"] | {"steps": preset["steps"]}
    theirs = SPREAD.settings | {"env": SPREAD.env, "num_envs": SPREAD.num_envs, "steps": SPREAD.steps}
    assert ours == theirs | {"lr_schedule": "linear"}


def test_the_pages_show_the_recorded_races_and_games():
    from benchmarks import agents, race

    assert race.table("cheetah") in results("speed") and race.table("spread") in results("agents")
    assert agents.table(json.loads(agents.RECORD.read_bytes())) in results("agents")
