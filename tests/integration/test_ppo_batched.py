"""PPO's settings for batched simulators: the adaptive rate, the clipped value loss and the rest."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import lightning_rl as rl
from lightning_rl.functional.losses import clipped_value_loss
from lightning_rl.functional.schedules import adapt_rate
from tests.support.helpers import Watch, fit, same_weights, traced_only, train
from tests.support.ranks import assert_equal_weights, learned, on_two_ranks
from tests.support.resuming import fit_with, stop_at
from tests.support.user_code import points

USUAL = {
    "lr": 1e-3,
    "lr_schedule": "adaptive",
    "value_clip": 0.2,
    "value_coef": 1.0,
    "entropy_coef": 0.01,
    "advantages_over": "rollout",
    "normalize_rewards": False,
    "activation": "elu",
    "adam_eps": 1e-8,
    "hidden": [8],
    "critic_hidden": [6, 5],
    "epochs": 3,
    "minibatches": 2,
}
DATA = {"num_envs": 4, "rollout_steps": 8}
LINE = (
    "--data.env Pendulum-v1 --model.lr_schedule adaptive --model.value_clip 0.2 --model.hidden [8] "
    "--model.epochs 2 --model.minibatches 2 --data.num_envs 4 --data.rollout_steps 8 --eval.every 0 "
    "--log.every 32 --steps 192"
)


def rate(model):
    return model.optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("before", "kl", "after"),
    [
        (3e-3, 0.021, 2e-3),
        (3e-3, 0.019, 3e-3),
        (3e-3, 0.006, 3e-3),
        (3e-3, 0.004, 4.5e-3),
        (3e-3, 0.0, 3e-3),
        (9e-3, 0.001, 1e-2),
        (1.2e-5, 1.0, 1e-5),
    ],
)
def test_the_rate_follows_the_kl(before, kl, after):
    assert adapt_rate(torch.tensor(before), torch.tensor(kl), 0.01).item() == pytest.approx(after)


def test_a_value_gets_no_gradient_once_it_has_improved_by_the_clip():
    value = torch.tensor([0.1, 0.5, -0.5], requires_grad=True)
    loss = clipped_value_loss(value, torch.zeros(3), torch.ones(3), 0.2)
    assert loss.tolist() == pytest.approx([0.81, 0.64, 2.25])
    assert torch.autograd.grad(loss.sum(), value)[0].tolist() == pytest.approx([-1.8, 0, -3])


class Unbounded(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        self.taken = []

    def step(self, action):
        self.taken.append(action.item())
        return super().step(action)


def test_unbounded_actions_reach_the_environment_as_they_were_drawn():
    env, watch = Unbounded(), Watch()
    train(rl.PPO(**USUAL, log_std_init=2.0), lambda: env, 16, [watch], num_envs=1, rollout_steps=16)
    assert env.taken[-16:] == watch.rollout.action.flatten().tolist()
    assert max(map(abs, env.taken)) > 5


def test_an_update_equals_that_of_rsl_rl():
    """With one minibatch an epoch, so that the shuffles do not matter."""
    pytest.importorskip("rsl_rl")
    from rsl_rl.algorithms import PPO
    from rsl_rl.models import MLPModel
    from rsl_rl.storage import RolloutStorage
    from tensordict import TensorDict

    class Kept(rl.PPO):
        def update(self, batch):
            self.before = copy.deepcopy((self.policy.head, self.critic)), batch
            super().update(batch)

    options = {"minibatches": 1, "epochs": 25, "max_grad_norm": None, "normalize_observations": False}
    ours = Kept(**USUAL | options)
    train(ours, Unbounded, 32, **DATA)
    networks, rollout = ours.before

    def groups(obs, t):
        return TensorDict({"policy": obs["observation"][t]}, [4])

    first, sets = groups(rollout.obs, 0), {"actor": ["policy"], "critic": ["policy"]}
    gaussian = {"class_name": "GaussianDistribution", "std_type": "log"}
    actor = MLPModel(first, sets, "actor", 1, [8], distribution_cfg=gaussian)
    critic = MLPModel(first, sets, "critic", 1, [6, 5])
    for model, network in zip((actor, critic), networks, strict=True):
        for mine, given in zip(model.mlp.parameters(), network.parameters(), strict=True):
            mine.data.copy_(given)
    theirs = PPO(actor, critic, RolloutStorage("rl", 4, 8, first, [1]), 25, 1, max_grad_norm=1e9)
    with torch.no_grad():
        for t in range(8):
            theirs.act(groups(rollout.obs, t))
            theirs.transition.actions = rollout.action[t]
            theirs.transition.actions_log_prob = actor.get_output_log_prob(rollout.action[t])
            theirs.process_env_step(groups(rollout.next_obs, t), rollout.reward[t], rollout.done[t], {})
        theirs.compute_returns(groups(rollout.next_obs, -1))
        theirs.storage.advantages *= (32 / 31) ** 0.5  # Their spread has Bessel's correction.
    theirs.update()

    assert rate(ours) == pytest.approx(theirs.learning_rate, rel=1e-5) != 1e-3
    pairs = [(actor.mlp, ours.policy.head), (critic.mlp, ours.critic)]
    for expected, got in pairs:
        torch.testing.assert_close(list(got.parameters()), list(expected.parameters()), atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.policy.log_std, actor.distribution.log_std_param, atol=1e-4, rtol=0)


def test_no_minibatch_reads_a_tensor_back():
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            Reads.count += function.__name__ in ("item", "__float__", "__bool__", "numpy", "tolist")
            return function(*args, **kwargs or {})

    class Counted(rl.PPO):
        def update(self, batch):
            with Reads():
                super().update(batch)

    counts = []
    for epochs in (1, 6):
        Reads.count = 0
        train(Counted(**USUAL | {"epochs": epochs}), "Pendulum-v1", 32, **DATA)
        counts.append(Reads.count)
    assert counts[0] == counts[1] > 0


def compare_with_eager():
    eager, compiled = rl.PPO(**USUAL), rl.PPO(**USUAL, compile=True)
    for model in (eager, compiled):
        train(model, "Pendulum-v1", 96, **DATA)
    assert rate(compiled) == pytest.approx(rate(eager), rel=1e-5) != USUAL["lr"]
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-3)


def test_a_traced_update_moves_the_rate_as_an_eager_one_does(caplog):
    with traced_only():
        compare_with_eager()
    assert "Could not compile" not in caplog.text


@pytest.mark.slow
def test_a_compiled_update_moves_the_rate_as_an_eager_one_does(caplog):
    compare_with_eager()
    assert "Could not compile" not in caplog.text


def test_an_adaptive_run_resumes_exactly():
    whole = fit(LINE, "whole")
    stop_at(96, LINE)
    resumed = fit(LINE)
    assert same_weights(resumed, whole) and points(resumed) == points(whole)


@pytest.mark.parametrize(("change", "start"), [("lr_schedule constant", 3e-4), ("lr 1e-4", 1e-4)])
def test_a_resumed_run_with_another_rate_or_schedule_starts_from_that(change, start):
    class Rate(Watch):
        def on_train_start(self, trainer, model):
            self.first = rate(model)

    stop_at(96, LINE)
    fit_with(f"{LINE} --model.{change}", watch := Rate())
    assert watch.first == start


def on_a_rank(trainer):
    train(model := rl.PPO(**USUAL), "Pendulum-v1", 256, trainer=trainer, **DATA)
    return learned(model), rate(model)


def test_ranks_agree_on_the_rate():
    (weights, one), (others, other) = on_two_ranks(on_a_rank)
    assert one == other != USUAL["lr"]
    assert_equal_weights(weights, others)


def test_minibatches_are_counted_whatever_the_rollouts_size():
    for num_envs in (2, 7):
        train(model := rl.PPO(**USUAL), "Pendulum-v1", 5 * num_envs, num_envs=num_envs, rollout_steps=5)
        assert model.clock.updates == 6


def test_what_cannot_adapt_is_refused():
    class Other(rl.PPO):
        def configure_optimizers(self):
            self.optimizer = torch.optim.AdamW(self.parameters())
            return self.optimizer

    with pytest.raises(rl.ConfigError, match=r"adaptive needs kit\.Adam, not AdamW"):
        train(Other(**USUAL), "Pendulum-v1", 32, **DATA)
    with pytest.raises(rl.ConfigError, match=r"--model\.lr_schedule must be one of"):
        rl.SAC(lr_schedule="adaptive")
