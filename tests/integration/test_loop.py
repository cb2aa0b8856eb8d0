"""The round: what an update gets, and how often."""

from fractions import Fraction

import pytest
import torch
from lightning.pytorch import Callback

from lightning_rl import DQN, PPO, SAC, TD3, Checkpoints, PolicyGradient, ReplayRatio, WarmStart
from lightning_rl.errors import ConfigError
from lightning_rl.networks.mlp import ACTIVATIONS, MLP, Critics
from tests.support.envs import Counter, Match
from tests.support.helpers import same_weights, train


class Counting(DQN):
    """Learns nothing, and notes the step of each update."""

    def __init__(self):
        super().__init__(hidden=[2], batch_size=2)
        self.seen = []

    def update(self, batch):
        self.seen.append(self.clock.env_steps)


@pytest.mark.parametrize(("ratio", "exact"), [(0.1, "1/10"), (1 / 3, "1/3"), (0.07, "7/100"), (2.5, "5/2")])
@pytest.mark.parametrize(("num_envs", "rollout_steps"), [(1, 1), (3, 7)])
def test_fractional_ratios_are_exact_after_every_round(ratio, exact, num_envs, rollout_steps):
    data = {"num_envs": num_envs, "rollout_steps": rollout_steps, "warmup_steps": 10, "buffer_size": 50}
    train(model := Counting(), Counter, 210, [ReplayRatio(ratio)], **data)
    for step in range(0, 211, num_envs * rollout_steps):
        assert sum(seen <= step for seen in model.seen) == int(max(step - 10, 0) * Fraction(exact))


def test_the_warm_up_is_random_and_then_the_policy_acts():
    model = Counting()
    model.epsilon_range = (0.0, 0.0)
    trainer = train(model, lambda: Match(), 80, warmup_steps=45, rollout_steps=10, buffer_size=80)
    batch = trainer.datamodule.replay.gather(torch.arange(80).numpy())
    greedy = batch.action == model.policy.act(batch.obs, {}, torch.ones(80), deterministic=True)[0]
    assert greedy[45:].all() and 10 < greedy[:45].sum() < 35


class Stamping(PPO):
    """Turns its policy around at each update, so that an action shows which weights chose it."""

    def update(self, batch):
        self.seen.append(batch.action.unique().tolist())
        with torch.no_grad():
            self.policy.head.layers[-1].bias.copy_(torch.eye(2)[len(self.seen) % 2] * 100)


def test_on_policy_data_is_never_stale():
    model = Stamping()
    model.seen = []
    train(model, Counter, 320, rollout_steps=8)
    assert model.seen[1:] == [[1], [0], [1], [0]]


class Watched(PPO):
    def step(self, batch):
        results = super().step(batch)
        self.steps.append((len(batch["weight"]), results["train/kl"].item()))
        return results


@pytest.mark.parametrize("options", [{}, {"frame_stack": 3}, {"recurrent": True, "sequence_length": 5}])
def test_ppo_starts_each_round_from_the_policy_that_acted(options):
    class Check(Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            rollout, state, policy = batch.rollout, batch.rollout.state, model.policy
            seen = policy.encode_rollout(rollout)
            for t in range(12):
                obs = {"observation": rollout.obs["observation"][t]}
                action, state = policy.act(obs, state, rollout.first[t], deterministic=True)
                torch.testing.assert_close(action, policy.distribution(seen.features[t], obs).mean)
            running = ~rollout.done[:-1]
            torch.testing.assert_close(seen.next_features[:-1][running], seen.features[1:][running])

    model = Watched(lr=0.01, epochs=2, batch_size=200, **options)
    model.steps = []
    train(model, "Pendulum-v1", 96, [Check()], num_envs=2, rollout_steps=12, time_limit=7)
    first_epochs, second_epochs = model.steps[::2], model.steps[1::2]
    assert max(kl for _, kl in first_epochs) < 1e-7 < min(kl for _, kl in second_epochs)


def test_a_last_minibatch_of_one_sample_is_filled_up():
    model = Watched(epochs=1, batch_size=8)
    model.steps = []
    train(model, "CartPole-v1", 17, num_envs=1, rollout_steps=17)
    assert [size for size, _ in model.steps] == [8, 8, 8]
    rows = torch.cat([part["weight"] for part in model.minibatches({"weight": torch.arange(17)[:, None]})])
    assert set(rows.tolist()) == set(range(17))
    train(model := PPO(), "CartPole-v1", 3, num_envs=1, rollout_steps=1)
    assert all(param.isfinite().all() for param in model.parameters())


def test_a_round_can_be_whole_episodes():
    class Check(Callback):
        rounds = 0

        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            assert batch.rollout.first[0].all() and batch.rollout.done[-1].all()
            assert len(batch.rollout.episodes) == 3
            self.rounds += 1

    train(PolicyGradient(value_steps=1), Counter, 100, [check := Check()], num_envs=1, rollout_episodes=3)
    assert check.rounds > 5


def small(kind, **options):
    return kind(hidden=[8], **options), "CartPole-v1" if kind is DQN else "Pendulum-v1"


def short(model):
    return {"num_envs": 2, "rollout_steps": 8} | (
        {"warmup_steps": 16, "buffer_size": 40} if model.needs.replay else {}
    )


@pytest.mark.parametrize("kind", [PPO, PolicyGradient, DQN, SAC, TD3])
def test_one_seed_gives_one_result(kind):
    models = []
    for seed in (3, 3, 4):
        model, env = small(kind)
        torch.rand(len(models))
        train(model, env, 64, seed=seed, **short(model))
        models.append(model)
    assert same_weights(models[0], models[1]) and not same_weights(models[0], models[2])


@pytest.mark.parametrize("kind", [PPO, PolicyGradient, DQN, SAC, TD3])
def test_bf16_computes_in_half_precision_and_keeps_full_weights(kind, monkeypatch):
    def activation(hidden):
        if hidden.requires_grad:
            computed.add(hidden.dtype)
        return hidden.relu()

    monkeypatch.setitem(ACTIVATIONS, "relu", activation)
    for precision, dtype in (("32-true", torch.float32), ("bf16-mixed", torch.bfloat16)):
        (model, env), computed = small(kind, activation="relu"), set()
        train(model, env, 48, trainer={"precision": precision}, **short(model))
        assert computed == {dtype}
        for param in model.parameters():
            assert param.dtype == torch.float32 and param.isfinite().all()
            assert not torch.equal(param, param.bfloat16().float())


def test_schedules_fall_with_the_budget_spent_before_each_round():
    class Note(Callback):
        def on_train_batch_end(self, trainer, model, *args):
            seen.append((model.optimizer.settings(0)[0].item(), model.clip_now.item()))

    seen = []
    model = PPO(lr=0.4, clip=0.2, lr_schedule="linear", clip_schedule="linear", epochs=1)
    train(model, "CartPole-v1", 64, [Note()], rollout_steps=2)
    assert seen == [pytest.approx((0.4 * left, 0.2 * left)) for left in (1, 0.75, 0.5, 0.25)]


@pytest.mark.parametrize("optimizer", ["ours", "torch"])
def test_gradients_are_clipped_in_one_place_for_any_optimiser(optimizer):
    train(model := PPO(max_grad_norm=0.5), "CartPole-v1", 8, rollout_steps=1)
    param = torch.zeros(2, requires_grad=True)
    if optimizer == "torch":
        model.minimize(param @ torch.tensor([30.0, 40.0]), torch.optim.SGD([param], lr=1))
        assert param.tolist() == pytest.approx([-0.3, -0.4])
    else:
        model.minimize(param @ torch.tensor([30.0, 40.0]), adam := type(model.optimizer)([param], 1))
        assert adam.first[0].tolist() == pytest.approx([0.03, 0.04])


def test_clipped_rewards_are_learned_from_and_raw_ones_logged():
    class Check(Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            seen.append((batch.rollout.reward.max(), max(e.total_reward for e in batch.rollout.episodes)))

    seen = []
    train(PPO(epochs=1), Counter, 1, [Check()], reward_clip=2)
    assert seen == [(2, 21)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": [ReplayRatio(1)]}, "--ratio.updates_per_step needs replay"),
        ({"buffer_size": 10}, "--data.buffer_size needs replay"),
        ({"trainer": {"max_steps": 5}}, "--steps"),
        ({"trainer": {"precision": "64-true"}}, "32 or bf16-mixed"),
    ],
)
def test_a_bad_pairing_is_refused_at_the_start(options, message):
    with pytest.raises(ConfigError, match=message):
        train(PPO(), "CartPole-v1", 10, **options)


def test_under_bf16_large_values_keep_their_differences():
    networks = MLP([2, 16, 1], "relu"), Critics(2, 2, [16], "relu")
    networks[0].layers[-1].bias.data.fill_(-700)
    networks[1].biases[-1].data.fill_(-700)
    x = torch.linspace(-1, 1, 200).reshape(100, 2)
    with torch.autocast("cpu", torch.bfloat16):
        values = networks[0](x), networks[1](x[:, :1], x[:, 1:])
    assert all(len(value.unique()) > 20 for value in values)


def test_a_warm_start_keeps_a_fixed_temperature():
    data = {"warmup_steps": 2, "buffer_size": 9}
    train(SAC(hidden=[4]), "Pendulum-v1", 4, [Checkpoints()], **data)
    model = SAC(hidden=[4], auto_temperature=False, temperature=0.01)
    train(model, "Pendulum-v1", 4, [WarmStart(".")], **data)
    assert model.log_alpha.exp().item() == pytest.approx(0.01)
