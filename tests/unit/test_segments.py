"""Saving only what has changed in a replay. The reference is always the whole `state_dict`."""

import contextlib
import copy
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from lightning_rl.core.batches import ReplayNeeds, Rollout
from lightning_rl.data.replay import shelf
from lightning_rl.data.replay.sequences import SequenceReplay
from lightning_rl.data.replay.shelf import Shelf
from lightning_rl.data.replay.transitions import Replay
from lightning_rl.errors import CheckpointError
from lightning_rl.functional.tensors import move
from lightning_rl.runs import segments
from lightning_rl.spaces import Layout, Spaces
from tests.support.pretend_gpu import CUDA, pretend_gpu

FOLDER, ENVS, FRAME, LATENT = Path("replay"), 3, 1000, 50
SPACES = Spaces(Layout(gym.spaces.Box(0, 255, (FRAME,), np.uint8)), Layout(gym.spaces.Box(-1, 1, (1,))))
NEEDS = {
    "uniform": ReplayNeeds(4, 0.9),
    "prioritised": ReplayNeeds(4, 0.9, priority=(0.6, 0.4)),
    "sequences": ReplayNeeds(2, 0.9, length=3, latent_size=LATENT),
}


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr(shelf, "SEGMENT_BYTES", 10 * FRAME)
    monkeypatch.setattr("os.fsync", lambda _: None)
    torch.manual_seed(0)


def make(kind, capacity=90, device=None):
    if kind == "sequences":
        return SequenceReplay(SPACES, NEEDS[kind], capacity, ENVS, device=device)
    return Replay(SPACES, NEEDS[kind], capacity, ENVS, stack=2, device=device)


def play(replay, steps, updates=2, end_chance=0.2):
    """Noise, so that any cell which is missed shows."""

    def chance(share):
        return torch.rand(steps, ENVS) < share

    def frames():
        return {"observation": torch.randint(256, (steps, ENVS, FRAME), dtype=torch.uint8)}

    ended, valid = chance(end_chance), chance(0.9)
    parts = frames(), torch.rand(steps, ENVS, 1), torch.rand(steps, ENVS), frames()
    parts = move((*parts, ended, torch.zeros_like(ended), ended.roll(1, 0), valid), replay.device)
    replay.extend(Rollout(*parts, {}, recorded={"latent": torch.rand(steps, ENVS, LATENT).to(replay.device)}))
    for drawn in replay.draw(updates, 0.0):
        if replay.needs.priority or replay.needs.length:
            replay.write_back(drawn.rows, torch.rand(4 if replay.needs.priority else (3, 2, LATENT)))


def plan(replay, folder=FOLDER):
    return replay.state_dict(planned := Shelf(folder)), planned


def write(planned):
    """Returns the bytes written."""
    for name, content in planned.unwritten.items():
        segments.write(planned.folder, name, content())
    segments.prune(planned.folder, planned.names)
    return sum((planned.folder / name).stat().st_size for name in planned.unwritten)


def whole(replay):
    return copy.deepcopy(replay.state_dict())


def assert_holds(replay, expected):
    torch.testing.assert_close(move(replay.state_dict(), "cpu"), move(expected, "cpu"), rtol=0, atol=0)


@pytest.mark.parametrize("device", [None, CUDA], ids=["cpu", "gpu"])
@pytest.mark.parametrize("kind", NEEDS)
def test_each_save_holds_the_replay_as_it_was_whatever_happens_before_it_is_written(kind, device):
    rng = np.random.default_rng(0)
    with pretend_gpu() if device else contextlib.nullcontext():
        play(replay := make(kind, device=device), 6)
        for number in range(14):
            expected, (state, planned) = whole(replay), plan(replay)
            if number % 2:
                replay.cut(np.arange(ENVS))
            if steps := int(rng.choice([0, 1, 2, 7, 40])):  # The last is more than the ring.
                play(replay, steps)
            write(planned)
            (restored := make(kind, device=device)).load_state_dict(state, Shelf(FOLDER))
            assert_holds(restored, expected)
            if number % 5 == 4:  # Go on as a resumed run.
                replay = restored


@pytest.mark.parametrize("kind", NEEDS)
def test_the_bytes_written_go_by_the_new_steps_also_after_a_resume(kind):
    play(replay := make(kind, 3000), 1200, end_chance=0)
    state, planned = plan(replay)
    assert write(planned) > 2500 * FRAME
    (replay := make(kind, 3000)).load_state_dict(state, Shelf(FOLDER))
    priorities = 4 * 3000 * (kind == "prioritised")
    for steps in (20, 100, 20):
        play(replay, steps, end_chance=0)
        assert 0.8 < (write(plan(replay)[1]) - priorities) / (steps * ENVS * FRAME) < 1.2


@pytest.mark.parametrize(("kind", "steps"), [("uniform", 7), ("sequences", 1)])
def test_the_disk_holds_little_more_than_the_replay(kind, steps):
    def rows(listing):
        return sum(count for _, count in listing)

    play(replay := make(kind, 300), 150)
    for _ in range(40):
        play(replay, steps, updates=8)
        state, planned = plan(replay)
        write(planned)
        assert rows(state["steps"] if kind == "sequences" else state["frames"]["cells"]) <= 1.5 * 306
    assert segments.names_in(FOLDER) == set(planned.names)
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 1.5 * replay.filled_bytes


@pytest.mark.parametrize("kind", NEEDS)
@pytest.mark.parametrize("source", ["a whole checkpoint", "another folder", "deleted segments"])
def test_what_the_folder_lacks_is_written_at_the_next_save(kind, source):
    play(first := make(kind), 40)
    state, planned = plan(first)
    write(planned)
    replay = make(kind)
    if source == "a whole checkpoint":
        replay.load_state_dict(whole(first))
    else:
        replay.load_state_dict(state, Shelf(FOLDER, borrowed=source == "another folder"))
    for name in planned.names[::2]:  # A folder's own copy of another's segment is not trusted.
        (FOLDER / name).unlink() if source == "deleted segments" else (FOLDER / name).write_bytes(b"")
    state, planned = plan(replay)
    write(planned)
    (restored := make(kind)).load_state_dict(state, Shelf(FOLDER))
    assert_holds(restored, whole(first))


def test_neither_saving_nor_resuming_makes_a_second_copy():
    play(replay := make("uniform", 3000), 1000, end_chance=0)
    restored = make("uniform", 3000)
    tracemalloc.start()  # It sees NumPy's arrays.
    try:
        state, planned = plan(replay)
        write(planned)
        restored.load_state_dict(state, Shelf(FOLDER))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 10 * FRAME < peak < replay.filled_bytes / 3


def test_a_segment_that_is_not_as_it_was_written_is_refused():
    play(replay := make("uniform"), 40)
    state, planned = plan(replay)
    write(planned)
    path, other = (FOLDER / name for name, _ in state["frames"]["cells"][:2])
    good = path.read_bytes()
    assert other.stat().st_size == len(good)
    for content in (good[:-9], good[:500] + b"flip" + good[504:], other.read_bytes(), None):
        path.write_bytes(content) if content else path.unlink()
        with pytest.raises(
            CheckpointError, match=f"{path} is {'damaged' if content else 'missing'}.*init_from"
        ):
            make("uniform").load_state_dict(state, Shelf(FOLDER))


def test_names_do_not_lead_out_of_the_folder_and_other_files_in_it_stay():
    segments.write(Path(), name := segments.new_name(), [np.arange(3)])
    FOLDER.mkdir()
    for escape in (f"../{name}", str(Path(name).resolve())):
        with pytest.raises(CheckpointError, match="not the name of"):
            segments.read(FOLDER, escape, 3, [np.arange(0)])
    for file in ("notes.txt", name, f".{name}.partial"):
        (FOLDER / file).touch()
    segments.prune(FOLDER, keep=())
    assert segments.names_in(FOLDER) == {"notes.txt"}
