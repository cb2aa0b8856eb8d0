"""What is left out or done another way for speed gives the same results."""

import shutil
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from torchrl.checkpoint import GlobalRNGState

import lightning_rl
from lightning_rl.backend import compilation, onednn
from lightning_rl.backend.shortcut import Shortcut
from lightning_rl.cli.common.lightning_cli import model_parser, typed_options
from lightning_rl.cli.fit import parse
from lightning_rl.config import typos
from lightning_rl.config.layers import apply_layer, read_request
from lightning_rl.config.registry import ALGORITHMS
from lightning_rl.core.adam import Adam
from lightning_rl.core.randomness import global_state, restore_globals
from lightning_rl.envs.restorable import RestorableEnv
from lightning_rl.errors import ConfigError
from lightning_rl.networks.encoders import ImageEncoder
from tests.support.helpers import ROOT, Watch, traced_only, train


def python(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_mistyped_option_is_refused_before_torch_is_imported():
    program = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from lightning_rl import cli, errors
for line in ("--model.gama 1", "--eval.evry 1", "--data.nvs 1", "--lr 1", "--stpes 1"):
    try:
        cli.run(line.split())
    except errors.ConfigError as error:
        print(error)
assert "torch" not in sys.modules
"""
    assert python(program).count("Did you mean") == 5


def test_no_real_option_is_taken_for_a_typo():
    for source in ("--data.env", "--data.dataset"):
        common = typed_options(parse(read_request([source, "any"])).parser)
        for name in ALGORITHMS:
            config = {"model": {"class_path": name}}
            real = [
                *typed_options(model_parser(getattr(lightning_rl, name))),
                *(x for x in common if x != "model.help"),
            ]
            apply_layer(
                config,
                {flag: 1 for flag in real if "." in flag or flag in typos.TOP_LEVEL} | {"extensions": []},
            )
            typos.refuse_typos(config)
    with pytest.raises(ConfigError, match=r"no option --model\.tau"):
        typos.refuse_typos({"model": {"class_path": "PPO", "init_args": {"tau": 1}}})


@pytest.mark.heavy
def test_a_plain_run_imports_only_what_it_uses():
    python(f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from lightning_rl import cli
cli.run("--model SAC --data.env Pendulum-v1 --steps 8 --eval.every 0 --mlflow.enabled false".split())
assert not {{"torchrl", "tensordict", "scipy.signal", "mlflow", "pandas"}} & sys.modules.keys()
import scipy.signal
assert scipy.signal.lfilter([1], [1, -0.5], [1, 0]).tolist() == [1, 0.5]
""")


def test_the_generators_state_is_torchrls():
    def draw():
        return torch.rand(1).item(), np.random.standard_normal()

    draw()
    ours, theirs, expected = global_state(), GlobalRNGState().state_dict(), draw()
    restore_globals(theirs)
    assert draw() == expected
    GlobalRNGState().load_state_dict(ours)
    assert draw() == expected


@pytest.mark.parametrize("flushes", [True, False])
def test_a_dead_units_moments_never_become_subnormal(flushes, monkeypatch):
    class Dying(lightning_rl.DQN):
        def step(self, batch):
            alive = float(self.clock.updates == 0)
            return {
                "loss/q": self.minimize(alive * sum(x.sum() for x in self.optimizer.params), self.optimizer)
            }

    if not flushes:
        monkeypatch.setattr(Adam, "flush", lambda self: None)
    ratio = lightning_rl.ReplayRatio(64)
    train(
        model := Dying(hidden=[], batch_size=1), "CartPole-v1", 32, [ratio], warmup_steps=16, buffer_size=32
    )
    first = torch.cat([moment.flatten() for moment in model.optimizer.first]).abs()
    assert model.clock.updates == 1024 and all(moment.all() for moment in model.optimizer.second)
    assert ((first > 0) & (first < torch.finfo().tiny)).any() != flushes


def test_channels_last_changes_no_feature():
    encoder, images = ImageEncoder((4, 84, 84)), torch.rand(3, 4, 84, 84)
    torch.testing.assert_close(encoder(images), torch.nn.Sequential(*encoder)(images), atol=1e-5, rtol=1e-4)


needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
LAYOUTS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).T,
    "slice": lambda rows, columns: torch.randn(rows + 2, columns + 3)[1:-1, 2:-1],
    "sliced columns": lambda rows, columns: torch.randn(columns + 2, rows + 3)[1:-1, 2:-1].T,
    "every other": lambda rows, columns: torch.randn(2 * rows, 2 * columns)[::2, ::2],
    "one row": lambda rows, columns: torch.randn(columns).expand(rows, columns),
    "one column": lambda rows, columns: torch.randn(rows, 1).expand(rows, columns),
    "one number": lambda rows, columns: torch.randn(()).expand(rows, columns),
}


@needs_onednn
@pytest.mark.parametrize("right", LAYOUTS)
def test_onednns_product_is_torchs_in_any_layout(right, monkeypatch):
    linear = torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(linear, "default", spy := mock.Mock(wraps=linear.default))
    for left in LAYOUTS.values():
        a, b = left(70, 130), LAYOUTS[right](130, 90)
        torch.testing.assert_close(found := onednn.product(a, b), a @ b, atol=1e-4, rtol=1e-4)
        weights = spy.call_args.args[1]
        assert found.is_contiguous() and (weights.is_contiguous() or weights.T.is_contiguous())


@needs_onednn
@pytest.mark.parametrize("compiler", [traced_only, pytest.param(nullcontext, marks=pytest.mark.heavy)])
@pytest.mark.parametrize("suited", [True, False])
def test_a_graphs_large_products_go_to_onednn_only_where_that_pays(suited, compiler, monkeypatch):
    layer, heads = torch.nn.Linear(256, 256), (torch.randn(2, 256, 256) / 16).requires_grad_()

    def gradients(x):
        loss = torch.bmm(layer(x).tanh().expand(2, -1, -1), heads).square().mean()
        return torch.autograd.grad(loss, [layer.weight, layer.bias, heads])

    monkeypatch.setattr(onednn, "suits_processor", lambda: suited)
    with compiler():
        (step := compilation.Compiled(gradients, "the update"))(torch.randn(64, 256))
    with torch.profiler.profile() as profile:
        found = step(x := torch.randn(64, 256))
    torch.testing.assert_close(list(found), list(gradients(x)))
    # The layer's output and gradient, and for each head its output and two gradients.
    assert sum(event.name == "lightning_rl::product" for event in profile.events()) == 8 * suited


def test_successors_features_are_those_of_the_true_successors():
    model, watch = lightning_rl.PPO(hidden=[], epochs=1, frame_stack=2), Watch()
    train(model, "LightningRL/Catch-v0", 48, [watch], num_envs=2, rollout_steps=24, time_limit=7)
    seen = model.policy.encode_rollout(rollout := watch.rounds[0].rollout)
    assert rollout.done[:-1].any() and model.policy.spaces.has_images
    torch.testing.assert_close(seen.next_features, model.policy.encode_steps(seen.next_obs))


def test_atari_loads_its_game_once_and_a_later_episode_is_restored(monkeypatch):
    ale = pytest.importorskip("ale_py.env")
    options = {"max_episode_steps": 60, "repeat_action_probability": 0.5}
    spaces = lightning_rl.EnvDataModule("ALE/Pong-v5").probe_spaces()
    env, other = (RestorableEnv(gym.make("ALE/Pong-v5", **options), spaces) for _ in range(2))
    loads, load = [], ale.AtariEnv.load_game
    monkeypatch.setattr(ale.AtariEnv, "load_game", lambda game: loads.append(load(game)))

    def play(env, steps):
        return np.array([env.step(np.int64(2 + t % 2))[0][0] for t in range(steps)])

    env.reset(seed=1)
    episodes = []
    for _ in range(3):
        episodes.append(play(env, 60))
        env.reset()
    assert len(loads) == 1 and (episodes[1] != episodes[2]).any()  # Sticky actions still differ.
    play(env, 30)
    other.saved = env.snapshot()
    assert other.restore()[0] and (play(other, 30) == play(env, 30)).all()
    env.reset(), other.reset()
    assert (play(other, 60) == play(env, 60)).all()


@pytest.mark.heavy
@pytest.mark.skipif(shutil.which("c++") is None, reason="no C++ compiler")
def test_a_graph_is_called_directly_after_its_first_run(monkeypatch):
    made, total = [], torch.zeros(3)
    monkeypatch.setattr(compilation, "Shortcut", lambda kernel: made.append(Shortcut(kernel)) or made[-1])
    step = compilation.Compiled(lambda x: [total.add_(x).sum()], "the update")
    assert [step(torch.ones(3))[0].item() for _ in range(3)] == [3, 6, 9] and made[0].direct is not None


def test_a_kernel_that_is_not_seen_to_pass_its_tensors_on_keeps_its_layers():
    call = Shortcut(lambda x: [x + 1])
    assert [call([torch.zeros(())])[0].item() for _ in range(2)] == [1, 1] and call.direct is None
