"""Several agents through the commands: who plays whom, and what is saved."""

import json
import shutil
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import lightning_rl as rl
from lightning_rl import Agents, ConfigError
from lightning_rl.config.files import read_yaml
from lightning_rl.data.agents.stored import stored_team
from lightning_rl.envs.controllers import minimax
from lightning_rl.envs.source import EnvSource
from lightning_rl.functional.ratings import performance_rating
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve, read_entries
from lightning_rl.runs.loading import load_checkpoint
from tests.support import games
from tests.support.games import SPEAKER, SPREAD, TICTACTOE
from tests.support.helpers import Watch, command, fit, same_weights, train, weights
from tests.support.ranks import assert_equal_weights, learned, on_two_ranks
from tests.support.resuming import stop_at

pytestmark = pytest.mark.heavy

GAMES = "tests.support.games"
SMALL = "--data.num_envs 2 --data.rollout_steps 8 --steps 64 --eval.every 32 --eval.episodes 2"
PPO = f"--model PPO --model.hidden [8] --model.epochs 2 {SMALL}"
DQN = f"--model DQN --model.hidden [8] --model.batch_size 8 --data.warmup_steps 16 {SMALL}"
SELF_PLAY = "--agents.self_play true --agents.snapshot_every 16 --agents.pool_size 2 --agents.rating_games 4"


def curves(folder):
    entries = [entry for entry, _ in read_entries(folder.metrics)]
    points = ((x["step"], name, value) for x in entries for name, value in x["metrics"].items())
    return sorted(point for point in points if not point[1].startswith(("perf/", "time/")))


def evaluate(line, capsys):
    capsys.readouterr()
    command(f"evaluate {line} --json --mlflow.enabled false")
    return json.loads(capsys.readouterr().out)["metrics"]


@pytest.mark.parametrize(
    ("env", "policies", "expected"),
    [
        (SPREAD, None, {"agent": 3}),
        (SPEAKER, None, {"speaker": 1, "listener": 1}),
        (games.Higher, {1: "second"}, {"shared": 1, "second": 1}),
        (SPREAD, {"*": "all", "agent_[01]": "pair", "agent_1": "random"}, {"pair": 1, "random": 1, "all": 1}),
        (SPREAD, {"agent_2": "agent"}, {"agent_2": 2, "agent": 1}),
        (games.Signal, {"speaker*": {"function": f"{GAMES}:honest"}}, {"honest": 1, "listener": 1}),
    ],
)
def test_agents_are_grouped_by_pattern_and_else_by_their_spaces(env, policies, expected):
    made = EnvSource(env, agents=Agents(policies)).make()
    assert {side.name: side.size for side in made.seating.sides} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"--data.env {SPREAD} --agents.policies '{{agnet_0: a}}'", "matches no agent. Did you mean agent_0"),
        (f"--data.env {SPREAD} --agents.policies '{{agent_*: a, \"*gent_0\": b}}'", "both .* match agent_0"),
        (f"--data.env {SPREAD} --agents.policies '{{agent_*: random}}'", "leaves no agent to learn"),
        (f"--data.env {SPREAD} --agents.policies '{{agent_0: runs/old}}'", "must be a name .* {run: RUN}"),
        (f"--data.env {SPREAD} --agents.policies '{{agent_0: {{run: x, sample: true}}}}'", "mean sampled"),
        (f"--data.env {SPREAD} --agents.policies '{{agent_0: {{run: x, epsilon: 2}}}}'", "epsilon must be"),
        (f"--data.env {SPREAD} --agents.policies.agent_0 opponent", "cannot call a policy opponent"),
        (f"--data.env {SPREAD} --agents.policies \"{{agent_0: {{run: ''}}}}\"", "run must be a path"),
        (f"--data.env {GAMES}:Echo --agents.policies.left_0.function {GAMES}:highest", "but: it gave 4"),
        ("--data.env mpe2.simple_spread_v4", "is a module. .*_v4:parallel_env"),
        (f"--data.env {SPREAD} --agents.pool_size 3", "--agents.pool_size needs --agents.self_play"),
        (f"--data.env {SPREAD} --agents.selfplay true", "Did you mean --agents.self_play"),
        (f"--data.env {SPREAD} {SELF_PLAY} --agents.opponents '[random, random]'", "Two of .* called random"),
        (
            f"--data.env {SPEAKER} --agents.policies '{{\"*\": both}}'",
            "need equal spaces to share the policy both",
        ),
        (f"--data.env {SPEAKER} --agents.self_play true", "one learning policy for two agents or more"),
        (f"--data.env {SPEAKER} --model DQN", "DQN learns from replay, so it can learn only one policy"),
        (f"--data.env {SPREAD} --model TD3", "TD3 cannot serve Discrete.5., in which agent_0 acts"),
        (f"--data.env {SPREAD} --model DQN --agents.central_critic true", "and DQN has none"),
        (f"--data.env {TICTACTOE} --model DQN --model.frame_stack 2", "cannot stack frames in a turn-based"),
        (
            "--data.env CartPole-v1 --agents.self_play true",
            "--agents.self_play needs a PettingZoo environment",
        ),
        (
            f"--data.env {SPREAD} --data.action_repeat 2",
            "--data.action_repeat cannot be combined with several",
        ),
        (f"--data.env {SPREAD} --data.lifelong 10", "--data.lifelong cannot be combined with several"),
        (f"--data.env {SPREAD} --data.tasks '[{{name: a}}]'", "--data.tasks cannot be combined with several"),
        (
            f"--data.env {SPREAD} --model DQN --data.prefill x.npz",
            "--data.prefill cannot be combined with several",
        ),
        (
            f"--data.env {SPREAD} --model BC --data.dataset x.npz",
            "A data set cannot be combined with several",
        ),
        (f"--data.env {SPREAD} --explore.bonus rnd", "cannot be combined with several"),
        (f"--data.env {SPREAD} --coverage.enabled true", "cannot be combined with several"),
        (f"--data.env {SPREAD} --schedule.start '{{a: 2}}'", "cannot be combined with several"),
        (f"--data.env {SPREAD} --model DQN --goals.relabel future", "cannot be combined with several"),
        (f"--data.env {SPREAD} --model DQN --vae.latents 2", "cannot be combined with several"),
    ],
)
def test_what_does_not_work_is_refused_by_name(line, message):
    with pytest.raises(ConfigError, match=message):
        fit(f"{line} --steps 200")
    assert "it gave" in message or not Path("run").exists()


RESUMED = {
    "shared": f"{PPO} --data.env {SPREAD} --agents.central_critic true",
    "two policies": f"{PPO} --data.env {SPEAKER} --model.lr_schedule linear --model.recurrent true",
    "self-play": f"{PPO} --data.env {TICTACTOE} {SELF_PLAY} --model.recurrent true",
    "replay": f"{DQN} --data.env {TICTACTOE} {SELF_PLAY}",
    "runners": f"{PPO} --data.env {TICTACTOE} {SELF_PLAY} --runners.count 2 --runners.max_lag 1",
    "background": f"{PPO} --data.env {GAMES}:Signal --runners.count 1 --eval.background true --eval.every 96",
}


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_is_the_uninterrupted_one(name, quick_workers):
    line = f"{RESUMED[name]} --steps 96 --log.every 16"
    whole = fit(line, "whole")
    stop_at(48, line)
    assert same_weights(resumed := fit(line), whole)
    assert curves(resumed) == curves(whole)


def test_processes_give_the_run_that_one_process_does():
    line = f"{PPO} --data.env {TICTACTOE} {SELF_PLAY} --eval.every 0"
    assert same_weights(fit(line, "here"), fit(f"{line} --data.vectorization subprocess"))


def test_a_resumed_run_cannot_change_who_learns():
    fit(line := f"{PPO} --data.env {GAMES}:Higher")
    with pytest.raises(ConfigError, match=r"cannot change --agents\.self_play"):
        fit(f"{line} --agents.self_play true --steps 128")


def two_policies(trainer):
    model, data = rl.PPO(hidden=[8], batch_size=4), {"num_envs": 1, "rollout_steps": 5}
    train(model, games.Scripted, 40, trainer=trainer, agents=Agents({"a": "first"}), **data)
    return learned(model)


def test_ranks_keep_equal_weights_for_every_policy():
    assert_equal_weights(*on_two_ranks(two_policies))


def test_older_rollouts_carry_the_probabilities_that_they_were_played_with(quick_workers):
    watch, model = Watch(), rl.PPO(lr=1e-30, hidden=[8], normalize_observations=False, recurrent=True)
    runners = rl.Runners(2, max_lag=1)
    train(model, TICTACTOE, 64, [watch], num_envs=4, rollout_steps=8, runners=runners)
    rollout = watch.rounds[-1].rollout
    valid = rollout.valid
    torch.testing.assert_close(rollout.log_prob[valid], model.policy.log_prob(rollout)[valid])


def test_each_policy_has_its_own_curves_and_weights():
    folder = fit(f"{PPO} --data.env {GAMES}:Signal --agents.central_critic true")
    names = {name for _, name, _ in curves(folder)}
    for policy in ("speaker", "listener"):
        assert {f"policy/{policy}/loss/value", f"train/policy/{policy}/return"} <= names
        assert len(read_curve(folder.metrics, f"eval/policy/{policy}/return")) == 3
    speaker, listener = (rl.load_policy("run", agent=name) for name in ("speaker_0", "listener"))
    assert (speaker.spaces.choices, listener.spaces.choices) == ([4], [3])
    assert torch.equal(
        listener.state_dict()[name := "head.layers.0.weight"],
        weights(folder)[f"extensions.agents.learners.policy_listener.policy.{name}"],
    )
    for agent, message in ((None, "learned the policies speaker, listener"), ("lisener", "mean listener")):
        with pytest.raises(ConfigError, match=message):
            rl.load_policy("run", agent=agent)


@pytest.mark.parametrize("form", ["box", "dict", "tuple"])
def test_a_policy_with_a_central_critic_takes_the_agents_own_observation(form):
    model = rl.PPO(hidden=[8], frame_stack=2)
    data = {"agents": Agents(central_critic=True), "env_kwargs": {"form": form, "continuous": True}}
    train(
        model,
        games.Echo,
        32,
        [rl.Checkpoints()],
        trainer={"default_root_dir": "run"},
        rollout_steps=4,
        **data,
    )
    seen = games.Echo(form=form).reset(0)[0]["left_0"]
    wrapped = {"box": {"observation": seen}, "dict": seen, "tuple": dict(zip("01", seen, strict=False))}[form]
    assert rl.load_policy("run").predict(seen)[0] == model.policy.predict(wrapped)[0] != 0


def test_an_exported_or_logged_policy_acts_for_its_agent(tracking_uri):
    command(f"fit {PPO} --data.env {SPEAKER} --agents.central_critic true --run_dir run")
    command("export run --agent listener_0")
    seen = np.random.default_rng(0).normal(size=(20, 11)).astype(np.float32)
    expected = rl.load_policy("run", agent="listener_0").predict(seen)[0]
    assert (onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": seen})[0] == expected).all()
    mlflow.set_tracking_uri(tracking_uri)
    (logged,) = mlflow.search_logged_models(
        [x.experiment_id for x in mlflow.search_experiments()], output_format="list"
    )
    mlflow.set_tracking_uri(None)
    actions = mlflow.pyfunc.load_model(logged.artifact_location).predict({"listener_0": seen})
    assert (actions["listener_0"] == expected).all()


def test_self_play_is_scored_against_fixed_opponents(capsys):
    opponents = f"[{{function: '{GAMES}:highest'}}, {{function: '{GAMES}:lowest', name: weak}}]"
    line = f"{PPO} --data.env {GAMES}:Higher {SELF_PLAY} --model.lr 0.03 --data.rollout_steps 32"
    folder = fit(f'{line} --agents.opponents "{opponents}" --steps 640 --agents.snapshot_every 128')
    last = folder.read_summary()["metrics"]
    assert (last["eval/opponent/highest/draws"], last["eval/opponent/weak/wins"]) == (1, 1)
    assert [last[f"eval/{name}"] for name in ("wins", "draws", "losses", "return")] == [0.5, 0.5, 0, 0.5]
    assert [step for step, _ in read_curve(folder.metrics, "eval/rating")] == [128, 256, 384, 512, 640]
    assert last["eval/rating"] > 100
    with pytest.raises(ConfigError, match=f"names code to import: {GAMES}:highest"):
        command(f"evaluate run --data.env {GAMES}:Higher")
    metrics = evaluate("run --trust_code --episodes 200 --agents.opponents random", capsys)
    assert metrics["losses"] == 0 and 0.7 < metrics["opponent/random/wins"] < 0.9
    assert evaluate("run --trust_code --agents.opponents '{run: run}'", capsys)["draws"] == 1


class Constant(rl.PPO):
    """Names the number of rounds that it has had."""

    def update(self, batch):
        self.rounds = getattr(self, "rounds", 0) + 1
        with torch.no_grad():
            [*self.policy.head.parameters()][-1].copy_(100 * torch.eye(5)[min(self.rounds, 4)])


def test_opponents_are_the_latest_policy_and_the_latest_snapshots():
    """In the fifth round, the latest names 4, and the pool holds those that name 3 and 4, or 4 alone."""
    for size, share, wins in [(2, 0.5, 0.25), (2, 0.2, 0.4), (1, 0, 0), (2, 1, 0)]:
        watch = Watch()
        agents = Agents(self_play=True, snapshot_every=800, pool_size=size, latest_share=share)
        train(Constant(), games.Higher, 4000, [watch], agents=agents, num_envs=40, rollout_steps=20)
        assert watch.rounds[-1].rollout.reward.mean() == pytest.approx(wins, abs=0.05 * bool(wins))


def test_a_rating_follows_from_the_odds():
    assert performance_rating([100], [0.5], 10) == pytest.approx(100)
    assert performance_rating([0], [10 / 11], 10**6) == pytest.approx(400, abs=0.1)
    assert performance_rating([0, 800], [10 / 11, 1 / 11], 50) == pytest.approx(400)
    assert performance_rating([0], [1], 5) == pytest.approx(400 * np.log10(11))


def test_a_frozen_run_plays_on_after_it_is_deleted(capsys):
    line = f"{PPO} --data.env {GAMES}:Signal"
    fit(line, "earlier")
    line += " --agents.policies '{speaker_0: {run: earlier}}'"
    whole = fit(line, "whole")
    stop_at(32, line)
    words = rl.load_policy("earlier", agent="speaker").predict(np.arange(3))[0]
    shutil.rmtree("earlier")
    assert same_weights(fit(line), whole)
    doors = rl.load_policy("run").predict(words)[0]
    metrics = evaluate("run --trust_code --episodes 300", capsys)
    assert metrics["policy/earlier/return"] == pytest.approx((doors == np.arange(3)).mean(), abs=0.1)


def test_another_runs_policies_are_matched_by_name_or_else_by_agent():
    line = f"{PPO} --data.env {GAMES}:Echo --data.env_kwargs.agents 3 --eval.every 0 --steps 16"
    fit(f"{line} --agents.policies '{{left_0: x, left_1: y, left_2: z}}'", "earlier")
    still = "--init_from earlier --model.lr 1e-30 --seed 1"
    fit(f"{line} {still} --agents.policies '{{left_0: random, left_1: new, left_2: x}}'")
    for now, before in (("new", "y"), ("x", "x")):
        heads = (rl.load_policy(run, agent=name).head for run, name in (("run", now), ("earlier", before)))
        torch.testing.assert_close(*(head.state_dict() for head in heads))
    for other in (still, "--agents.policies '{\"left_[01]\": {run: earlier}}'"):
        with pytest.raises(ConfigError, match=r"learned x, y, z, and [23] of them played left_0, left_1"):
            fit(f"{line} {other}", "other")


def test_a_sweep_varies_self_play(quick_workers):
    line = f"{PPO} --data.env {GAMES}:Higher {SELF_PLAY} --mlflow.enabled false --sweep_dir s"
    command(f"sweep {line} --seeds 1 --jobs 1 --grid agents.latest_share=0.2,0.8")
    configs = [read_yaml(path.with_name("config.yaml")) for path in Path("s").rglob("summary.json")]
    assert sorted(config["agents"]["latest_share"] for config in configs) == [0.2, 0.8]


def test_a_shared_policy_plays_other_numbers_of_agents(capsys):
    fit(f"{PPO} --data.env {GAMES}:Echo --agents.central_critic true --model.lr 0.03 --steps 256")
    assert evaluate("run --trust_code --data.env_kwargs.agents 5", capsys)["return"] == pytest.approx(3)
    episodes = rl.evaluate_policy(rl.load_policy("run"), games.Echo, episodes=3)
    assert [episode.total_reward for episode in episodes] == [3, 3, 3]


def test_a_second_fit_keeps_the_partner():
    model = rl.PPO(hidden=[8])
    train(model, games.Signal, 16, rollout_steps=2)
    partner = model.extensions["agents"].learners["policy_listener"]
    before = next(partner.critic.parameters()).clone()
    train(model, games.Signal, 16, rollout_steps=2)
    assert model.extensions["agents"].learners["policy_listener"] is partner
    assert not torch.equal(next(partner.critic.parameters()), before)


def test_a_game_is_filmed(capsys):
    fit(f"{PPO} --data.env {SPREAD} --data.env_kwargs.max_cycles 4 --eval.every 0")
    assert evaluate("run --trust_code --episodes 1 --video game.gif", capsys)["length"] == 4
    with Image.open("game.gif") as video:
        assert video.n_frames > 1


def test_check_env_describes_each_policy(capsys):
    command(f"check-env {SPEAKER} --seconds 0.02 --max_envs 1 --episodes 2 --mlflow.enabled false")
    text = capsys.readouterr().out
    for line in ("listener, for listener_0", "Discrete(5)", "not SAC: it learns only one", "exact", "works"):
        assert line in text
    command(f"check-env {TICTACTOE} --seconds 0.02 --max_envs 1 --json --mlflow.enabled false")
    report = json.loads(capsys.readouterr().out)
    assert report["agents"]["turn_based"] and report["resume"]["exact"]
    assert ["zero-sum" in found["message"] for found in report["findings"]] == [True]
    assert report["random"]["length"] >= 5  # An illegal move would end a game sooner.


def test_minimax_draws_with_itself_and_never_loses():
    def returns(policies):
        watch = Watch()
        train(rl.RandomAgent(), TICTACTOE, 1024, [watch], agents=Agents(policies))
        return [episode.returns["minimax"] for episode in watch.episodes]

    for seat in ("player_1", "player_2"):
        assert min(found := returns({seat: minimax})) >= 0 and np.mean(found) > 0.6
    board = {"observation": np.zeros((3, 3, 2), np.int8)}
    assert {minimax(board) for _ in range(200)} == set(range(9))  # Every opening draws.
    board["observation"][0, 0, 1] = 1
    assert {minimax(board) for _ in range(20)} == {4}  # Only the centre answers a corner.


def test_a_run_from_python_describes_its_functions():
    callbacks, trainer = [rl.RunRecord(), rl.Checkpoints()], {"default_root_dir": "run"}
    train(rl.PPO(), games.Signal, 16, callbacks, trainer=trainer, agents=Agents({"speaker_0": games.honest}))
    assert f"function: {GAMES}.honest" in RunFolder("run").config.read_text()


@pytest.mark.parametrize("images", ["none", "first", "last"])
def test_a_board_is_read_as_in_training_when_its_run_is_evaluated_or_played_against(images, capsys):
    env = "pettingzoo.classic.connect_four_v3:env"
    game = f"{PPO} --data.env {env} --agents.self_play true"
    fit(f"{game} --model.images {images} --agents.rating_games 0")
    assert len(rl.evaluate_policy(trained := rl.load_policy("run"), env, 2)) == 2
    team = stored_team(load_checkpoint("run"), EnvSource(env, agents=Agents(self_play=True)), False, None)
    assert team.players[0].spaces.same_as(trained.spaces)
    fit(f"{game} --agents.rating_games 0 --agents.opponents '{{run: run}}'", "rival")
    for folder in ("run", "rival"):
        capsys.readouterr()
        command(f"evaluate {folder} --episodes 2 --json --trust_code --mlflow.enabled false")
        metrics = json.loads(capsys.readouterr().out)["metrics"]
        assert metrics["length"] >= 7
