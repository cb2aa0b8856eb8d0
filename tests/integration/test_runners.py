import copy
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torchrl.envs import GymEnv

import lightning_rl as rl
from lightning_rl import Runners
from lightning_rl.backend.ray_cluster import connected
from lightning_rl.core.batches import Needs
from lightning_rl.errors import ConfigError, RunnerLost, TrainingError
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support import processes
from tests.support.envs import Counter, Match, Tagged
from tests.support.helpers import Watch, assert_replay_is_true, fit, same_weights, train

pytestmark = pytest.mark.usefixtures("quick_workers")
SMALL = {"hidden": [8], "batch_size": 16}
TAGGED = "--data.env tests.support.envs:Tagged --data.num_envs 2 --data.rollout_steps 8 --eval.every 0"


def gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def await_runners(trainer):
    jobs = [job for _, jobs in trainer.datamodule.collector._ahead for job in jobs]
    while not all(job.done() for job in jobs):
        time.sleep(0.01)


def test_runners_share_out_the_environments_and_keep_streams_and_the_ratio():
    watch, model = Watch(), rl.DQN(n_step=1, **SMALL)
    callbacks = [watch, rl.ReplayRatio(0.3), rl.RunRecord(), rl.TrainingMetrics(every=1)]
    data = {"num_envs": 3, "rollout_steps": 5, "warmup_steps": 30, "runners": Runners(2, max_lag=2)}
    trainer = train(model, Tagged, 150, callbacks, **data)

    assert watch.pid(0) == watch.pid(1) != watch.pid(2) and os.getpid() not in (watch.pid(0), watch.pid(2))
    assert gone(watch.pid(0)) and gone(watch.pid(2))
    whole = watch.rollout
    (obs,), (next_obs,) = whole.obs.values(), whole.next_obs.values()
    assert torch.equal(obs[1:][~whole.done[:-1]], next_obs[:-1][~whole.done[:-1]])
    assert len({tuple(obs[:, env, 0].tolist()) for env in range(3)}) == 3
    assert [sum(e.env == env for e in watch.episodes) for env in range(3)] == whole.done.sum(0).tolist()
    assert_replay_is_true(trainer.datamodule.replay)
    assert (model.clock.env_steps, model.clock.updates) == (150, 36)

    def curve(name):
        return [value for _, value in read_curve(Path("metrics.jsonl"), name)]

    assert curve("perf/policy_lag") == [0, 1] + [2] * 8
    assert min(curve("perf/runner_1_steps_per_second")) > 0 and curve("time/wait")[-1] > 0


def test_runners_collect_while_the_learner_is_busy():
    model = rl.PPO(**SMALL)
    watch = Watch({1: await_runners, 2: lambda trainer: seen.update(model.meter.drain())})
    seen = {}
    train(model, Counter, 32, [watch], num_envs=2, rollout_steps=8, runners=Runners(2, max_lag=2))
    assert seen["perf/batches_waiting"] >= 4 / 2  # The mean of two rounds, of which the second found four.


def test_a_batch_is_stamped_with_the_weights_and_statistics_that_made_it():
    watch, policies = Watch(), []
    keep = LambdaCallback(
        on_train_batch_start=lambda _, model, *args: policies.append(copy.deepcopy(model.policy))
    )
    model = rl.PPO(lr=1e-2, recurrent=True, memory_size=4, **SMALL)
    train(model, "CartPole-v1", 96, [watch, keep], num_envs=2, rollout_steps=8, runners=Runners(2, max_lag=2))
    assert watch.rounds[0].rollout.log_prob is None
    for number, batch in list(enumerate(watch.rounds))[1:]:
        rollout, version = batch.rollout, max(number - 2, 0)
        torch.testing.assert_close(policies[version].log_prob(rollout), rollout.log_prob)
        assert not torch.allclose(policies[version + 1].log_prob(rollout), rollout.log_prob)


@pytest.mark.parametrize("algorithm", [rl.PPO, rl.PolicyGradient, rl.SAC])
def test_learning_from_runners_that_work_ahead(algorithm):
    sac = algorithm is rl.SAC
    model = algorithm(lr=1e-2, hidden=[16], **({"batch_size": 32, "temperature": 0.1} if sac else {}))
    data = {"num_envs": 4, "rollout_steps": 4 if sac else 16, "env_kwargs": {"continuous": sac}}
    train(model, Match, 400 if sac else 1500, runners=Runners(2, max_lag=2), **data)
    played = rl.evaluate_policy(model.policy, lambda: Match(sac), 20)
    assert min(episode.total_reward for episode in played) > 0.8


@pytest.mark.heavy
@pytest.mark.parametrize(
    "options",
    [
        "--model PPO --model.recurrent true --model.epochs 2 --runners.max_lag 2",
        "--model SAC --model.noise_correlation 0.5 --data.warmup_steps 50 --ratio.updates_per_step 0.1 "
        "--model.batch_size 8 --runners.max_lag 1",
        "--model PolicyGradient",
    ],
)
def test_resume_is_exact(options):
    line = f"{options} --data.env Pendulum-v1 --data.num_envs 2 --data.rollout_steps 8 --model.hidden [8]"
    line += " --runners.count 2 --eval.every 0 --log.every 16"
    whole = fit(f"{line} --steps 128", "whole")
    fit(f"{line} --steps 32", "parts")
    parts = fit(f"{line} --steps 128", "parts")
    assert same_weights(whole, parts)
    for name in ("train/reward", "perf/policy_lag"):
        assert read_curve(whole.metrics, name) == read_curve(parts.metrics, name)
    with pytest.raises(ConfigError, match=r"cannot change --runners.count from 2 to 1"):
        fit(f"{line} --steps 256 --runners.count 1", "parts")


@pytest.mark.heavy
@pytest.mark.parametrize(("number", "why"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "did not answer")])
def test_a_dead_or_hung_runner_is_replaced(number, why, caplog):
    victims = []

    def strike(trainer):
        await_runners(trainer)
        victims.append(watch.pid(1))
        os.kill(victims[0], number)

    watch, model = Watch({2: strike}), rl.DQN(n_step=1, **SMALL)
    runners = Runners(2, max_lag=1, timeout=3 if number == signal.SIGSTOP else 300)
    trainer = train(
        model, Tagged, 160, [watch], num_envs=2, rollout_steps=8, warmup_steps=16, runners=runners
    )
    assert model.clock.env_steps == 160 and f"Runner 1 {why}" in caplog.text
    assert watch.pid(1) != victims[0] and gone(victims[0])
    assert len({episode.logs["pid_max"] for episode in watch.episodes if episode.env == 0}) == 1
    whole = watch.rollout
    assert (whole.first[1:, 1] & ~whole.done[:-1, 1]).sum() == 1  # One episode was abandoned.
    assert_replay_is_true(trainer.datamodule.replay)


def test_too_many_lost_runners_end_the_run_with_a_checkpoint(caplog):
    def strike(trainer):
        os.kill(watch.pid(0), signal.SIGKILL)

    def run(**options):
        callbacks = [rl.RunRecord(), watch, rl.Checkpoints(every=0)]
        data = {"num_envs": 2, "rollout_steps": 8, "runners": Runners(2, restarts=1)}
        return train(rl.PPO(**SMALL), Tagged, 128, callbacks, **data, **options)

    watch, folder = Watch({1: strike, 3: strike}), RunFolder(".")
    with pytest.raises(RunnerLost, match=r"Runner 0 died \(exit code -9\) at step 48.*--runners.restarts"):
        run()
    assert gone(watch.pid(1)) and folder.read_summary()["status"] == "failed"
    assert torch.load(folder.last, weights_only=True)["env_steps"] == 48
    watch = Watch()
    run(ckpt_path=folder.last)
    assert len(watch.rounds) == 5 and "could not be restored" in caplog.text
    assert folder.read_summary()["status"] == "finished"


def test_an_environments_own_error_is_reported_and_not_retried(caplog):
    with pytest.raises(TrainingError, match=r"Tagged failed at step \d+: ZeroDivisionError: no luck"):
        train(
            rl.PPO(), Tagged, 99, num_envs=1, rollout_steps=4, env_kwargs={"fail_at": 7}, runners=Runners(1)
        )
    assert "Replacing" not in caplog.text


def test_an_error_in_a_rollout_that_is_never_needed_does_not_cost_the_run():
    run = fit(
        f"--model PPO {TAGGED} --steps 32 --data.env_kwargs.fail_at 20 --runners.count 2 --runners.max_lag 1"
    )
    assert run.read_summary()["status"] == "finished"
    assert torch.load(run.last, weights_only=True)["env_steps"] == 32


@pytest.mark.heavy
def test_a_stuck_simulator_ends_with_its_runner():
    def stall(trainer):
        stuck.append(watch.pid(0))
        Path("stall").touch()

    stuck, watch = [], Watch({1: stall})
    data = {
        "num_envs": 1,
        "rollout_steps": 8,
        "env_kwargs": {"stall_file": "stall"},
        "vectorization": "subprocess",
    }
    train(rl.PPO(**SMALL), Tagged, 24, [watch], runners=Runners(1, timeout=3), **data)
    assert watch.pid(0) != stuck[0] and gone(stuck[0])


def test_an_environment_that_opens_only_in_the_learner_is_refused():
    learner = os.getpid()
    with pytest.raises(ConfigError, match=r"In another process: Cannot make .*ZeroDivisionError"):
        train(rl.PPO(), lambda: Counter(6 // (os.getpid() == learner)), 99, runners=Runners(1))


def test_an_algorithm_that_cannot_correct_for_lag_is_refused():
    model = rl.PPO()
    model.needs = Needs(2, 16)
    with pytest.raises(ConfigError, match=r"--runners.max_lag must be 0"):
        train(model, Counter, 99, runners=Runners(1, max_lag=1))


@pytest.mark.parametrize(
    ("env", "options", "copies"),
    [
        ("RegisteredHere-v0", {}, 2),
        (lambda: GymEnv("CartPole-v1"), {}, 2),
        ("CartPole-v1", {"vectorization": "native"}, 2),
        (lambda: gym.make_vec("CartPole-v1", 3), {"num_envs": None}, 6),
    ],
)
def test_runners_take_every_kind_of_environment(env, options, copies, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "RegisteredHere-v0", gym.envs.registration.EnvSpec("RegisteredHere-v0", Counter)
    )
    watch = Watch()
    data = {"num_envs": 2, "rollout_steps": 32, "runners": Runners(2, max_lag=1)} | options
    train(rl.PPO(epochs=1, **SMALL), env, 60 * copies, [watch], **data)
    assert {episode.env for episode in watch.episodes} == set(range(copies))


@pytest.mark.heavy
def test_a_signal_to_the_group_saves_what_runners_have_collected():
    line = f"--model PPO --model.epochs 1 {TAGGED} --steps 96 --runners.count 1 --runners.max_lag 1"
    run = processes.Process(
        f"{line} --mlflow.enabled false --run_dir run", processes.signal_in_round, signal.SIGTERM, 3
    )
    assert run.wait().code == 128 + signal.SIGTERM and not run.survivors()
    assert same_weights(fit(line), fit(line, "whole"))


def stall_then_kill_learner():
    def kill():
        Path("stall").touch()
        while not Path("stall.taken").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    processes.meanwhile_in_round(2, kill)


@pytest.mark.heavy
def test_a_killed_learner_leaves_no_process_not_even_a_stuck_runner():
    line = f"--model PPO {TAGGED} --data.env_kwargs.stall_file stall --runners.count 1 --mlflow.enabled false"
    run = processes.Process(line, stall_then_kill_learner)
    assert run.wait().code == -signal.SIGKILL and not run.survivors()


@pytest.mark.heavy
def test_runners_on_ray_match_processes_and_are_replaced(caplog):
    def run(runners, actions=None):
        model, watch = rl.PPO(epochs=2, **SMALL), Watch(actions)
        train(model, Tagged, 96, [watch], num_envs=2, rollout_steps=8, runners=runners)
        return model, watch

    def strike(trainer):
        assert ray.get_runtime_context().gcs_address.startswith("127.0.0.1:")
        before.append(copy.deepcopy(trainer.lightning_module.policy))
        os.kill(int(trainer.callbacks[0].pid(1)), signal.SIGKILL)

    before = []
    with connected(cpus=2) as ray:
        model, watch = run(Runners(2, max_lag=1, engine="ray"), {3: strike})
        assert ray.is_initialized()
    assert model.clock.env_steps == 96 and "Runner 1 died" in caplog.text
    assert len({episode.logs["pid_max"] for episode in watch.episodes}) == 3
    run(
        Runners(2, max_lag=1),
        {3: lambda trainer: before.append(copy.deepcopy(trainer.lightning_module.policy))},
    )
    assert same_weights(*before)
