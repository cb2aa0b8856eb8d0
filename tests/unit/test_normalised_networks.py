"""The networks and formulas behind normalised critics, CrossQ, FlashSAC and PQN."""

import itertools
import math

import pytest
import torch
from gymnasium import spaces as S
from torch import nn
from torchrl.modules import BatchRenorm1d

from lightning_rl import PQN, SAC, FlashSAC
from lightning_rl.algorithms.soft import Tried
from lightning_rl.core.batches import Rollout, Transitions
from lightning_rl.core.clock import Clock
from lightning_rl.functional.distributions import joint_index, joint_log_probs
from lightning_rl.functional.losses import project_onto_atoms, quantile_huber_loss
from lightning_rl.networks.batch_normed import BatchNorm
from lightning_rl.networks.encoders import DefaultEncoder
from lightning_rl.networks.mlp import Critics
from lightning_rl.policies.unit_residual import UnitResidualPolicy
from lightning_rl.spaces import MASK, Layout, Spaces
from tests.support.helpers import train

close = torch.testing.assert_close
UNIT = S.Box(-1, 1, (1,))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def built(model, action, masked=False):
    model.build(Spaces(Layout(UNIT), Layout(action), masked))
    model.clock = Clock(1)
    return model


def test_stacked_batch_norms_equal_torchs_each_on_its_own():
    ours, theirs = BatchNorm(3, count=2), [nn.BatchNorm1d(3, momentum=0.01) for _ in range(2)]
    for learning in (True, True, False):
        x = (torch.randn(2, 5000, 3) * torch.tensor([1.0, 4.0]).view(2, 1, 1) + 2).requires_grad_()
        results = (
            ours(x, learning),
            torch.stack([norm.train(learning)(x[i]) for i, norm in enumerate(theirs)]),
        )
        close(*results, rtol=1e-3, atol=1e-4)  # torch's running variance has Bessel's correction.
        close(*(torch.autograd.grad(result.sin().sum(), x) for result in results), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(("spread", "centre"), [(1.5, 1.0), (10.0, 20.0)], ids=["corrected", "clipped"])
def test_renormalisation_begins_on_time_and_then_equals_torchrls(spread, centre):
    ours = BatchNorm(3, eps=1e-8, renormalize_after=1)
    theirs = BatchRenorm1d(3, eps=1e-8, warmup_steps=0)
    x = (torch.randn(5000, 3) * spread + centre).requires_grad_()
    close(ours(x, True).mean(0), torch.zeros(3), atol=1e-4, rtol=0)
    ours.mean.zero_(), ours.variance.fill_(1)
    results = ours(x, True), theirs(x)
    close(*results, rtol=1e-3, atol=1e-3)
    close(*(torch.autograd.grad(result.sin().sum(), x) for result in results), rtol=1e-2, atol=1e-2)


def test_critics_have_a_layer_norm_each_and_can_be_picked_by_index():
    critics, inputs = Critics(4, 3, [5], "relu", layer_norm=True), (torch.randn(6, 2), torch.randn(6, 1))
    for param in (*critics.gains, *critics.shifts):
        nn.init.normal_(param)
    hidden = torch.cat(inputs, -1) @ critics.weights[0][2] + critics.biases[0][2]
    hidden = nn.functional.layer_norm(hidden, [5], critics.gains[0][2, 0], critics.shifts[0][2, 0]).relu()
    expected = (hidden @ critics.weights[1][2] + critics.biases[1][2]).squeeze(-1)
    close(critics(*inputs)[2], expected)
    close(critics(*inputs, torch.tensor([2, 0]))[0], expected)


def test_dropout_drops_its_share_and_keeps_the_mean():
    critics = Critics(1, 1, [1], "relu", dropout=0.25)
    for weight, bias in zip(critics.weights, critics.biases, strict=True):
        nn.init.ones_(weight), nn.init.zeros_(bias)
    values = critics(torch.ones(20_000, 1), torch.ones(20_000, 0)).detach()
    assert ((values == 0).float().mean(), values.mean()) == pytest.approx((0.25, 1), abs=0.02)


def test_an_ensembles_target_is_the_lesser_of_a_random_pair_and_its_actor_takes_the_mean():
    model, rows = built(SAC(hidden=[], critic_count=4), UNIT), torch.zeros(1, 1)
    for critics in (model.critics, model.target_critics):
        critics.biases[0].data.copy_(torch.arange(4.0).view(4, 1, 1))
    batch, tried = Transitions({}, rows, torch.zeros(1), torch.ones(1), {}), Tried(rows, rows)
    drawn = torch.cat([model._target(batch, rows, tried) for _ in range(600)]).long().bincount(minlength=4)
    close(drawn / 600, torch.tensor([3, 2, 1, 0]) / 6, atol=0.06, rtol=0)
    assert model._value(rows, tried).item() == 1.5


def test_joint_probabilities_are_products_in_the_order_of_their_index():
    choices, logits = [2, 3, 2], torch.randn(1, 7)
    parts = [part[0].softmax(-1) for part in logits.split(choices, -1)]
    picks = torch.tensor(list(itertools.product(*map(range, choices))))
    expected = torch.stack(
        [math.prod(part[i] for part, i in zip(parts, pick, strict=True)) for pick in picks]
    )
    close(joint_log_probs(logits, choices)[0, joint_index(picks.float(), choices)[:, 0]].exp(), expected)


def test_the_choices_target_entropy_counts_only_allowed_options():
    model = built(SAC(hidden=[4]), S.Tuple([S.MultiDiscrete([3, 2]), S.Box(-1, 1, (2,))]), masked=True)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]]).bool()
    close(model._entropy_goals({MASK: mask}), torch.tensor([-2, 0.89 * (math.log(6) + math.log(2)) / 3]))
    chances = model._try(torch.randn(3, 1), {MASK: mask}).chances
    assert (chances[1] > 0).tolist() == [False, True, False, False, False, True]


def test_the_quantile_loss_is_least_at_the_quantiles():
    quantiles, samples = torch.zeros(4, requires_grad=True), torch.linspace(0, 400, 401)
    optimizer = torch.optim.Rprop([quantiles], lr=1)
    for _ in range(100):
        optimizer.zero_grad()
        quantile_huber_loss(quantiles, samples).backward()
        optimizer.step()
    close(quantiles.detach(), torch.tensor([50.0, 150, 250, 350]), atol=1, rtol=0)


def test_a_projection_shares_each_chance_between_its_neighbours():
    values = torch.tensor([[-9.0, -0.25, 0.0, 1.5, 2.0], [math.nan, 0, 0, 0, 0]])
    found = project_onto_atoms(values, torch.tensor([0.1, 0.4, 0.1, 0.2, 0.2]).expand(2, -1), limit=2)
    close(found[0], torch.tensor([0.1, 0.1, 0.4, 0.1, 0.3]))
    assert found[1].isnan().any()


def test_flashsac_keeps_its_weights_at_their_norms_and_halves_its_rate():
    model = FlashSAC(width=4, critic_width=6, blocks=1, batch_size=8, lr=0.05)
    train(model, "Pendulum-v1", 30, warmup_steps=10, buffer_size=30)
    for network, width in ((model.policy.head, 4), (model.critics, 6)):
        (block,) = network.blocks
        for layer in (network.embed, block.widen, block.narrow, network.output):
            assert layer.weight.norm(dim=-2).flatten().tolist() == pytest.approx(
                [1] * layer.weight[..., 0, :].numel()
            )
        norm = block.narrow_norm
        assert norm.bias.abs().max() > 0.01
        for squares in (norm.weight.square() + norm.bias.square(), network.gain.square()):
            assert squares.sum(-1).flatten()[0].item() == pytest.approx(width)
    assert model.critic_optimizer.param_groups[0]["lr"] == pytest.approx(0.025, rel=0.01)


def rollout(reward, terminated=(), truncated=(), next_obs=None):
    reward = torch.tensor(reward).unsqueeze(1)
    ends = [
        torch.isin(torch.arange(len(reward)), torch.tensor(at)).unsqueeze(1) for at in (terminated, truncated)
    ]
    obs, first = {"observation": torch.zeros(len(reward), 1, 1)}, (ends[0] | ends[1]).roll(1, 0)
    return Rollout(obs, reward[..., None] * 0, reward, next_obs or obs, *ends, first, first | True, {})


def test_flashsac_divides_rewards_by_the_returns_spread_or_by_enough_to_fit_the_atoms():
    varied, steady = (built(FlashSAC(gamma=0.5, width=2, critic_width=2), UNIT) for _ in range(2))
    varied._observe(rollout([4.0, -6.0]))  # Returns of 4 and −4.
    steady._observe(rollout([20.0, 10.0]))  # Of 20 and 20.
    assert [model.scale(torch.ones(1)).item() for model in (varied, steady)] == pytest.approx([1 / 4, 5 / 20])
    steady._observe(rollout([10.0, 15.0], truncated=[0], terminated=[1]))  # 20 and 25.
    steady._observe(rollout([20.0]))
    assert steady.largest_return == 25


@pytest.mark.parametrize(("reward", "largest"), [([3.0, 1.0], 2 * 2 / 0.25), ([-90.0, 90.0], 90)])
def test_flashsacs_atoms_also_cover_replayed_rewards_that_no_fresh_step_paid(reward, largest):
    model, rows = built(FlashSAC(width=2, critic_width=2), UNIT), torch.zeros(2, 1)
    model.configure_optimizers()
    obs = {"observation": rows}
    model._critics_alone(Transitions(obs, rows, torch.tensor(reward), torch.tensor([1, 0.5]), obs))
    assert model.scale(torch.tensor([float(largest)])).item() == pytest.approx(5)


def test_noise_is_held_for_k_steps_with_a_chance_that_falls_as_its_square():
    policy = UnitResidualPolicy(Spaces(Layout(UNIT), Layout(UNIT)), 2, 1, noise_hold=3)
    state, never, draws = policy.initial_state(20_000), torch.zeros(20_000, dtype=torch.bool), []
    for _ in range(4):
        noise, state = policy.noise(state, never)
        draws.append(noise)
    held = (torch.cat(draws, 1) == draws[0]).sum(1).bincount(minlength=5)[1:] / 20_000
    close(held, torch.tensor([36, 9, 4, 0]) / 49, atol=0.01, rtol=0)
    assert (policy.noise(state, ~never)[0] != draws[-1]).all()


def test_pqns_targets_mix_returns_and_stop_at_each_kind_of_end():
    model = built(PQN(gamma=0.5, q_lambda=0.25, hidden=[]), S.Discrete(3), masked=True)
    layer = model.policy.head.mlp.layers[0]
    layer.weight.data, layer.bias.data = torch.tensor([[1.0], [0], [9]]), torch.zeros(3)
    following = {"observation": torch.tensor([8.0, 16, 4, 32, 2]).view(5, 1, 1)}
    following[MASK] = torch.tensor([True, True, False]).expand(5, 1, 3)  # So each best value is that number.
    steps = rollout([1.0] * 5, terminated=[1], truncated=[3], next_obs=following)
    expected = [1 + 0.5 * (0.75 * 8 + 0.25 * 1), 1, 1 + 0.5 * (0.75 * 4 + 0.25 * 17), 17, 2]
    assert model.targets(steps, following).flatten().tolist() == expected


@pytest.mark.parametrize("frames", [2, 4])
def test_a_rollouts_frames_are_stacked_as_acting_stacked_them(frames):
    policy = built(PQN(frame_stack=frames), S.Discrete(2)).policy
    state, first = {"frames_observation": torch.randn(3, frames - 1, 1)}, torch.rand(9, 3) < 0.3
    obs, next_obs = torch.randn(2, 9, 3, 1)
    steps = Rollout(
        {"observation": obs}, *[None] * 2, {"observation": next_obs}, None, None, first, None, state
    )
    seen, following = (part["observation"] for part in policy.stack_rollout(steps))
    for t in range(9):
        stacked, state = policy.stack({"observation": obs[t]}, state, first[t])
        ahead, _ = policy.stack({"observation": next_obs[t]}, state, first[t] & False)
        assert torch.equal(seen[t], stacked["observation"]) and torch.equal(
            following[t], ahead["observation"]
        )


def test_the_board_encoder_is_the_minatar_papers_and_refuses_large_pictures():
    encoder = DefaultEncoder({"observation": (4, 10, 10)}, board=True)
    assert [tuple(x.shape) for x in encoder.parameters() if x.ndim > 1] == [(16, 4, 3, 3), (128, 1024)]
    with pytest.raises(ValueError, match="from 3 to 32, not 84 × 84"):
        DefaultEncoder({"observation": (4, 84, 84)}, board=True)
