"""Each benchmark that the docs name, from its command line to its table and pictures, with tiny budgets.

The docs' tests import `REHEARSALS`, so everything heavy is imported where it is used.
"""

import dataclasses
import importlib.util
import json
import os
import shlex
from functools import partial
from unittest import mock

import pytest

pytestmark = pytest.mark.slow

#: By a benchmark's short name, the tests that run it.
REHEARSALS = {}
OURS, SB3 = "lightning_rl", "Stable-Baselines3"


def rehearses(program):
    """Enter the test in `REHEARSALS`, and make `run` that benchmark."""

    def register(test):
        REHEARSALS.setdefault(program, []).append(test)
        return pytest.mark.parametrize("program", [program])(test)

    return register


@pytest.fixture
def run(program, monkeypatch, tmp_path):
    import torch

    from tests.benchmarks.stage import Stage, checkout_outputs

    before, threads = checkout_outputs(), torch.get_num_threads()
    with mock.patch.dict(os.environ):
        yield Stage(program, monkeypatch, tmp_path)
    torch.set_num_threads(threads)
    assert checkout_outputs() == before, "A rehearsal wrote into the checkout."


@pytest.fixture
def without_inductor():
    """Our graphs are traced and then run as they are, and `torch.compile` does nothing."""
    import torch

    from tests.support.helpers import traced_only

    with traced_only(), torch.compiler.set_stance("force_eager"):
        yield


def positive(numbers):
    return min(numbers.values()) > 0


@rehearses("speed")
@pytest.mark.parametrize("workload", ["ppo", "dqn", "sac", "mujoco", "atari"])
def test_speed(run, workload):
    run.set(SECONDS=0.01)
    *rows, floor = run(f"--repeats 1 --workloads {workload} --peer-threads 1")
    expected = {OURS, SB3}
    if workload in ("ppo", "dqn", "sac"):  # Without SBX, the benchmark goes on and says so.
        expected |= {f"{OURS}, eager", "SBX"} if importlib.util.find_spec("sbx") else {f"{OURS}, eager"}
    rates = run.column(rows, "Contender", "Steps/s")
    assert set(rates) == expected and positive(rates)
    kept = json.loads((run.results / "speed.json").read_text())["runs"][workload]
    ours, peer = (kept[name][0]["steps_per_second"] for name in ("ours", "sb3"))
    assert rows[0][f"× {SB3}"] == f"{ours / peer:.2f}"
    assert floor["Contender"].startswith("floor") and positive(run.column([floor], "Contender", "Steps/s"))


@rehearses("speed")
def test_speed_of_commands_and_late_updates(run):
    from benchmarks import waits
    from tests.benchmarks.stage import STEPS

    run.set(LATE_STEPS=STEPS, WINDOW=STEPS // 2)
    run.flags = {"log.every": 16}
    *commands, early, late = run("--repeats 1 --workloads commands late")
    assert list(run.column(commands, "Command", "Seconds")) == [f"`{line}`" for line in waits.COMMANDS]
    updates = run.column([early, late], "SAC's steps", "update, ms")
    assert list(updates) == ["0 to 48", "48 to 96"] and positive(updates)


@rehearses("speed")
@pytest.mark.usefixtures("without_inductor")
def test_speed_on_a_batched_simulator(run):
    pytest.importorskip("rsl_rl")
    from benchmarks import batched

    run.set(COPIES=8, TIMED_ROUNDS=5)
    rates = run.column(run("--repeats 1 --workloads batched --peer-threads 1"), "Contender", "Steps/s")
    assert list(rates) == list(batched.CONTENDERS) and positive(rates)
    assert "networks 0.0%" not in run.printed and "Our round: simulator" in run.printed


@rehearses("batched")
@pytest.mark.usefixtures("without_inductor")
def test_learning_on_a_batched_simulator(run):
    pytest.importorskip("rsl_rl")
    run.set(COPIES=8, LEARNING_ROUNDS=4, SCORE_EVERY=2, EPISODES=4)
    returns = run.column(run("learning --repeats 1 --threads 1"), "Contender", "Final return")
    assert set(returns) == {OURS, "rsl_rl"} and positive(returns)
    curves = json.loads((run.results / "batched_learning.json").read_text())["runs"]
    assert [[step for step, _ in curve] for (curve,) in curves.values()] == [[384, 768]] * 2


@rehearses("solved")
def test_solved(run):
    from benchmarks.workloads import SOLVED
    from tests.benchmarks.stage import LOW

    run.flags = {"solved.at": LOW}
    rows = run("--peer-limit 300 --seeds 101 --peer-threads 1")
    assert [row["Contender"] for row in rows] == [OURS, SB3] * len(SOLVED)
    assert len(run.column(rows[::2], "Task", "Speed-up")) == len(SOLVED)
    assert {row["Median steps"] for row in rows} == {"48"}


@rehearses("solved")
def test_solved_in_processes_of_their_own(run):
    from tests.benchmarks.stage import LOW

    run.flags = {"solved.at": LOW}
    run.use_processes("--steps", 256)
    ours, peer = run("--peer-limit 300 --seeds 101 --tasks ppo/cartpole")
    assert positive(run.column([ours], "Contender", "Median, s")) and peer["Median, s"] == "unsolved"
    (kept,) = json.loads((run.results / "solved.json").read_text())["runs"]["ppo/cartpole"]["sb3"]
    assert kept["env_steps"] == 256


@rehearses("scores")
def test_scores(run):
    from benchmarks import scores

    run.patch.setattr(scores, "first_seeds", lambda count, first: [first])
    assert list(run.column(run(), "Preset", "Ours (95% interval)")) == [f"`{name}`" for name in scores.ZOO]
    assert run.pictures() == {"curves.png"}


@rehearses("defaults")
def test_defaults(run):
    from benchmarks.workloads import DEFAULTS

    rows = run("--seeds 101")
    assert [(x["Algorithm"], x["Environment"]) for x in rows] == [
        (case.algorithm, case.env) for case in DEFAULTS.values()
    ]
    assert run.column(rows, "Environment", OURS) and run.column(rows, "Environment", SB3)


@rehearses("scaling")
@pytest.mark.usefixtures("quick_workers")
def test_scaling(run):
    pytest.importorskip("ray")
    from benchmarks.scaling import MODES

    rows = run("--runners 1")
    # A runner that works ahead may have a round in hand, so only the first mode is held to the ideal.
    assert run.column(rows, "Runners", "Synchronous")["1"] < run.column(rows, "Runners", "Ideal")["1"]
    assert all(positive(run.column(rows, "Runners", mode)) for mode in MODES)


@rehearses("checkpoints")
def test_checkpoints(run):
    run.patch.setattr("lightning_rl.data.replay.shelf.INLINE_BYTES", 0)  # Saved as a large replay is.
    rows = run("--frames 3000 --new_steps 1000 --repeats 1 --work work")
    written = run.column(rows, "New steps", "Written, MB")
    assert written["3,000"] - written["1,000"] == pytest.approx(2000 * 84 * 84 / 1e6, rel=0.3)
    assert run.column(rows, "New steps", "Stall, s") and "Resuming took" in run.printed


@rehearses("published")
def test_published_without_training(run):
    from benchmarks import published

    commands = run.column(run(), "Command", "Score")
    assert list(commands) == [f"`{kept['command']}`" for kept in published.recorded().values()]
    assert run.pictures() == {"published.png"}


@rehearses("published")
def test_published_trains_a_case_first(run):
    from benchmarks.cases import CASES

    run.patch.setitem(CASES, "crossq-cheetah", CASES["crossq-cheetah"]._replace(seeds=1))
    rows = [row for row in run("crossq-cheetah") if row["Agent"] == "CrossQ"]
    assert run.column(rows, "Agent", "Steps") == {"CrossQ": 96} and rows[0]["Target"].endswith("**missed**")
    (kept,) = json.loads((run.recorded / "crossq-cheetah.json").read_text())["seeds"].values()
    assert [step for step, _ in kept["curve"]] == [0, 48, 96]
    assert run.column(rows, "Agent", "Score")["CrossQ"] == pytest.approx(kept["score"], rel=0.05, abs=0.01)


@rehearses("race")
@pytest.mark.parametrize(("name", "needs"), [("cheetah", "sbx"), ("spread", "mpe2")])
def test_race(run, name, needs):
    pytest.importorskip(needs)
    from benchmarks.race import RACES
    from benchmarks.workloads import SPREAD
    from tests.benchmarks.stage import LOW

    settings = SPREAD.settings | {"epochs": 1, "batch_size": 50}
    spread = dataclasses.replace(SPREAD, num_envs=2, steps=100, every=100, threshold=LOW, settings=settings)
    run.set(SPREAD=spread, SPREAD_GAMES=1)
    run.flags = {"solved.at": LOW}
    rows = run(f"{name} --seeds 1")
    steps = run.column(rows, "Contender", "Steps")
    assert list(steps) == [*(f"`{line}`" for line in RACES[name].ours), *RACES[name].peers]
    assert all(0 < count <= 100 for count in steps.values()) and run.column(rows, "Contender", "Median, s")


@rehearses("peers")
@pytest.mark.parametrize(
    ("line", "needs"), [("sbx curve sac-cheetah", "sbx"), ("sb3 curve dqn-breakout", "minatar")]
)
def test_peers(run, line, needs):
    pytest.importorskip(needs)
    run(line)
    result = json.loads(run.printed)
    steps, scores = zip(*result["curve"], strict=True)
    assert (steps[0], steps[-1], result["env_steps"]) == (0, 96, 96)
    assert len(result["returns"]) == 2 and all(abs(x) < 100 for x in (*scores, *result["returns"]))


@rehearses("agents")
def test_agents(run):
    from benchmarks import agents

    run.set(GAMES=2)
    rows = run()
    assert [row["Preset"] for row in rows if row["Preset"]] == [f"`marl/{name}`" for name in agents.TASKS]
    means = run.column(rows, "Measure", "Mean")
    assert means["Return of random play"] < 0 < means["Games that it can lose at all"]
    assert "Rating at the end" in means
    assert run.printed.strip() == agents.table(json.loads((run.recorded / "agents.json").read_text()))


@rehearses("go1")
def test_go1(run):
    pytest.importorskip("envpool")
    from tests.support.helpers import fit

    # The curves of the rewards' parts need finished episodes.
    fit(shlex.join(run.shrunk(["--config", "ppo/go1", "--data.env_kwargs.max_episode_steps", 10])))
    returns = run.column(run("run"), "Policy", "Return")
    assert returns["gain"] == pytest.approx(returns["trained"] - returns["untrained"], abs=0.11)
    assert run.pictures() == {"go1.png"}


@rehearses("privileged")
def test_privileged(run):
    from benchmarks.privileged import VARIANTS

    returns = run.column(run(), "Agent", "Return")
    assert list(returns) == list(VARIANTS) and max(returns.values()) < 0


@rehearses("dreamer")
def test_dreamer(run):
    from benchmarks.dreamer import ALGORITHMS, TASKS

    rows, task = run("--images docs/images --seeds 101"), "Task (goal, steps)"
    assert [row["Algorithm"] for row in rows] == [*ALGORITHMS] * len(TASKS)
    assert run.column(rows, task, "Final return") and positive(run.column(rows[::2], task, "Open-loop error"))
    assert run.pictures() == {"dreamer.png", "dreamer_open_loop.gif"}


@rehearses("dreamer_parts")
@pytest.mark.usefixtures("without_inductor")
def test_dreamer_parts(run):
    run.set(REPEATS=1)
    rows = run()
    assert len(run.column(rows, "Part", "Ours, ms")) == 3 and positive(
        run.column(rows, "Part", "TorchRL's, ms")
    )


@rehearses("tasks")
@pytest.mark.usefixtures("quick_workers")
def test_tasks(run):
    from benchmarks.tasks import STUDIES

    rows = run()
    for name, study in STUDIES.items():
        own = [row for row in rows if row["Preset"].startswith(f"`{name}/")]
        for metric in study.metrics:
            assert list(run.column(own, "Preset", f"`{metric}`")) == [f"`{name}/{x}`" for x in study.presets]
    assert run.pictures() == {"tasks.png", "tasks-plain.png", "tasks-ewc.png"}


@rehearses("exploration")
def test_exploration(run):
    from benchmarks.exploration import STUDIES

    rows = run()
    assert [row["Run"] for row in rows] == [f"`{line}`" for lines in STUDIES.values() for line in lines]
    mazes = len(STUDIES["coverage"])
    assert all(0 < share < 100 for share in run.column(rows[:mazes], "Run", "Coverage, %").values())
    assert {row["Steps to solved"] for row in rows[mazes:]} == {"unsolved"}
    assert run.pictures() == {"explore-maps.png"}


@rehearses("navigation")
def test_navigation(run):
    from benchmarks import navigation

    run.patch.setattr(navigation, "measure", partial(navigation.measure, count=4))
    run.flags = {"steps": 512, "data.rollout_steps": 256}  # The networks learn in bursts.
    shares = run.column(run(), "", "Each seed")
    assert len(shares) == 7 and all(0 <= share <= 100 for share in shares.values())
    assert shares["Held-out accuracy of distance"] > 0 and run.pictures() == {"explore-distance.png"}


@rehearses("offline")
def test_offline(run):
    from benchmarks.offline import CONTEXTS, STUDIES

    returns = run.column(run(), "Run", "Return")
    variants = [f"{study}: {variant}" for study in ("mixed", "finetune") for variant in STUDIES[study]]
    contexts = [f"meta: {kind}, {size} steps" for kind in CONTEXTS for size in (0, 8, 64)]
    assert list(returns) == variants + contexts
    assert run.pictures() == {f"offline-{study}.png" for study in STUDIES}


@rehearses("vae")
def test_vae(run):
    from benchmarks.vae import STUDIES

    run.flags = {"eval.max_steps": 100}  # The scores come with an episode's last step.
    rows = iter(run())
    for study in STUDIES.values():
        own = [next(rows) for _ in study.variants]
        assert all(len(run.column(own, "Run", heading)) == len(study.variants) for heading in study.metrics)
    assert run.pictures() == {"vae.png", "vae-reach.png", "vae-sets.png"}


@rehearses("gpu")
@pytest.mark.parametrize("algorithm", ["PPO", "SAC", "DreamerV3"])
def test_gpu_on_the_cpu(run, algorithm):
    from benchmarks import gpu

    time_run = gpu.time_run
    run.patch.setattr(
        gpu, "time_run", lambda line, left: time_run(shlex.join(run.shrunk(line.split())), left)
    )
    run.set(WORKLOADS={name: flags for name, flags in gpu.WORKLOADS.items() if name.startswith(algorithm)})
    rows = run("--device cpu")
    assert positive(run.column(rows, "Workload", "Eager")) and positive(
        run.column(rows, "Workload", "Compiled")
    )
