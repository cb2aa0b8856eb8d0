"""DreamerV3 in the loop: learning, the report, resuming, and what is made from a run."""

import copy
import json
import pickle
import shlex

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from gymnasium import spaces

from lightning_rl import DreamerV3, Evaluation, ReplayRatio, Report, load_policy
from lightning_rl.algorithms.dreamer.predictions import BORDER, IMAGINED, SEEN, UNKNOWN, film
from lightning_rl.cli import fit as fit_command
from lightning_rl.config.layers import read_request
from lightning_rl.core.extension import Extension
from lightning_rl.errors import ConfigError
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support.envs import Cue, Recall
from tests.support.helpers import command, fit, same_weights, train, weights
from tests.support.ranks import on_two_ranks
from tests.support.user_code import CARTPOLE, QUICK, StopAt, Watch, points

SMALL = {"deter": 8, "hidden": 8, "latents": 2, "classes": 3, "layers": 1, "depth": 1, "bins": 15}
SMALL |= {"length": 4, "batch_size": 2, "horizon": 2, "lr_warmup": 2}
#: Rounds of 10 steps and one update, after a warm-up of 10; a buffer that wraps at 40.
TINY = " ".join(f"--model.{name} {value}" for name, value in SMALL.items()) + (
    " --model DreamerV3 --data.num_envs 2 --data.rollout_steps 5 --data.warmup_steps 10 "
    f"--data.buffer_size 40 --ratio.updates_per_step 0.1 {QUICK}"
)
POLE = f"{TINY} --data.env CartPole-v1"
QUIET = "--report.every 0 --eval.every 0"


@pytest.fixture
def no_pictures(monkeypatch):
    """Plotting takes longer than these runs do."""
    monkeypatch.setattr("lightning_rl.algorithms.dreamer.report.draw_predictions", lambda *args: None)


class Everything(Cue):
    """Images of awkward sizes, a vector and a category in; a number and two choices out, under a mask."""

    def __init__(self):
        image, grey = spaces.Box(0, 255, (9, 13, 3), np.uint8), spaces.Box(0, 255, (6, 6), np.uint8)
        shown = spaces.Dict(image=image, grey=grey, vector=spaces.Box(-9, 9, (2,)), kind=spaces.Discrete(3))
        actions = spaces.Tuple([spaces.Box(2, 4, (1,)), spaces.MultiDiscrete([2, 3])])
        shown.seed(0)
        super().__init__(shown, [shown.sample(), shown.sample()], actions, self.pay)

    def action_masks(self):
        return np.array([1, 1, 0, 1, 1], bool)

    def pay(self, action, cue):
        assert action[1][1] != 0
        return float(action[1][0] == cue)


@pytest.mark.heavy
def test_mixed_spaces_with_a_mask_train_report_and_export():
    run = fit(f"{TINY} --data.env {__name__}:Everything --steps 30 --report.every 30 --eval.every 30")
    metrics = run.read_summary()["metrics"]
    assert metrics["loss/mask"] > 0 and metrics["report/eval/reconstruction"] > 0
    drawn = {path.name.replace("_step_000000030", "") for path in (run.artifacts / "report/eval").iterdir()}
    assert drawn == {"image.gif", "grey.gif", "vector.png", "kind.png"}
    command("export run --output policy.pt2")
    assert len(torch.export.load("policy.pt2").graph_signature.user_outputs) == 4  # Two actions, two states.


def test_the_actor_never_dreams_of_a_choice_that_the_model_holds_forbidden():
    train(model := DreamerV3(**SMALL), Everything, 4, buffer_size=40)
    output = model.world.mask.model[-1]
    output.weight.data[:], output.bias.data[:] = 0, torch.tensor([-1.0, 1, 1, -1, 1])
    choices = model.imagine(torch.rand(500, model.policy.rssm.size))[1][..., 1:]
    assert choices.flatten(0, 1).unique(dim=0).tolist() == [[1, 0], [1, 2]]


class Spy(Extension):
    def rewrite_drawn(self, algorithm, drawn):
        self.rows = drawn.rows
        return drawn.batch


def test_updates_write_their_latents_back_and_the_ratio_can_count_replayed_steps():
    model, states = DreamerV3(**SMALL), []
    update, spy = model.update, Spy()
    model.update = lambda batch: states.append(update(batch)) or states[-1]
    model.extensions["spy"] = spy
    data = {"num_envs": 1, "rollout_steps": 2, "warmup_steps": 0, "buffer_size": 10}
    replay = train(model, "CartPole-v1", 28, [ReplayRatio(replayed_per_step=4)], **data).datamodule.replay
    # The warm-up is stretched to one sequence, and a batch holds 2 × 4 steps.
    assert model.clock.updates == (28 - 4) * 4 // 8
    start, env = spy.rows
    assert start[0] > replay.rows
    stored = replay.steps.read(start[0] + np.arange(1, 5), env[0])["latent"]
    assert torch.equal(stored, states[-1][:, 0].half())


def test_the_warm_up_follows_the_latent_state_and_the_policy_can_be_copied():
    train(model := DreamerV3(**SMALL), "CartPole-v1", 4, buffer_size=40)
    obs, first = {"observation": torch.randn(3, 4)}, torch.zeros(3, dtype=torch.bool)
    latents = []
    for policy, random in (
        (copy.deepcopy(model.policy), True),
        (pickle.loads(pickle.dumps(model.policy)), False),
    ):
        torch.manual_seed(0)
        action, state = policy.act(
            obs, {"latent": torch.ones(3, 14), "action": torch.ones(3, 1)}, first, False, random
        )
        assert torch.equal(state["action"], action)
        latents.append(state["latent"][:, :8])
    assert torch.equal(*latents) and (latents[0] != 1).all()
    assert {name.split(".")[0] for name in model.policy.state_dict()} == {"encoder", "rssm", "actor"}


@pytest.mark.heavy
@pytest.mark.usefixtures("no_pictures")
def test_a_resumed_run_equals_an_uninterrupted_one_and_reports_change_nothing():
    # Each stop falls between an evaluation and the report that reads its replay.
    line = f"{POLE} --steps 90 --eval.every 50 --log.every 25 --report.every 30 --report.batches 1"
    for step in (10, 50):
        request = read_request(shlex.split(f"--mlflow.enabled false --run_dir run {line}"))
        assert fit_command.fit(request, [StopAt(step)])["status"] == "interrupted"
    resumed, reference = fit(line), fit(line, "reference")
    assert same_weights(resumed, reference) and points(resumed) == points(reference)
    assert [step for step, _ in read_curve(resumed.metrics, "report/eval/kl")] == [30, 60, 90]
    assert same_weights(reference, fit(f"{POLE} --steps 90 {QUIET}", "unreported"))
    with pytest.raises(ConfigError, match=r"cannot change --model\.length"):
        fit("--steps 120 --model.length 5")
    assert fit("--steps 100 --report.buffer_size 20").read_summary()["metrics"]["report/eval/kl"] > 0


@pytest.mark.usefixtures("no_pictures")
def test_evaluation_fills_its_own_replay_and_reports_can_go_by_the_clock():
    report, model = Report(every_seconds=1e-9, batches=1), DreamerV3(**SMALL)
    watch = Watch(lambda dreamer: dreamer.clock.latest["report/eval/reconstruction"])
    callbacks = [report, Evaluation(every=1000, episodes=3, max_steps=10), watch, ReplayRatio(0.1)]
    data = train(model, lambda: Recall(delay=4), 48, callbacks, buffer_size=100).datamodule
    assert len(set(watch.seen.values())) == 3
    # Two evaluations of three copies, each with two episodes of six observations.
    assert len(report.replay) == 2 * 3 * 2 * 6
    assert len(data.replay) == 48 + 4 * 3


@pytest.mark.usefixtures("no_pictures")
def test_the_open_loop_errors_leave_out_steps_of_a_later_episode():
    class Still(Cue):
        """Shows one of two observations for a whole episode."""

        def step(self, action):
            return self.shown[self.cue], 0.0, self.np_random.random() < 0.3, False, {}

    train(
        model := DreamerV3(**SMALL),
        Still,
        64,
        [Report(every=64, batches=8), ReplayRatio(0.1)],
        buffer_size=200,
    )
    assert model.clock.latest["report/train/repeat_error"] == 0
    assert model.clock.latest["report/train/open_loop_error"] > 0


def test_the_video_shows_truth_model_and_error_and_reaches_mlflow(tracking_uri):
    truth, known = torch.ones(3, 2, 1, 96, 96), torch.tensor([[True, True], [True, False]])
    frames, side = film(truth, 0 * truth, known), 96 + 2 * BORDER
    assert frames[0, side // 2 :: side, side // 2, 0].tolist() == [255, 0, 0]
    assert [list(map(tuple, frame[0, ::side])) for frame in frames[::2]] == [[SEEN] * 2, [IMAGINED, UNKNOWN]]

    command(f"fit {TINY} --data.env LightningRL/Catch-v0 --steps 20 --report.every 20 --run_dir run")
    run_id, client = RunFolder("run").read_summary()["mlflow_run_id"], store.open_client(tracking_uri)
    video = client.download_artifacts(run_id, "report/eval/observation_step_000000020.gif", ".")
    assert imageio.imread(video).shape[:3] == (4, 3 * side, 2 * side)
    assert client.get_metric_history(run_id, "report/train/open_loop_error")[0].step == 20


@pytest.mark.heavy
def test_a_run_can_be_evaluated_exported_and_its_world_model_taken_alone(capsys):
    line = f"{TINY} --data.env Pendulum-v1 --data.time_limit 20 --steps 40 {QUIET}"
    source = weights(fit(line, "source"))
    capsys.readouterr()
    command("evaluate source --episodes 2 --json")
    assert json.loads(capsys.readouterr().out)
    command("export source --output policy.onnx")
    assert "state_latent" in capsys.readouterr().out
    env, policy = gym.make("Pendulum-v1"), load_policy("source")
    action, state = policy.predict(obs := env.reset(seed=0)[0])
    assert env.action_space.contains(action) and policy.predict(obs, state)[0] != action
    assert policy.predict(obs, state, episode_start=True)[0] == action

    mine = weights(fit(f"{line} --seed 1 --model.lr 1e-30 --init_from source --init_weights 'world.*'"))
    layers = [name for name in mine if name.endswith("0.weight")]
    fresh = {name.partition(".model")[0] for name in layers if not torch.equal(mine[name], source[name])}
    assert fresh == {"policy.actor", "critic", "slow_critic"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{POLE} --model.size 13m", "size must be one of cpu, 1m, 12m"),
        (f"{POLE} --model.deter 12", "multiple of 8"),
        (f"{POLE} --model.length 1", "length must be at least 2"),
        (f"{POLE} --model.frame_stack 2", "remembers earlier frames itself"),
        (f"{POLE} --ratio.replayed_per_step 8", "the other to null"),
        (f"{POLE} --report.buffer_size 4", "report.buffer_size must be at least 5"),
        (f"{CARTPOLE} --report.every 10", "needs a world model, and PPO has none"),
        (f"{CARTPOLE} --ratio.replayed_per_step 8", "replayed_per_step needs replay"),
    ],
)
def test_bad_options_are_refused_by_name(line, message):
    with pytest.raises(ConfigError, match=message):
        fit(line)


def test_unbounded_actions_are_refused_and_either_unit_of_ratio_overrides_a_preset():
    with pytest.raises(ConfigError, match="finite bounds"):
        train(DreamerV3(**SMALL), lambda: Cue(action_space=spaces.Box(-np.inf, np.inf)), 10, buffer_size=40)
    request = read_request(["--config", "dreamer/cartpole", "--ratio.updates_per_step", "1"])
    assert request.config["ratio"] == {"updates_per_step": 1}


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Pendulum-v1", "LightningRL/Catch-v0"])
def test_a_compiled_run_learns_what_an_eager_one_does_and_resumes_exactly(env, caplog):
    line = f"{TINY} --data.env {env} --steps 60 {QUIET}"
    eager, compiled = fit(line, "eager"), fit(f"{line} --model.compile true", "compiled")
    assert "Could not compile" not in caplog.text
    losses = [
        {k: v for k, v in run.read_summary()["metrics"].items() if "loss/" in k} for run in (eager, compiled)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2, abs=1e-3)
    fit(f"{line} --model.compile true --steps 30")
    assert same_weights(fit("--steps 60"), compiled)


def _learn_as_a_rank(trainer):
    callbacks = [ReplayRatio(0.1), Evaluation(every=40, episodes=2), Report(every=40, batches=1)]
    train(model := DreamerV3(**SMALL), "CartPole-v1", 100, callbacks, trainer=trainer, buffer_size=100)
    return model.state_dict(), model.clock.latest


@pytest.mark.slow
def test_two_ranks_keep_the_same_weights_and_return_range_and_the_first_reports():
    (first, logged), (second, unlogged) = on_two_ranks(_learn_as_a_rank)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["return_range"].any() and "report/eval/kl" in logged.keys() - unlogged.keys()


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize(
    "mode",
    [
        "--runners.count 1 --runners.max_lag 1 --eval.background true",
        "--trainer.precision bf16-mixed",
        "--data.vectorization native",
        "--model.normalize_observations true --model.encoder tests.support.user_code.Encoder",
    ],
)
def test_it_trains_and_reports_in_other_modes(mode):
    metrics = fit(f"{POLE} --steps 60 --report.every 60 {mode}").read_summary()["metrics"]
    assert metrics["train/updates"] >= 4 and metrics["report/eval/kl"] > 0
