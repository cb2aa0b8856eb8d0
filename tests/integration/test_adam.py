"""`kit.Adam` is torch's Adam for any layout in memory, eager and compiled, and honours its rates."""

import copy
import shutil
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

import lightning_rl as rl
from lightning_rl import kit
from lightning_rl.backend.compilation import Compiled
from tests.support.helpers import same_weights, traced_only, train

SMALL = {"num_envs": 2, "rollout_steps": 8}


@st.composite
def layouts(draw):
    """A shape, and a function that lays values out: axes in any order, with any gaps and offset."""
    shape = draw(st.lists(st.integers(1, 4), max_size=4))
    order = draw(st.permutations(range(len(shape))))
    gaps = [draw(st.integers(1, 2)) for _ in shape]

    def lay_out(values):
        whole = torch.zeros([shape[axis] * gaps[axis] + gaps[axis] - 1 for axis in order])
        whole = whole.permute(np.argsort(order).tolist())
        return whole[tuple(slice(gap - 1, None, gap) for gap in gaps)].copy_(values)

    return shape, lay_out


def assert_steps_like_torch(weights, compiled, divisor):
    torch.manual_seed(0)
    theirs = [nn.Parameter(torch.randn(shape)) for shape, _ in weights]
    mine = [nn.Parameter(lay_out(x.detach())) for x, (_, lay_out) in zip(theirs, weights, strict=True)]
    adam, reference = (
        kind([{"params": params[:1], "lr": 0.3, "betas": (0.5, 0.9)}, {"params": params[1:]}], 0.1)
        for kind, params in ((kit.Adam, mine), (torch.optim.Adam, theirs))
    )

    def step(*grads):
        adam.apply(grads, divisor and grads[0].new_full((), divisor))
        return [grads[0] + 1]

    step = Compiled(step, "the update") if compiled else step
    for count in range(4):
        grads = [torch.randn(shape) for shape, _ in weights]
        step(*(lay_out(grad) for grad, (_, lay_out) in zip(grads, weights, strict=True)))
        for param, grad in zip(theirs, grads, strict=True):
            param.grad = grad / (divisor or 1)
        reference.step()
        for optimizer in (adam, reference):
            optimizer.param_groups[count % 2].update(lr=0.05 * count, betas=(0.8, 0.99))
    torch.testing.assert_close(mine, theirs, atol=1e-5, rtol=1e-4)
    assert not compiled or step._graphs


@pytest.mark.parametrize("compiled", [False, True])
@given(st.lists(layouts(), min_size=1, max_size=3), st.sampled_from([None, 3.0]))
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
def test_it_equals_torchs_adam_for_any_strides(compiled, weights, divisor):
    with traced_only():
        assert_steps_like_torch(weights, compiled, divisor)


@pytest.mark.heavy
@pytest.mark.skipif(shutil.which("c++") is None, reason="no C++ compiler")
@given(st.lists(layouts().filter(lambda x: np.prod(x[0]) > 4), min_size=4, max_size=4))
@settings(max_examples=2, deadline=None, derandomize=True, database=None)
def test_it_equals_torchs_adam_for_any_strides_under_inductor(weights):
    assert_steps_like_torch(weights, True, 2.0)


def test_a_gradient_that_two_weights_share_is_clipped_once():
    a, b = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    adam = kit.Adam([a, b], 0.1)
    adam.apply(torch.autograd.grad(((a + b) * torch.tensor([3.0, 4.0])).sum(), [a, b]), torch.tensor(10.0))
    torch.testing.assert_close(adam.first, [torch.tensor([0.03, 0.04])] * 2)


def test_it_is_an_optimizer_that_trades_state_with_torchs_and_follows_its_schedulers():
    torch.manual_seed(0)
    nets = [net := nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), copy.deepcopy(net)]
    optimizers = [kit.Adam(nets[0].parameters(), 0.1), torch.optim.Adam(nets[1].parameters(), 0.1)]
    for net, optimizer in zip(nets, optimizers, strict=True):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)  # Moves β₁ too.
        for count in range(8):
            net[0].requires_grad_(count not in (0, 4))  # A weight with no gradient waits.
            optimizer.zero_grad()
            net(torch.ones(3)).square().sum().backward()
            optimizer.step()
            with warnings.catch_warnings(action="error"):
                scheduler.step()
    torch.testing.assert_close(nets[0].state_dict(), nets[1].state_dict())

    fresh = kit.Adam(nets[0].parameters(), 1.0)
    fresh.load_state_dict(optimizers[1].state_dict())
    copied = copy.deepcopy(fresh)
    for optimizer in (fresh, copied, optimizers[1]):
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.ones_like(param)
        optimizer.step()
    torch.testing.assert_close(nets[0].state_dict(), nets[1].state_dict())
    torch.testing.assert_close(copied.params, fresh.params)
    with pytest.raises(rl.CheckpointError, match="do not fit"):
        kit.Adam([*nets[0].parameters()][::-1], 0.1).load_state_dict(fresh.state_dict())
    with pytest.raises(rl.ConfigError, match="has no weight_decay"):
        kit.Adam([{"params": nets[0].parameters(), "weight_decay": 0.1}], 0.1)


class TwoRates(rl.PPO):
    kind = kit.Adam

    def configure_optimizers(self):
        groups = [{"params": self.policy.parameters()}, {"params": self.critic.parameters(), "lr": 0.04}]
        self.optimizer = self.kind(groups, self.lr)
        return self.optimizer


def rates(model):
    return [group["lr"] for group in model.optimizer.param_groups]


def after_round(number, act):
    return LambdaCallback(
        on_train_batch_end=lambda _, m, *args: act(m) if m.clock.step == 16 * number else None
    )


@pytest.mark.parametrize("kind", [kit.Adam, torch.optim.Adam])
@pytest.mark.parametrize(("schedule", "share"), [("constant", 1), ("linear", 0.25)])
def test_a_schedule_scales_each_groups_own_rate_and_one_that_was_set(kind, schedule, share):
    model = TwoRates(lr=0.01, epochs=1, lr_schedule=schedule)
    model.kind = kind

    def halve(model):
        model.optimizer.param_groups[0]["lr"] /= 2

    train(model, "CartPole-v1", 64, [after_round(2, halve)], **SMALL)
    assert rates(model) == pytest.approx([0.005 * share, 0.04 * share])


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("freeze", ["rate", "requires_grad"])
def test_a_rate_of_0_or_a_freeze_in_mid_run_stops_those_weights(compile, freeze):
    model, kept = TwoRates(epochs=1, compile=compile), {}

    def stop(model):
        kept.update(copy.deepcopy(model.state_dict()))
        if freeze == "rate":
            model.optimizer.param_groups[1]["lr"] = 0
        else:
            model.critic.requires_grad_(False)

    with traced_only():
        train(model, "CartPole-v1", 48, [after_round(1, stop)], **SMALL)
    moved = {name.split(".")[0] for name, x in model.named_parameters() if not torch.equal(x, kept[name])}
    assert moved == {"policy"}


def test_a_resume_keeps_a_rate_that_was_set_unless_the_option_changed():
    def run(lr, *callbacks, **how):
        train(model := TwoRates(lr=lr, epochs=1), "CartPole-v1", 64, callbacks, **SMALL, **how)
        return model

    lower = after_round(1, lambda model: model.optimizer.param_groups[0].update(lr=np.float64(0.002)))
    whole = run(0.01, lower, after_round(1, lambda model: model.trainer.save_checkpoint("half.ckpt")))
    assert same_weights(run(0.01, ckpt_path="half.ckpt"), whole) and rates(whole) == [0.002, 0.04]
    assert rates(run(0.03, ckpt_path="half.ckpt")) == [0.03, 0.04]


def test_an_optimizer_of_torchs_is_not_frozen_into_a_graph(caplog):
    def run(compile):
        model = TwoRates(epochs=1, lr=0.1, lr_schedule="linear", compile=compile)
        model.kind = torch.optim.SGD
        with traced_only():
            train(model, "CartPole-v1", 64, **SMALL)
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False), atol=1e-5, rtol=1e-4)
    assert "use kit.Adam" in caplog.text


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("kind", [rl.PPO, rl.SAC])
def test_a_reset_critic_takes_the_first_step_of_a_new_adam(kind, compile):
    """That step moves every weight that has a gradient by the rate, whatever the gradient's size."""
    on_policy, kept = kind is rl.PPO, []
    model = kind(lr=0.01, hidden=[4], batch_size=16, compile=compile, **({"epochs": 1} if on_policy else {}))

    def bias(model):
        return (model.critic.layers[-1].bias if on_policy else model.critics.biases[-1]).detach().clone()

    def reset(model):
        model.reset_critic()
        kept.append(bias(model))

    callbacks = [after_round(5, reset), *([] if on_policy else [rl.ReplayRatio(1 / 16)])]
    with traced_only():
        train(model, "Pendulum-v1", 96, callbacks, **SMALL, **({} if on_policy else {"warmup_steps": 16}))
    assert (bias(model) - kept[0]).abs().flatten().tolist() == pytest.approx([0.01] * kept[0].numel(), 1e-3)


class Lambdas(rl.RandomAgent):
    """Counts with two functions that differ only in what they close over, and are made anew each round."""

    def __init__(self, drift=0):
        super().__init__()
        self.compile_option = self.compile_update = True
        self.drift, self.sums, self.traces = drift, torch.zeros(2), 0

    def add(self, place, amount, x):
        self.traces += 1
        return {"sum": self.sums.add_(x * amount * (torch.arange(2) == place))}

    def update(self, batch):
        for place in range(2):
            amount = 1 + place + self.drift * self.clock.step
            self.learn(lambda x: self.add(place, amount, x), torch.ones(()))  # noqa: B023


def test_two_lambdas_get_a_graph_each_and_keep_it():
    with traced_only():
        train(model := Lambdas(), "CartPole-v1", 80, **SMALL)
    assert (model.sums.tolist(), model.traces) == ([5, 10], 2)


def test_a_step_that_closes_over_a_changing_value_is_right_and_stops_compiling(caplog):
    with traced_only():
        train(model := Lambdas(drift=1), "CartPole-v1", 80, **SMALL)
    assert model.sums.tolist() == [245, 250]
    assert caplog.text.count("closes over a value that keeps changing") == 1


def test_a_warm_up_on_top_of_the_schedule_does_not_compound():
    seen = []

    class Warm(rl.PPO):
        def anneal(self, progress):
            super().anneal(progress)
            self.optimizer.param_groups[0]["lr"] *= min(2 * progress, 1)
            seen.extend(rates(self))

    train(Warm(lr=0.08, epochs=1, lr_schedule="linear"), "CartPole-v1", 64, **SMALL)
    assert seen == pytest.approx([0, 0.03, 0.04, 0.02])


@pytest.mark.parametrize("compiled", [False, True])
def test_state_that_is_cleared_or_replaced_by_hand_counts(compiled):
    adam = kit.Adam([param := nn.Parameter(torch.zeros(1))], 0.1)

    def step(grad):
        adam.apply([grad])
        return [grad + 1]

    step = Compiled(step, "the update") if compiled else step
    with traced_only():
        step(torch.ones(1))
        adam.state[param]["exp_avg"] = torch.ones(1)
        step(torch.ones(1))
        assert (adam.first[0].item(), adam.count) == (pytest.approx(1), 2)
        adam.state.clear()
        step(torch.ones(1))
    assert (adam.first[0].item(), adam.count) == (pytest.approx(0.1), 1)


def test_doubles_are_clipped_too():
    adam = kit.Adam([nn.Parameter(torch.zeros(1).double())], 0.1)
    adam.apply([torch.tensor([4.0]).double()], torch.tensor(2.0).double())
    assert adam.first[0].item() == pytest.approx(0.2)
