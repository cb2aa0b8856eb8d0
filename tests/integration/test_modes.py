"""Dropout and batch statistics are live only in the passes that learn, and only where their author wants."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

import lightning_rl as rl
from examples.a2c import A2C
from examples.dqn import PlainDQN
from tests.support.helpers import Watch, same_weights, traced_only, train
from tests.support.offline import train_offline

#: Of every call of an `Encoder`: whether it took a gradient, and whether its dropout and backbone were live.
CALLS = []
SMALL = {"hidden": [4], "batch_size": 8}
DREAMER = {"batch_size": 2, "length": 4, "horizon": 2, "deter": 8, "hidden": 4, "layers": 1, "bins": 5}
ALGORITHMS = {
    rl.PPO: SMALL | {"epochs": 1},
    rl.PolicyGradient: {"value_steps": 1},
    A2C: {},
    rl.DQN: SMALL,
    PlainDQN: {},
    rl.SAC: SMALL,
    rl.TD3: SMALL,
    rl.AWAC: SMALL,
    rl.IQL: SMALL,
    rl.DreamerV3: DREAMER,
}


class Encoder(nn.Module):
    def __init__(self, shapes, freeze="eval"):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(shapes["observation"][0], 6), nn.BatchNorm1d(6))
        self.backbone.requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.5))
        self.freeze = freeze
        if freeze == "eval":
            self.backbone.eval()

    def train(self, mode=True):
        super().train(mode)
        if self.freeze == "override":
            self.backbone.eval()
        return self

    def forward(self, inputs):
        CALLS.append((torch.is_grad_enabled(), self.head[2].training, self.backbone[1].training))
        return self.head(self.backbone(inputs["observation"]))


def run(kind, callbacks=(), steps=48, encoder=Encoder, data=None, **options):
    CALLS.clear()
    model = kind(**ALGORITHMS[kind] | options, encoder=encoder)
    replay = {"warmup_steps": 16} if model.needs.replay else {}
    callbacks = [*callbacks, *([rl.ReplayRatio(0.25)] if replay else [])]
    env = "Pendulum-v1" if kind in (rl.SAC, rl.TD3) else "CartPole-v1"
    train(model, env, steps, callbacks, **{"num_envs": 2, "rollout_steps": 8} | replay | (data or {}))
    return model


@pytest.mark.parametrize("freeze", ["eval", "override"])
@pytest.mark.parametrize("kind", ALGORITHMS)
def test_only_passes_that_learn_are_in_train_mode_and_what_the_author_froze_never_is(kind, freeze):
    careless = LambdaCallback(on_train_batch_end=lambda _, model, *args: model.train())
    evaluation = rl.Evaluation(episodes=1, max_steps=3)
    encoder = run(kind, [careless, evaluation], encoder_kwargs={"freeze": freeze}).policy.encoder
    if kind is rl.PPO:  # Its one pass in train mode only moves the statistics.
        assert set(CALLS) == {(False, False, False), (True, False, False), (False, True, False)}
    else:
        assert set(CALLS) == {(False, False, False), (True, True, False)}
    assert encoder.backbone[1].num_batches_tracked == 0 < encoder.head[1].num_batches_tracked


def test_held_out_losses_are_measured_in_eval_mode():
    CALLS.clear()
    train_offline(
        rl.BC(**SMALL, encoder=Encoder),
        {"episodes": 4},
        10,
        [rl.Evaluation()],
        env="CartPole-v1",
        holdout=0.5,
    )
    assert set(CALLS) == {(False, False, False), (True, True, False)}


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("recurrent", [False, True])
def test_ppos_first_ratio_is_1(recurrent, compile, caplog):
    kls = []

    class Spied(rl.PPO):
        def learn(self, step, *args):
            kls.append(float((results := super().learn(step, *args))["train/kl"]))
            return results

    model = Spied(epochs=2, batch_size=16, lr=0.02, encoder=Encoder, recurrent=recurrent, compile=compile)
    with traced_only():
        train(model, "Pendulum-v1", 64, num_envs=2, rollout_steps=8)
    assert max(map(abs, kls[::2])) < 1e-7 and min(kls[1::2]) > 1e-6
    assert "dropout has no effect" in caplog.text and "Could not compile" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "options", "data"),
    [
        (rl.PPO, {"batch_size": 512}, {"num_envs": 5, "rollout_steps": 205}),
        (rl.PPO, {}, {"num_envs": 1, "rollout_steps": 1}),
        (rl.PolicyGradient, {}, {"num_envs": 1, "rollout_steps": 1}),
        (rl.DQN, {"batch_size": 1}, {}),
    ],
)
def test_batch_norm_is_never_asked_for_the_spread_of_one_row(kind, options, data):
    assert run(kind, steps=24, data=data, **options).clock.updates > 0


def test_predict_evaluates_whatever_the_mode_and_leaves_it():
    policy = run(rl.SAC).policy.train()
    CALLS.clear()
    policy.predict([1.0, 0.0, 0.0])
    assert CALLS == [(False, False, False)] and policy.encoder.head.training


@pytest.mark.parametrize("kind", [rl.PPO, rl.SAC])
def test_a_run_with_dropout_and_batch_norm_resumes_exactly(kind):
    whole = run(kind, [Watch({2: lambda trainer: trainer.save_checkpoint("half.ckpt")})], steps=64)
    assert same_weights(run(kind, steps=64, data={"ckpt_path": "half.ckpt"}), whole)


def test_a_second_fit_still_learns_in_train_mode():
    model = run(rl.DQN)
    CALLS.clear()
    train(model, "CartPole-v1", 48, warmup_steps=16)
    assert set(CALLS) == {(False, False, False), (True, True, False)}


def test_a_users_own_critic_is_in_eval_mode_for_targets_and_acting():
    seen = set()

    class Noisy(nn.Dropout):
        def forward(self, x):
            seen.add((torch.is_grad_enabled(), self.training))
            return super().forward(x)

    class Mine(A2C):
        def build(self, spaces):
            super().build(spaces)
            self.critic = nn.Sequential(Noisy(), self.critic)
            self.policy.head = nn.Sequential(Noisy(), self.policy.head)

    train(Mine(), "CartPole-v1", 128)
    assert seen == {(False, False), (True, True)}


@pytest.mark.parametrize("kind", [rl.PPO, rl.DQN, rl.DreamerV3])
def test_built_in_networks_are_never_switched(kind):
    model = kind(**ALGORITHMS[kind])
    replay = {"warmup_steps": 16, "buffer_size": 99} if model.needs.replay else {}
    train(model, "LightningRL/Catch-v0", 8, num_envs=1, rollout_steps=8, **replay)
    assert model.policy.training


class Normed(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(shapes["observation"][0], 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Dropout(0.2)
        )

    def forward(self, inputs):
        return self.net(inputs["observation"])


@pytest.mark.heavy
def test_ppo_learns_cartpole_through_batch_norm_and_dropout():
    train(model := rl.PPO(encoder=Normed, lr=1e-3, epochs=6, batch_size=128), "CartPole-v1", 25_000)
    # Random play lasts 22 steps. Seeds and processors give from 115 up.
    assert min(episode.total_reward for episode in rl.evaluate_policy(model.policy, "CartPole-v1", 5)) > 90


@pytest.mark.parametrize("compile", [False, True])
def test_a_part_that_is_frozen_in_mid_run_keeps_its_statistics_until_it_is_thawed(compile):
    counts = []

    def toggle(trainer, model, *args):
        counts.append(int((head := model.policy.encoder.head)[1].num_batches_tracked))
        head.requires_grad_(len(counts) != 2)

    with traced_only():
        run(rl.DQN, [LambdaCallback(on_train_batch_end=toggle)], steps=64, compile=compile)
    assert counts == [0, 4, 4, 8]


def test_dreamer_refuses_a_thaw_that_its_optimizer_would_ignore():
    thaw = LambdaCallback(on_train_start=lambda _, model: model.policy.encoder.requires_grad_(True))
    with pytest.raises(rl.ConfigError, match="cannot be frozen or unfrozen"):
        run(rl.DreamerV3, [thaw])


def test_a_model_that_its_caller_left_in_eval_mode_learns_in_train_mode():
    run(rl.DQN).trainer.save_checkpoint("run.ckpt")
    model = rl.DQN.load_from_checkpoint("run.ckpt").eval()
    CALLS.clear()
    train(model, "CartPole-v1", 48, warmup_steps=16)
    assert set(CALLS) == {(False, False, False), (True, True, False)}


def test_a_network_can_be_pickled_in_the_midst_of_an_update():
    class Saving(rl.DQN):
        def update(self, batch):
            torch.save(self.policy.encoder, "encoder.pt")
            return super().update(batch)

    train(Saving(encoder=Encoder), "CartPole-v1", 32, warmup_steps=16)
    assert torch.load("encoder.pt", weights_only=False).head.training


class Spectral(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layer = nn.utils.spectral_norm(nn.Linear(4, 8))

    def forward(self, inputs):
        return self.layer(inputs["observation"])


def test_ppo_keeps_a_spectral_norm_at_1():
    train(model := rl.PPO(encoder=Spectral, epochs=1), "CartPole-v1", 2048)
    model.policy.predict([0.0] * 4)
    assert torch.linalg.matrix_norm(model.policy.encoder.layer.weight, 2).item() == pytest.approx(1, abs=0.02)
