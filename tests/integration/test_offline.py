"""The loop over a data set, the algorithms that use it, and going on from it online."""

import functools
import json
import shlex
import shutil
from pathlib import Path

import lightning
import numpy as np
import onnxruntime
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torchrl.objectives import IQLLoss

from lightning_rl import AWAC, BC, IQL, SAC, Curriculum, evaluate_policy, load_policy
from lightning_rl.cli import fit as fit_command
from lightning_rl.config.files import presets
from lightning_rl.config.layers import read_request
from lightning_rl.data.collect.episodes import mean_return
from lightning_rl.data.datasets.recording import record
from lightning_rl.data.offline import OfflineDataModule
from lightning_rl.data.pairing import check_offline
from lightning_rl.errors import ConfigError, TrainingError
from lightning_rl.functional.losses import expectile_loss
from lightning_rl.runs import store
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support.envs import Constant, Counter, Detour, Match
from tests.support.habits import PayForOne
from tests.support.helpers import command, fit, same_weights, train
from tests.support.offline import columns, train_offline
from tests.support.user_code import points

NETWORK = "--model.hidden [8] --model.batch_size 16"
PENDULUM = "--data.env Pendulum-v1 --data.time_limit 10 --eval.episodes 2"
MATCH = f"--model AWAC {NETWORK} --model.lr 0.02 --model.beta 0.1 --data.env tests.support.envs:Match"
SMALL = {"hidden": [32], "batch_size": 64, "lr": 0.01}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded") / "data"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIGHTNING_RL_CACHE", str(folder.with_name("cache")))
        record(folder, "Pendulum-v1", episodes=10, max_steps=10)
    return folder


@pytest.fixture
def data(recorded):
    """Ten short episodes of Pendulum, in the folder `data`."""
    shutil.copytree(recorded, "data")


def steps_of(folder, metric):
    return [step for step, _ in read_curve(folder.metrics, metric)]


def score(trainer, env):
    return mean_return(evaluate_policy(trainer.model.policy, env, 20))


# The loop.


def test_a_run_counts_updates_everywhere(data, tracking_uri, capsys):
    command(f"--model IQL {NETWORK} {PENDULUM} --data.dataset data --steps 105 --eval.every 40 --run_dir run")
    run, output = RunFolder("run"), capsys.readouterr().out
    summary = run.read_summary()
    assert [summary[key] for key in ("status", "step", "updates", "env_steps")] == ["finished", 105, 105, 0]
    assert "for up to 105 updates" in output and "105/105 updates" in output
    assert steps_of(run, "eval/return") == [0, 40, 80, 105] and steps_of(run, "loss/value") == [50, 100, 105]
    assert summary["metrics"]["dataset/steps"] == 100
    assert not [
        name for name in summary["metrics"] if name.startswith(("holdout/", "replay/", "train/reward"))
    ]
    history = store.open_client(tracking_uri).get_metric_history(summary["mlflow_run_id"], "eval/return")
    assert [(point.step, point.value) for point in history] == read_curve(run.metrics, "eval/return")


@pytest.mark.heavy
def test_evaluate_export_and_init_from_take_an_offline_run(data, capsys):
    fit(f"--model BC {NETWORK} {PENDULUM} --data.dataset data --steps 20")
    capsys.readouterr()
    command("evaluate run --episodes 2 --json --mlflow.enabled false")
    result = json.loads(capsys.readouterr().out)
    assert (result["step"], result["lengths"]) == (20, [10, 10])
    command("export run --mlflow.enabled false")
    shown = np.float32([[1, 0, 2]])
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": shown})
    assert action == pytest.approx(load_policy("run").predict(shown)[0], abs=1e-5)
    line = f"--model AWAC {NETWORK} {PENDULUM} --data.dataset data --steps 10"
    fit(f"{line} --model.lr 1e-9 --init_from run --init_weights 'policy.*'", "warm")
    assert load_policy("warm").predict(shown)[0] == pytest.approx(action, abs=1e-5)


def test_with_no_environment_held_out_losses_pick_the_best_weights(data, capsys):
    # Random actions: all that is left to learn is the training episodes by heart.
    run = fit(
        "--model BC --model.hidden [64,64] --model.lr 0.01 --model.batch_size 32 "
        "--data.dataset data --data.holdout 0.5 --steps 400 --eval.every 20"
    )
    held_out, training = (dict(read_curve(run.metrics, name)) for name in ("holdout/loss", "loss/actor"))
    best = min(held_out, key=held_out.get)
    assert training[400] < training[50] and held_out[400] > held_out[best] + 1
    assert read_checkpoint(run.best)["step"] == best < 400
    assert "held-out loss" in capsys.readouterr().out and not steps_of(run, "eval/return")
    with pytest.raises(ConfigError, match=r"Name an environment with --data\.env"):
        command("evaluate run")


@pytest.mark.slow
def test_sweep_and_compare_rank_by_a_held_out_loss(data, capsys):
    command(
        f"sweep --model BC {NETWORK} --data.dataset data --steps 30 --grid model.lr=1e-7,0.02 --seeds 1 "
        "--jobs 1 --sweep_dir sweep --mlflow.enabled false"
    )
    assert capsys.readouterr().out.count("finished at step 30") == 2
    command("compare sweep --metric holdout/loss --output report --mlflow.enabled false")
    table = capsys.readouterr().out
    assert table.index("model.lr=0.02") < table.index("model.lr=1e-07") and "-holdout/loss" in table


def test_a_stock_trainer_works(data):
    model = BC(hidden=[8], normalize_observations=True)
    lightning.Trainer(accelerator="cpu").fit(model, datamodule := OfflineDataModule("data", steps=25))
    assert model.clock.updates == 25
    (saved,) = Path("lightning_logs").rglob("*.ckpt")
    assert same_weights(BC.load_from_checkpoint(saved), model)
    # The statistics are of the training episodes alone.
    seen = datamodule.table.obs["observation"].reshape(10, 10, 3)[datamodule.sampler.episodes]
    assert len(seen) == 9
    assert model.policy.preprocess.inputs[0].normalizer.mean.numpy() == pytest.approx(
        seen.mean((0, 1)), abs=1e-6
    )


def test_solving_goes_by_evaluation():
    line = f"{MATCH} --data.dataset.episodes 20"
    summary = fit(f"{line} --steps 500 --eval.every 10 --solved.at 1").read_summary()
    assert summary["status"] == "solved" and 0 < summary["solved_at_step"] == summary["updates"] < 500


TASKS = "--data.tasks '[{set: {g: 1}}, {set: {g: 5}}, {set: {g: 9}}]'"
RESUMED = {
    "bc alone": ("--model BC --data.dataset data --model.normalize_observations true", [0, 30]),
    "awac with frames": (
        f"--model AWAC {PENDULUM} --data.dataset data --model.frame_stack 2 --data.holdout 0.2",
        [30],
    ),
    "iql with a schedule": (
        f"--model IQL {PENDULUM} --data.dataset data --model.lr_schedule linear",
        [10, 50],
    ),
    "meta": (
        f"--model MetaAWAC {PENDULUM} --data.dataset.episodes 2 {TASKS} --meta.sizes [1] --meta.every 40",
        [50],
    ),
    "pretraining, then online": (
        f"--model AWAC {PENDULUM} --data.prefill data --data.pretrain_updates 25 "
        "--model.normalize_observations true",
        [10, 25, 42],
    ),
}


@pytest.mark.heavy
@pytest.mark.parametrize(("line", "stops"), RESUMED.values(), ids=RESUMED)
def test_a_resumed_run_equals_an_uninterrupted_one(data, line, stops):
    line += f" {NETWORK} --steps 65 --eval.every 20 --log.every 25"
    for updates in stops:

        def stop(trainer, model, *args, updates=updates):
            trainer.should_stop |= model.clock.updates == updates

        request = read_request(shlex.split(f"--mlflow.enabled false --run_dir run {line}"))
        summary = fit_command.fit(request, [LambdaCallback(on_train_start=stop, on_train_batch_end=stop)])
        assert (summary["status"], summary["updates"]) == ("interrupted", updates)
    reference, resumed = fit(line, "reference"), fit(line)
    assert same_weights(resumed, reference)
    assert points(resumed) == points(reference)


def test_a_longer_budget_continues_exactly_but_not_on_other_data(data):
    arrays = columns(record("other", "Pendulum-v1", episodes=4, max_steps=10))
    np.savez("steps.npz", **arrays)
    line = f"--model AWAC {NETWORK} --data.dataset steps.npz"
    fit(f"{line} --steps 13")
    assert same_weights(fit(f"{line} --steps 30"), fit(f"{line} --steps 30", "reference"))
    with pytest.raises(ConfigError, match=r"cannot change --data\.dataset from steps\.npz to data"):
        fit("--data.dataset data --model AWAC " + NETWORK)
    np.savez("steps.npz", **arrays | {"rewards": arrays["rewards"] + 1})
    with pytest.raises(ConfigError, match=r"steps\.npz has changed since the run began"):
        fit(f"{line} --steps 40")
    assert RunFolder("run").read_summary()["step"] == 30


OFFLINE, ONLINE = "--data.dataset data", "--data.env Pendulum-v1 --data.prefill data"
REFUSED = {
    f"{OFFLINE} --model SAC": "SAC cannot learn from a data set alone",
    f"{OFFLINE} --runners.count 2": "--runners.count does not apply to --data.dataset",
    f"{OFFLINE} --data.num_envs 2": "--data.num_envs does not apply to --data.dataset",
    f"{OFFLINE} --ratio.updates_per_step 2": "--steps counts updates",
    f"{OFFLINE} --continual.method ewc": "--continual.method ewc does not apply to --data.dataset",
    f"{OFFLINE} --solved.at 0": "--solved.at is a return",
    f"{OFFLINE} --eval.video end": "--eval.video needs a policy that is evaluated",
    f"{OFFLINE} --data.time_limit 5": "--data.time_limit needs --data.env",
    f"{OFFLINE} --data.holdout 0.99": "leaves none of the 10 episode",
    f"{OFFLINE} --data.env CartPole-v1": "but the environment has",
    f"{OFFLINE} --meta.draws 2": "--meta.draws needs a meta-learner",
    "--config offline/bc --data.dataset null": "BC learns from a data set",
    "--data.dataset.episodes 3 --model BC": "Name it with --data.env",
    "--model BC --data.env Pendulum-v1": "BC learns from a data set",
    "--data.env Pendulum-v1 --data.holdout 0.1": "--data.holdout needs a data set",
    "--data.env Pendulum-v1 --data.pretrain_updates 5": "--data.pretrain_updates needs --data.prefill",
    f"{ONLINE} --model PPO": "--data.prefill needs replay",
    f"{ONLINE} --model DreamerV3": "--data.prefill cannot be combined with DreamerV3",
    f"{ONLINE} --model SAC --data.reward_clip 1": "--data.reward_clip would leave",
}


@pytest.mark.parametrize("line", REFUSED)
def test_what_cannot_work_is_refused_by_name(data, line):
    with pytest.raises(ConfigError, match=REFUSED[line]):
        fit(line)
    assert not Path("run").exists()


def test_an_update_that_is_not_counted_is_an_error_and_no_endless_run(data):
    (model := BC(hidden=[4])).update = lambda batch: None
    with pytest.raises(TrainingError, match="must call `learn` once per batch"):
        train_offline(model, "data", 1)


def test_python_users_get_the_same_refusals(data):
    with pytest.raises(ConfigError, match=r"--curriculum\.teacher does not apply to --data.dataset"):
        train_offline(BC(), "data", 1, [Curriculum("uniform")])
    with pytest.raises(ConfigError, match="cannot be combined with several ranks"):
        check_offline(BC(), ranks=2)
    (model := SAC()).extensions["mine"] = PayForOne()
    with pytest.raises(ConfigError, match=r"--data\.prefill cannot be combined with the extension PayForOne"):
        train(model, "Pendulum-v1", 1, prefill="data")


# The algorithms, on tasks with a known answer.


def mostly_wrong(observation):
    return int(observation[0] < 0)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (functools.partial(BC), 0),
        (functools.partial(AWAC, beta=0.1), 1),
        (functools.partial(AWAC, beta=100), 0),
        (functools.partial(IQL, inverse_temperature=10), 1),
        (functools.partial(IQL, inverse_temperature=0), 0),
    ],
)
def test_weighting_by_advantage_overrules_a_wrong_majority(model, expected):
    recipe = {
        "episodes": 40,
        "policies": [{"policy": "tests.integration.test_offline:mostly_wrong", "epsilon": 0.5}],
    }
    options = {} if model.func is BC else {"tau": 0.1}
    assert score(train_offline(model(**SMALL, **options), recipe, 150, env=Match), Match) == expected


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (functools.partial(AWAC, beta=0.05), 1),
        (functools.partial(IQL, expectile=0.95, inverse_temperature=20), 1),
        (functools.partial(IQL, expectile=0.5, inverse_temperature=20), 0.5),
    ],
)
def test_values_improve_on_the_behaviour(model, expected):
    """At random, going on is worth a quarter, and stopping a half. Only a better policy's values go on."""
    env = functools.partial(Detour, continuous=True)
    record("random", env, episodes=120)
    assert score(train_offline(model(**SMALL, tau=0.1), "random", 300, env=env), env) == expected


@pytest.mark.parametrize("model", [AWAC, IQL])
@pytest.mark.parametrize(("terminate", "value"), [(False, 2), (True, 1.6)])
def test_a_truncation_is_bootstrapped_and_a_termination_is_not(model, terminate, value):
    """Q = 1 + Q / 2 if the data only truncates, and Q = 1 + ¾ Q / 2 if every fourth step terminates."""
    record("constant", functools.partial(Constant, terminate=terminate), episodes=10)
    trained = train_offline(model(**SMALL, gamma=0.5, tau=0.2), "constant", 120, holdout=0).model
    q = trained.critics.target(torch.ones(2, 1), torch.tensor([[0.0], [1.0]]))
    assert float(q.mean()) == pytest.approx(value, abs=0.1)


def test_the_expectile_loss_is_torchrls():
    error = torch.linspace(-2, 2, 9)
    assert torch.allclose(expectile_loss(error, 0.8), IQLLoss.loss_value_diff(error, 0.8))


# Offline to online.


class Witness(AWAC):
    """Keeps the share of each batch that comes from the data set, whose episodes alone are longer than 1."""

    def update(self, batch):
        self.shares.append(float((Counter.decode(batch.obs["observation"][:, 0])[0] > 1).float().mean()))
        super().update(batch)


@pytest.mark.parametrize("share", [None, 0.25, 0.005])
def test_the_data_set_is_replayed_beside_fresh_steps(share):
    arrays = columns(record("long", Counter, episodes=10))
    kept = Counter.decode(arrays["observations"][:, 0])[0] > 1
    np.savez("long.npz", **{key: part[kept] for key, part in arrays.items()})
    model, old = Witness(hidden=[4], batch_size=64), kept.sum()
    model.shares = []
    options = {"prefill": "long.npz", "prefill_share": share, "pretrain_updates": 15, "buffer_size": 20}
    train(model, Counter, 30, env_kwargs={"longest": 1}, **options)
    expected = [share or old / (old + min(steps, 20)) for steps in range(1, 31)]
    assert model.shares == pytest.approx([1] * 15 + expected, abs=1 / 64)
    assert np.mean(model.shares[15:]) == pytest.approx(np.mean(expected), abs=0.004)
    assert share != 0.005 or 0 < np.mean(model.shares[15:]) < 0.01  # Less than half a row.


@pytest.mark.parametrize(("model", "continuous"), [("DQN", False), ("SAC", True), ("TD3", True)])
def test_other_replay_algorithms_learn_from_a_prefill(model, continuous):
    line = f"--model {model} --model.hidden [16] --model.batch_size 32 --model.lr 0.02"
    line += " --data.env tests.support.envs:Match --data.prefill.episodes 30 --data.pretrain_updates 150"
    line += f" --data.env_kwargs.continuous {continuous}"
    assert read_curve(fit(f"{line} --steps 1").metrics, "eval/return")[0][1] > 0.7


def test_step_0_is_evaluated_after_pretraining():
    line = f"{MATCH} --steps 4 --eval.every 2 --eval.episodes 20 --seed 1 --data.prefill.episodes 20"
    cold, warm = fit(line, "cold"), fit(f"{line} --data.pretrain_updates 100", "warm")
    assert read_curve(cold.metrics, "eval/return")[0][1] < 1
    assert read_curve(warm.metrics, "eval/return") == [(0, 1), (2, 1), (4, 1)]
    assert warm.read_summary()["metrics"]["replay/ratio"] == 1


# The presets.


@pytest.mark.heavy
@pytest.mark.parametrize("name", [name for name in presets() if name.startswith("offline/")])
def test_every_preset_starts_and_learns(name):
    brief = {
        "finetune": "--data.prefill.episodes 5 --data.pretrain_updates 2",
        "scratch": "--data.warmup_steps 2",
    }
    brief = brief.get(name.removeprefix("offline/"), "--data.dataset.episodes 5")
    run = fit(f"--config {name} --steps 10 {brief} --data.time_limit 5 --solved.at null --eval.episodes 1")
    assert run.read_summary()["updates"] >= 8


@pytest.mark.slow
def test_pretraining_saves_online_steps():
    warm, cold = (fit(f"--config offline/{x} --seed 101", x).read_summary() for x in ("finetune", "scratch"))
    assert warm["status"] == "solved" and warm["step"] < cold["step"]


@pytest.mark.slow
def test_compiling_and_background_evaluation_change_nothing(data):
    line = f"--model AWAC {NETWORK} {PENDULUM} --data.dataset data --steps 30 --eval.every 30"
    plain, quick = fit(line, "plain"), fit(f"{line} --model.compile true --eval.background true", "quick")
    for metric in ("eval/return", "loss/critic", "loss/actor"):
        curves = [dict(read_curve(run.metrics, metric)) for run in (plain, quick)]
        assert curves[0] and curves[1] == pytest.approx(curves[0], rel=1e-3)
