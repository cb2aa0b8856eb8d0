"""Each algorithm, and each of its mechanisms, on a task with a known answer."""

import functools
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch

from lightning_rl import (
    DQN,
    PPO,
    PQN,
    SAC,
    TD3,
    TQC,
    CrossQ,
    FlashSAC,
    PolicyGradient,
    ReplayRatio,
    evaluate_policy,
)
from lightning_rl.algorithms.soft import SoftActorCritic
from lightning_rl.core.clock import Clock
from tests.support.envs import Constant, Cue, Detour, Match
from tests.support.helpers import train
from tests.unit.test_targets import Gain

SMALL = {"hidden": [32], "lr": 3e-3}
REPLAY = {"warmup_steps": 200, "buffer_size": 400, "rollout_steps": 10, "num_envs": 2}
ACTOR_CRITIC = SMALL | {"batch_size": 64, "tau": 0.05}
NORMALISED_CRITICS = {"critic_count": 4, "layer_norm": True, "dropout": 0.01, "policy_delay": 2}
SETUPS = {
    "ppo": (functools.partial(PPO, epochs=4, **SMALL), False, 2000, {"rollout_steps": 16}),
    "ppo_continuous": (
        functools.partial(PPO, epochs=4, log_std_init=-1, **SMALL),
        True,
        2000,
        {"rollout_steps": 16},
    ),
    "ppo_kl": (
        functools.partial(PPO, epochs=4, clip=None, kl_target=0.02, **SMALL),
        False,
        2000,
        {"rollout_steps": 16},
    ),
    "pg": (functools.partial(PolicyGradient, hidden=[32], lr=0.01), False, 2500, {"rollout_steps": 16}),
    "dqn": (functools.partial(DQN, target_every=10, epsilon_end=0.3, **SMALL), False, 1000, REPLAY),
    "dqn_plain": (
        functools.partial(
            DQN, target_every=10, epsilon_end=0.3, n_step=1, double=False, dueling=False, **SMALL
        ),
        False,
        1000,
        REPLAY,
    ),
    "dqn_prioritized": (
        functools.partial(DQN, target_every=10, epsilon_end=0.3, prioritized=True, **SMALL),
        False,
        1000,
        REPLAY,
    ),
    "sac": (functools.partial(SAC, temperature=0.05, **ACTOR_CRITIC), True, 600, REPLAY),
    "sac_discrete": (functools.partial(SAC, temperature=0.05, **ACTOR_CRITIC), False, 600, REPLAY),
    "sac_normalised": (
        functools.partial(SAC, temperature=0.05, **NORMALISED_CRITICS, **ACTOR_CRITIC),
        True,
        700,
        REPLAY,
    ),
    "tqc": (
        functools.partial(TQC, temperature=0.05, quantiles=8, dropped=0, **ACTOR_CRITIC),
        True,
        600,
        REPLAY,
    ),
    "crossq": (
        functools.partial(
            CrossQ, temperature=0.05, batch_size=64, critic_hidden=[32], policy_delay=2, **SMALL
        ),
        True,
        900,
        REPLAY,
    ),
    "flashsac": (
        functools.partial(
            FlashSAC, width=8, critic_width=32, blocks=1, atoms=21, batch_size=64, lr=0.005, tau=0.1
        ),
        True,
        700,
        REPLAY,
    ),
    "pqn": (
        functools.partial(PQN, epsilon_end=0.3, minibatches=2, **SMALL),
        False,
        3000,
        {"rollout_steps": 4},
    ),
    "td3": (functools.partial(TD3, exploration_noise=0.5, **ACTOR_CRITIC), True, 600, REPLAY),
}
# Exploration starts out even, where stopping at once is better, so only credit passed back finds the detour.
TASKS = {"match": Match, "detour": Detour}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("name", SETUPS)
def test_the_known_answer_is_learned(name, task):
    make, continuous, steps, data = SETUPS[name]
    env = functools.partial(TASKS[task], continuous)
    train(model := make(), env, steps, **data)
    assert np.mean([episode.total_reward for episode in evaluate_policy(model.policy, env)]) > 0.88


def value_of(model):
    features = model.policy.encode({"observation": torch.ones(1, 1)})
    if isinstance(model, DQN | PQN):
        return model.policy.head(features).mean().item()
    if isinstance(model, SoftActorCritic):
        scale = model.scale(torch.ones(1)).item() if isinstance(model, FlashSAC) else 1
        features = features.expand(200, -1)
        return model._value(features, model._try(features, {})).mean().item() / scale
    if isinstance(model, TD3):
        return (
            model.critics(features, model.policy.act({"observation": features}, {}, torch.ones(1), True)[0])
            .mean()
            .item()
        )
    return model.critic(features).item()


# With γ = 0.8, going on forever is worth 5. If one step in four is the last, it is 1 / (1 − 0.6).
@pytest.mark.parametrize(("terminate", "expected"), [(False, 5.0), (True, 2.5)])
@pytest.mark.parametrize(
    "name", ["ppo", "pg", "dqn_plain", "pqn", "sac", "sac_discrete", "crossq", "flashsac", "td3"]
)
def test_values_bootstrap_through_time_limits_but_not_terminations(name, terminate, expected):
    make, continuous, steps, data = SETUPS[name]
    options = {
        "ppo": {"normalize_rewards": False, "gae_lambda": 0.0, "max_grad_norm": None, "lr": 0.03},
        "pg": {"normalize_rewards": False, "value_lr": 0.03},
        "dqn_plain": {"target_every": 5, "lr": 0.02},
        "sac": {"temperature": 1e-4, "auto_temperature": False, "tau": 0.3},
        "sac_discrete": {"temperature": 1e-4, "auto_temperature": False, "tau": 0.3},
        "crossq": {"temperature": 1e-4, "auto_temperature": False, "lr": 0.01},
        "flashsac": {"temperature": 1e-6, "tau": 0.5, "lr": 0.02},
        "pqn": {"q_lambda": 0.0, "lr": 0.03},
        "td3": {"tau": 0.5},
    }[name]
    if terminate and name == "pg":
        expected = np.mean([(1 - 0.8**left) / 0.2 for left in (1, 2, 3, 4)])
    if terminate and name == "dqn_plain":
        expected = 3.33  # The Huber loss caps the rare terminal error at 1, so 0.75 · (1 − 0.2 Q) = 0.25.
    model = make(gamma=0.8, normalize_observations=False, **options)
    # A terminated step may also be at its time limit, and must still not bootstrap.
    train(model, functools.partial(Constant, continuous, terminate), steps, **data)
    assert value_of(model) == pytest.approx(expected, abs=0.35)


def test_the_temperature_steers_the_entropy_to_its_target():
    entropies = []
    for target in (-1.5, 0.0):
        model = SAC(target_entropy=target, temperature=0.2, **ACTOR_CRITIC | {"lr": 0.02})
        train(model, functools.partial(Match, True), 600, **REPLAY)
        entropies.append(-model.sample(torch.tensor([[-1.0], [1.0]]).repeat(500, 1))[1].mean().item())
    assert entropies == pytest.approx([-1.5, 0.0], abs=0.3)


def test_numbers_and_choices_each_have_a_temperature_that_steers_their_own_entropy():
    def score(action, cue):
        return (action[0] == cue) - abs(action[1][0] - cue + 0.5)

    space = gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (1,))])
    model = SAC(target_entropy=-1.0, choice_entropy=0.4, temperature=0.2, **ACTOR_CRITIC | {"lr": 0.02})
    train(model, lambda: Cue(action_space=space, score=score), 700, **REPLAY)
    seen = {"observation": torch.tensor(np.array(Cue().shown)).repeat_interleave(500, 0)}
    entropy = model._try(model.policy.encode(seen), seen).entropy.mean(0)
    assert entropy.tolist() == pytest.approx([-1.0, 0.4 * np.log(3)], abs=0.25)


def test_tqc_is_more_cautious_the_more_quantiles_it_drops():
    """For all that it can see, each step pays 0 or 2 by chance, so going on forever is worth 5 on average."""

    def gamble():
        pay = itertools.cycle([0.0, 2.0])
        return gym.wrappers.TransformReward(Constant(True), lambda _: next(pay))

    values = []
    for dropped in (0, 3):
        options = {"gamma": 0.8, "temperature": 1e-4, "auto_temperature": False, "tau": 0.3, "lr": 0.01}
        train(model := SETUPS["tqc"][0](dropped=dropped, **options), gamble, 600, **REPLAY)
        values.append(value_of(model))
    assert values[0] == pytest.approx(5, abs=0.6) and values[1] < values[0] - 1


def test_the_automatic_reward_scale_follows_its_formula_and_has_a_floor():
    model = SAC(auto_reward_scale=True, reward_scale=10)
    model.clock = Clock(1)
    scaled = model.scale(torch.tensor([-2001.0, 3.0]))
    assert scaled.tolist() == pytest.approx([-6670, 10], rel=1e-4)
    model.reward_magnitude.fill_(1e-3)
    model.scale(torch.zeros(2))
    assert model.reward_magnitude.item() == pytest.approx(1e-3)


def test_the_kl_stop_and_the_kl_penalty_each_hold_the_policy_back():
    def run(**options):
        model, once = PPO(lr=0.01, clip=None, **options), {"log_every_n_steps": 512}
        train(model, "CartPole-v1", 512, trainer=once, rollout_steps=16)
        return model.clock.latest["train/kl"], model.clock.updates

    (free, updates), (stopped, fewer), (penalised, same) = run(), run(kl_stop=0.01), run(kl_target=0.001)
    assert fewer < updates == same == 80
    assert max(stopped, penalised) < free / 3


@pytest.mark.parametrize("kind", [TD3, SAC])
def test_an_actor_is_delayed(kind):
    train(model := kind(policy_delay=3, hidden=[4]), "Pendulum-v1", 20, warmup_steps=10, buffer_size=20)
    assert (model.critic_optimizer.count, model.actor_optimizer.count) == (10, 3)


def test_dqn_copies_its_target_on_time():
    for steps, in_step in ((14, False), (15, True)):
        model = DQN(target_every=5, hidden=[4], encoder=Gain)
        train(model, "CartPole-v1", steps, [ReplayRatio(1)], warmup_steps=10, rollout_steps=1, buffer_size=20)
        for pair in ((model.target_head, model.policy.head), (model.target_encoder, model.policy.encoder)):
            assert all(map(torch.equal, *(part.parameters() for part in pair))) == in_step


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_exploration_noise_has_the_asked_correlation(correlation):
    train(model := SAC(noise_correlation=correlation, hidden=[4]), "Pendulum-v1", 1, buffer_size=9)
    fresh, state = model.policy.noise(model.policy.initial_state(5000), torch.ones(5000, dtype=torch.bool))
    later, _ = model.policy.noise(state, torch.zeros(5000, dtype=torch.bool))
    expected = torch.tensor([[1, correlation], [correlation, 1]])
    torch.testing.assert_close(torch.cat([fresh, later], 1).T.cov(), expected, atol=0.06, rtol=0)
