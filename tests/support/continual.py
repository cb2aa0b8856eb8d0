"""Shared by the tests of task sequences."""

import lightning_rl as rl
from tests.support.envs import Paid
from tests.support.helpers import Watch, train


def sequence(pays, *callbacks, steps=96, actions=None, **options):
    """Rounds of 8 one-step episodes, which pay what their task says."""
    tasks = [
        {"name": name, "set": {"pay": pay}} | more for name, (pay, more) in zip("abc", pays, strict=False)
    ]
    model, watch = rl.PPO(hidden=[4], epochs=1), Watch(actions)
    callbacks = [rl.RunRecord(), rl.Evaluation(every=0, episodes=1), *callbacks, watch]
    train(model, Paid, steps, callbacks, tasks=tasks, num_envs=1, rollout_steps=8, **options)
    return model, [batch.episodes[-1].task for batch in watch.rounds]
