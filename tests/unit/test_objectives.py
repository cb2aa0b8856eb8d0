"""Each algorithm's losses, on its own networks, against TorchRL's independent objectives."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded, Categorical
from torchrl.modules import QValueActor, TanhNormal, ValueOperator

from lightning_rl import DQN, PPO, SAC, TD3, TQC, CrossQ, PolicyGradient
from lightning_rl.core.batches import Transitions
from lightning_rl.networks.mlp import MLP
from tests.support.helpers import train

close = torch.testing.assert_close
GAMMA, ROWS = 0.9, 64


def frozen(model, env):
    """A briefly trained model, so that targets differ from their networks, which then takes no more steps."""
    replay = {"warmup_steps": 10, "buffer_size": 100} if model.needs.replay else {"rollout_steps": 4}
    train(model, env, 40, **replay)
    model.minimize = lambda loss, optimizer: model.minimized.append(loss.detach()) or loss.detach()
    model.minimized = []
    return model


def transitions(size, action):
    """The same random batch in our form and in TorchRL's."""
    obs, next_obs, reward = torch.randn(ROWS, size), torch.randn(ROWS, size), 3 * torch.randn(ROWS)
    terminated = torch.rand(ROWS) < 0.3
    ours = Transitions({"observation": obs}, action, reward, GAMMA * ~terminated, {"observation": next_obs})
    done = terminated | (torch.rand(ROWS) < 0.3)
    after = {"observation": next_obs, "reward": reward[:, None], "done": done[:, None]}
    after["terminated"] = terminated[:, None]
    return ours, TensorDict({"observation": obs, "action": action, "next": after}, [ROWS])


def categorical_actor(head):
    return ProbabilisticTensorDictSequential(
        TensorDictModule(head, ["observation"], ["logits"]),
        ProbabilisticTensorDictModule(
            ["logits"], ["action"], distribution_class=torch.distributions.Categorical, return_log_prob=True
        ),
    )


class OneCritic(nn.Module):
    """One of the stacked critics, as an ordinary network."""

    def __init__(self, critics, index):
        super().__init__()
        self.mlp = MLP([critics.weights[0].shape[1], 8, critics.outputs or 1], "relu")
        for layer, weight, bias in zip(self.mlp.layers, critics.weights, critics.biases, strict=True):
            layer.load_state_dict({"weight": weight[index].T, "bias": bias[index, 0]})

    def forward(self, *inputs):
        return self.mlp(torch.cat(inputs, -1))


def twin(critics):
    return [ValueOperator(OneCritic(critics, index), ["observation", "action"]) for index in range(2)]


def set_target(params, *modules):
    values = [TensorDict.from_module(module).detach() for module in modules]
    params.data.update_(torch.stack(values) if len(values) > 1 else values[0])


def prepared(loss):
    loss.make_value_estimator(gamma=GAMMA)
    objectives.SoftUpdate(loss, tau=0.5)  # TorchRL warns of targets that have no updater.
    return loss


def test_ppo():
    options = {"normalize_observations": False, "normalize_advantages": False, "entropy_coef": 0.03}
    model = frozen(PPO(lr=0.01, **options), "CartPole-v1")
    obs, action = torch.randn(ROWS, 4), torch.randint(2, (ROWS,))
    old, advantage, target = torch.rand(ROWS).mul(0.6).add(0.2).log(), torch.randn(ROWS), torch.randn(ROWS)
    batch = {"obs": {"observation": obs}, "action": action[:, None].float(), "log_prob": old}
    ours = model.step(batch | {"advantage": advantage, "target": target, "weight": torch.ones(ROWS)})

    loss = objectives.ClipPPOLoss(
        categorical_actor(model.policy.head),
        ValueOperator(model.critic, ["observation"]),
        clip_epsilon=0.2,
        entropy_coeff=0.03,
        critic_coeff=0.5,
        loss_critic_type="l2",
    )
    data = {"observation": obs, "action": action, "action_log_prob": old}
    theirs = loss(
        TensorDict(data | {"advantage": advantage[:, None], "value_target": target[:, None]}, [ROWS])
    )
    assert 0.1 < ours["train/clip_fraction"] < 0.9
    close(ours["loss/policy"], theirs["loss_objective"])
    close(ours["train/entropy"], theirs["entropy"])
    close(model.minimized, [theirs["loss_objective"] + theirs["loss_critic"] + theirs["loss_entropy"]])


def test_policy_gradient():
    model = frozen(PolicyGradient(normalize_observations=False, normalize_advantages=False), "CartPole-v1")
    obs, action, advantage, target = torch.randn(ROWS, 4), torch.randint(2, (ROWS,)), *torch.randn(2, ROWS)
    model.policy_step({"observation": obs}, action[:, None].float(), advantage, torch.ones(ROWS))
    model.value_step(obs, target, torch.ones(ROWS))

    actor, critic = categorical_actor(model.policy.head), ValueOperator(model.critic, ["observation"])
    loss = objectives.A2CLoss(actor, critic, entropy_bonus=False, loss_critic_type="l2")
    data = {
        "observation": obs,
        "action": action,
        "advantage": advantage[:, None],
        "value_target": target[:, None],
    }
    theirs = loss(TensorDict(data, [ROWS]))
    close(model.minimized, [theirs["loss_objective"], theirs["loss_critic"]])


@pytest.mark.parametrize("double", [False, True])
def test_dqn(double):
    model = frozen(DQN(lr=0.1, double=double, hidden=[8]), "Acrobot-v1")
    batch, data = transitions(6, torch.randint(3, (ROWS, 1)).float())
    ours = model.step(batch._replace(weight=torch.ones(ROWS)))

    def actor(head):
        return QValueActor(head, spec=Categorical(3), action_space="categorical")

    options = {"loss_function": "smooth_l1", "double_dqn": double, "action_space": "categorical"}
    loss = prepared(objectives.DQNLoss(actor(model.policy.head), **options))
    set_target(loss.target_value_network_params, actor(model.target_head))
    data["action"] = batch.action[:, 0].long()
    close(ours["loss/q"], loss(data)["loss"])
    close(ours["priority"].square(), data["td_error"].flatten())


def tanh_actor(model, monkeypatch):
    """The model's, which draws the same noise as the model."""
    noise = torch.randn(ROWS, 1)
    monkeypatch.setattr(torch, "randn", lambda *args, **kwargs: noise)
    for draw in ("sample", "rsample"):
        monkeypatch.setattr(
            torch.distributions.Normal, draw, lambda self, _=(): self.loc + self.scale * noise
        )

    class Gaussian(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = model.policy.head

        def forward(self, observation):
            mean, log_std = self.head(observation).chunk(2, -1)
            return mean, log_std.exp()

    return ProbabilisticTensorDictSequential(
        TensorDictModule(Gaussian(), ["observation"], ["loc", "scale"]),
        ProbabilisticTensorDictModule(["loc", "scale"], ["action"], distribution_class=TanhNormal),
    )


def assert_soft_losses(model, ours, theirs):
    """Ours is half of the sum over two critics, or their mean."""
    close(2 * ours["loss/critic"], theirs["loss_qvalue"], rtol=1e-4, atol=1e-4)
    close(ours["loss/actor"], theirs["loss_actor"], rtol=1e-4, atol=1e-4)
    close(model.minimized[1], theirs["loss_actor"] + theirs["loss_alpha"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "objective", "options"),
    [(SAC, objectives.SACLoss, {"loss_function": "l2"}), (TQC, objectives.TQCLoss, {"num_qvalue_nets": 2})],
)
def test_sac_and_tqc(kind, objective, options, monkeypatch):
    model = frozen(kind(lr=0.01, hidden=[8], batch_size=8), "Pendulum-v1")
    batch, data = transitions(3, torch.rand(ROWS, 1) * 2 - 1)
    options = options | {"alpha_init": model.log_alpha.exp().item(), "target_entropy": -1.0}
    loss = prepared(objective(tanh_actor(model, monkeypatch), twin(model.critics), **options))
    set_target(loss.target_qvalue_network_params, *twin(model.target_critics))
    theirs = loss(data)
    assert_soft_losses(model, model.step(batch), theirs)


def test_discrete_sac():
    model = frozen(SAC(lr=0.01, hidden=[8], batch_size=8), "Acrobot-v1")
    batch, data = transitions(6, torch.randint(3, (ROWS, 1)).float())
    data["action"] = batch.action[:, 0].long()

    def valuers(critics):
        return [TensorDictModule(OneCritic(critics, i), ["observation"], ["action_value"]) for i in range(2)]

    options = {"alpha_init": model.log_alpha.exp().item(), "target_entropy_weight": 0.89, "num_actions": 3}
    options |= {"action_space": "categorical", "loss_function": "l2"}
    actor = categorical_actor(model.policy.head)
    loss = prepared(objectives.DiscreteSACLoss(actor, valuers(model.critics), **options))
    set_target(loss.target_qvalue_network_params, *valuers(model.target_critics))
    theirs, ours = loss(data), model.step(batch)
    assert_soft_losses(model, ours, theirs)


class OneNormedCritic(nn.Module):
    """One of CrossQ's critics in torch's own layers, which go by the batch."""

    def __init__(self, critics, index):
        super().__init__()
        first, second = (nn.BatchNorm1d(width, 1e-3, track_running_stats=False) for width in (4, 8))
        self.net = nn.Sequential(first, hidden := nn.Linear(4, 8), nn.ReLU(), second, last := nn.Linear(8, 1))
        for theirs, ours in zip((first, second), critics.norms, strict=True):
            theirs.load_state_dict({"weight": ours.weight[index, 0], "bias": ours.bias[index, 0]})
        for theirs, ours in ((hidden, critics.layers[0]), (last, critics.output)):
            theirs.load_state_dict({"weight": ours.weight[index].T, "bias": ours.bias[index, 0]})

    def forward(self, observation, action):
        return self.net(torch.cat([observation, action], -1))


def test_crossqs_critics_and_their_gradient_through_the_joined_batch(monkeypatch):
    model = frozen(CrossQ(lr=0.01, hidden=[8], critic_hidden=[8], batch_size=8), "Pendulum-v1")
    model.minimize = lambda loss, optimizer: loss
    batch, data = transitions(3, torch.rand(ROWS, 1) * 2 - 1)
    critics = [ValueOperator(OneNormedCritic(model.critics, i), ["observation", "action"]) for i in range(2)]
    options = {"alpha_init": model.log_alpha.exp().item(), "target_entropy": -1.0, "loss_function": "l2"}
    loss = objectives.CrossQLoss(tanh_actor(model, monkeypatch), critics, **options)
    loss.make_value_estimator(gamma=GAMMA)
    theirs, ours = loss.qvalue_loss(data)[0], 2 * model._critics_alone(batch)["loss/critic"]
    close(ours, theirs, rtol=1e-4, atol=1e-4)
    (their_gradient,) = torch.autograd.grad(
        theirs, loss.qvalue_network_params["module", "net", "1", "weight"]
    )
    (our_gradient,) = torch.autograd.grad(ours, model.critics.layers[0].weight)
    close(our_gradient.mT, their_gradient, rtol=1e-3, atol=1e-4)


def test_td3(monkeypatch):
    model = frozen(TD3(lr=0.01, hidden=[8], batch_size=8, target_noise=0.6), "Pendulum-v1")
    batch, data = transitions(3, torch.rand(ROWS, 1) * 2 - 1)
    noise = torch.randn(ROWS, 1)
    for name in ("randn", "randn_like"):
        monkeypatch.setattr(torch, name, lambda *args, **kwargs: noise)

    def actor(head):
        return TensorDictModule(nn.Sequential(head, nn.Tanh()), ["observation"], ["action"])

    options = {"action_spec": Bounded(-1, 1, (1,)), "policy_noise": 0.6, "loss_function": "l2"}
    loss = prepared(objectives.TD3Loss(actor(model.policy.head), twin(model.critics), **options))
    set_target(loss.target_actor_network_params, actor(model.target_actor))
    set_target(loss.target_qvalue_network_params, *twin(model.target_critics))
    theirs, ours = loss(data), model.step(batch, with_actor=True)
    close(ours["loss/critic"], theirs["loss_qvalue"])
    close(ours["loss/actor"], theirs["loss_actor"])
