"""Offline meta-RL."""

import json
import shutil

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from torch.distributions import Normal, kl_divergence

from lightning_rl import MetaAWAC, load_policy
from lightning_rl.algorithms.meta_awac.adaptation import _others
from lightning_rl.data.datasets.recording import record
from lightning_rl.errors import ConfigError
from lightning_rl.functional.gaussians import kl_from_standard, product_of_gaussians
from tests.support.envs import BOX, Counter
from tests.support.helpers import command, fit
from tests.support.offline import train_offline


class Guess(gym.Env):
    """Each of eight steps loses the action's distance from a hidden `target`."""

    observation_space = action_space = BOX
    target = 0.0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), -abs(action[0] - self.target), self.t == 8, False, {}


TARGETS = [-0.8, -0.6, -0.3, 0, 0.3, 0.6, 0.8, -0.5, 0.5]
TASKS = json.dumps([{"set": {"target": target}} for target in TARGETS])
GUESS = (
    f"--model MetaAWAC --data.env {__name__}:Guess --data.tasks '{TASKS}' --data.dataset.episodes 10 "
    "--model.hidden [32,32] --model.lr 0.005 --model.gamma 0 --model.beta 0.05 --model.batch_size 32 "
    "--model.context_size 16 --eval.episodes 1 --meta.episodes 1 --meta.draws 2"
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meta")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTNING_RL_CACHE", str(folder / "cache"))
        return fit(f"{GUESS} --steps 500 --eval.every 500", folder / "run")


@pytest.mark.heavy
def test_the_right_context_finds_an_unseen_target_and_the_wrong_one_misleads(trained):
    metrics = trained.read_summary()["metrics"]
    assert [name for name in metrics if name.startswith("task/")] == [
        "task/7/eval_return",
        "task/8/eval_return",
    ]
    # The two targets are 1 apart, so any one action between them loses 4 on average, and the other's 8.
    assert metrics["meta/return/0"] == metrics["meta/shuffled_return/0"] == pytest.approx(-4, abs=0.01)
    assert min(metrics["eval/return"], metrics["meta/return/16"]) > -1.5
    assert metrics["meta/shuffled_return/16"] < -6.5
    assert metrics["meta/return/16"] > metrics["meta/return/1"]
    assert (trained.artifacts / "meta" / "adaptation.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.heavy
def test_a_loaded_or_exported_policy_is_given_context_and_acts(trained):
    policy, shown = load_policy(trained.path), np.zeros((16, 1), np.float32)
    tried = np.linspace(-1, 1, 16, dtype=np.float32)[:, None]
    prior = policy.predict(shown[0])[0]
    command(f"export {trained.path} --mlflow.enabled false")
    command(f"export {trained.path} --mlflow.enabled false --output policy.pt2")
    assert torch.export.load("policy.pt2").graph_signature.user_inputs
    session = onnxruntime.InferenceSession("policy.onnx")
    for target in (-0.45, 0.7):
        rewards = -np.abs(tried[:, 0] - target)
        z = policy.adapt(shown, tried, rewards)
        action, state = policy.predict(shown[0])
        assert action == pytest.approx([target], abs=0.2) and policy.predict(shown[0], state)[0] == action
        assert policy.adapt(shown, tried[::-1], rewards[::-1]) == pytest.approx(z, abs=1e-4)
        inputs = {"observation": shown[:1], "state_latent": z[None], "episode_start": np.ones(1, bool)}
        names = [port.name for port in session.get_inputs()]
        assert session.run(None, {name: inputs[name] for name in names})[0][0] == pytest.approx(
            action, abs=1e-4
        )
    assert not policy.adapt([], [], []).any() and policy.predict(shown[0])[0] == prior
    for context, message in [
        ((shown, tried[1:], rewards[1:]), "16 observations, 15 actions and 15 rewards"),
        ((shown, np.zeros((16, 2)), rewards), "The actions must be a batch from Box"),
        ((shown, tried, rewards * np.nan), "holds a NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy.adapt(*context)


@pytest.mark.heavy
def test_evaluate_gives_context_from_the_data_set(trained, capsys):
    def tasks(flags=""):
        command(f"evaluate {trained.path} --episodes 1 --json --trust_code --mlflow.enabled false {flags}")
        return json.loads(capsys.readouterr().out)["tasks"]

    assert tasks() == pytest.approx({"7": 0, "8": 0}, abs=2)
    assert sum(tasks("--context 0").values()) == pytest.approx(-8, abs=0.01)
    assert tasks("--task 1") == pytest.approx({"1": 0}, abs=2)
    with pytest.raises(ConfigError, match="no episodes of the task new"):
        tasks("--data.tasks '[{name: new}]'")


def test_evaluate_refuses_a_data_set_that_has_changed(capsys):
    record = f"record random --data.env {__name__}:Guess --data.tasks '{TASKS}' --episodes 2 --output set"
    command(record)
    fit(f"{GUESS.replace('--data.dataset.episodes 10', '--data.dataset set')} --steps 1 --meta.every 0")
    shutil.rmtree("set")
    command(f"{record} --seed 1")
    with pytest.raises(ConfigError, match="has changed since the run"):
        command("evaluate run --trust_code --mlflow.enabled false")


class Witness(MetaAWAC):
    def update(self, batch):
        self.drawn.append(batch.reward)
        super().update(batch)


def test_a_batch_has_one_task_a_row_and_never_an_unseen_one():
    # A file with no environment, whose tasks are interleaved. A step's reward names its task.
    task, zeros = np.tile(np.repeat([30, 10, 50, 20, 40], 4), 3), np.zeros((60, 1))
    np.savez(
        "tasks.npz",
        observations=zeros,
        next_observations=zeros,
        actions=zeros,
        rewards=task,
        terminals=zeros,
        tasks=task,
    )
    model = Witness(tasks_per_batch=3, batch_size=5, context_size=2, hidden=[4])
    model.drawn = []
    data = train_offline(model, "tasks.npz", 20).datamodule
    drawn = torch.cat(model.drawn)
    assert drawn.shape == (60, 7) and (drawn == drawn[:, :1]).all()
    assert drawn.unique().tolist() == [10, 20, 30, 50]
    assert next(data.held_out_batches()).reward.unique().tolist() == [40]


def test_only_rewards_train_the_context_encoder():
    model = MetaAWAC(hidden=[4], batch_size=4, context_size=4)
    data = train_offline(model, {"episodes": 1}, 1, env=Guess, tasks=json.loads(TASKS)).datamodule
    terms = model.held_out(next(data.held_out_batches()))
    weight = model.policy.context_encoder.layers[0].weight
    reaches = [
        name
        for name in ("reward", "kl", "critic", "actor")
        if torch.autograd.grad(terms[name], weight, retain_graph=True, allow_unused=True)[0] is not None
    ]
    assert reaches == ["reward", "kl"]


def test_the_posterior_is_the_normalised_product_of_its_factors():
    mean, variance = torch.tensor([[-1.0], [0.5], [2.0]]), torch.tensor([[0.5], [2.0], [1.0]])
    grid = torch.linspace(-8, 8, 4001)
    density = Normal(mean, variance.sqrt()).log_prob(grid).sum(0).softmax(0)
    centre, spread = product_of_gaussians(mean, variance)
    assert float(centre) == pytest.approx(float(density @ grid), abs=1e-4)
    assert float(spread) == pytest.approx(float(density @ (grid - centre).square()), abs=1e-4)
    expected = kl_divergence(Normal(mean, variance.sqrt()), Normal(0, 1)).sum(-1)
    assert torch.allclose(kl_from_standard(mean, variance), expected)


@pytest.mark.parametrize("count", [2, 3, 7])
def test_shuffling_leaves_no_task_its_own_context(count):
    for seed in range(20):
        donors = _others(count, seed)
        assert sorted(donors) == list(range(count)) and all(map(int.__ne__, donors, range(count)))


def test_what_meta_learning_lacks_is_named():
    record("plain", Counter, episodes=2)
    command(
        "record random --data.env tests.integration.test_meta:Guess --data.tasks '[{name: a}, {name: b}]' "
        "--episodes 1 --output two"
    )
    for line, message in [
        ("--model MetaAWAC --data.dataset plain", "needs every episode's task"),
        (
            "--model MetaAWAC --data.dataset two --data.env tests.integration.test_meta:Guess",
            "must list them. It lacks b",
        ),
        ("--model MetaAWAC --data.dataset two --meta.sizes [1]", "--meta.sizes needs a --data.env"),
        (f"{GUESS} --data.dataset.episodes 1 --data.holdout 0", "--data.holdout 0 leaves none"),
        (f"{GUESS} --model.frame_stack 2", "--model.frame_stack must be 1"),
    ]:
        with pytest.raises(ConfigError, match=message):
            fit(line)


def test_the_preset_starts_and_learns():
    brief = "--data.dataset.episodes 1 --data.time_limit 2 --eval.episodes 1 --meta.draws 1 --meta.sizes [2]"
    summary = fit(f"--config meta/point --steps 2 {brief}").read_summary()
    assert summary["updates"] == 2 and "meta/shuffled_return/2" in summary["metrics"]
