import json
import pickle
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces as gs
from torch import nn

from lightning_rl import load_policy
from lightning_rl.errors import CheckpointError, ConfigError, LightningRLError
from lightning_rl.export import formats
from lightning_rl.export.graph import PolicyGraph
from lightning_rl.export.registry import register
from lightning_rl.policies.deterministic import DeterministicPolicy
from lightning_rl.policies.greedy import GreedyPolicy
from lightning_rl.policies.squashed_gaussian import SquashedGaussianPolicy
from lightning_rl.policies.stochastic import StochasticPolicy
from lightning_rl.runs import store
from lightning_rl.spaces import Layout, Spaces
from tests.support.helpers import command, fit
from tests.support.servers import free_port, serving

TINY = "--model PPO --steps 64 --data.num_envs 2 --data.rollout_steps 32 --eval.every 0"
NESTED = gs.Dict(
    {
        "arm": gs.Tuple([gs.Box(-np.inf, np.inf, (2, 2), np.float64), gs.Discrete(4, start=-1)]),
        "camera": gs.Box(0, 255, (8, 8, 3), np.uint8),
        "flags": gs.MultiBinary(3),
        "cells": gs.MultiDiscrete([3, 5]),
    }
)
MIXED = gs.Dict(
    {
        "force": gs.Box(np.float32([-3, 10]), np.float32([1, 20])),
        "gear": gs.Box(-2, 2, (1,), np.int32),
        "mask": gs.MultiDiscrete([2, 3], start=[5, 0]),
    }
)
BOARD = gs.Dict({"board": gs.Box(0, 255, (64, 64), np.uint8), "action_mask": gs.MultiBinary(4)})
# name: (class, observation space, action space, masked, options)
POLICIES = {
    "ppo": (StochasticPolicy, NESTED, MIXED, True, {"memory_size": 8, "frame_stack": 2}),
    "dqn": (GreedyPolicy, BOARD, gs.Discrete(4, start=2), True, {"dueling": True}),
    "sac": (
        SquashedGaussianPolicy,
        gs.Box(-np.inf, np.inf, (3,), np.float64),
        gs.Box(-2, 6, (2, 2)),
        False,
        {"noise_correlation": 0.5},
    ),
    "td3": (
        DeterministicPolicy,
        gs.Discrete(6),
        gs.Box(0, 1, (), np.float64),
        False,
        {"noise_correlation": 0.5, "exploration_noise": 0.1, "frame_stack": 3},
    ),
}

# Drives each file from its own description alone.
STANDALONE = """
import json, pickle, sys
sys.modules["lightning_rl"] = None
import numpy as np, onnxruntime, torch

def load(path):
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        return json.loads(session.get_modelmeta().custom_metadata_map["interface.json"]), (
            lambda feed: session.run(None, feed))
    files = {"interface.json": ""}
    module = torch.export.load(path, extra_files=files).module()
    def run(feed):
        out = module(*map(torch.from_numpy, feed.values()))
        return [part.numpy() for part in (out if isinstance(out, tuple) else [out])]
    return json.loads(files["interface.json"]), run

def pick(value, port):
    for key in port.get("path", []):
        value = value[key]
    return value

for path, episodes in pickle.load(open("cases.pkl", "rb")).items():
    interface, run = load(path)
    for episode in episodes:
        out = {}
        for observation, mask, start, wanted in episode:
            feed = {}
            for port in interface["inputs"]:
                name = port["name"]
                if name.startswith("state_"):
                    zeros = np.zeros([len(start), *port["shape"][1:]], port["dtype"])
                    feed[name] = out.get("next_" + name, zeros)
                elif name == "episode_start":
                    feed[name] = start
                elif name == "action_mask" and "path" not in port:
                    feed[name] = mask
                else:
                    feed[name] = pick(observation, port)
            out = dict(zip([port["name"] for port in interface["outputs"]], run(feed), strict=True))
            for port in interface["outputs"]:
                if port["name"].startswith("action"):
                    got, want = out[port["name"]], pick(wanted, port)
                    np.testing.assert_allclose(got, want, 1e-4, 1e-4, err_msg=path, strict=True)
    print(path)
"""


def make_policy(name):
    """With weights and statistics far enough from their start that every input matters."""
    kind, observation, action, masked, options = POLICIES[name]
    torch.manual_seed(0)
    spaces = Spaces(Layout(observation), Layout(action), masked)
    policy = kind(spaces, hidden=[16], activation="tanh", normalize_observations=True, **options)
    policy.requires_grad_(False)
    for weight in policy.head.parameters():
        weight.normal_(0, 0.3)
    policy.preprocess.observe({x.name: 1 + 2 * torch.randn(16, *x.shape) for x in spaces.inputs})
    return policy.eval()


def episode_of(policy, batch):
    from gymnasium.vector.utils import batch_space

    space, rng = batch_space(policy.spaces.observation.space, batch), np.random.default_rng(batch)
    space.seed(batch)
    steps, state = [], None
    for step in range(4):
        observation, start, mask = space.sample(), rng.random(batch) < (0.3 if step else 1), None
        if policy.spaces.observation.space is BOARD:
            observation["action_mask"][:, step] = 1
        elif policy.spaces.masked:
            mask = np.array([[True, step % 2 == 0, False, True, True]] * batch)
        action, state = policy.predict(observation, state, start, action_masks=mask)
        steps.append((observation, mask, start, action))
    return steps


@pytest.fixture(scope="module")
def recurrent():
    graph = PolicyGraph(make_policy("ppo"))
    return graph, formats.export(graph, ".onnx").content


@pytest.mark.heavy
def test_every_policy_acts_the_same_where_this_package_cannot_be_imported(recurrent):
    cases = {}
    for name in POLICIES:
        policy = make_policy(name)
        for suffix in (".onnx", ".pt2"):
            ready = name + suffix == "ppo.onnx"
            content = recurrent[1] if ready else formats.export(PolicyGraph(policy), suffix).content
            assert str(Path(formats.__file__).parent).encode() not in content
            Path(name + suffix).write_bytes(content)
            cases[name + suffix] = [episode_of(policy, batch) for batch in (1, 19)]
    Path("cases.pkl").write_bytes(pickle.dumps(cases))
    done = subprocess.run([sys.executable, "-c", STANDALONE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == list(cases)


@pytest.mark.heavy
def test_the_interface_has_raw_types_distinct_names_and_no_idle_state(recurrent):
    simple = PolicyGraph(make_policy("sac")).describe()
    assert simple == {
        "inputs": [{"name": "observation", "shape": ["batch", 3], "dtype": "float64"}],
        "outputs": [{"name": "action", "shape": ["batch", 2, 2], "dtype": "float32"}],
    }
    session = onnxruntime.InferenceSession(recurrent[1])
    assert [x.name for x in session.get_outputs()][:3] == ["action_force", "action_gear", "action_mask_"]
    assert [x.name for x in session.get_inputs()][-2:] == ["state_memory", "episode_start"]
    assert {x.shape[0] for x in session.get_inputs()} == {"batch"}


class Unfaithful(nn.Module):
    """An encoder that tracing gets wrong."""

    def __init__(self, shapes):
        super().__init__()

    def forward(self, inputs):
        return inputs["observation"] * (-1 if torch.compiler.is_exporting() else 1)


class Branching(Unfaithful):
    def forward(self, inputs):
        return inputs["observation"] * (2 if inputs["observation"].sum() > 0 else 1)


@pytest.mark.parametrize(
    ("env", "encoder", "message"),
    [
        ("CartPole-v1", "Unfaithful", "differs from the trained one: action is another"),
        ("Pendulum-v1", "Unfaithful", "differs from the trained one: action is off by"),
        ("CartPole-v1", "Branching", "Cannot export this policy as .pt2"),
    ],
)
def test_a_file_that_would_be_wrong_is_not_written(env, encoder, message):
    fit(f"{TINY} --data.env {env} --model.encoder {__name__}.{encoder}")
    Path("policy.pt2").write_text("earlier")
    with pytest.raises(CheckpointError, match="--trust_code"):
        command("export run --output policy.pt2")
    with pytest.raises(LightningRLError, match=message):
        command("export run --output policy.pt2 --trust_code")
    assert Path("policy.pt2").read_text() == "earlier"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--output policy.h5", "ending in .onnx or .pt2"),
        ("--register a/b", "letters, digits"),
        ("--register a --mlflow.enabled false", "needs MLflow"),
    ],
)
def test_bad_options_are_refused_first(options, message):
    with pytest.raises(ConfigError, match=message):
        command(f"export run {options}")


def test_an_unreachable_registry_is_an_error_that_keeps_the_file():
    fit(f"{TINY} --data.env CartPole-v1")
    Path("broken.db").write_text("not a database" * 100)
    with pytest.raises(LightningRLError, match=r"Cannot register pole .* policy\.onnx was written"):
        command("export run --output policy.onnx --register pole --mlflow.tracking_uri sqlite:///broken.db")
    assert Path("policy.onnx").stat().st_size


def ask_server(model_uri, inputs):
    port = free_port()
    line = (
        f"mlflow models serve -m {model_uri} --env-manager local --host 127.0.0.1 --port {port} --workers 1"
    )
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations",
        json.dumps({"inputs": inputs}).encode(),
        {"Content-Type": "application/json"},
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(line.split(), port), opener.open(request) as answer:
        return json.load(answer)["predictions"]


def load_model(model_uri, tracking_uri, monkeypatch):
    import mlflow.pyfunc

    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    return mlflow.pyfunc.load_model(model_uri)


@pytest.mark.heavy
@pytest.mark.parametrize("served", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_registered_policy_predicts(served, tracking_uri, capfd, monkeypatch):
    folder = fit(f"{TINY} --data.env Pendulum-v1 --model.normalize_observations true")
    capfd.readouterr()
    command("export run --output out/swing.onnx --register swing --json")
    result = json.loads(capfd.readouterr().out)
    assert result["model_uri"] == "models:/swing/1"

    client, observations = store.open_client(tracking_uri), np.float32([[1, 0, 2], [0, -1, -4]])
    run_id = folder.read_summary()["mlflow_run_id"]
    assert client.get_model_version("swing", "1").run_id == run_id
    wanted = load_policy("run").predict(observations)[0]
    if served:
        got = ask_server(result["model_uri"], observations.tolist())
    else:
        got = load_model(result["model_uri"], tracking_uri, monkeypatch).predict(observations)
    np.testing.assert_allclose(got["action"], wanted, atol=1e-6)
    kept = folder.artifacts / "exports/step_000000064/swing.onnx"
    assert kept.read_bytes() == Path("out/swing.onnx").read_bytes()


@pytest.mark.heavy
@pytest.mark.parametrize("served", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_registered_policy_takes_nested_inputs_and_state(served, recurrent, tracking_uri, monkeypatch):
    graph, content = recurrent
    client = store.open_client(tracking_uri)
    run_id = client.create_run(store.experiment_id(client, "e")).info.run_id
    uris = [register(client, run_id, "arm", graph, content, {}) for _ in range(2)]
    assert uris == ["models:/arm/1", "models:/arm/2"]
    feed = {port.name: np.ones_like(part) for port, part in zip(graph.inputs, graph.zeros(2), strict=True)}
    if served:
        got = ask_server(uris[1], {name: part.tolist() for name, part in feed.items()})
    else:
        got = load_model(uris[1], tracking_uri, monkeypatch).predict(feed)
    for port, wanted in zip(graph.outputs, graph(*map(torch.from_numpy, feed.values())), strict=True):
        np.testing.assert_allclose(got[port.name], wanted, atol=1e-4)
