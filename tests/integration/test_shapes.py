"""How an array's shape is read: the guess, its override, and what the user's encoder gets."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces as S
from torch import nn

import lightning_rl as rl
from tests.parts import Board
from tests.support.envs import Cue
from tests.support.helpers import command, fit, train

SMALL = {"num_envs": 1, "rollout_steps": 8}


class Keeper(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.shapes = shapes

    def forward(self, inputs):
        self.inputs = {name: x.detach() for name, x in inputs.items()}
        return torch.cat([x.view(len(x), -1) for x in inputs.values()], 1)


def given(space, **options):
    """A sample of the space, and what an encoder gets for it."""
    space.seed(0)
    shown = space.sample()
    model = rl.PPO(epochs=1, hidden=[2], encoder=Keeper, normalize_observations=False, **options)
    train(model, lambda: Cue(space, [shown] * 2), 8, **SMALL).save_checkpoint("run.ckpt")
    (policy := rl.load_policy("run.ckpt", trust_code=True)).predict(shown)
    inputs = {name: x[0].numpy() for name, x in policy.encoder.inputs.items()}
    assert policy.encoder.shapes == {name: x.shape for name, x in inputs.items()}
    return shown, inputs.get("observation", inputs)


@pytest.mark.parametrize(
    ("shape", "images", "axis"),
    [
        ((12, 8, 8), None, 0),
        ((8, 8, 12), None, 2),
        ((7, 6, 6), None, 0),
        ((17, 19, 19), None, 0),
        ((8, 8, 111), None, 2),
        ((8, 8, 8), None, 2),
        ((6, 7, 2), None, 2),
        ((8, 8, 8), "first", 0),
        ((8, 8, 12), {"observation": "first"}, 0),
        ((3, 3, 2), "last", 2),
    ],
)
def test_two_equal_sides_are_the_picture_unless_the_option_says_otherwise(shape, images, axis):
    shown, seen = given(S.Box(0, 1, shape, np.uint8), **{"images": images} if images else {})
    np.testing.assert_array_equal(seen, np.moveaxis(shown, axis, 0))


@pytest.mark.parametrize("space", [S.MultiBinary((2, 6, 7)), S.Box(-3, 3, (2, 6, 7))])
def test_the_option_makes_a_picture_of_bits_or_of_any_numbers(space):
    np.testing.assert_array_equal(*given(space, images="first"))
    train(
        model := rl.DQN(images="first"), lambda: Cue(space, [space.sample()] * 2), 8, warmup_steps=4, **SMALL
    )
    assert any(isinstance(part, nn.Conv2d) for part in model.modules())


def test_an_encoder_is_told_of_flattening_or_has_the_original_shapes(caplog):
    space = S.Dict(
        table=S.Box(-1, 1, (5, 5)), grid=S.MultiDiscrete(np.full((2, 2), 3)), plan=S.Box(0, 1, (6, 6, 2))
    )
    assert given(space)[1]["table"].shape == (25,)
    assert "observation['table'], whose shape is (5, 5), flattened to (25,)" in caplog.text
    caplog.clear()
    shown, seen = given(space, keep_shapes=True, images={"plan": "none"})
    np.testing.assert_equal(seen, shown | {"grid": np.eye(3)[shown["grid"]]})
    assert given(space, keep_shapes=True, frame_stack=3)[1]["table"].shape == (3, 5, 5)
    assert "flattened" not in caplog.text


def test_a_world_model_serves_an_encoder_of_original_shapes():
    sizes = {"batch_size": 2, "length": 4, "horizon": 2, "deter": 8, "hidden": 4, "layers": 1, "bins": 5}
    model = rl.DreamerV3(**sizes, encoder=Keeper, keep_shapes=True)
    train(model, functools.partial(Board, (2, 3, 4), 2), 32, warmup_steps=8, **SMALL)
    assert model.clock.updates and model.policy.encoder.shapes == {"observation": (2, 3, 4)}


def test_the_options_work_from_the_command_line_and_last_through_a_resume(capsys):
    line = "--data.env tests.parts:Board --data.env_kwargs '{shape: [6, 6, 6]}' --data.rollout_steps 2"
    for at, flag in enumerate(("--model.images first", "--model.images '{observation: first}'")):
        fit(f"{line} {flag} --steps 16 --eval.episodes 1", f"run{at}")
        assert rl.load_policy(fit("--steps 32", f"run{at}").path).spaces.inputs[0].channels == "first"
    command("evaluate run0 --episodes 1 --trust_code --mlflow.enabled false")
    assert "Mean return" in capsys.readouterr().out
    with pytest.raises(rl.ConfigError, match=r"cannot change --model\.images"):
        fit("--steps 48 --model.images last", "run0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": "middle"}, "one of first, last, none"),
        ({"images": {"observaton": "first"}}, "observaton is not one"),
        ({"images": "first"}, "the observation has none"),
        ({"keep_shapes": True}, "needs --model.encoder"),
    ],
)
def test_an_override_that_cannot_act_is_refused(options, message):
    with pytest.raises(rl.ConfigError, match=message):
        train(rl.PPO(**options), "CartPole-v1", 8, **SMALL)


class Convolution(nn.Module):
    def __init__(self, shapes, layout):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(shapes["observation"][0], 4, 3), nn.Flatten())
        self.to(memory_format=getattr(torch, layout))

    def forward(self, inputs):
        return self.net(inputs["observation"])


def test_an_encoder_learns_alike_in_channels_last_under_a_penalty_too():
    def run(layout):
        model = rl.PPO(epochs=2, hidden=[4], encoder=Convolution, encoder_kwargs={"layout": layout})
        callbacks = [rl.Evaluation(episodes=1, every=0), rl.TaskSequence("ewc", episodes=4)]
        train(model, Board, 32, callbacks, env_kwargs={"shape": (3, 5, 5)}, tasks=[{}, {}], **SMALL)
        return model.state_dict()

    torch.testing.assert_close(run("channels_last"), run("contiguous_format"), atol=1e-4, rtol=1e-3)


class Flat(nn.Linear):
    def __init__(self, shapes):
        super().__init__(shapes["observation"][0], 2)

    def forward(self, inputs):
        return super().forward(inputs["observation"].flatten(1))


def test_an_encoder_that_takes_only_the_flat_board_gets_it_and_resumes(caplog):
    def run(steps, **how):
        return train(rl.PPO(epochs=1, encoder=Flat), lambda: Board((17, 19, 19)), steps, **SMALL, **how)

    run(8).save_checkpoint("run.ckpt")
    assert run(16, ckpt_path="run.ckpt").lightning_module.clock.updates == 2
    assert "so it gets the shapes {'observation': (6137,)}" in caplog.text
