"""Files of arrays as people have them give the table of a clean one."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.buffers import ReplayBuffer

from lightning_rl.data.datasets import table as table_module
from lightning_rl.data.datasets.opening import open_table
from lightning_rl.envs.adapters.opening import open_spaces
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError
from tests.support.logs import assert_same, episodes, joined, saved

PARTS = episodes()
CLEAN, BLIND = joined(PARTS), joined(PARTS, ["next_observations"])
DONE = CLEAN["terminals"] | CLEAN["timeouts"]
LENGTHS = [len(part["rewards"]) for part in PARTS]


@pytest.fixture(params=[("steps.npz", 10**6), ("steps.hdf5", 48)], ids=["npz", "hdf5 in chunks"])
def read(request, monkeypatch):
    path, chunk = request.param
    monkeypatch.setattr(table_module, "CHUNK_BYTES", chunk)
    return lambda arrays, **columns: open_table(saved(arrays, path), columns=columns)


def renamed(arrays, **names):
    return {names.get(key, key): part for key, part in arrays.items() if names.get(key, key)}


def side_by_side(arrays, copies=2):
    """The first 13 + 1 steps are one copy's, and so on."""
    return {key: part.reshape(copies, -1, *part.shape[1:]).swapaxes(0, 1) for key, part in arrays.items()}


#: Two copies of 14 steps, each of which ends with an episode.
EVEN = joined(episodes((3, 5, 2, 4, 2, 6, 3, 3)))
SPELLINGS = {
    "gymnasium": renamed(BLIND, terminals="terminations", timeouts="truncations"),
    "singular": renamed(
        BLIND, observations="obs", actions="action", terminals="Terminated", timeouts="truncated"
    ),
    "dones and timeouts": renamed(BLIND, terminals=None) | {"dones": DONE.astype(np.float32)},
    "dones and terminals": renamed(BLIND, timeouts=None) | {"dones": DONE},
    "starts": renamed(BLIND, timeouts=None) | {"episode_starts": np.roll(DONE, 1)},
    "ids": renamed(BLIND, timeouts=None) | {"traj_id": np.repeat([7, 3, 9, 1, 0, 8, 2, 5], LENGTHS)},
    "ends": renamed(BLIND, timeouts=None, rewards="rews") | {"episode_ends": np.cumsum(LENGTHS)},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_usual_spellings_keep_the_episodes_apart(name, read, caplog):
    assert_same(read(SPELLINGS[name]), BLIND)
    assert "not read" not in caplog.text and "running on" not in caplog.text


def test_dones_alone_are_terminations_with_a_notice_unless_the_option_says_otherwise(read, caplog):
    arrays = renamed(CLEAN, terminals=None, timeouts=None) | {"dones": DONE}
    assert_same(read(arrays, terminals=None), CLEAN | {"terminals": DONE & False, "timeouts": DONE})
    assert "time limit" not in caplog.text
    assert_same(read(arrays), CLEAN | {"terminals": DONE})
    assert "read as terminations" in caplog.text


def test_the_option_maps_and_joins_other_keys_and_an_unread_one_is_noticed(read, caplog):
    arrays = renamed(BLIND, observations=None, actions="u", timeouts="hit_time_limit")
    arrays |= {"q/pos": BLIND["observations"][:, :2], "speed": BLIND["observations"][:, 2], "cost": DONE}
    mapping = {"observations": ["q/*", "speed"], "actions": "u"}
    assert len(read(arrays, **mapping).ends) < len(PARTS)
    assert "has hit_time_limit, which is not read. For the timeouts, name it with" in caplog.text
    assert "cost" not in caplog.text
    assert_same(read(arrays, **mapping, timeouts="hit_time_limit"), BLIND)
    parts = read(
        arrays, observations={"at": "q/pos", "fast": "speed"}, actions="u", timeouts="hit_time_limit"
    )
    assert {leaf.path: leaf.shape for leaf in parts.spaces.inputs} == {("at",): (2,), ("fast",): ()}


def test_a_file_under_d4rls_keys_may_hold_anything_else(read):
    assert_same(
        read(BLIND | {"episodes": 8, "steps": 28, "dones": DONE * 2, "state": DONE, "task": 1}), BLIND
    )
    lean = renamed(CLEAN, timeouts=None)
    assert_same(read(lean | {"episode_ends": [9, 1], "episode": [1, 2], "t": DONE}), CLEAN)


def test_each_mapping_has_its_own_place_in_the_cache():
    path = saved(CLEAN | {"cost": -CLEAN["rewards"]})
    tables = [open_table(path, columns=columns) for columns in (None, {"rewards": "cost"}, None)]
    assert [table.reward[0] / CLEAN["rewards"][0] for table in tables] == [1, -1, 1]
    assert all(table.folder.exists() for table in tables)


def with_finals(parts):
    return np.concatenate([[*part["observations"], part["next_observations"][-1]] for part in parts])


def test_one_more_observation_for_each_episode_or_in_all(read):
    assert_same(read(BLIND | {"observations": with_finals(PARTS)}), CLEAN)
    assert_same(
        read(joined(PARTS[1:2], ["next_observations"]) | {"observations": with_finals(PARTS[1:2])}), PARTS[1]
    )
    # The last is what a reset showed, so it is no successor.
    assert_same(read(BLIND | {"observations": np.vstack([BLIND["observations"], [[9, 9, 9]]])}), BLIND)
    # The log stops in mid-episode, and only that episode's last step keeps its successor.
    cut = {key: part[:-1] for key, part in BLIND.items()}
    assert_same(
        read(cut | {"observations": BLIND["observations"]}), BLIND | {"rewards": np.append(cut["rewards"], 0)}
    )


def test_imitations_trajectories():
    arrays = {"obs": with_finals(PARTS), "acts": CLEAN["actions"], "rews": CLEAN["rewards"]}
    arrays |= {
        "terminal": np.arange(8) % 2 == 0,
        "indices": np.cumsum(LENGTHS[:-1]),
        "infos": np.full(28, {}),
    }
    assert_same(open_table(saved(arrays)), CLEAN)


def test_copies_side_by_side(read, caplog):
    assert_same(read(side_by_side(EVEN)), EVEN)
    assert "is read as 14 steps of 2 copies" in caplog.text
    blind = renamed(EVEN, next_observations=None)
    arrays = side_by_side(blind)
    assert_same(read(arrays), blind)
    assert_same(read({key: x.swapaxes(0, 1) for key, x in arrays.items()}, axes=["copies", "steps"]), blind)
    assert_same(read(arrays | {"observations": arrays["observations"][[*range(14), 0]]}), blind)


def test_a_row_for_each_episode_with_padding(read):
    def padded(rows, size):
        return np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])

    arrays = {key: np.stack([padded(part[key], 6) for part in PARTS]) for key in BLIND}
    assert_same(read(arrays, axes=["episodes", "steps"]), BLIND)
    arrays["observations"] = np.stack([padded(with_finals([part]), 7) for part in PARTS])
    assert_same(read(arrays, axes=["episodes", "steps"]), CLEAN)


@pytest.mark.parametrize("copies", [1, 2])
def test_stable_baselines3s_replay_buffer(copies):
    box = gym.spaces.Box
    buffer = ReplayBuffer(28, box(-9, 9, (3,)), box(-1, 1, (1,)), "cpu", n_envs=copies)
    for obs, following, action, reward, ended, cut in zip(*side_by_side(EVEN, copies).values(), strict=True):
        buffer.add(obs, following, action, reward, ended | cut, [{"TimeLimit.truncated": x} for x in cut])
    keys = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
    assert_same(open_table(saved({key: getattr(buffer, key) for key in keys})), EVEN)


def test_gymnasiums_vector_environment_with_its_rows_for_resets(caplog):
    envs, rows = gym.make_vec("CartPole-v1", 3, "sync", max_episode_steps=12), []
    envs.action_space.seed(0)
    obs, _ = envs.reset(seed=0)
    for _ in range(60):
        following, *outcome, _ = envs.step(action := envs.action_space.sample())
        rows.append((obs, action, *outcome, obs := following))
    keys = ("observations", "actions", "rewards", "terminals", "timeouts", "next_observations")
    arrays = {key: np.stack(part) for key, part in zip(keys, zip(*rows, strict=True), strict=True)}
    real = arrays["rewards"].T != 0
    clean = {key: part.swapaxes(0, 1)[real] for key, part in arrays.items()}
    open_table(saved(arrays))
    assert "pass --data.columns.autoreset next_step" in caplog.text
    assert_same(open_table("steps.npz", columns={"autoreset": "next_step"}), clean)
    arrays["observations"] = np.concatenate([arrays["observations"], arrays.pop("next_observations")[-1:]])
    assert_same(open_table(saved(arrays), columns={"autoreset": "next_step"}), clean)


def test_an_environment_settles_what_the_second_axis_of_demonstrations_is():
    path = saved({key: side_by_side(EVEN)[key] for key in ("observations", "actions")})
    with pytest.raises(
        ConfigError, match=r"\(14, 2, 3\) .* second axis .* --data.env, or pass --data.columns.axes"
    ):
        open_table(path)
    source = EnvSource("Pendulum-v1")
    for table in (
        open_table(path, source, open_spaces(source)),
        open_table(path, columns={"axes": ["steps", "copies"]}),
    ):
        assert np.array_equal(table.obs["observation"], EVEN["observations"]) and table.ends.tolist() == [
            14,
            28,
        ]
    assert open_table(path, columns={"axes": ["steps"]}).obs["observation"].shape == (14, 2, 3)


BY_EPISODE = {key: part.reshape(9, 3, *part.shape[1:]) for key, part in joined(episodes([3] * 9)).items()}


@pytest.mark.parametrize(
    ("arrays", "columns", "message"),
    [
        (side_by_side(EVEN, 7), {}, "steps may run along either axis"),
        (BY_EPISODE, {}, "steps may run along either axis"),
        (
            BLIND | {"observations": np.zeros((31, 3))},
            {},
            "observations 31, actions 28.* one more, in all or for each",
        ),
        (
            BLIND | {"rewards": np.zeros((28, 2))},
            {},
            r"rewards must hold one value for each step, but has shape \(28, 2\)",
        ),
        (
            BLIND,
            {"axes": ["steps", "copies"]},
            "lengths differ: observations 28 × 3, actions 28 × 1, rewards 28,",
        ),
        (
            renamed(BLIND, observations="obs") | {"state": DONE},
            {},
            "observations may be obs or state. Choose",
        ),
        (
            renamed(BLIND, timeouts="episode_ends", rewards="reward"),
            {},
            "If it holds flags, name it with --data.columns.dones",
        ),
        (
            BLIND,
            {"actions": "action"},
            "--data.columns.actions names action, which it lacks. Did you mean actions",
        ),
        (BLIND, {"rewards": "t*"}, "rewards must name one array or column, but matches terminals, timeouts"),
        (CLEAN, {"observations": "*obs*", "next_observations": "next*"}, "takes next_observations for both"),
        (BLIND, {"obs": "observations"}, "--data.columns has no obs. Did you mean observations"),
        (BLIND, {"actions": True}, "--data.columns.actions must be a name, a pattern or a list"),
        (BLIND, {"axes": "copies"}, r"--data.columns.axes must be \[steps\] or \[steps, copies\] or"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_the_cause(arrays, columns, message):
    with pytest.raises(ConfigError, match=message):
        open_table(saved(arrays), columns=columns)
