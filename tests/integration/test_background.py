import os
import signal
import time
from pathlib import Path

import pytest
import torch

import lightning_rl as rl
from lightning_rl.core.run import run_of
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support.envs import Match, Tagged
from tests.support.helpers import Watch, same_weights, train

pytestmark = pytest.mark.usefixtures("quick_workers")


class Gated(Match):
    """In any process but `learner`, a step waits for the file `gate`."""

    def __init__(self, learner, gate):
        super().__init__(continuous=True)
        self.waits, self.gate = os.getpid() != learner, Path(gate)

    def step(self, action):
        while self.waits and not self.gate.exists():
            time.sleep(0.01)
        return super().step(action)


def open_gate(trainer):
    Path("gate").touch()
    while trainer.callbacks[1]._evaluator.busy:
        time.sleep(0.01)


def close_gate(trainer):
    Path("gate").unlink()


def run(name, background, actions=None, steps=160, extra=(), **options):
    model, folder = rl.PPO(lr=1e-2, hidden=[8], epochs=2), RunFolder(name)
    evaluation = rl.Evaluation(every=16, episodes=3, background=background)
    callbacks = [rl.RunRecord(), evaluation, *extra, Watch(actions), rl.Checkpoints()]
    kwargs = {"learner": os.getpid(), "gate": str(Path("gate").resolve())}
    data = {"num_envs": 2, "rollout_steps": 8, "env_kwargs": kwargs}
    train(model, Gated, steps, callbacks, trainer={"default_root_dir": name}, **data, **options)
    return folder, dict(read_curve(folder.metrics, "eval/return"))


def test_training_goes_on_and_a_result_belongs_to_the_step_of_its_weights():
    plain, expected = run("plain", False)
    beside, curve = run("beside", True, {3: lambda t: (open_gate(t), close_gate(t)), 8: open_gate})
    # The evaluation of step 64 was held up until step 128, while training went on.
    assert list(curve) == [0, 64, 144, 160]
    assert curve == {step: expected[step] for step in curve} and len(set(curve.values())) == 4
    assert same_weights(plain, beside)


def test_the_best_checkpoint_holds_the_weights_that_were_evaluated():
    first = []

    def stop(trainer):
        trainer.should_stop = True

    folder, curve = run("run", True, {1: first.append, 3: lambda t: (open_gate(t), close_gate(t)), 4: stop})
    best = torch.load(folder.best, weights_only=True)
    assert list(curve) == [0] and (best["env_steps"], best["eval_return"]) == (0, curve[0])
    assert not best["state_dict"]["policy.log_std"].any()  # As it was before any update.

    # The evaluation that the stop cut short is played after the resume.
    Path("gate").touch()
    _, curve = run("run", True, ckpt_path=folder.last)
    assert curve[64] == run("plain", False)[1][64]


def test_solving_is_confirmed_with_the_weights_that_are_kept():
    solved = rl.SolvedAt(-9, by="evaluation")
    folder, curve = run("run", True, {3: open_gate}, extra=[solved])
    assert list(curve) == [0, 64] and folder.read_summary()["solved_at_step"] == 64
    assert torch.load(folder.best, weights_only=True)["env_steps"] == 64


def test_a_dead_evaluation_process_costs_no_result(caplog):
    def kill(trainer):
        evaluation.evaluate(run_of(trainer))
        os.kill(int(model.clock.latest["eval/log/pid_max"]), signal.SIGKILL)

    model, evaluation = rl.PPO(epochs=1), rl.Evaluation(every=64, episodes=2, background=True)
    train(model, Tagged, 64, [evaluation, Watch({1: kill})], num_envs=2, rollout_steps=8)
    assert evaluation.step == 64 and model.clock.latest["eval/log/pid_max"] == os.getpid()
    assert "evaluation goes on between rounds" in caplog.text
