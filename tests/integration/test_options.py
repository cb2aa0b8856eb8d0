"""No option does nothing: each changes what is learned, or says that it cannot."""

from typing import Literal, get_args, get_origin

import numpy as np
import pytest
import torch
from gymnasium.spaces import flatten
from lightning.pytorch import Callback

import lightning_rl as rl
from lightning_rl.cli.common.lightning_cli import model_parser
from lightning_rl.config.registry import ALGORITHMS
from lightning_rl.config.schema import members
from tests.support.anything import Anything
from tests.support.helpers import fit, train
from tests.support.offline import train_offline
from tests.support.user_code import CARTPOLE, REPLAY

SMALL = {"hidden": [4], "batch_size": 8}
TRAILS = SMALL | {"features": 2, "buffer_size": 300}
#: Options under which all the others count.
BASES = {
    "PPO": SMALL | {"recurrent": True, "memory_size": 4, "sequence_length": 4, "epochs": 2, "lr": 0.01},
    "PolicyGradient": {"hidden": [4], "value_steps": 2},
    "DQN": SMALL | {"prioritized": True, "target_every": 4, "epsilon_fraction": 0.6, "lr": 0.05},
    "PQN": {"hidden": [4], "epsilon_fraction": 0.6, "lr": 0.05},
    "SAC": SMALL,
    "TQC": SMALL,
    "CrossQ": SMALL | {"critic_hidden": [4], "renormalize_after": 8},
    "FlashSAC": {"width": 4, "critic_width": 4, "batch_size": 8},
    "TD3": SMALL | {"target_noise_clip": 0.1},
    "DreamerV3": {
        "batch_size": 2,
        "length": 4,
        "horizon": 2,
        "deter": 16,
        "hidden": 4,
        "layers": 2,
        "bins": 6,
    }
    | {"latents": 2, "classes": 4, "depth": 2, "lr_warmup": 2, "lr": 0.01},
    "Distillation": SMALL | {"recurrent": True, "memory_size": 4, "sequence_length": 4, "teacher": "0.ckpt"},
    "Distance": TRAILS | {"near": 4, "far": 8},
    "Locomotion": TRAILS,
    "BC": SMALL,
    "AWAC": SMALL,
    "IQL": SMALL,
    "MetaAWAC": SMALL | {"context_size": 4},
    "VAE": SMALL | {"latents": 2, "set_weight": 1.0, "set_size": 4, "beta_fraction": 0.8},
}
#: Where halving a number, flipping a flag or taking the next choice will not do.
OTHER = {
    "encoder": "tests.integration.test_options.Squashing",
    "encoder_kwargs": {"image_features": 3},
    "frame_stack": 2,
    "n_step": 2,
    "policy_delay": 4,
    "repeat": 3,
    "max_grad_norm": 1e-9,
    "kl_stop": 1e-9,
    "epsilon_end": 0.9,
    "value_clip": 1e-3,
    "minibatches": 4,
    "critic_hidden": [3],
    "desired_kl": 1e-9,
    "actor_obs": ["achieved_goal"],
    "critic_obs": ["achieved_goal"],
    "critic_encoder": "tests.integration.test_options.Squashing",
    "critic_encoder_kwargs": {"gain": 2},
    "teacher": "1.ckpt",
    "size": "12m",
    "channels": [3],
    "keys": ["achieved_goal"],
    "images": "first",
    "keep_shapes": True,
}
REFUSED = {(name, "frame_stack") for name in ("DreamerV3", "MetaAWAC", "VAE")}
REFUSED |= {("VAE", "encoder"), ("VAE", "encoder_kwargs")}
REFUSED |= {(name, "keep_shapes") for name in ALGORITHMS}  # With no encoder of the user's own.
REFUSED |= {(name, "actor_obs") for name in ("DreamerV3", "MetaAWAC", "VAE", "Distance", "Locomotion")}
#: What an option needs beside it.
WITH = {
    "desired_kl": {"lr_schedule": "adaptive"},
    "critic_encoder_kwargs": {"critic_encoder": OTHER["critic_encoder"]},
}
DATA = {"episodes": 4}
ENV = "tests.integration.test_options:Steered"


class Steered(Anything):
    """Shows a trace of each action, so that how a policy explores changes what it sees."""

    def step(self, action):
        seen, *rest = super().step(action)
        seen["achieved_goal"][0] = np.tanh(flatten(self.action_space, action).sum())
        return seen, *rest


class Squashing(torch.nn.Module):
    def __init__(self, shapes, gain=1):
        super().__init__()
        self.gain = gain

    def forward(self, inputs):
        return self.gain * torch.cat([part.flatten(1).tanh() for part in inputs.values()], -1)


def other(name, hint, value):
    if name in OTHER:
        return OTHER[name]
    if literal := next((part for part in members(hint) if get_origin(part) is Literal), None):
        return next(choice for choice in get_args(literal) if choice != value)
    if isinstance(value, bool | list):
        return not value if isinstance(value, bool) else [*value, 3]
    return value // 2 if type(value) is int else value / 2 if value else 0.3


class Learned(Callback):
    """The weights that gradients moved. A buffer or a target network can change and never be read."""

    def on_train_start(self, trainer, model):
        self.before = {part: part.detach().clone() for part in model.parameters() if part.requires_grad}

    def weights(self):
        return torch.cat([now.detach()[now != before] for now, before in self.before.items()])


def outcome(name, options):
    model, learned = getattr(rl, name)(**options), Learned()
    actions = {"DQN": "discrete", "PQN": "discrete", "SAC": "mixed"}.get(name, "bounded")
    env_kwargs = {"observations": "nested", "actions": actions}
    if model.needs.learns_from != "environment":
        tasks = [{"name": "a"}, {"name": "b"}]
        train_offline(model, DATA, 20, [learned], env=ENV, env_kwargs=env_kwargs, tasks=tasks)
    else:
        replay = {"warmup_steps": 16, "buffer_size": 100} if model.needs.replay else {}
        steps, rollout = (512, 128) if hasattr(model, "repeat") else (64, 8)
        callbacks = [learned, rl.ReplayRatio(0.25)] if replay else [learned]
        train(
            model, ENV, steps, callbacks, env_kwargs=env_kwargs, num_envs=2, rollout_steps=rollout, **replay
        )
    return learned.weights()


@pytest.mark.heavy
@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "RandomAgent"])  # It has no weights.
def test_every_option_of_an_algorithm_changes_what_it_learns(name):
    base, idle = BASES[name], []
    for seed in range(2 * (name == "Distillation")):
        kinds = {"observations": "nested", "actions": "bounded"}
        train(rl.PPO(), ENV, 8, seed=seed, env_kwargs=kinds, rollout_steps=1).save_checkpoint(f"{seed}.ckpt")
    usual = outcome(name, base)
    assert len(usual) and torch.equal(outcome(name, base), usual)
    for action in model_parser(getattr(rl, name))._actions:
        # Compiling and trust should change nothing. A size only fills in what is not given.
        if (option := action.dest.removeprefix("model.")) in (action.dest, "compile", "trust_code"):
            continue
        value = other(option, action._typehint, base.get(option, action.default))
        value = {"depth": 1} if (name, option) == ("DreamerV3", "encoder_kwargs") else value
        given = {key: base[key] for key in base if option != "size" or key != "depth"}
        given |= WITH.get(option, {})
        if (name, option) == ("VAE", "normalize_observations"):  # It would model the image, which is exempt.
            given["keys"] = OTHER["keys"]
        if (name, option) in REFUSED:
            with pytest.raises(rl.ConfigError, match=option.removesuffix("_kwargs")):
                outcome(name, given | {option: value})
            continue
        changed = outcome(name, given | {option: value})
        if torch.equal(changed, usual if given == base else outcome(name, given)):
            idle.append(option)
    assert idle == []


@pytest.mark.parametrize(
    ("line", "notice"),
    [
        (f"{CARTPOLE} --model.memory_size 8", "--model.memory_size has no effect without --model.recurrent"),
        (f"{CARTPOLE} --model.memory_size 8 --model.recurrent true", None),
        (
            f"--model DQN {REPLAY} --data.env CartPole-v1 --model.priority_beta 1",
            "--model.priority_beta has no",
        ),
        (
            f"--model SAC {REPLAY} --data.env CartPole-v1 --model.target_entropy 1",
            "go by --model.choice_entropy",
        ),
        (
            f"--model SAC {REPLAY} --data.env Pendulum-v1 --model.choice_entropy 0.5",
            "with no discrete action",
        ),
        (f"{CARTPOLE} --runners.restarts 1", "--runners.restarts has no effect"),
        (f"{CARTPOLE} --data.tasks '[{{steps: 9}}]'", "A task's `steps` has no effect"),
        ("--model BC --data.dataset steps --eval.episodes 3", "--eval.episodes has no effect"),
    ],
)
def test_an_option_that_the_others_disable_gets_a_notice(line, notice, caplog):
    rl.record("steps", "CartPole-v1", episodes=2)
    fit(f"{line} --steps 30")
    assert notice in caplog.text if notice else "has no effect" not in caplog.text
