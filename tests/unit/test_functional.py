import numpy as np
import pytest
import torch
from torch import distributions as D
from torchrl.objectives.value.functional import generalized_advantage_estimate

from lightning_rl.core.adam import Adam
from lightning_rl.functional import losses
from lightning_rl.functional.distributions import FORBIDDEN, MixedDistribution, squashed_gaussian
from lightning_rl.functional.returns import gae, n_step_return
from lightning_rl.functional.schedules import anneal
from lightning_rl.networks.normalizers import Normalizer, RewardScaler

close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("steps", [1, 2, 7, 64, 100])
@pytest.mark.parametrize("lam", [0.0, 0.9, 1.0])
def test_gae_agrees_with_torchrl(steps, lam):
    reward, value, next_value = torch.randn(3, steps, 5)
    terminated = torch.rand(steps, 5) < 0.1
    done = terminated | (torch.rand(steps, 5) < 0.1)
    arguments = [part.T.unsqueeze(-1) for part in (value, next_value, reward, done, terminated)]
    expected, _ = generalized_advantage_estimate(0.97, lam, *arguments)
    close(gae(reward, value, next_value, terminated, done, 0.97, lam), expected[..., 0].T)


def test_the_lambda_return_is_the_weighted_mean_of_n_step_returns():
    steps, gamma, lam = 6, 0.9, 0.7
    reward, values = torch.randn(steps, 1), torch.randn(steps + 1, 1)
    never = torch.zeros(steps, 1, dtype=torch.bool)
    mixed = 0
    for n in range(1, steps + 1):
        total, discount = n_step_return(reward, never, torch.tensor([n]), gamma)
        mixed += lam ** (n - 1) * (1 - lam if n < steps else 1) * (total + discount * values[n])
    close(gae(reward, values[:-1], values[1:], never, never, gamma, lam)[0] + values[0], mixed)


def test_the_mixed_distribution_agrees_with_torch():
    def reference(params):
        mean, log_std, a, b = params.split([2, 2, 3, 4], -1)
        return (
            D.Independent(D.Normal(mean, log_std.exp()), 1),
            D.Categorical(logits=a),
            D.Categorical(logits=b),
        )

    params, other = torch.randn(2, 50, 11)
    ours, theirs = MixedDistribution(params, 2, [3, 4]), reference(params)
    action = ours.sample()
    parts = action[:, :2], action[:, 2], action[:, 3]
    close(ours.log_prob(action), sum(d.log_prob(part) for d, part in zip(theirs, parts, strict=True)))
    close(ours.entropy(), sum(d.entropy() for d in theirs))
    close(ours.kl(MixedDistribution(other, 2, [3, 4])), sum(map(D.kl_divergence, theirs, reference(other))))


def test_samples_follow_the_probabilities_and_never_take_a_forbidden_choice():
    logits = torch.tensor([0.0, 1.0, FORBIDDEN, 2.0])
    drawn = MixedDistribution(logits.expand(40_000, 4), 0, [4]).sample().long()
    shares = drawn.flatten().bincount() / len(drawn)
    close(shares, logits.softmax(0), atol=0.01, rtol=0)
    assert shares[2] == 0


def test_the_squashed_gaussian_agrees_with_torch_and_survives_saturation():
    mean, log_std, noise = 0.5 * torch.randn(3, 20, 2, dtype=torch.float64)
    action, log_prob = squashed_gaussian(mean, log_std, noise)
    reference = D.TransformedDistribution(D.Normal(mean, log_std.exp()), D.TanhTransform())
    close(log_prob, reference.log_prob(action).sum(-1))
    assert squashed_gaussian(mean + 100, log_std, noise)[1].isfinite().all()


@pytest.mark.parametrize("divisor", [None, 3.0])
def test_adam_agrees_with_torch_even_on_strided_gradients(divisor):
    ours = [torch.randn(4, 3, requires_grad=True), torch.randn((), requires_grad=True)]
    theirs = [param.detach().clone().requires_grad_() for param in ours]
    optimizer, reference = Adam(ours, 0.01, eps=1e-5), torch.optim.Adam(theirs, 0.01, eps=1e-5)
    for _ in range(20):
        grads = [torch.randn(3, 4).T, torch.randn(())]
        for param, grad in zip(theirs, grads, strict=True):
            param.grad = grad.contiguous() / (divisor or 1)
        reference.step()
        optimizer.apply(grads, divisor and torch.tensor(divisor))
    close(ours, theirs)


def test_running_moments_survive_a_large_offset():
    values, normalizer = 1e6 + torch.randn(1000, 3, dtype=torch.float64), Normalizer((3,))
    for chunk in values.split([1, 99, 900]):
        normalizer.observe(chunk)
    close(normalizer.mean, values.mean(0))
    close(normalizer.variance, values.var(0, correction=0))


def test_the_reward_scale_is_the_spread_of_the_discounted_return_across_rollouts():
    reward, first = torch.randn(30, 2), torch.rand(30, 2) < 0.2
    scaler, running, seen = RewardScaler(0.9), torch.zeros(2), []
    for t in range(30):
        running = 0.9 * running * ~first[t] + reward[t]
        seen.append(running)
    for rewards, firsts in zip(reward.split(7), first.split(7), strict=True):
        scaler.observe(rewards, firsts)
    close(scaler(reward), reward / torch.stack(seen).std(correction=0))


def test_standardising_skips_padding_and_keeps_a_lone_sample():
    values = torch.tensor([1.0, 3.0, 99.0])
    close(losses.standardize(values, torch.tensor([1.0, 1.0, 0.0]))[:2], torch.tensor([-1.0, 1.0]))
    assert losses.standardize(values[1:2], torch.ones(1)) == 3


def test_the_kl_weight_moves_only_outside_its_band():
    assert [losses.adapt_kl_penalty(1.0, kl, 0.01) for kl in (0.006, 0.01, 0.016)] == [0.5, 1.0, 2.0]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [3, 3, 3, 3]), ("linear", [3, 2.5, 1, 1]), ("cosine", [3, 2 + np.sqrt(0.5), 1, 1])],
)
def test_schedules(schedule, expected):
    assert [anneal(schedule, progress, 3, 1) for progress in (0, 0.25, 1, 2)] == pytest.approx(expected)
