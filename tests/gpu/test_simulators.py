"""A simulator's tensors stay on its GPU."""

from collections import Counter
from functools import partial

import lightning
import pytest
import torch

from lightning_rl import PPO, SAC, TD3, ReplayRatio
from lightning_rl.envs.builtin.servos import Servos
from tests.support.helpers import command, fit, train, weights
from tests.support.read_backs import ReadBacks, tensors_in
from tests.support.simulators import Native, Rsl, Vector

pytestmark = pytest.mark.usefixtures("real_gpu")
FORMS = {
    "servos": Servos,
    "rsl_rl": Rsl,
    "isaac": Vector,
    "maniskill": partial(Vector, finals=True),
    "next step": partial(Vector, mode="next_step"),
}
#: These reset a copy only when asked to, so each step must learn on the host whether any has ended.
ASKED_TO_RESET = {
    "disabled": (partial(Vector, mode="disabled", declared=True), 2),
    "torchrl": (Native, 8),
}
ROUNDS = 3


class LastRound(lightning.Callback):
    """What is read back from the end of one round to the end of the next."""

    def __init__(self, read):
        self.read = read

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        self.seen, self.read.seen = self.read.seen, []
        self.updates, self.episodes = model.clock.updates, len(batch.episodes)
        assert all(part.is_cuda for part in tensors_in(vars(batch.rollout)))


def last_round(kind, simulator, copies, length, updates):
    data = {"num_envs": copies, "rollout_steps": length, "env_kwargs": {"device": "cuda"}, "action_bounds": 1}
    options, steps = {"hidden": [8], "normalize_observations": True}, copies * length
    with ReadBacks() as read:
        callbacks = [watch := LastRound(read)]
        if issubclass(kind, PPO):
            model = kind(epochs=updates, batch_size=steps // 2, lr_schedule="adaptive", **options)
        else:
            model, data = kind(batch_size=8, **options), data | {"warmup_steps": steps, "buffer_size": 4096}
            callbacks.append(ReplayRatio(2 * updates / steps))
        train(
            model, simulator, ROUNDS * steps, callbacks, trainer={"accelerator": "gpu", "devices": 1}, **data
        )
    return watch


def assert_stays_on_the_device(kind, simulator, flags_per_step=0):
    small, large = (last_round(kind, simulator, *sizes) for sizes in [(4, 8, 1), (12, 16, 3)])
    for run, length in ((small, 8), (large, 16)) if flags_per_step else ():
        flags = [x for x in run.seen if ".envs.adapters." in x.where]
        asking = [x for x in flags if x.size == 1 or x.dtype == torch.bool]
        assert length <= len(asking) <= flags_per_step * length
        run.seen = [x for x in run.seen if x not in asking]
    assert large.updates > small.updates > 0
    grown = Counter(x.where for x in large.seen) - Counter(x.where for x in small.seen)
    assert not grown, f"These lines read back more often in a larger round: {grown}"
    # Single numbers, the flags of the ends, and in float64 a row of statistics for each ended episode.
    data = [x for x in large.seen if x.size > 1 and x.dtype != torch.bool]
    data = [x for x in data if not x.where.startswith("lightning_rl.data.collect.resident:")]
    assert not data, f"These lines take data off the device: {data}"
    assert sum(x.size for x in large.seen if x.dtype != torch.bool) <= 64 + 16 * large.episodes
    assert sum(x.size for x in large.seen if x.dtype == torch.bool) <= 4 * 12 * 16 + 8


@pytest.mark.parametrize("kind", [PPO, SAC, TD3])
@pytest.mark.parametrize("form", FORMS)
def test_a_rounds_read_backs_are_few_and_do_not_grow(kind, form):
    assert_stays_on_the_device(kind, FORMS[form])


@pytest.mark.parametrize("kind", [PPO, SAC, TD3])
@pytest.mark.parametrize("form", ASKED_TO_RESET)
def test_a_simulator_that_is_asked_to_reset_adds_only_flags_to_each_step(kind, form):
    assert_stays_on_the_device(kind, *ASKED_TO_RESET[form])


def test_a_read_back_in_each_step_or_of_the_observations_is_noticed():
    class Peeking(Servos):
        def step(self, actions):
            float(actions.sum())
            return super().step(actions)

    class Copying(PPO):
        def update(self, rollout):
            rollout.obs["policy"].cpu()
            super().update(rollout)

    with pytest.raises(AssertionError, match="read back more often"):
        assert_stays_on_the_device(PPO, Peeking)
    with pytest.raises(AssertionError, match="take data off the device"):
        assert_stays_on_the_device(Copying, Servos)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "accelerator"),
    [("PPO", "auto"), ("SAC", "auto"), ("TD3", "auto"), ("PPO", "cpu"), ("SAC", "cpu")],
)
def test_a_run_resumes_with_its_simulator_and_is_evaluated(model, accelerator, real_gpu, capsys):
    replay = "--data.warmup_steps 16 --data.buffer_size 256 --ratio.updates_per_step 0.1" * (model != "PPO")
    line = (
        f"--model {model} --model.hidden [8] --data.env lightning_rl.envs.builtin.servos:Servos {replay} "
        "--data.env_kwargs.device cuda --data.num_envs 4 --data.rollout_steps 4 --data.action_bounds 1 "
        f"--data.random_ages true --eval.episodes 2 --eval.max_steps 8 --trainer.accelerator {accelerator} "
        "--trainer.devices 1"
    )
    whole = fit(f"{line} --steps 64", "whole")
    fit(f"{line} --steps 32", "parts")
    parts = fit(f"{line} --steps 64", "parts")
    torch.testing.assert_close(weights(parts), weights(whole), rtol=1e-3 * real_gpu, atol=1e-4 * real_gpu)
    capsys.readouterr()
    command("evaluate parts --episodes 2 --trust_code")
    assert "return" in capsys.readouterr().out.lower()
