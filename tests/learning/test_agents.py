"""Several agents learn games whose best return is known."""

import pytest

import lightning_rl as rl
from lightning_rl import Agents
from tests.support import games
from tests.support.helpers import train

SMALL = {"hidden": [16], "lr": 1e-2}
REPLAY = SMALL | {"batch_size": 32, "gamma": 0.5}
MODELS = {
    "PPO": SMALL,
    "PolicyGradient": SMALL | {"lr": 0.1},
    "PQN": SMALL | {"gamma": 0.5},
    "DQN": REPLAY,
    "SAC": REPLAY,
    "TD3": REPLAY,
    "TQC": REPLAY,
    "CrossQ": REPLAY | {"critic_hidden": [16]},
    "FlashSAC": {"width": 8, "critic_width": 8, "batch_size": 32, "gamma": 0.5, "lr": 1e-2},
}


def score(model, env, steps, **data):
    evaluation = rl.Evaluation(every=steps, episodes=30)
    train(model, env, steps, [evaluation], **data)
    return evaluation.score


@pytest.mark.parametrize("env", [games.Echo, games.Relay])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.heavy] * (x not in ("PPO", "DQN"))) for x in MODELS]
)
def test_a_shared_policy_learns_with_every_algorithm(name, env):
    model = getattr(rl, name)(**MODELS[name])
    data = {"env_kwargs": {"continuous": name in ("TD3", "TQC", "CrossQ", "FlashSAC")}, "num_envs": 4}
    data |= {"warmup_steps": 100} if model.needs.replay else {"rollout_steps": 16}
    assert score(model, env, 500, **data) == pytest.approx(3)


@pytest.mark.heavy
def test_a_world_model_learns_in_turns_and_reports_on_its_own_steps():
    model, evaluation = rl.DreamerV3(length=4, batch_size=16, horizon=3, lr=3e-3), rl.Evaluation(every=1000)
    train(model, games.Relay, 1000, [evaluation, rl.Report(every=1000), rl.ReplayRatio(0.5)])
    assert evaluation.score > 2.5
    assert model.clock.latest["report/eval/reconstruction"] < 0.3


@pytest.mark.parametrize("central_critic", [False, True])
def test_unequal_agents_agree_on_a_code(central_critic):
    model, agents = rl.PPO(**SMALL, entropy_coef=0.1, epochs=4), Agents(central_critic=central_critic)
    assert score(model, games.Signal, 5000, agents=agents, rollout_steps=32) == 1  # A third by chance.


class Lottery(games.Signal):
    """The first door pays, whatever the listener does."""

    def step(self, actions):
        return super().step(actions | {"listener_0": 0})


def test_a_central_critic_values_what_the_actor_cannot_see():
    def explained(central_critic):
        model = rl.PPO(**SMALL, gae_lambda=1)
        agents = Agents({"speaker_0": games.lowest}, central_critic)
        train(model, Lottery, 2500, agents=agents, rollout_steps=32)
        return model.clock.latest["train/explained_variance"]

    assert explained(True) > 0.8 > 0.2 > explained(False)
