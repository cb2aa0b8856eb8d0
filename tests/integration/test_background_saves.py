"""Runs whose replay is saved in segments, while they go on."""

import errno
import itertools
import os
import shutil
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import lightning_rl as rl
from lightning_rl.data.replay import shelf
from lightning_rl.errors import CheckpointError
from lightning_rl.runs import segments
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.pending_save import PendingSave
from tests.support.helpers import command, fit, same_weights, train
from tests.support.kills import until
from tests.support.processes import PATIENCE, Process, _before_call, signal_in_round
from tests.support.ranks import assert_equal_weights, learned, on_two_ranks
from tests.support.resuming import fit_with, stop_at
from tests.support.user_code import REPLAY, StopAt, Watch, points

RUN = RunFolder("run")
LOWERED = {"INLINE_BYTES": 1000, "SEGMENT_BYTES": 1000}
PACE = "--data.env CartPole-v1 --steps 240 --checkpoint.every 40 --eval.every 50 --log.every 30"
DQN = f"--model DQN {REPLAY} {PACE} --model.prioritized true --model.frame_stack 2"
DREAMER = (
    f"--model DreamerV3 {PACE} --model.batch_size 2 --model.length 4 --model.horizon 1 --model.deter 8 "
    "--model.hidden 2 --model.layers 1 --model.latents 1 --model.classes 2 --model.bins 3 --report.every 0 "
    "--data.num_envs 2 --data.rollout_steps 5 --data.warmup_steps 20 --data.buffer_size 100 "
    "--ratio.updates_per_step 0.1 --eval.episodes 1 --eval.max_steps 30"
)


@pytest.fixture(autouse=True)
def lowered():
    with mock.patch.multiple(shelf, **LOWERED):
        yield


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """It is made before the threshold is lowered, and so saves the plain way."""
    folder = fit(DQN, tmp_path_factory.mktemp("reference"))
    assert not folder.segments.exists()
    return folder


def saved_step(path=RUN.last):
    return read_checkpoint(path)["step"]


def named(checkpoint):
    """The segments of each rank."""
    states = read_checkpoint(checkpoint)["EnvDataModule"]["ranks"]
    return [set(segments.NAME.findall(str(state["replay"]))) for state in states]


def assert_ends_like(folder, reference):
    assert same_weights(folder, reference) and points(folder) == points(reference)
    assert saved_step(folder.best) == saved_step(reference.best)
    assert {path.name for path in folder.last.parent.iterdir()} == {"last.ckpt", "best.ckpt", "replay"}
    assert [segments.names_in(folder.segments)] == named(folder.last)


def test_a_moved_run_resumes_exactly_and_keeps_the_segments_that_it_has(reference):
    stop_at(130, DQN)
    moved = RunFolder(shutil.move("run", "moved"))
    before = {path: path.stat().st_mtime_ns for path in moved.segments.iterdir()}
    fit_with("--run_dir moved", StopAt(140))
    kept = [path for path in before if path.exists()]
    assert len(kept) > len(before) / 2 and all(path.stat().st_mtime_ns == before[path] for path in kept)
    assert_ends_like(fit("", "moved"), reference)


def test_a_world_model_resumes_exactly():
    stop_at(130, DREAMER)
    assert_ends_like(fit(DREAMER), fit(DREAMER, "reference"))


def test_training_goes_on_and_laps_the_ring_while_a_save_is_written(reference, monkeypatch):
    go, write = threading.Event(), segments.write
    monkeypatch.setattr(segments, "write", lambda *args: (go.wait(PATIENCE), write(*args)))

    def look(dqn):
        if dqn.clock.step == 230:
            assert saved_step() == 0
            go.set()
            until(lambda: saved_step() == 120)  # With no help from the training thread.
            raise KeyboardInterrupt

    with pytest.raises(SystemExit):
        fit_with(f"{DQN} --checkpoint.every 120 --eval.every 0", Watch(look))
    assert same_weights(fit(""), reference)


def die():
    os.killpg(0, signal.SIGKILL)


def kill_in_third(moment):
    """The third save in the background is that of step 120."""
    vars(shelf).update(LOWERED)
    owner, name, count = {
        "before its segments": (segments, "write", 1),
        "among its segments": (os, "replace", 3),
        "before it counts": (PendingSave, "_commit", 1),
        "before it tidies": (segments, "prune", 1),
    }[moment]
    _before_call(PendingSave, "_work", 3, lambda: _before_call(owner, name, count, die))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("moment", "survivor"),
    [
        ("before its segments", 80),
        ("among its segments", 80),
        ("before it counts", 80),
        ("before it tidies", 120),
    ],
)
def test_a_run_that_is_killed_in_a_save_ends_as_if_left_alone(moment, survivor, reference):
    outcome = Process(f"{DQN} --mlflow.enabled false --run_dir run", kill_in_third, moment).wait()
    assert (outcome.code, saved_step()) == (-signal.SIGKILL, survivor), outcome.output
    assert_ends_like(fit(DQN), reference)


def terminate_in_round(number):
    vars(shelf).update(LOWERED)
    signal_in_round(signal.SIGTERM, number)


@pytest.mark.heavy
def test_the_save_at_a_signal_is_waited_for(reference):
    outcome = Process(f"{DQN} --mlflow.enabled false --run_dir run", terminate_in_round, 13).wait()
    assert (outcome.code, saved_step()) == (128 + signal.SIGTERM, 130), outcome.output
    assert_ends_like(fit(DQN), reference)


def test_a_new_best_waits_for_the_save_before_it(monkeypatch):
    """Else a kill could leave that save with neither its own best nor the one that was set aside."""
    finished, go, write = PendingSave.finished, threading.Event(), segments.write
    monkeypatch.setattr(segments, "write", lambda *args: (go.wait(PATIENCE), write(*args)))
    monkeypatch.setattr(
        PendingSave, "finished", lambda self, wait: (wait and go.set(), finished(self, wait))[1]
    )
    watch = Watch(lambda dqn: dqn.clock.step > 50 and [saved_step(x) for x in (RUN.last, RUN.saved_best)])
    line = f"{DQN} --data.env tests.support.user_code:Scripted --data.warmup_steps 40"  # Every score ties.
    stop_at(60, line, watch)
    assert watch.seen[60] == [40, 0]


def test_a_full_disk_fails_the_run_and_leaves_the_previous_checkpoint_with_nothing_else(reference):
    stop_at(80, DQN)
    before, sync, calls = segments.names_in(RUN.segments), os.fsync, itertools.count()

    def fill(handle):
        if threading.current_thread().name == "checkpoint" and next(calls) == 2:
            raise OSError(errno.ENOSPC, "full")
        sync(handle)

    with mock.patch("os.fsync", fill), pytest.raises(CheckpointError, match=r"No space left.* is whole"):
        fit(DQN)
    assert (saved_step(), segments.names_in(RUN.segments), RUN.staged.exists()) == (80, before, False)
    assert_ends_like(fit(DQN), reference)


def test_only_resuming_needs_the_segments():
    stop_at(80, DQN)
    shutil.rmtree(RUN.segments)
    before = {path: path.read_bytes() for path in RUN.path.rglob("*") if path.is_file()}
    with pytest.raises(CheckpointError, match=r"replay.*\.seg is missing"):
        fit(DQN)
    assert before == {path: path.read_bytes() for path in RUN.path.rglob("*") if path.is_file()}
    rl.load_policy("run")
    command("evaluate run --episodes 1 --mlflow.enabled false")
    assert fit(f"{DQN} --steps 30 --init_from run", "warm").read_summary()["status"] == "finished"


def small_dqn(folder, *callbacks, ckpt_path=None, trainer=None):
    model, trainer = rl.DQN(hidden=[8], batch_size=4), {"default_root_dir": folder} | (trainer or {})
    data = {"num_envs": 2, "rollout_steps": 5, "warmup_steps": 20, "buffer_size": 100}
    callbacks = [*callbacks, rl.ReplayRatio(0.2), rl.Checkpoints(every=40)]
    train(model, "CartPole-v1", 200, callbacks, ckpt_path=ckpt_path, trainer=trainer, **data)
    return model


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_run_resumes_from_another_folder_or_from_a_users_own_file_and_then_needs_neither():
    def save(trainer, model, *_):
        if model.clock.step == 90:
            trainer.save_checkpoint("own.ckpt")

    theirs = ModelCheckpoint("theirs", "theirs", every_n_train_steps=9)
    small_dqn("run", StopAt(90), LambdaCallback(on_train_batch_end=save), theirs)
    sources = {"a": RUN.last, "b": Path("own.ckpt"), "c": Path("theirs/theirs.ckpt")}
    assert [bool(*named(source)) for source in sources.values()] == [True, False, False]
    for folder, source in sources.items():
        small_dqn(folder, StopAt(110), ckpt_path=source)
    shutil.rmtree("run")
    reference = small_dqn("reference")
    assert all(same_weights(small_dqn(folder, ckpt_path="last"), reference) for folder in sources)


@pytest.mark.parametrize(("stop", "shelved"), [(90, False), (150, True)])
def test_an_emptied_replay_leaves_none_of_its_segments(stop, shelved):
    empty = Watch(lambda dqn: dqn.clock.step == 90 and dqn.trainer.datamodule.empty_replay())
    small_dqn("run", empty, StopAt(stop))
    assert [segments.names_in(RUN.segments)] == named(RUN.last) and bool(*named(RUN.last)) == shelved
    assert same_weights(small_dqn("run", empty, ckpt_path="last"), small_dqn("reference", empty))


def _as_a_rank(trainer):
    vars(shelf).update(LOWERED)
    write, written = segments.write, set()
    segments.write = lambda folder, name, arrays: (written.add(name), write(folder, name, arrays))
    small_dqn("run", StopAt(140), trainer=trainer)
    rank, each = int(os.environ["LOCAL_RANK"]), named(RUN.last)
    assert each[rank] and each[rank] <= written and not each[1 - rank] & written
    assert segments.names_in(RUN.segments) == each[0] | each[1]
    resumed = learned(small_dqn("run", ckpt_path="last", trainer=trainer))
    assert_equal_weights(resumed, learned(small_dqn("reference", trainer=trainer)))

    if rank:
        segments.write = mock.Mock(side_effect=CheckpointError("Rank 1 cannot write."))
    with pytest.raises(CheckpointError, match="Rank 1 cannot"):
        small_dqn("failing", trainer=trainer)
    assert saved_step(RunFolder("failing").last) == 0


@pytest.mark.heavy
def test_each_rank_writes_its_own_segments_and_a_save_counts_only_if_all_do():
    on_two_ranks(_as_a_rank)
