"""What is stored of each agent's moves."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

import lightning_rl as rl
from lightning_rl import Agents, ConfigError, TrainingError
from lightning_rl.algorithms.advantages import estimate_advantages
from lightning_rl.core.batches import Rollout
from tests.support import games
from tests.support.games import Lives, Relay, Scripted
from tests.support.helpers import Watch, train

# By agent: the time of the move and of its successor, the reward, and whether the agent ends there.
ON_PAPER = {
    0: [(0, 3, 3, False), (3, 4, 3, False), (4, 7, -1, True)],
    1: [(1, 6, 50, False), (6, 7, 40, True)],
    2: [(2, 4, -100, True)],
    3: [(5, 7, 7, True)],
}


def moves(rollouts, column):
    found = []
    for rollout in rollouts:
        for t in rollout.valid[:, column].nonzero()[:, 0]:
            (before,), (after,) = (obs.values() for obs in (rollout.obs, rollout.next_obs))
            assert before[t, column, 1] == after[t, column, 1]
            numbers = before[t, column, 0], after[t, column, 0], rollout.reward[t, column]
            found.append((*map(float, numbers), bool(rollout.terminated[t, column])))
    return found


def played(env, steps, model=None, **data):
    watch = Watch()
    train(model or rl.RandomAgent(), env, steps, [watch], **{"num_envs": 1} | data)
    return watch, [batch.rollout for batch in watch.rounds]


@pytest.mark.parametrize("rollout_steps", [1, 2, 3, 7, 14])
def test_a_turn_based_game_is_stored_as_worked_out_on_paper(rollout_steps):
    made = []
    watch, rollouts = played(lambda: made.append(Scripted()) or made[-1], 42, rollout_steps=rollout_steps)
    whole = Rollout.chain(rollouts)
    for column, (name, expected) in enumerate(zip("abcd", ON_PAPER.values(), strict=True)):
        assert moves(rollouts, column) == expected * 6
        valid = whole.valid[:, column]
        assert whole.action[valid, column, 0].tolist() == [x for agent, x in made[0].taken if agent == name]
        assert whole.first[valid, column].tolist() == [not n for n in range(len(expected))] * 6
    assert [(x.total_reward, x.length, x.end_reason) for x in watch.episodes] == [
        (pytest.approx((5 + 100 - 100 + 7) / 4), 7, "terminated")
    ] * 6
    assert sum(batch.steps for batch in watch.rounds) == 42


def test_a_games_own_time_limit_is_no_termination():
    watch, (rollout,) = played(Scripted, 7, env_kwargs={"times_out": True}, rollout_steps=7)
    assert [x[3] for column in range(4) for x in moves([rollout], column)] == [False] * 5 + [True, False]
    assert rollout.truncated[:, 0].tolist() == [False, False, True]
    assert watch.episodes[0].end_reason == "time_limit"


def test_our_time_limit_ends_every_agents_stream():
    _, (rollout,) = played(Scripted, 8, time_limit=4, rollout_steps=8)
    assert moves([rollout], 0) == ON_PAPER[0][:2] * 2
    assert rollout.truncated[:, 0].tolist() == [False, True, False, True]
    assert moves([rollout], 1) == []  # It never learns what came of its move.


def test_a_stream_ends_before_a_move_that_our_time_limit_left_open():
    _, (rollout,) = played(Scripted, 12, time_limit=6, rollout_steps=12)
    assert moves([rollout], 0) == ON_PAPER[0][:2] * 2
    assert rollout.truncated[:2, 0].tolist() == [False, True]


@pytest.mark.parametrize("keeps_dead", [False, True])
def test_agents_die_and_join_in_a_parallel_game(keeps_dead):
    watch, rollouts = played(Lives, 8, env_kwargs={"keeps_dead": keeps_dead}, rollout_steps=8)
    for column, times in enumerate([range(4), range(2), range(1, 4)]):
        assert moves(rollouts, column) == [(t, t + 1, t + 1, (column, t) == (1, 1)) for t in times] * 2
    assert rollouts[0].truncated[:4].T.tolist() == [[0, 0, 0, 1], [0, 0, 1, 1], [1, 0, 0, 1]]
    assert watch.episodes[0].total_reward == pytest.approx((10 + 3 + 9) / 3)
    assert watch.episodes[0].logs["number_sum"] == pytest.approx(0.5 + 1 + 1 + 1)


def test_empty_seats_do_not_skew_the_observations_statistics():
    played(Lives, 8, model := rl.PPO(hidden=[4]), env_kwargs={"offset": 1000}, rollout_steps=8)
    assert 1001 < model.policy.preprocess.inputs[0].normalizer.mean[0] < 1002


@pytest.mark.parametrize("rollout_steps", [1, 3, 14])
def test_a_replay_holds_the_true_successors_across_the_waits(rollout_steps):
    data = {"num_envs": 2, "rollout_steps": rollout_steps, "warmup_steps": 1000, "buffer_size": 1000}
    replay = train(rl.DQN(hidden=[4], gamma=0.5, n_step=1), Scripted, 84, **data).datamodule.replay
    (drawn,) = replay.draw(1, 0)
    stored = replay.gather(np.flatnonzero(replay.table[: len(replay), 3].numpy()))
    expected = [(agent, *move) for agent, listed in ON_PAPER.items() for move in listed]
    for batch, exact in ((stored, True), (drawn.batch, False)):
        (before,), (after,) = batch.obs.values(), batch.next_obs.values()
        columns = before[:, 1], before[:, 0], after[:, 0], batch.reward, batch.discount == 0
        found = sorted(zip(*(column.tolist() for column in columns), strict=True))
        assert found == sorted(expected * 12) if exact else set(found) <= set(expected)


def test_a_world_models_sequences_run_on_through_the_waits():
    model = rl.DreamerV3(length=4, batch_size=2)
    replay = train(model, Scripted, 14, num_envs=1, rollout_steps=1, warmup_steps=100).datamodule.replay
    sequence = replay.gather(np.array([3]), np.array([0]))
    assert sequence.obs["observation"][:, 0, 0].tolist() == [0, 3, 4, 7]
    assert sequence.reward[:, 0].tolist() == [0, 3, 3, -1]
    assert (sequence.first[:, 0].tolist(), sequence.terminal[:, 0].tolist()) == ([1, 0, 0, 0], [0, 0, 0, 1])


class Still(rl.PPO):
    def update(self, batch):
        self.found = [*getattr(self, "found", ()), estimate_advantages(batch, self.policy, self.critic, 1, 1)]


def test_returns_stay_within_an_agents_own_episode():
    model = Still(hidden=[4])
    _, (rollout,) = played(Scripted, 14, model, rollout_steps=14)
    targets = model.found[0].target.T[rollout.valid.T]
    assert targets.tolist() == pytest.approx([5, 2, -1] * 2 + [90, 40] * 2 + [-100] * 2 + [7] * 2, abs=1e-4)


def test_memory_and_frames_advance_only_with_an_agents_own_moves():
    """Rounds of any length give what the whole game's stream gives."""
    features = []
    for rollout_steps in (14, 1, 3):
        model = Still(hidden=[4], recurrent=True, frame_stack=2, normalize_observations=False)
        _, rollouts = played(Scripted, 42, model, rollout_steps=rollout_steps)
        valid = torch.cat([rollout.valid for rollout in rollouts])
        features.append(torch.cat([found.seen.features for found in model.found]).transpose(0, 1)[valid.T])
    torch.testing.assert_close(features[1], features[0])
    torch.testing.assert_close(features[2], features[0])


def test_each_learning_policy_gets_its_own_agents_steps():
    watch, rollouts = played(
        Scripted, 7, agents=Agents({"[ac]": "one", "b": "two", "d": "random"}), rollout_steps=7
    )
    assert [moves(rollouts, column) for column in range(2)] == [ON_PAPER[0], ON_PAPER[2]]
    (other,) = watch.rounds[0].others
    assert moves([other], 0) == ON_PAPER[1]
    assert watch.episodes[0].returns == {"one": -47.5, "two": 100, "random": 7}
    assert watch.episodes[0].total_reward == pytest.approx((5 + 100 - 100) / 3)


def test_self_play_learns_from_one_seat_that_is_drawn_for_each_game():
    _, (rollout,) = played(games.Higher, 200, agents=Agents(self_play=True), rollout_steps=200)
    assert rollout.valid.shape == (200, 1) and rollout.valid.all()
    assert 70 < rollout.obs["observation"].sum() < 130


def test_rewards_are_clipped_for_every_agent_and_logged_raw():
    watch, (rollout,) = played(Scripted, 7, reward_clip=2, rollout_steps=7)
    assert rollout.reward.T[rollout.valid.T].tolist() == [2, 2, -1, 2, 2, -2, 2]
    assert watch.episodes[0].total_reward == pytest.approx(3)


def test_a_mask_in_info_is_obeyed_and_a_function_may_ask_for_it():
    agents = Agents({"x_1": games.last_allowed})
    _, (rollout,) = played(Relay, 120, env_kwargs={"masked": True}, agents=agents, rollout_steps=120)
    assert set(rollout.action.flatten().tolist()) == {0, 1}


@pytest.mark.parametrize(("env", "state"), [(games.Signal, 3), (Lives, 6)])
def test_a_central_critic_reads_the_state_or_else_every_observation(env, state):
    model = rl.PPO(hidden=[4])
    _, (rollout,) = played(env, 4, model, agents=Agents(central_critic=True), rollout_steps=4)
    seen = rollout.obs["central_state"]
    assert model.critic_input.features == model.policy.features + state
    if env is Lives:
        assert seen[:, 0].tolist()[::3] == [[0, 0, 0, 1, 0, 0], [3, 0, 0, 0, 3, 2]]
    else:
        assert torch.equal(seen.argmax(-1), rollout.obs["observation"])


def test_the_seat_does_not_follow_the_games_own_draws():
    class Coin(games.Higher):
        def reset(self, seed=None, options=None):
            super().reset()
            starter = random.Random(seed).choice(self.agents)
            return {agent: int(agent == starter) for agent in self.agents}, {}

    _, (rollout,) = played(Coin, 200, agents=Agents(self_play=True), rollout_steps=200)
    assert 70 < rollout.obs["observation"].sum() < 130


def central(env, steps, **data):
    return played(
        env, steps, rl.PPO(hidden=[4]), agents=Agents(central_critic=True), rollout_steps=steps, **data
    )[1]


def test_reading_every_observation_for_the_critic_leaves_the_actors_alone():
    (rollout,) = central(Scripted, 7)
    own = replace(rollout, **{x: {"own": getattr(rollout, x)["observation"]} for x in ("obs", "next_obs")})
    assert [moves([own], column) for column in range(4)] == list(ON_PAPER.values())


@pytest.mark.parametrize(
    ("state", "final"),
    [
        (lambda self: np.float32([self.time]), 4),
        (lambda self: np.float32([self.time + 0 * len(self.agents[0])]), 3),
        (lambda self: np.float32([self.time for _ in self.agents[:1]]), 3),
    ],
)
def test_a_game_that_is_over_need_not_have_a_state(state, final):
    (rollout,) = central(variant(Lives, state=state), 4)
    assert rollout.next_obs["central_state"][:, 0, 0].tolist() == [1, 2, 3, final]


def test_a_state_that_is_no_method_is_not_called():
    assert central(variant(Lives, state={}), 4)[0].obs["central_state"].shape[-1] == 6


def test_a_mask_that_only_a_later_mover_has_is_found():
    def draw(self):
        Relay.draw(self)
        self.does, self.infos["x_1"] = {"x_0": Discrete(2), "x_1": Discrete(3)}, {"action_mask": [0, 0, 1]}

    def __init__(self):
        Relay.__init__(self)
        self.reset()

    watch, _ = played(variant(Relay, draw=draw, __init__=__init__), 12, rollout_steps=12)
    assert watch.rounds[0].others[0].action.unique().tolist() == [2]


def variant(kind, **methods):
    return type("Variant", (kind,), methods)


def forget_to_pass(self, action):
    return None if self.terminations[self.agent_selection] else Scripted.step(self, action)


def drop_everyone(self, action):
    Scripted.step(self, action)
    self.agents = [] if self.time == 2 else self.agents


def mask_late(self):
    self.masked = self.time > 1
    Relay.draw(self)


def mask_all(self):
    Relay.draw(self)
    self.infos[self.agent_selection]["action_mask"] = np.full(2, self.time < 1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (variant(Scripted, step=forget_to_pass), "selects c again after its end"),
        (variant(Scripted, step=drop_everyone), "dropped a without a last turn"),
        (variant(Scripted, MOVES=(("a", {"b": np.nan}), ("b", {}))), "the reward of b is nan"),
        (
            variant(Scripted, observe=lambda self, agent: np.zeros(2 + self.time)),
            "for b, observation has shape",
        ),
        (variant(Scripted, observe=lambda self, agent: np.full(2, [0, np.inf][self.time])), "of b holds inf"),
        (
            variant(Scripted, possible_agents=("a", "b", "c"), observe=lambda *_: np.zeros(2)),
            "d is not among",
        ),
        (variant(Relay, draw=mask_late), "for x_0, it gives an action mask, but reset"),
        (variant(Relay, draw=mask_all), "mask of x_1 allows nothing"),
    ],
)
def test_a_broken_game_is_named_with_its_agent(env, message):
    with pytest.raises(TrainingError, match=f"failed at step .*{message}"):
        played(env, 14, rollout_steps=14)


def test_a_game_must_list_its_agents():
    with pytest.raises(ConfigError, match="must list its `possible_agents`"):
        played(variant(Lives, possible_agents=()), 4)
