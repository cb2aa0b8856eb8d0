"""A run's records stay true when it is copied, moved, taken back by a resume, or damaged."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from mlflow.exceptions import MlflowException

from lightning_rl.data.collect.episodes import MAX_REASONS
from lightning_rl.errors import ConfigError, notice_once
from lightning_rl.runs import store
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.delivery import Delivery, Superseded, deliver
from lightning_rl.runs.folder import RunFolder, read_json
from lightning_rl.runs.journal import Journal, read_curve, rewind
from lightning_rl.runs.link import COPY_TAG, REPLACES_TAG, Link
from lightning_rl.studies.folder import StudyFolder
from lightning_rl.studies.results import read_experiment
from lightning_rl.studies.tracking import StudyRun
from tests.support.helpers import command, fit, same_weights
from tests.support.records import Crash, active_runs, holds_the_curves_of, stored_points
from tests.support.resuming import fit_with, stop_at
from tests.support.runs import write_runs
from tests.support.sweeps import rows
from tests.support.user_code import CARTPOLE, TINY_PPO, points

pytestmark = pytest.mark.heavy

RUN, COPY = RunFolder("run"), RunFolder("copy")
LINE = f"{CARTPOLE} --steps 128 --log.every 32 --eval.every 32"


@pytest.fixture
def client(tracking_uri):
    return store.open_client(tracking_uri)


def sync(folder=RUN):
    return deliver(folder, store.resolve_uri())


def die_at(step, line):
    """Leave the folder as a kill after this step does."""
    with pytest.raises(RuntimeError, match="crash"):
        fit_with(line, Crash(step))
    RUN.summary.unlink()
    RUN.error.unlink()


def shows(client, run_id, folder):
    """The run has this folder's curves, options and policy."""
    for name, path in (("config.yaml", folder.config), ("policy.ckpt", folder.policy)):
        assert Path(client.download_artifacts(run_id, name, ".")).read_bytes() == path.read_bytes()
    return holds_the_curves_of(client, run_id, folder)


# Copies.


@pytest.mark.parametrize("order", [("run", "copy"), ("copy", "run")], ids=["original first", "copy first"])
def test_a_copy_becomes_a_run_of_its_own_that_names_its_parent(order, client):
    stop_at(64, LINE)
    parent, rates = sync(), {"run": "0.01", "copy": "0.02"}
    shutil.copytree("run", "copy")
    ids = {name: sync(fit(f"--model.lr {rates[name]}", name)) for name in order}
    assert ids["run"] == parent and active_runs(client) == set(ids.values()) and len(set(ids.values())) == 2
    for name, run_id in ids.items():
        run = client.get_run(run_id)
        assert (run.info.run_name, run.data.params["model.lr.from_step_64"]) == (name, rates[name])
        assert run.data.tags.get(COPY_TAG) == (parent if name == "copy" else None)
        assert shows(client, run_id, RunFolder(name))


def test_a_moved_folder_keeps_its_run_and_its_copy_does_not(client):
    stop_at(64, LINE)
    first = sync()
    shutil.move("run", "moved")
    fit(LINE)  # Another run in the old place.
    assert sync(fit("", "moved")) == first
    assert client.get_run(first).data.tags["run_dir"] == str(Path("moved").resolve())
    Path("link").symlink_to("moved")
    assert sync(RunFolder("link")) == first
    shutil.copytree("moved", "copy")
    assert client.get_run(sync(COPY)).data.tags[COPY_TAG] == first


def test_of_two_folders_that_cannot_see_each_other_the_first_to_go_on_keeps_the_run(client):
    stop_at(64, LINE)
    first = sync()
    shutil.copytree("run", "copy")
    shutil.move("run", "away")
    assert sync(fit("--model.lr 0.01", "copy")) == first
    second = sync(away := fit("--model.lr 0.02", "away"))
    assert client.get_run(second).data.tags[COPY_TAG] == first
    assert shows(client, first, COPY) and shows(client, second, away)


def test_a_copy_taken_in_mid_run_leaves_the_finished_original_alone(client):
    def copy(trainer, model, *args):
        if model.clock.step == 96:
            Delivery(RUN, client.tracking_uri).push()
            shutil.copytree("run", "copy")

    fit_with(f"{LINE} --checkpoint.every 32", LambdaCallback(on_train_batch_start=copy))
    first = sync()
    shutil.move("run", "away")
    assert sync(fit("--model.lr 0.02", "copy")) != first
    assert first in active_runs(client) and shows(client, first, RunFolder("away"))


@pytest.mark.parametrize("line", ["sync copy", "evaluate copy --episodes 1", "export copy --output p.pt2"])
def test_a_command_on_a_copy_leaves_the_originals_run_alone(line, client):
    parent = sync(fit(LINE))
    before = client.get_run(parent).to_dictionary(), client.list_artifacts(parent)
    shutil.copytree("run", "copy")
    command(line)
    (own,) = active_runs(client) - {parent}
    assert client.get_run(own).data.tags[COPY_TAG] == parent and shows(client, own, COPY)
    assert (client.get_run(parent).to_dictionary(), client.list_artifacts(parent)) == before


def test_a_copy_that_has_lost_its_request_leaves_the_originals_run_alone(client):
    parent = sync(fit(LINE))
    before = client.get_run(parent).to_dictionary()
    shutil.copytree("run", "copy")
    COPY.tracking.write_text("")
    assert (own := sync(COPY)) != parent and client.get_run(own).data.tags[COPY_TAG] == parent
    assert client.get_run(parent).to_dictionary() == before and sync() == parent


def test_a_copied_study_gets_a_run_of_its_own_and_a_moved_one_does_not(client):
    def run_of(name):
        with StudyFolder(Path(name), "sweep") as study, study.tracked({"experiment": "e"}) as run:
            return run.id

    first = run_of("a")
    shutil.copytree("a", "b")
    assert client.get_run(run_of("b")).data.tags[COPY_TAG] == first
    shutil.move("a", "c")
    assert run_of("c") == first != run_of("b") and len(active_runs(client, "e")) == 2


# What a resume discards.


def test_a_rerun_with_another_rate_has_only_its_own_curves_options_and_best(client):
    die_at(96, f"{LINE} --model.lr 0.5")
    dead, dead_points = sync(), points(RUN)
    client.set_tag(dead, "mine", "kept")
    client.log_metric(dead, "evaluate/last/return", 7.0, step=0)
    run_id, reference = sync(fit(f"{LINE} --model.lr 1e-3")), fit(f"{LINE} --model.lr 1e-3", "reference")
    assert points(RUN) == points(reference) and not set(dead_points) <= set(points(RUN))
    assert active_runs(client) == {run_id} and shows(client, run_id, RUN)
    data = client.get_run(run_id).data
    assert {
        name: x for name, x in data.params.items() if name.startswith("model.lr.") or name == "model.lr"
    } == {"model.lr": "0.001"}
    assert (data.tags[REPLACES_TAG], data.tags["mine"], data.metrics["evaluate/last/return"]) == (
        dead,
        "kept",
        7,
    )
    assert RUN.read_summary()["best"] == reference.read_summary()["best"]


@pytest.mark.parametrize("change", ["", "--model.lr 0.5", "--eval.every 128", "--steps 96"])
def test_the_run_is_replaced_only_if_it_holds_discarded_points(change, client):
    line = f"{LINE} --steps 160 --checkpoint.every 64 --eval.every 32"
    die_at(96, line)
    first = sync()
    run_id = sync(fit(f"{line} {change}"))
    assert active_runs(client) == {run_id} and holds_the_curves_of(client, run_id, RUN)
    # A smaller budget moves no schedule here, and ends at the last point that was delivered.
    assert (run_id == first) == (change in ("", "--steps 96"))
    steps = [point.step for point in client.get_metric_history(run_id, "perf/steps_per_second")]
    assert sorted(steps) == [step for step, _ in read_curve(RUN.metrics, "perf/steps_per_second")]


def test_points_beyond_the_end_of_a_resumed_run_leave_too(client):
    die_at(96, LINE)
    first = sync()
    stop_at(32, LINE)
    run_id = sync()
    assert active_runs(client) == {run_id} and run_id != first
    assert max(step for _, step, _ in stored_points(client, run_id)) == 32


@pytest.mark.parametrize("cut_at", ["_find_or_create", "_inherit", "_retire"])
def test_replacing_a_run_can_be_cut_off_and_spares_registered_models(cut_at, client, monkeypatch):
    die_at(96, f"{LINE} --model.lr 0.5")
    dead = sync()
    client.log_text(dead, "", "models/a/MLmodel")
    fit(LINE)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Link, cut_at, None)
        sync()
    run_id = sync()
    assert active_runs(client) == {dead, run_id} and holds_the_curves_of(client, run_id, RUN)
    assert client.get_run(dead).info.run_name == "run (replaced)"
    assert [run.source for run in read_experiment(client.tracking_uri, "lightning_rl")] == [run_id]


def test_a_killed_runs_uploader_sends_nothing_of_the_next_attempt(client):
    die_at(32, LINE)
    late = Delivery(RUN, client.tracking_uri)
    fit(LINE)
    with pytest.raises(Superseded):
        late.finish()
    assert stored_points(client, late.run_id) == []


def test_a_run_that_is_deleted_in_training_is_not_taken_for_a_refusal(client):
    delivery = Delivery(fit(LINE), client.tracking_uri)
    client.delete_run(delivery.run_id)
    with pytest.raises(MlflowException, match="active"):  # On which the uploader makes a new one.
        delivery.push()


def test_the_best_checkpoint_goes_back_with_the_run():
    line = f"{TINY_PPO} --data.env tests.support.user_code:Scripted --steps 160 --eval.every 32"
    die_at(96, f"{line} --checkpoint.every 64")  # Every evaluation ties, and so the latest is the best.
    assert (read_checkpoint(RUN.last)["step"], read_checkpoint(RUN.best)["step"]) == (64, 96)
    assert fit("--eval.every 0").read_summary()["best"]["step"] == read_checkpoint(RUN.best)["step"] == 64
    assert read_checkpoint(RUN.discarded_best)["step"] == 96


def test_a_checkpoint_without_a_mark_cuts_the_journal_by_its_step():
    die_at(96, f"{LINE} --checkpoint.every 64")
    saved = torch.load(RUN.last, weights_only=True)
    del saved["record"]
    torch.save(saved, RUN.last)
    fit(f"{LINE} --steps 64", "reference")
    assert points(fit("--model.lr 0.5")) == points(fit("--steps 128 --model.lr 0.5", "reference"))


def test_the_mark_goes_by_when_a_point_was_logged_unless_the_file_was_changed():
    journal = Journal(path := Path("metrics.jsonl"))
    journal.write({"frames": 1.0}, 400, 0)
    mark = journal.mark()
    journal.write({"late": 2.0}, 50, 0)
    journal.close()
    edited = Path("edited.jsonl")
    edited.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    for file in (path, edited):
        rewind(file, mark, 100)
    assert (read_curve(path, "frames"), read_curve(path, "late")) == ([(400, 1.0)], [])
    assert (read_curve(edited, "frames"), read_curve(edited, "late")) == ([], [(50, 2.0)])


def test_what_a_finished_run_logged_after_its_last_save_stays_when_it_is_extended():
    def log(trainer, model):
        model.report({"farewell": 1.0})

    fit_with(LINE, LambdaCallback(on_fit_end=log))
    assert read_curve(fit("--steps 160").metrics, "farewell") == [(128, 1.0)]


# Names.


class Wordy(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=2))

    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"log/a(b)": 1, "log/a[b]": 2, "end_reason": f"stopped at {outcome[0][0]}"}


WORDY = (
    f"{TINY_PPO} --data.env {__name__}:Wordy --steps 128 --log.every 32 --eval.every 32 --eval.episodes 15"
)


def test_names_that_mlflow_would_spell_alike_keep_curves_of_their_own(client):
    run_id = sync(fit(f"{WORDY} --mlflow.tags.t(1) x --mlflow.tags.t[1] y --mlflow.tags.t_1_ z"))
    data = client.get_run(run_id).data
    means = {name: x for name, x in data.metrics.items() if name.startswith("eval/log/a_b__mean")}
    assert sorted(means.values()) == [1, 2] and means["eval/log/a_b__mean"] == 1
    assert sorted(x for name, x in data.tags.items() if name.startswith("t_1_")) == ["x", "y", "z"]
    assert data.tags["t_1_"] == "z" and holds_the_curves_of(client, run_id, RUN)
    for name in ("eval/log/a(b)_mean", "eval/log/a[b]_mean"):
        (run,) = read_experiment(client.tracking_uri, "lightning_rl", name)
        assert run.curve == read_curve(RUN.metrics, name)


def test_end_reasons_make_a_bounded_number_of_metrics(caplog, capsys):
    stop_at(64, WORDY)
    logged = points(fit(WORDY))
    assert logged == points(fit(WORDY, "reference"))
    for group, episodes in (("train", 64), ("eval", 5 * 15)):
        ends = [(name, count) for name, _, count in logged if name.startswith(f"{group}/end/")]
        assert len(dict(ends)) == MAX_REASONS + 3 and f"{group}/end/other" in dict(ends)
        assert sum(count for _, count in ends) == episodes
    assert sum("end_reason" in message for message in caplog.messages) == 3  # Once in each process.
    capsys.readouterr()
    command("evaluate run --episodes 50 --json --trust_code")
    assert json.loads(capsys.readouterr().out)["metrics"]["end/other"] == 50 - MAX_REASONS


def test_a_users_tags_are_never_overwritten(client):
    given = sync(fit(f"{LINE} --mlflow.tags.status draft", "given"))
    stop_at(64, LINE)
    plain = sync()
    assert client.get_run(plain).data.tags["status"] == "interrupted"
    assert client.get_run(sync(fit(LINE))).data.tags["status"] == "finished"
    client.set_tag(plain, "status", "failed")
    sync()
    for run_id, status in ((given, "draft"), (plain, "failed")):
        tags = client.get_run(run_id).data.tags
        assert (tags["status"], tags["lightning_rl.status"]) == (status, "finished")
    with StudyRun({"experiment": "e", "tags": {"seeds": "mine"}}, "sweep", "s") as study:
        study.annotate({}, {"seeds": [0, 1]})
    assert client.get_run(study.id).data.tags["seeds"] == "mine"


# Damage.

FILES = {"delivered": RUN.delivered, "request": RUN.tracking, "summary": RUN.summary, "config": RUN.config}


@pytest.mark.parametrize("names", [*FILES, " ".join(FILES)])
def test_a_run_whose_checkpoint_is_good_resumes_in_its_mlflow_run(names, client, caplog):
    stop_at(64, LINE)
    first = sync()
    for name in names.split():
        FILES[name].write_bytes(b"")
    if names == "config":
        RUN.config.unlink()
    assert same_weights(fit(""), fit(LINE, "reference"))
    assert all(str(FILES[name]) in caplog.text for name in names.split())
    assert active_runs(client) == {sync()} == {first} and shows(client, first, RUN)
    run = client.get_run(first)
    assert run.info.status == "FINISHED" and "finished at step 128" in run.data.tags["mlflow.note.content"]


@pytest.mark.parametrize("name", FILES)
def test_the_other_commands_rebuild_a_finished_runs_files(name, client):
    first, summary, config = sync(fit(LINE)), RUN.read_summary(), RUN.config.read_text()
    for line in ("evaluate run --episodes 1", "compare run --output report", "sync run"):
        FILES[name].write_bytes(b"\0" * 20)
        command(line)
    rebuilt, run = RUN.read_summary(), client.get_run(first)
    assert RUN.config.read_text() == config and read_json(RUN.delivered)["run_id"] == first
    assert all(rebuilt[key] == summary[key] for key in summary.keys() - {"wall_seconds", "metrics"})
    assert rebuilt["metrics"].keys() == summary["metrics"].keys()
    assert float(rows("report/runs.csv")[0]["eval/return"]) == summary["metrics"]["eval/return"]
    assert (run.info.status, len(run.outputs.model_outputs)) == ("FINISHED", 1)
    assert "evaluate/last/return" in run.data.metrics and holds_the_curves_of(client, first, RUN)


def test_a_config_with_a_slip_is_named_and_not_overwritten():
    stop_at(64, LINE)
    RUN.config.write_text(text := RUN.config.read_text() + "steps: [")
    with pytest.raises(ConfigError, match=r"config\.yaml, line"):
        fit("")
    assert RUN.config.read_text() == text


def test_a_lost_journal_does_not_take_the_curves_out_of_mlflow(client):
    die_at(96, f"{LINE} --checkpoint.every 64")
    sync()
    RUN.metrics.unlink()
    run_id = sync(fit("--model.lr 0.5"))
    fit(f"{LINE} --steps 64", "reference")
    assert holds_the_curves_of(client, run_id, fit("--steps 128 --model.lr 0.5", "reference"))


def test_compare_leaves_out_what_it_cannot_read(client, caplog):
    notice_once.cache_clear()
    folders = write_runs("runs", [1, 2, 3, 4, 5, 6])
    for folder in folders:
        folder.tracking.parent.mkdir()
        folder.tracking.touch()
    ids = [sync(folder) for folder in folders]
    folders[0].config.unlink()
    folders[1].config.write_text("- a: [")
    folders[2].summary.write_text("")
    folders[3].summary.write_text('{"format_version": 99}')
    folders[4].metrics.write_bytes(b"null\n\0\0\n" + folders[4].metrics.read_bytes())
    caplog.clear()
    command("compare runs --output a --mlflow.enabled false")
    assert sorted(row["eval/return"] for row in rows("a/runs.csv")) == ["", "5", "6"]
    assert all(str(folder.path) in caplog.text for folder in folders[:4])
    with pytest.raises(ConfigError, match="None of the runs"):
        command("compare runs/0")

    client.log_text(ids[0], "", "config.yaml")
    client.log_text(ids[1], "{", "summary.json")
    command("compare --experiment lightning_rl --output b --mlflow.enabled false")
    assert sorted(row["eval/return"] for row in rows("b/runs.csv")) == ["3", "4", "5", "6"]
    assert all(f"Run {run_id} is left out" in caplog.text for run_id in ids[:2])


def test_delivery_does_not_chase_a_run_that_logs_faster_than_the_store_answers(client, monkeypatch):
    delivery, journal = Delivery(fit(f"{CARTPOLE} --steps 64"), client.tracking_uri), Journal(RUN.metrics)
    steps, send = iter(range(100, 105)), delivery.client.log_batch

    def slowly(*args, **kwargs):
        journal.write({"more": 1}, next(steps, 0), 0)
        send(*args, **kwargs)

    monkeypatch.setattr(delivery.client, "log_batch", slowly)
    delivery.push()
    journal.close()
    assert next(steps, None) == 101
