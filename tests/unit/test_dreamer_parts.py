"""DreamerV3's functions and networks, against known answers and TorchRL's."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchrl import modules
from torchrl.objectives.value.functional import td_lambda_return_estimate
from torchrl.trainers.algorithms.dreamer_v3 import DreamerV3Optimizer

from lightning_rl import DreamerV3
from lightning_rl.algorithms.dreamer.laprop import LaProp
from lightning_rl.algorithms.dreamer.latents import kl_divergence, kl_losses, mixed_softmax, sample_one_hot
from lightning_rl.algorithms.dreamer.rssm import BLOCKS, RSSM
from lightning_rl.data.replay.sequences import Sequences
from lightning_rl.envs.builtin.catch import Catch
from lightning_rl.functional.moments import percentiles
from lightning_rl.functional.returns import lambda_return
from lightning_rl.functional.two_hot import cross_entropy, make_bins, two_hot, two_hot_mean
from lightning_rl.spaces import Layout, Spaces

TINY = {"deter": 16, "hidden": 8, "latents": 3, "classes": 4, "layers": 1, "horizon": 3}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("count", [255, 63, 32])
def test_two_hot_round_trips_and_clips_at_the_outer_bins(count):
    bins = make_bins(count)
    numbers = torch.cat([torch.tensor([0, 1e-3, -0.5, 1, 333, -7e4, 4e8]), bins, 100 * torch.randn(50)])
    weights = two_hot(numbers, bins)
    assert_close(weights.sum(-1), torch.ones_like(numbers))
    assert ((weights > 1e-6).sum(-1) <= 2).all()
    assert_close(two_hot_mean(weights.log(), bins), numbers, rtol=1e-5, atol=1e-5)
    assert two_hot(torch.tensor([-1e12, 1e12]), bins)[[0, 1], [0, -1]].tolist() == [1, 1]
    assert two_hot_mean(torch.zeros(count), bins).abs() < 1e-6


def test_two_hot_equals_torchrls():
    theirs, bins = modules.SymExpTwoHot(255), make_bins(255)
    logits, numbers = torch.randn(40, 255) - (torch.arange(255) - 140).abs(), 30 * torch.randn(40)
    assert_close(bins, theirs.bins, rtol=1e-5, atol=0)
    assert_close(two_hot_mean(logits, bins), theirs.decode(logits), rtol=1e-4, atol=1e-4)
    assert_close(cross_entropy(logits, two_hot(numbers, bins)), theirs.loss(logits, numbers))


def test_each_kl_trains_one_side_and_neither_below_the_floor():
    posterior, prior = (torch.randn(2, 4, 5) * torch.tensor([3, 0.1]).view(2, 1, 1) for _ in range(2))
    logits = [posterior.requires_grad_(), prior.requires_grad_()]
    probs = [mixed_softmax(part) for part in logits]
    kl = torch.distributions.kl_divergence(*map(torch.distributions.Categorical, probs)).sum(-1)
    assert kl[0] > 1 > kl[1] > 0
    assert_close(kl_divergence(*probs), kl)
    for loss, trained in zip(kl_losses(*probs), (1, 0), strict=True):
        assert_close(loss, torch.stack([kl[0], torch.tensor(1.0)]))
        grads = torch.autograd.grad(loss.sum(), logits, retain_graph=True, materialize_grads=True)
        assert grads[trained][0].any() and not grads[trained][1].any() and not grads[1 - trained].any()


def test_latents_are_one_hot_samples_with_a_uniform_floor_and_a_straight_through_gradient():
    assert_close(mixed_softmax(torch.tensor([99.0, 0, 0, 0])), torch.tensor([0.9925, 0.0025, 0.0025, 0.0025]))
    probs = torch.tensor([0.1, 0.6, 0.3], requires_grad=True)
    samples = sample_one_hot(probs.expand(1000, 3), (torch.arange(1000) + 0.5) / 1000)
    assert samples.sum(0).tolist() == [100, 600, 300] and samples.unique().tolist() == [0, 1]
    assert torch.autograd.grad(samples[0] @ torch.tensor([1.0, 2, 3]), probs)[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("lam", [0, 0.7, 1])
def test_lambda_returns_equal_torchrls_through_terminations_and_time_limits(lam):
    reward, value = torch.randn(2, 12, 5)
    done = torch.rand(12, 5) < 0.3
    terminated = done & (torch.rand(12, 5) < 0.5)
    columns = (part.T.unsqueeze(-1) for part in (value, reward, done, terminated))
    theirs = td_lambda_return_estimate(0.9, lam, *columns)[..., 0].T
    assert_close(lambda_return(reward, 0.9 * ~terminated, value, lam * ~done), theirs)


def test_lambda_returns_by_hand_and_percentiles():
    returns = lambda_return(torch.tensor([1.0, 2]), torch.tensor([0.5, 0.5]), torch.tensor([4.0, 8]), 0.25)
    assert returns.tolist() == [1 + 0.5 * (0.75 * 4 + 0.25 * 6), 6]
    values = torch.randn(7, 11)
    assert_close(percentiles(values, 0.05, 0.95, 1), values.quantile(torch.tensor([0.05, 0.95, 1])))


def test_the_optimiser_equals_torchrls_and_resumes():
    first = [torch.randn(5, 3), torch.zeros(4), 100 * torch.randn(2)]
    ours, theirs = ([part.clone().requires_grad_() for part in first] for _ in range(2))
    mine, reference = LaProp(ours, 0.1, warmup=3), DreamerV3Optimizer(theirs, lr=0.1, warmup_steps=3)
    for step in range(8):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn_like(a) * 10 ** (step % 3 - 1)
        mine.step()
        reference.step()
        state, mine = mine.state_dict(), LaProp(ours, 0.1, warmup=3)
        mine.load_state_dict(state)
    assert_close(ours, theirs)
    assert not any(map(torch.allclose, ours, first))


def test_the_sequence_model_equals_torchrls():
    ours = RSSM(features=5, actions=2, deter=16, hidden=6, latents=3, classes=4)
    reference = modules.RSSMPriorV3(None, 6, 16, 3, 4, action_dim=2, recurrent_model="block_gru")
    rnn, gru = reference.rnn, ours.gru
    with torch.no_grad():
        for param in reference.parameters():
            param.normal_()
        for mine, theirs in {"deter": "belief", "stoch": "state", "action": "action"}.items():
            getattr(ours, f"read_{mine}").model.load_state_dict(
                getattr(rnn, f"{theirs}_projection").state_dict()
            )
        layer, norm, _ = rnn.hidden_layers
        own, shared = layer.weight.split([16 // BLOCKS, 18], 1)
        weights = {
            "input_weight": shared.transpose(1, 2).flatten(0, 1),
            "state_weight": own,
            "bias": layer.bias,
        }
        weights |= {"gate_weight": rnn.gates.weight, "gate_bias": rnn.gates.bias.view(BLOCKS, -1)}
        gru.load_state_dict(weights | {"norm.weight": norm.weight})
    deter, stoch, action = torch.randn(7, 16), torch.rand(7, 12), torch.rand(7, 2)
    assert_close(ours.advance(torch.cat([deter, stoch], -1), action), reference(stoch, deter, action)[2])


def test_a_first_step_forgets_the_state_and_the_action_and_no_other_does():
    rssm, first = RSSM(5, 2, 16, 6, 3, 4), torch.zeros(6, 2, dtype=torch.bool)
    first[3, 0] = True
    features, action, states = torch.randn(6, 2, 5), torch.randn(6, 2, 2), []
    for _ in range(2):
        features[:3], action[:4], start = (
            torch.randn(3, 2, 5),
            torch.randn(4, 2, 2),
            torch.randn(2, rssm.size),
        )
        with torch.random.fork_rng():
            torch.manual_seed(1)
            states.append(rssm.observe(start, features, action, first)[0])
    assert torch.equal(states[0][3:, 0], states[1][3:, 0])
    assert not torch.allclose(states[0][5, 1], states[1][5, 1], atol=1e-3)


def built(observation=None, **options):
    model = DreamerV3(**options)
    model.build(Spaces(Layout(observation or gym.spaces.Box(-1, 1, (2,))), Layout(gym.spaces.Discrete(2))))
    return model


def random_batch(model, steps=5, size=3):
    flags = torch.zeros(2, steps, size, dtype=torch.bool)
    obs, action = {"observation": torch.randn(steps, size, 2)}, torch.randint(2, (steps, size, 1)).float()
    return Sequences(obs, action, torch.randn(steps, size), *flags, torch.rand(size, model.policy.rssm.size))


def test_each_loss_trains_only_its_own_networks():
    model = built(**TINY)
    assert model.expect(model.critic(torch.randn(4, model.policy.rssm.size))).abs().max() < 1e-6
    for param in model.parameters():  # Output layers start at zero, which would hide what is behind them.
        param.data.add_(0.01 * torch.randn_like(param))
    parts = {"actor": model.policy.actor, "critic": model.critic} | dict(model.world.named_children())
    del parts["preprocess"]
    state = {"encoder", "rssm"}
    expected = {
        "reconstruction": state | {"decoder"},
        "reward": state | {"reward"},
        "continue": state | {"proceed"},
        "dynamics": state | {"prior"},
        "representation": state,
        "actor": {"actor"},
        "critic": {"critic"},
        "replay_critic": state | {"critic"},
    }
    losses = model.assess(random_batch(model)).losses
    assert losses.keys() == expected.keys()
    for name, trained in expected.items():
        model.zero_grad()
        losses[name].backward(retain_graph=True)
        moved = [k for k, part in parts.items() if any(p.grad is not None for p in part.parameters())]
        assert set(moved) == trained, name


def test_nothing_is_learned_from_dreams_that_start_at_a_terminal_state():
    model = built(**TINY)
    start = torch.rand(6, model.policy.rssm.size)
    ended, running = (model.behavior_losses(start, torch.full((6,), flag))[0] for flag in (True, False))
    assert all(loss == 0 for loss in ended.values()) and all(loss != 0 for loss in running.values())


def test_a_dreamed_state_weighs_the_discounted_chance_of_getting_there(monkeypatch):
    model = built(**TINY, gamma=0.5)
    states = torch.arange(4.0).view(4, 1, 1).expand(4, 1, model.policy.rssm.size)  # Each holds its time.
    goes_on, errors = torch.tensor([0.9, 0.8, 0.5, 0.1]), torch.ones(3, 1, requires_grad=True)
    monkeypatch.setattr(model, "imagine", lambda start: (states, torch.zeros(3, 1, 1)))
    monkeypatch.setattr(model.world, "continuing", lambda latent: goes_on[latent[..., 0].long()].logit())
    monkeypatch.setattr(model, "critic_loss", lambda *_: errors)
    loss = model.behavior_losses(states[0], torch.tensor([False]))[0]["critic"]
    (weights,) = torch.autograd.grad(3 * loss, errors)
    assert weights.flatten().tolist() == pytest.approx([1, 0.5 * 0.8, 0.5 * 0.8 * 0.5 * 0.5])


def test_the_replayed_critic_bootstraps_at_a_time_limit_but_not_at_a_termination(monkeypatch):
    model, seen = built(**TINY, gamma=0.5, return_lambda=1.0), []
    batch = random_batch(model, steps=5, size=2)
    batch.reward[:], batch.first[3], batch.terminal[2, 0] = 1, True, True
    monkeypatch.setattr(model, "critic_loss", lambda logits, latent, returns: seen.append(returns) or returns)
    loss = model.replay_critic_loss(batch, torch.rand(5, 2, model.policy.rssm.size), torch.full((5, 2), 8.0))
    assert seen[0][[0, 1, 3]].T.tolist() == [[1.5, 1, 5], [3.5, 5, 5]]
    assert loss == (1.5 + 1 + 5 + 3.5 + 5 + 5) / 8  # No target from a final observation.


def test_the_open_loop_prediction_does_not_look_at_what_it_predicts():
    model = built(**TINY)
    batch, predictions = random_batch(model, steps=6), []
    for changed in (slice(0), slice(3, None), slice(2, 3)):
        batch.obs["observation"][changed] += 5
        torch.manual_seed(1)
        predictions.append(model.open_loop(batch, 3)[1]["observation"])
    assert torch.equal(predictions[0], predictions[1])
    assert not torch.equal(predictions[1][3:], predictions[2][3:])


@pytest.mark.parametrize("size", ["12m", "25m", "50m", "100m", "200m", "400m"])
def test_published_sizes_have_about_as_many_weights_as_their_names_say(size):
    with torch.device("meta"):
        model = built(gym.spaces.Box(0, 255, (64, 64, 3), np.uint8), size=size)
    millions = sum(param.numel() for param in model.parameters() if param.requires_grad) / 1e6
    assert 0.75 < millions / int(size[:-1]) < 1.1


def test_catch_pays_every_drop_to_a_player_who_looks_ahead_and_far_fewer_to_chance():
    def play(seed, choose):
        env, total, over = Catch(), 0, False
        assert env.observation_space.contains(env.reset(seed=seed)[0])
        while not over:
            _, reward, _, over, _ = env.step(choose(env))
            total += reward
        return total

    def look_ahead(env):
        landing = (env.ball + env.direction * (6 - env.time % 7 or 7)) % 12
        return 1 + np.sign(min(landing, 12 - landing) - env.paddle)

    rng = np.random.default_rng(0)
    assert {play(seed, look_ahead) for seed in range(30)} == {6}
    chance = [play(seed, lambda env: rng.integers(3)) for seed in range(200)]
    assert np.mean(chance) == pytest.approx(2.4, abs=0.25)
