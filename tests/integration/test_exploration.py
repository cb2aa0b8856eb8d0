"""Bonuses, the random agent and what they share."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import lightning_rl as rl
from lightning_rl.config.files import presets, read_yaml
from lightning_rl.errors import ConfigError
from lightning_rl.features.exploration.icm import ICM
from lightning_rl.features.exploration.prediction import PredictionBonus
from lightning_rl.features.exploration.rnd import RND
from lightning_rl.features.navigation.bonuses import Episodic, Landmarks, Places
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support.envs import Constant, Counter, Cue
from tests.support.exploration import MAZE, PPO_IN_MAZE
from tests.support.helpers import Watch, command, fit, no_warnings, same_weights, train
from tests.support.ranks import assert_equal_weights, learned, on_two_ranks
from tests.support.resuming import stop_at
from tests.support.user_code import CARTPOLE, QUICK, REPLAY, points

#: Quick to see everything as far, so that small memories fill.
EAGER = "--distance.enabled true --distance.lr 0.03 --distance.buffer_size 600 --explore.memory_size 4"


def extended(model, **extensions):
    model.extensions.update(extensions)
    return model


def keep_batches(model):
    """What `update` gets, which then learns nothing."""
    batches = []
    model.update = batches.append
    return batches


class StepNumber(PredictionBonus):
    """Pays ten times the step's number in a `Counter`, and checks that it is shown a single step."""

    def build(self, algorithm):
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def watch(self, algorithm, obs):
        pass

    def assess(self, obs, action, next_obs):
        (before,), (after,) = obs.values(), next_obs.values()
        assert torch.equal(after, before + torch.tensor([0, 1]))
        return after[:, 1], self.weight.expand(len(after)), {}

    def pay(self, algorithm, error):
        return 10 * error


@pytest.mark.parametrize("options", [{"n_step": 1}, {"n_step": 3}, {"n_step": 3, "frame_stack": 2}])
def test_a_sampled_batch_gets_the_bonus_of_every_step_that_it_spans_and_replay_stays_raw(options):
    model = extended(rl.DQN(gamma=0.9, batch_size=16, **options), bonus=StepNumber(reward_coef=0.5))
    pairs = []
    spy = model.extensions["spy"] = rl.Extension()
    spy.rewrite_drawn = lambda _, drawn: (drawn.batch, drawn.source.gather(drawn.rows))
    model.update = pairs.append
    train(model, Counter, 160, num_envs=2, warmup_steps=32, buffer_size=64)
    replay = model.trainer.datamodule.replay
    assert len(pairs) == 32
    for rewritten, raw in pairs:
        goes_on = raw.discount > 0
        torch.testing.assert_close(rewritten.reward[goes_on], 10.5 * raw.reward[goes_on])
        assert (rewritten.reward > 10.5 * raw.reward)[~goes_on].all()
    stored = replay.gather(np.arange(len(replay)), single=True)
    assert torch.equal(stored.reward, next(iter(stored.next_obs.values())).flatten(1)[:, -1])


def test_a_rollout_gets_the_bonus_and_everything_logged_is_the_true_reward():
    model, watch = extended(rl.PPO(), bonus=StepNumber(reward_coef=0)), Watch()
    batches = keep_batches(model)
    train(model, Counter, 32, [watch, rl.TrainingMetrics()], num_envs=2, rollout_steps=16)
    raw, latest = watch.rollout.reward, model.clock.latest
    assert raw.max() <= 6
    torch.testing.assert_close(batches[0].reward, 10 * raw + watch.rollout.terminated * 99 * 10 * raw.mean())
    assert latest["explore/bonus"] == pytest.approx(10 * latest["train/reward"])


class Flat(StepNumber):
    def assess(self, obs, action, next_obs):
        return torch.ones(len(action)), self.weight.expand(len(action)), {}


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_constant_bonus_is_worth_the_same_whenever_an_episode_terminates(n_step):
    model = extended(rl.DQN(gamma=0.9, n_step=n_step), bonus=Flat(reward_coef=0))
    batches = keep_batches(model)
    train(model, Counter, 64, warmup_steps=32)
    reward, discount, forever = batches[-1].reward, batches[-1].discount, 10 / (1 - 0.9)
    assert (discount == 0).any() and (reward + discount * forever).tolist() == pytest.approx([forever] * 64)


def test_a_bonus_neither_solves_a_run_nor_shows_in_its_returns():
    line = f"{CARTPOLE} --data.env tests.support.user_code:Scripted --steps 256 --solved.at 2"
    summary = fit(f"{line} --explore.bonus rnd --explore.scale 1000").read_summary()
    assert summary["status"] == "finished" and summary["metrics"]["explore/bonus"] > 10
    assert summary["metrics"]["eval/return"] == summary["metrics"]["train/return"] == 1


class Ring(gym.Env):
    """Five places in a circle, of sixteen that could be shown; as a number or as a picture."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, pictures=False):
        self.views = np.random.default_rng(0).integers(256, size=(16, 8, 8, 1), dtype=np.uint8)
        self.observation_space = gym.spaces.Box(0, 255, (8, 8, 1), np.uint8)
        if not pictures:
            self.views, self.observation_space = np.arange(16), gym.spaces.Discrete(16)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.views[0], {}

    def step(self, action):
        self.place = (self.place + 2 * int(action) - 1) % 5
        return self.views[self.place], 0.0, False, False, {}


class Wanderer(rl.RandomAgent):
    gamma = 0.99


@pytest.mark.heavy
@pytest.mark.parametrize("pictures", [False, True])
@pytest.mark.parametrize("kind", [ICM, RND])
def test_familiar_steps_lose_their_surprise_and_new_ones_keep_it(kind, pictures):
    bonus = kind(hidden=[32], features=8, lr=2e-3)
    model = extended(Wanderer(), bonus=bonus)
    train(model, lambda: Ring(pictures), 64 * 200, num_envs=4, rollout_steps=16)
    views, (name,) = torch.from_numpy(Ring(pictures).views), model.policy.spaces.fields
    seen, new = (
        bonus.assess(
            {name: views[start : start + 4]}, torch.ones(4, 1), {name: views[start + 1 : start + 5]}
        )[0]
        for start in (0, 8)
    )
    assert new.mean() > 10 * seen.mean()


def test_icm_is_capped_and_rnd_does_not_depend_on_the_scale_of_its_errors():
    assert ICM().pay(None, torch.tensor([1.0, 100.0])).tolist() == pytest.approx([0.05, 0.1])
    paid = []
    for scale in (1, 1000):
        model = extended(Wanderer(), bonus=RND())
        train(model, Constant, 2, num_envs=1, rollout_steps=2)
        model.extensions["bonus"].errors.count.zero_()
        paid.append(model.extensions["bonus"].pay(model, scale * torch.tensor([1.0, 3.0])))
    assert paid[0].tolist() == pytest.approx([0.01, 0.03]) and paid[1].tolist() == pytest.approx([0.01, 0.03])


def places(count, capacity=30):
    memory = Places(capacity, 1)
    for slot in range(count):
        memory.put(slot, {}, np.zeros(1), [0.0, 0.0])
    return memory


def test_episodic_pays_by_the_tenth_percentile_and_remembers_what_it_pays_for():
    visit = Episodic().visit
    assert visit(places(21), np.array([0.1, 0.2, 0.8] + [0.9] * 18)) == (pytest.approx(0.3), 21)
    assert visit(places(21), np.array([0.1, 0.2, 0.3] + [0.9] * 18)) == (pytest.approx(-0.2), None)
    assert {visit(places(3, 3), np.ones(3))[1] for _ in range(100)} == {0, 1, 2}


def test_landmarks_pay_for_a_new_place_and_link_those_walked_between():
    visit, graph = Landmarks().visit, places(3, 4)
    assert visit(graph, np.array([0.95, 0.7, 0.99])) == (pytest.approx(-0.001), None) and not graph.edges
    assert visit(graph, np.array([0.95, 0.5, 0.1])) == (pytest.approx(-0.011), None)
    assert graph.edges == {(0, 1), (0, 2)}
    assert visit(graph, np.array([0.95, 0.9, 0.99])) == (pytest.approx(0.199), 3) and (2, 3) in graph.edges
    assert visit(places(3, 3), np.ones(3)) == (pytest.approx(-0.001), None)


def test_each_episode_has_a_memory_of_its_own_whatever_the_rounds():
    model, watch = rl.PPO(), Watch()
    callbacks = [watch, rl.Exploration("landmarks", reward_coef=0), rl.DistanceLearning(updates_per_step=0)]
    batches = keep_batches(model)

    def one_far_step_in_two(*args):
        network = model.extensions["distance"].network
        network.embedding.forward = lambda obs: (next(iter(obs.values()))[:, 1:] // 2 * 10).expand(-1, 32)

    model.on_train_batch_start = one_far_step_in_two
    train(model, Counter, 60, callbacks, num_envs=2, rollout_steps=5)
    step, going_on = watch.rollout.reward, ~watch.rollout.terminated
    torch.testing.assert_close(
        torch.cat([b.reward for b in batches])[going_on], torch.where(step % 2 == 0, 0.199, -0.011)[going_on]
    )


RESUMES = {
    "icm and dqn": (
        f"--model DQN {REPLAY} --data.env CartPole-v1 --explore.bonus icm --steps 200",
        [10, 130],
    ),
    "rnd and sac": (f"--model SAC {REPLAY} --data.env Pendulum-v1 --explore.bonus rnd --steps 200", [130]),
    "episodic": (f"{PPO_IN_MAZE} {EAGER} --explore.bonus episodic --steps 1792", [256, 1280]),
    "landmarks": (f"{PPO_IN_MAZE} {EAGER} --explore.bonus landmarks --steps 1792", [1280]),
    "locomotion": (f"--model Locomotion --model.repeat 3 {QUICK} {MAZE} --steps 3072", [1024]),
}


@pytest.mark.heavy
@no_warnings
@pytest.mark.parametrize(("line", "stops"), RESUMES.values(), ids=RESUMES)
def test_a_resumed_run_equals_an_uninterrupted_one(line, stops):
    line += " --eval.every 0 --log.every 45"
    for step in stops:
        stop_at(step, line)
    reference = fit(line, "reference")
    assert same_weights(fit("--eval.every 0"), reference)  # From the folder's own config.
    assert points(RunFolder("run")) == points(reference)
    if "memory_size" in line:
        assert max(value for _, value in read_curve(reference.metrics, "explore/memory")) >= 2


def explore_on_a_rank(trainer):
    model, callbacks = rl.PPO(hidden=[8], epochs=1), [rl.Exploration("episodic"), rl.Coverage(pictures=0)]
    model.extensions["rnd"] = RND()
    data = {"num_envs": 2, "rollout_steps": 64, "wrappers": ["lightning_rl.envs.wrappers.MiniGridSymbols"]}
    train(model, "LightningRL/Rooms-v0", 1024, callbacks, trainer=trainer, **data)
    return learned(model), sum(callbacks[1].visits.values())


def test_ranks_share_their_extensions_and_one_count_of_visits():
    (first, visits), (second, _) = on_two_ranks(explore_on_a_rank)
    assert_equal_weights(first, second)
    assert visits == 1024


def test_weights_move_between_runs_with_and_without_a_bonus():
    plain = fit(f"{CARTPOLE} --steps 32", "plain")
    curious = fit(f"{CARTPOLE} --steps 32 --explore.bonus rnd --init_from plain", "curious")
    fit(f"{CARTPOLE} --steps 32 --init_from curious")
    loaded = rl.PPO.load_from_checkpoint(curious.last)
    assert loaded.state_dict().keys() == rl.PPO.load_from_checkpoint(plain.last).state_dict().keys()
    assert "extensions" not in torch.load(curious.best, weights_only=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--explore.bonus rdn", "Did you mean rnd"),
        ("--explore.bonus pathlib.Path", "subclass of Bonus"),
        ("--explore.scale 2", "--explore.scale needs --explore.bonus"),
        ("--explore.bonus rnd --explore.cap 1", "--explore.cap does not apply to the rnd bonus"),
        ("--explore.bonus icm --explore.reward_coef -1", "--explore.reward_coef must be at least 0"),
        ("--explore.bonus episodic --model DQN", "cannot extend DQN: it pays for whole fresh rollouts"),
        ("--explore.bonus icm --model DreamerV3", "cannot extend DreamerV3"),
        ("--distance.far 30", "--distance.far needs --distance.enabled"),
        ("--distance.enabled false --distance.init_from a", "--distance.init_from needs --distance.enabled"),
        ("--model Distance --model.far 3", "--model.far is 3, which is below --model.near"),
        ("--model Distance --distance.enabled true", "Distance is itself the distance network"),
        ("--model RandomAgent --model.lr 1", "RandomAgent has no option --model.lr"),
    ],
)
def test_what_cannot_work_is_refused(line, message):
    with pytest.raises(ConfigError, match=message):
        fit(f"--data.env CartPole-v1 {line}")


def test_a_resumed_run_keeps_its_bonus_and_may_rescale_it():
    fit(f"{CARTPOLE} --steps 32 --explore.bonus icm")
    with pytest.raises(ConfigError, match=r"cannot change --explore\.bonus"):
        fit("--steps 64 --explore.bonus rnd")
    assert fit("--steps 64 --explore.scale 0").read_summary()["metrics"]["explore/bonus"] == 0


@pytest.mark.parametrize(("repeat", "mean_run"), [(1, 1), (5, 3)])
def test_the_random_agent_holds_actions_and_loads_like_any_policy(repeat, mean_run):
    watch = Watch()
    trainer = train(rl.RandomAgent(repeat), "Pendulum-v1", 2048, [watch])
    action = watch.rollout.action
    assert 1 / (action[1:] != action[:-1]).float().mean() == pytest.approx(mean_run, rel=0.1)
    assert action.std() == pytest.approx(3**-0.5, rel=0.1)
    trainer.save_checkpoint("random.ckpt")
    assert rl.RandomAgent.load_from_checkpoint("random.ckpt").repeat == repeat
    assert abs(rl.load_policy("random.ckpt").predict(np.zeros(3))[0]) <= 2
    with pytest.raises(ConfigError, match="acts at random"):
        command("export random.ckpt --mlflow.enabled false")


def test_the_random_agent_lets_go_of_an_action_that_a_mask_forbids():
    class Alternating(Cue):
        def action_masks(self):
            return np.arange(2) == self.cue

        def step(self, action):
            assert action == self.cue
            self.cue = 1 - self.cue
            return self.shown[0], 1.0, False, False, {}

    watch = Watch()
    train(rl.RandomAgent(repeat=8), Alternating, 64, [watch], num_envs=2, rollout_steps=32)
    assert watch.rollout.action.mean() == 0.5


def test_the_presets_differ_only_in_the_bonus():
    plain = read_yaml(presets()["explore/none"])
    for bonus in ("icm", "rnd", "episodic", "landmarks"):
        assert read_yaml(presets()[f"explore/{bonus}"]) == plain | {"explore": {"bonus": bonus}}
    assert read_yaml(presets()["explore/random"]) | {"model": plain["model"]} == plain
