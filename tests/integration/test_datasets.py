"""Recording data sets, and reading them in every format."""

import itertools
import json
import os
import shutil
import signal
import threading
import time
import tracemalloc
from pathlib import Path

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces as gs
from minari.data_collector import EpisodeBuffer
from minari.storage import remotes

from lightning_rl import BC, load_policy
from lightning_rl.core.batches import Groups, ReplayNeeds
from lightning_rl.data.datasets import cache, minari_files, opening
from lightning_rl.data.datasets import table as table_module
from lightning_rl.data.datasets.opening import open_table
from lightning_rl.data.datasets.recording import record
from lightning_rl.data.datasets.sampling import Sampler
from lightning_rl.data.datasets.splitting import hold_out_episodes
from lightning_rl.envs.adapters.opening import open_spaces
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, TrainingError
from tests.parts import Gates
from tests.support import processes
from tests.support.envs import Counter, Cue, Tagged
from tests.support.helpers import command, fit
from tests.support.offline import columns, train_offline
from tests.support.user_code import CARTPOLE

pytestmark = pytest.mark.filterwarnings("ignore:`.*` is set to None")


class Everything(gym.Env):
    """Unsorted keys, an image large enough for Minari's JPEG, text, and actions of every kind."""

    observation_space = gs.Dict(
        [
            ("z", gs.Tuple([gs.Box(-np.inf, np.inf, (2,), np.float64), gs.Discrete(4, start=-1)])),
            ("camera", gs.Box(0, 255, (32, 32, 3), np.uint8)),
            ("mission", gs.Text(4)),
        ]
    )
    action_space = gs.Dict([("turn", gs.Discrete(3, start=5)), ("push", gs.Box(2, 6, (2,)))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.show(np.zeros(2), 0), {}

    def show(self, push, turn):
        camera = np.random.default_rng(self.t).integers(256, size=(32, 32, 3), dtype=np.uint8)
        return {"z": (push.astype(float), turn), "camera": camera, "mission": "go"}

    def step(self, action):
        self.t += 1
        return self.show(action["push"], action["turn"] - 6), 1.0, False, self.t == 3, {}


def push_right(observation):
    return np.array([1.0])


def table_in(name, env):
    source = EnvSource(env)
    return open_table(name, source, open_spaces(source))


def whole(table, **options):
    return table.gather(np.arange(len(table)), 0.5, **options)


def save(path, arrays):
    if path.endswith(".npz"):
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def assert_counts_truly(table, n_step=1, stack=1):
    """A `Counter`'s observation says how its episode ends, so each transition can be checked alone."""
    batch = whole(table, n_step=n_step, stack=stack)
    seen, following = (
        part["observation"].reshape(-1, stack, 2).numpy() for part in (batch.obs, batch.next_obs)
    )
    number, step = seen[:, -1].T
    length, terminates = Counter.decode(number)
    reached = np.minimum(step + n_step, length)
    back = np.arange(stack - 1, -1, -1)
    assert (seen[..., 0] == number[:, None]).all() and (following[..., 0] == number[:, None]).all()
    assert np.array_equal(seen[..., 1], np.maximum(step[:, None] - back, 0))
    assert np.array_equal(following[..., 1], np.maximum(reached[:, None] - back, 0))
    assert np.array_equal(batch.discount, 0.5 ** (reached - step) * ~(terminates & (reached == length)))
    assert np.array_equal(
        batch.reward, sum(0.5**k * (step + k + 1) * (step + k < length) for k in range(n_step))
    )
    assert terminates.any() and not terminates.all()


# Recording.


def test_minari_loads_a_recording_with_true_ends(capsys):
    command("record random --data.env tests.support.envs:Counter --episodes 25 --output team/counter-v0")
    dataset = minari.load_dataset("team/counter-v0")
    assert list(minari.list_local_datasets()) == ["team/counter-v0"]
    assert f"25 episodes with {dataset.total_steps} steps" in capsys.readouterr().out
    assert len({episode.observations[0, 0] for episode in dataset}) > 20
    for episode in dataset:
        length, terminates = Counter.decode(int(episode.observations[0, 0]))
        assert episode.observations[:, 1].tolist() == list(range(length + 1))
        assert episode.rewards.tolist() == list(range(1, length + 1))
        assert episode.terminations.tolist() == [False] * (length - 1) + [terminates]
        assert episode.truncations.tolist() == [False] * (length - 1) + [not terminates]


def test_a_mix_records_each_policy_with_its_share_and_noise():
    command(
        "record '{policy: random, sticky: 0.8}' "
        "'{policy: tests.integration.test_datasets:push_right, share: 2}' "
        "'{policy: tests.integration.test_datasets:push_right, noise: 0, epsilon: 0.3}' --noise 0.1 "
        "--data.env Pendulum-v1 --data.time_limit 100 --episodes 8 --output mix"
    )
    dataset = minari.MinariDataset("mix/data")
    assert dataset.recover_environment().spec.max_episode_steps == 100
    sticky, noisy, erratic = np.split(np.array([episode.actions[:, 0] for episode in dataset]), [2, 6])
    assert (np.diff(sticky) == 0).mean() == pytest.approx(0.8, abs=0.1) and np.abs(sticky).max() <= 2
    assert (noisy.mean(), noisy.std()) == pytest.approx((1, 0.2), abs=0.04)  # The bounds are ±2.
    assert (erratic != 1).mean() == pytest.approx(0.3, abs=0.1)


def test_a_run_is_recorded_in_its_own_environment_and_a_seed_repeats():
    fit(f"{CARTPOLE} --steps 32 --model.frame_stack 2 --data.time_limit 7")
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        command(f"record run --episodes 3 --output {name} --seed {seed}")
    a, b, c = (open_table(name).fingerprint for name in "abc")
    assert a == b != c
    policy = load_policy("run")
    for episode in minari.MinariDataset("a/data"):
        assert len(episode) == 7 and episode.truncations[-1]
        state = None
        for observation, action in zip(episode.observations, episode.actions, strict=False):
            expected, state = policy.predict(observation, state)
            assert action == expected
    with pytest.raises(ConfigError, match=r"The policy takes .* but the environment has"):
        command("record run --data.env Acrobot-v1 --output d")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("random", "Name an environment"),
        ("random --data.env CartPole-v1 --noise 0.1", "use --epsilon"),
        ("random --data.env CartPole-v1 --epsilon 2", "--epsilon must be between 0 and 1"),
        ("random random random --data.env CartPole-v1 --episodes 2", "too few"),
        ("'{policy: random, shares: 2}' --data.env CartPole-v1", "Did you mean share"),
        (
            "tests.integration.test_datasets:push_right --data.env LightningRL/Point-v0",
            "must map an observation to an",
        ),
    ],
)
def test_a_refused_recording_leaves_nothing(line, message):
    with pytest.raises(ConfigError, match=message):
        command(f"record {line} --output new")
    assert not list(Path().glob("*new*"))


def test_recording_never_replaces_and_a_failure_leaves_no_half():
    before = record("kept", Counter, episodes=3).total_steps
    with pytest.raises(ConfigError, match="kept exists"):
        record("kept", Counter, episodes=9)
    assert minari.MinariDataset("kept/data").total_steps == before
    with pytest.raises(TrainingError, match=r"Recording in .* failed: .*no luck"):
        record("broken", lambda: Tagged(fail_at=15), episodes=200)
    assert not Path("broken").exists()


def test_nested_observations_images_and_actions_survive_the_trip_exactly():
    dataset = record("everything", Everything, episodes=4)
    assert all(dataset.action_space.contains({k: v[0] for k, v in e.actions.items()}) for e in dataset)
    batch = whole(table_in("everything", Everything))
    # The environment shows the action that it got. Flat actions are ±1 for the numbers, then an index.
    assert torch.allclose(batch.next_obs["z_0"], 4 + 2 * batch.action[:, :2])
    assert torch.equal(batch.next_obs["z_1"], batch.action[:, 2].long() - 1)
    shown = Everything()
    shown.t = 3
    assert np.array_equal(batch.next_obs["camera"][2], shown.show(np.zeros(2), 0)["camera"])
    for env in (Everything, None):
        assert train_offline(BC(hidden=[4], batch_size=4), "everything", 2, env=env).model.clock.updates == 2


def test_action_masks_are_kept_and_obeyed():
    taxi = next(name for name in gym.registry if name.startswith("Taxi-"))
    record("taxi", taxi, episodes=2, max_steps=30)
    batch = whole(open_table("taxi"))
    assert not batch.obs["action_mask"].all()
    assert batch.obs["action_mask"].gather(1, batch.action.long()).all()
    record("blind", EnvSource(taxi, action_masks=False), episodes=1, max_steps=5)
    with pytest.raises(
        ConfigError, match=r"lacks the environment's action masks\. Pass --data\.action_masks"
    ):
        table_in("blind", taxi)


# Reading.


@pytest.fixture
def counted():
    return record("counter", Counter, episodes=30)


@pytest.mark.parametrize(("n_step", "stack"), [(1, 1), (3, 1), (2, 3)])
def test_transitions_stay_within_their_episode(counted, n_step, stack):
    assert_counts_truly(table_in("counter", Counter), n_step, stack)


@pytest.mark.parametrize("path", ["steps.npz", "steps.hdf5"])
@pytest.mark.parametrize("chunk", [12, 60, 10**6])
def test_files_with_d4rl_keys_equal_the_minari_set(counted, path, chunk, monkeypatch):
    monkeypatch.setattr(table_module, "CHUNK_BYTES", chunk)
    arrays, expected = columns(counted), table_in("counter", Counter).fingerprint
    assert table_in(save(path, arrays), Counter).fingerprint == expected
    del arrays["timeouts"]  # Then a truncation shows as a break between successive rows.
    arrays["rewards"] = arrays["rewards"][:, None]
    assert table_in(save(path, arrays), Counter).fingerprint == expected


@pytest.mark.parametrize("chunk", [12, 60, 10**6])
def test_without_next_observations_a_truncated_episode_loses_only_its_last_step(counted, chunk, monkeypatch):
    monkeypatch.setattr(table_module, "CHUNK_BYTES", chunk)
    arrays = columns(counted)
    del arrays["next_observations"]
    table = open_table(save("steps.npz", arrays))
    batch, kept = whole(table), ~arrays["timeouts"]
    assert np.array_equal(batch.obs["observation"], arrays["observations"][kept])
    assert np.array_equal(batch.discount == 0, arrays["terminals"][kept])
    ongoing = batch.discount > 0
    assert (batch.next_obs["observation"] - batch.obs["observation"])[ongoing].unique(dim=0).tolist() == [
        [0, 1]
    ]
    assert len(table.ends) == sum(len(e) > 1 or e.terminations[-1] for e in counted)


def test_spaces_are_inferred_where_there_is_no_environment(caplog):
    rows = np.arange(6)
    arrays = {
        "observations/camera": np.zeros((6, 8, 8, 3), np.uint8),
        "observations/cell": rows,
        "actions": np.stack([rows / 10, -rows], 1),
        "rewards": rows,
        "terminals": rows % 3 == 2,
    }
    spaces = open_table(save("steps.hdf5", arrays)).spaces
    assert spaces.observation.space == gs.Dict(
        camera=gs.Box(0, 255, (8, 8, 3), np.uint8), cell=gs.Discrete(6)
    )
    assert spaces.action.space == gs.Box(np.float32([-1, -5]), np.float32([1, 5]))
    assert "neither timeouts nor next_observations" in caplog.text


def spoil(key, index, value):
    def change(arrays):
        arrays[key] = arrays[key].astype(float)
        arrays[key][index] = value

    return change


FAULTS = {
    "it lacks actions. It has next_obs": lambda a: a.pop("actions"),
    "lengths differ: .*actions 11, ": lambda a: a.update(actions=a["actions"][:-1]),
    "the reward is nan in episode 1, step 3,": spoil("rewards", 7, np.nan),
    "the observation is inf in episode 2, step 0,": spoil("observations", (8, 1), np.inf),
    "the next observation is 1e.300 in episode 0, step 3,": spoil("next_observations", (3, 0), 1e300),
    "the action is 2 in episode 0, step 1, but its space has 0 to 1": spoil("actions", 1, 2),
    "the action is 0.5 in episode 0, step 0, but its space holds int64": spoil("actions", 0, 0.5),
    "terminals must hold one 0 or 1": spoil("terminals", 0, np.nan),
    r"the action has shape \(2,\), and should have \(\)": lambda a: a.update(actions=np.zeros((12, 2))),
    "rewards holds object": lambda a: a.update(rewards=np.array([None] * 12)),
    "it has no steps": lambda a: a.update({key: part[:0] for key, part in a.items()}),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_file_is_refused_with_the_cause(message, monkeypatch):
    monkeypatch.setattr(table_module, "CHUNK_BYTES", 72)
    arrays = columns(record("data", EnvSource("CartPole-v1", time_limit=4), episodes=3))
    FAULTS[message](arrays)
    with pytest.raises(ConfigError, match=f"Cannot use the data set bad.npz: .*{message}"):
        table_in(save("bad.npz", arrays), "CartPole-v1")
    assert not list(cache.cache_root().glob("tables/*"))


def test_what_is_no_data_set_or_does_not_fit_is_refused(counted):
    Path("notes.npz").write_text("observations")
    Path("cut.hdf5").write_bytes(Path(save("whole.hdf5", columns(counted))).read_bytes()[:2000])
    shutil.copytree("counter", "ragged")
    with h5py.File("ragged/data/main_data.hdf5", "a") as file:
        file["episode_4/actions"].resize((9,))
    for name, env, message in [
        ("countr", Counter, "is not a file, a folder or a Minari id .* Did you mean counter"),
        ("notes.npz", Counter, "neither a whole .npz file nor an HDF5 file"),
        ("cut.hdf5", Counter, "cut.hdf5: OSError"),
        (".", Counter, "without Minari's data/metadata.json"),
        ("counter/data/main_data.hdf5", Counter, "Name the folder"),
        ("ragged", Counter, r"episode 4 has \d rewards, so actions should have \d rows, but has 9"),
        ("counter", "CartPole-v1", r"it has Box\(0.0, inf, \(2,\).* but the environment has Box"),
        ("whole.hdf5", "CartPole-v1", r"the observation has shape \(2,\), and should have \(4,\)"),
        ("whole.hdf5", Everything, "it lacks observations/z/0"),
        ({"episode": 3}, Counter, "Did you mean episodes"),
        ({"episodes": 2.5}, Counter, "must be a whole number"),
        ({"policies": [push_right]}, Counter, "by import path"),
    ]:
        with pytest.raises(ConfigError, match=message):
            table_in(name, env)


def test_actions_beyond_their_bounds_are_clipped_aloud(caplog):
    arrays = columns(record("data", "Pendulum-v1", episodes=1, max_steps=5))
    arrays["actions"][:3, 0] = 2, 3, -1
    assert table_in(save("wide.npz", arrays), "Pendulum-v1").action[:3, 0].tolist() == [1, 1, -0.5]
    assert "1 actions of wide.npz are outside" in caplog.text


def minari_made(name, data_format="hdf5"):
    """As Minari's own writer makes one: lists of steps, and JPEG images."""
    frames = [np.full((32, 32, 3), 50 * step, np.uint8) for step in range(4)]
    ends = {"terminations": [False] * 3, "truncations": [False, False, True]}
    episode = EpisodeBuffer(observations=frames, actions=[0, 1, 0], rewards=[1.0, 2.0, 3.0], **ends)
    spaces = {"observation_space": gs.Box(0, 255, (32, 32, 3), np.uint8), "action_space": gs.Discrete(2)}
    minari.create_dataset_from_buffers(name, [episode, episode], data_format=data_format, **spaces)


@pytest.mark.filterwarnings("ignore:env_spec is None")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_sets_that_minari_wrote_are_read(data_format):
    minari_made("theirs-v0", data_format)
    batch = whole(open_table("theirs-v0"))
    assert batch.next_obs["observation"][:, 0, 0, 0].tolist() == [50, 100, 150] * 2
    assert batch.reward.tolist() == [1, 2, 3] * 2 and batch.discount.tolist() == [0.5] * 6


def test_a_missing_id_is_downloaded_once_and_a_broken_download_again(monkeypatch):
    record("shelf/counter-v0", Counter, episodes=3)
    shelf, downloads = Path(shutil.move(os.environ["MINARI_DATASETS_PATH"], "remote")), []

    class Shelf:
        """Stands in for Minari's server."""

        def __init__(self, name, token): ...

        def list_datasets(self, prefix):
            return [name for name in ["shelf/counter-v0"] if name.startswith(prefix)]

        def get_dataset_metadata(self, name):
            return minari.dataset.minari_storage.MinariStorage.read_raw_metadata(shelf / name / "data")

        def download_namespace_metadata(self, namespace, path): ...

        def list_namespaces(self):
            return ["shelf"]

        def download_dataset(self, name, path):
            downloads.append(name)
            shutil.copytree(shelf / name, path / name, dirs_exist_ok=True)
            if len(downloads) == 1:
                (path / name / "data" / "main_data.hdf5").write_bytes(b"")
                raise ConnectionError("cut off")

    monkeypatch.setitem(remotes._registry, "shelf", lambda: Shelf)
    monkeypatch.setenv("MINARI_REMOTE", "shelf://local")
    with pytest.raises(ConfigError, match=r"could not download it \(cut off\)"):
        open_table("shelf/counter-v0")
    assert [len(open_table("shelf/counter-v0").ends) for _ in range(2)] == [3, 3]
    assert len(downloads) == 2
    with pytest.raises(ConfigError, match=r"no data set shelf/conter-v0 .* Did you mean shelf/counter-v0"):
        open_table("shelf/conter-v0")


def test_a_recording_outlives_a_killed_download_of_its_name():
    minari_files.download_mark("counter-v0").touch()
    record("counter-v0", Counter, episodes=3)
    assert not minari_files.download_mark("counter-v0").exists()


def test_a_data_set_cannot_have_its_environment_imported():
    record("foreign", "CartPole-v1", episodes=2)
    path = Path("foreign/data/metadata.json")
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(ConfigError, match="lacks action_space"):
        open_table("foreign")


def test_a_file_keeps_its_episodes_in_mixed_precision_and_says_when_its_rows_are_shuffled(caplog):
    arrays = columns(record("swings", "Pendulum-v1", episodes=2, max_steps=20))
    names = {"tasks": ["é"] * 20 + ["b"] * 20, "observations": arrays["observations"].astype(np.float16)}
    table = open_table(save("mixed.hdf5", arrays | names))
    assert table.ends.tolist() == [20, 40] and table.tasks == ["é", "b"] and "one step" not in caplog.text
    open_table(save("shuffled.npz", {key: part[::-1] for key, part in arrays.items()}))
    assert "episodes of one step" in caplog.text


def test_a_policy_with_guessed_bounds_acts_alike_in_an_environment_or_says_why_not(caplog):
    arrays = columns(record("swings", "Pendulum-v1", episodes=1, max_steps=20))
    save("halves.npz", arrays | {"actions": np.full((20, 1), 0.5, np.float32)})
    fit("--model BC --model.hidden [8] --data.dataset halves.npz --steps 10")
    assert "holds no action bounds" in caplog.text
    command("evaluate run --data.env Pendulum-v1 --episodes 1 --mlflow.enabled false")
    (episode,) = record("again", "Pendulum-v1", [load_policy("run")], episodes=1, max_steps=5)
    assert episode.actions.ravel() == pytest.approx(
        load_policy("run").predict(episode.observations[:-1])[0].ravel()
    )
    online = "--model AWAC --model.hidden [8] --data.env Pendulum-v1 --steps 1 --eval.every 0"
    fit(f"{online} --init_from run --init_weights 'policy.*'", "online")
    assert "the same weights now give other actions" in caplog.text


@pytest.mark.parametrize("path", ["large.npz", "large.hdf5"])
def test_a_large_set_is_never_in_memory(path, monkeypatch):
    monkeypatch.setattr(table_module, "CHUNK_BYTES", 2**19)
    obs, rows = np.zeros((20_000, 512), np.float32), np.arange(20_000)
    obs[:, 0] = rows
    ends = {"terminals": rows % 100 == 99, "timeouts": rows < 0}
    save(path, {"observations": obs, "actions": rows % 2, "rewards": rows, **ends})
    tracemalloc.start()
    try:
        table = open_table(path)
        (batch,) = Sampler(table, np.arange(200), ReplayNeeds(64, 0.9), seed=0).batches(1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < obs.nbytes / 8
    assert torch.equal(batch.obs["observation"][:, 0], batch.reward) and batch.reward.max() > 15_000


# Drawing.


def test_steps_are_drawn_uniformly_and_never_from_the_other_side_of_the_split(counted):
    table = open_table("counter")
    held = hold_out_episodes(table, 0.2, evaluated=False)
    assert held.sum() == 6
    for side in (held, ~held):
        (batch,) = Sampler(table, np.flatnonzero(side), ReplayNeeds(30_000, 1.0), seed=0).batches(1)
        drawn, counts = batch.obs["observation"].unique(dim=0, return_counts=True)
        own = table.obs["observation"][np.repeat(side, table.ends - table.starts)]
        assert np.array_equal(drawn, np.unique(own, axis=0))
        assert counts.max() < 1.5 * counts.min()


def test_a_group_is_one_episode(counted):
    needs = ReplayNeeds(5, 1.0, groups=Groups(7, "episode"))
    batches = list(Sampler(open_table("counter"), np.arange(10, 20), needs, seed=0).batches(20))
    number, step = torch.cat([batch.obs["observation"] for batch in batches]).unbind(-1)
    assert (
        batches[0].reward.shape == (7, 5) and (number == number[:, :1]).all() and (step != step[:, :1]).any()
    )
    assert set(number[:, 0].tolist()) == {counted[index].observations[0, 0] for index in range(10, 20)}


# The cache.

RECIPE = {"episodes": 4, "policies": [{"policy": "random", "epsilon": 0.5}]}


def test_a_recipe_is_recorded_once_for_all_who_ask_at_once(monkeypatch):
    calls, original = [], opening.record_into

    def slowly(*args, **options):
        calls.append(time.sleep(0.2))
        original(*args, **options)

    monkeypatch.setattr(opening, "record_into", slowly)
    tables = []
    threads = [
        threading.Thread(target=lambda: tables.append(open_table(RECIPE, EnvSource(Counter))))
        for _ in range(3)
    ]
    for action, thread in itertools.product(("start", "join"), threads):
        getattr(thread, action)()
    assert len(calls) == 1 and len(tables) == 3 and len({table.folder for table in tables}) == 1
    assert tables[0].folder.is_relative_to(os.environ["LIGHTNING_RL_CACHE"])
    others = [
        open_table(RECIPE | {"seed": 1}, EnvSource(Counter)),
        open_table(RECIPE, EnvSource(Counter, {"longest": 2})),
    ]
    assert len({table.fingerprint for table in (tables[0], *others)}) == 3


def die_while_recording(root):
    os.environ["LIGHTNING_RL_CACHE"] = root
    processes._before_call(Counter, "step", 9, lambda: os.kill(os.getpid(), signal.SIGKILL))
    open_table(RECIPE, EnvSource(Counter))


def test_a_kill_while_recording_costs_only_time():
    process = processes.start(die_while_recording, str(cache.cache_root()))
    process.join()
    assert process.exitcode == -signal.SIGKILL and list(cache.cache_root().glob("recorded/.*.partial"))
    assert len(open_table(RECIPE, EnvSource(Counter)).ends) == 4
    assert not list(cache.cache_root().glob("recorded/.*.partial"))


def test_a_changed_file_is_read_again_and_a_damaged_copy_is_named(counted):
    arrays = columns(counted)
    old = open_table(save("steps.npz", arrays))
    new = open_table(save("steps.npz", arrays | {"rewards": -arrays["rewards"]}))
    assert np.array_equal(new.reward, -old.reward) and not old.folder.exists()
    (new.folder / "action").write_bytes(b"1234")
    with pytest.raises(ConfigError, match=f"damaged. Delete {new.folder}"):
        open_table("steps.npz")


def test_a_cache_that_cannot_be_written_says_how_to_move_it(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("LIGHTNING_RL_CACHE", "file")
    with pytest.raises(ConfigError, match=r"Cannot write .* LIGHTNING_RL_CACHE moves the cache"):
        open_table(RECIPE, EnvSource(Counter))


@pytest.mark.parametrize(
    "keys", [("arm/angle", "arm/speed"), (0, 1), (0, "0"), ("", "."), ("%0", 0), ("long" * 99, "b")]
)
def test_any_key_survives_being_recorded(keys):
    box = gym.spaces.Box(0, 9, (1,))
    space = gym.spaces.Dict([(keys[0], box), (keys[1], gym.spaces.Tuple([gym.spaces.Text(3), box]))])
    shown = {keys[0]: np.float32([1]), keys[1]: ("go", np.float32([2]))}
    assert len(list(record("data", lambda: Cue(space, [shown] * 2), episodes=2))) == 2
    table = open_table("data")
    read = {leaf.path: table.obs[leaf.name][0, 0] for leaf in table.spaces.inputs}
    assert read == {(keys[0],): 1, (keys[1], 1): 2}


def test_choices_and_categories_may_start_below_0():
    moves = np.array([[-1, 0], [1, -3], [0, 2]])
    arrays = {
        "observations": moves[:, 0] * 2,
        "actions": moves,
        "rewards": np.zeros(3),
        "terminals": np.ones(3),
    }
    table = open_table(save("steps.npz", arrays))
    assert table.spaces.observation.space == gym.spaces.Discrete(5, start=-2)
    assert table.spaces.action.space == gym.spaces.MultiDiscrete([3, 6], start=[-1, -3])
    assert table.action.tolist() == [[0, 3], [2, 0], [1, 5]]


def test_a_flat_mask_of_another_recorder_follows_the_order_in_which_it_wrote_the_keys():
    record("data", Gates, episodes=2)
    metadata = json.loads((path := Path("data/data/metadata.json")).read_text())
    del metadata["lightning_rl_spaces"]
    path.write_text(json.dumps(metadata))
    table = table_in("data", lambda: Gates(flipped=True))
    open_ = np.stack([part.argmax(1) for part in np.split(table.obs["action_mask"], [4], 1)], 1)
    assert np.array_equal(open_, table.action)


def test_recipes_whose_wrappers_have_no_name_are_not_taken_for_one():
    with pytest.raises(ConfigError, match="cached by its text"):
        open_table(RECIPE, EnvSource(Counter, wrappers=[lambda env: env]))
