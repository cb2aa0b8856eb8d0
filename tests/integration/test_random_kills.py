"""Runs that log to MLflow are killed at random moments, and end as if they had been left alone."""

import random
from signal import SIGKILL

import pytest

from lightning_rl.runs import store
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.delivery import deliver
from lightning_rl.runs.folder import RunFolder, read_json
from tests.support.helpers import fit, same_weights
from tests.support.kills import Kill, arrange
from tests.support.processes import Process
from tests.support.records import active_runs, stored_points
from tests.support.user_code import CARTPOLE, QUICK, REPLAY, points

RUN = RunFolder("run")
DREAMER = (
    "--model DreamerV3 --model.deter 8 --model.hidden 8 --model.latents 2 --model.classes 3 --model.layers 1 "
    "--model.bins 15 --model.length 4 --model.batch_size 2 --model.horizon 2 --data.num_envs 2 "
    "--data.rollout_steps 5 --data.warmup_steps 10 --data.buffer_size 40 --ratio.updates_per_step 0.1"
)
#: Each run's options, and the steps of its round.
RUNS = {
    "ppo": (f"{CARTPOLE} --model.lr_schedule linear", 32),
    "sac": (f"--model SAC {REPLAY} --data.env Pendulum-v1", 10),
    "dreamer": (f"{DREAMER} {QUICK} --data.env CartPole-v1", 10),
    "runners": (f"{CARTPOLE} --runners.count 2 --runners.max_lag 1", 64),
}
#: No process gets further than this, so that a run cannot end before its last kill.
MAX_ROUNDS = 6


def plan(name, count):
    rng = random.Random(name)
    moments = (["save", "delivery", "opening", "round", "round"] * count)[: count - 1]
    rng.shuffle(moments)
    yield Kill("round", 4, rng.random(), "caught up")  # A round after a save, and MLflow has that round.
    for moment in moments:
        fate = rng.choice(["dies", "caught up", "outlives"])
        yield Kill(moment, rng.randint(2, MAX_ROUNDS - 1), rng.random(), fate)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        pytest.param("ppo", 5, marks=pytest.mark.heavy),
        *(pytest.param(name, 25, marks=pytest.mark.slow) for name in RUNS),
    ],
)
def test_a_run_killed_at_random_ends_with_an_unbroken_runs_weights_and_curves(name, count, tracking_uri):
    options, size = RUNS[name]
    line = f"{options} --steps {size * (count * MAX_ROUNDS + 1)} --log.every {size}"
    line += f" --eval.every {2 * size} --checkpoint.every {3 * size}"
    client, killed, run_ids, ahead = store.open_client(tracking_uri), [], set(), 0
    for kill in plan(name, count):
        killed.append(Process(f"{line} --run_dir run", arrange, kill, "run"))
        outcome = killed[-1].wait()
        assert outcome.code == -SIGKILL and "Traceback" not in outcome.output, (kill, outcome.output)
        saved = read_checkpoint(RUN.last)
        assert saved["step"] < saved["config"]["steps"] and not RUN.summary.exists()
        if run_id := read_json(RUN.delivered).get("run_id"):
            run_ids.add(run_id)
            ahead += any(x.step > saved["step"] for x in client.get_metric_history(run_id, "train/updates"))
    assert ahead and saved["step"]  # So MLflow did hold points that a resume took back.
    outcome = Process(f"{line} --run_dir run", arrange, None, "run").wait()
    assert outcome.code == 0 and not any(process.survivors() for process in killed), outcome.output

    reference = fit(f"{line} --mlflow.experiment reference", "reference")
    assert same_weights(RUN, reference) and points(RUN) == points(reference)
    assert RUN.read_summary()["best"] == reference.read_summary()["best"]
    (run_id,) = active_runs(client)
    assert {run_id} == run_ids and client.get_run(run_id).info.status == "FINISHED"
    assert stored_points(client, run_id) == stored_points(client, deliver(reference, tracking_uri)) != []
