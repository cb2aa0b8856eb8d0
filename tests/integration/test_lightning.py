"""What Lightning's users already know, through a stock Trainer and through the command line."""

import copy
import csv
import math
import pickle
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger

import lightning_rl as rl
from lightning_rl.errors import ConfigError
from lightning_rl.runs.folder import RunFolder
from lightning_rl.runs.journal import read_curve
from tests.support.envs import Constant, Match
from tests.support.habits import Position, Scripted, Talker, TalkingPPO
from tests.support.helpers import Watch, command, fit, no_warnings, same_weights, traced_only, train
from tests.support.user_code import points

pytestmark = pytest.mark.heavy

SMALL = {"num_envs": 1, "rollout_steps": 8}
HABITS, STOCK = "tests.support.habits", "lightning.pytorch.callbacks"
FLAGS = "--model.hidden [4] --model.epochs 1 --data.num_envs 1 --data.rollout_steps 8 --eval.episodes 1"
SCRIPTED = (
    f"--model PPO --data.env {HABITS}:Scripted --steps 320 {FLAGS} --trainer.callbacks+ {HABITS}.Position"
)
POLE = f"--model PPO --data.env CartPole-v1 {FLAGS}"


def ppo(kind=rl.PPO, **options):
    return kind(**{"hidden": [4], "epochs": 1} | options)


def logged(trainer, metric):
    with open(Path(trainer.logger.log_dir, "metrics.csv")) as file:
        return [(int(row["step"]), float(row[metric])) for row in csv.DictReader(file) if row.get(metric)]


def steps_of(curve):
    return [step for step, _ in curve]


def stop_at(round):
    return Watch({round: lambda trainer: setattr(trainer, "should_stop", True)})


@pytest.mark.parametrize(("model", "loss"), [(rl.PPO, "loss/policy"), (rl.DQN, "loss/q")])
def test_a_stock_trainer_logs_returns_and_losses_and_shows_progress(model, loss, capsys):
    trainer = lightning.Trainer(logger=CSVLogger("logs"))
    trainer.fit(model(hidden=[4]), rl.EnvDataModule(Constant, steps=200, warmup_steps=0, **SMALL))
    assert logged(trainer, "train/return") == [(56, 4), (104, 4), (152, 4), (200, 4)]
    assert logged(trainer, loss)[-1] == (200, trainer.callback_metrics[loss])
    assert "train/return" in capsys.readouterr().out
    assert Path(trainer.checkpoint_callback.best_model_path).name == "epoch=9-step=200.ckpt"


def test_a_stock_trainer_makes_no_more_environments_than_it_trains_in():
    env = Constant()
    lightning.Trainer().fit(ppo(), rl.EnvDataModule(lambda: env, steps=16, **SMALL))
    assert env.t == 0


def test_an_algorithms_own_callbacks_do_not_displace_the_replay_ratio():
    class Own(rl.DQN):
        def configure_callbacks(self):
            return [Watch()]

    train(model := Own(hidden=[4]), Match, 16, warmup_steps=0, **SMALL)
    assert model.clock.updates > 0


def test_default_callbacks_make_the_command_lines_run_folder():
    theirs = fit(f"{POLE} --steps 64 --explore.bonus rnd --distance.enabled true --solved.at 400", "a")
    callbacks = rl.default_callbacks(
        eval={"episodes": 1},
        mlflow={"enabled": False},
        explore={"bonus": "rnd"},
        distance={"enabled": True},
        solved={"at": 400},
    )
    train(ppo(), "CartPole-v1", 64, callbacks, trainer={"default_root_dir": "b"}, **SMALL)
    ours = RunFolder("b")

    def files(folder):
        return {path.relative_to(folder.path) for path in folder.path.rglob("*")}

    assert files(ours) == files(theirs) and same_weights(ours, theirs) and points(ours) == points(theirs)
    assert ours.read_config() == theirs.read_config()
    assert fit("--steps 80", "b").read_summary()["step"] == 80


@pytest.mark.parametrize(
    ("options", "message"),
    [({"evall": {}}, "Did you mean eval"), ({"explore": {"scale": 2}}, "needs --explore.bonus")],
)
def test_default_callbacks_refuse_what_would_be_ignored(options, message):
    with pytest.raises(ConfigError, match=message):
        rl.default_callbacks(**options)


def check_talk(read):
    assert read("callback/step") == [(step, step) for step in (16, 32, 48, 64)]
    assert read("callback/once") == [(24, 7)]
    assert read("callback/mean") == [(32, 20), (64, 52)]
    assert read("callback/doubled") == [(step, 2 * x) for step, x in read("eval/return")[1:]]
    assert steps_of(read("model/policy_loss")) == [16, 32, 48, 64] == steps_of(read("model/constant"))


def test_what_is_logged_reaches_loggers_and_the_folder_against_steps():
    callbacks = [Talker(), rl.Evaluation(every=32, episodes=1), rl.RunRecord()]
    options = {"logger": CSVLogger("logs"), "log_every_n_steps": 16, "default_root_dir": "a"}
    trainer = train(ppo(TalkingPPO), "CartPole-v1", 64, callbacks, trainer=options, **SMALL)
    check_talk(lambda name: logged(trainer, name))
    check_talk(lambda name: read_curve(RunFolder("a").metrics, name))
    assert len(trainer.loggers) == 1

    line = f"{POLE} --model {HABITS}:TalkingPPO {FLAGS} --steps 64 --eval.every 32".replace("--model PPO", "")
    folder = fit(f"{line} --trainer.log_every_n_steps 16 --trainer.callbacks+ {HABITS}.Talker")
    check_talk(lambda name: read_curve(folder.metrics, name))


def test_log_works_inside_a_compiled_update(caplog):
    curves = []
    for compile in (False, True):
        options = {"logger": CSVLogger("logs"), "log_every_n_steps": 8}
        with traced_only():
            trainer = train(ppo(TalkingPPO, compile=compile), Match, 32, trainer=options, **SMALL)
        curves.append(
            [x for name in ("policy_loss", "constant") for _, x in logged(trainer, f"model/{name}")]
        )
    assert len(set(curves[0])) == 5 and curves[1] == pytest.approx(curves[0], abs=1e-6)
    assert "eagerly" not in caplog.text


def monitors(**more):
    watched = {"monitor": "eval/return", "mode": "max"}
    return stock.EarlyStopping(patience=3, **watched), stock.ModelCheckpoint("kept", **watched | more)


def test_early_stopping_and_model_checkpoint_act_on_each_evaluation():
    (stopper, keeper), model, seen = monitors(), ppo(), {}
    watch = Watch(
        {8: lambda trainer: seen.update({k: v.clone() for k, v in model.policy.state_dict().items()})}
    )
    train(model, Scripted, 320, [Position(), stopper, keeper, watch], **SMALL)
    assert (model.clock.step, model.clock.status, stopper.best_score) == (160, "finished", 20)
    assert Path(keeper.best_model_path).name == "epoch=1-step=64.ckpt" and keeper.best_model_score == 20
    for policy in (rl.load_policy(path := keeper.best_model_path), rl.PPO.load_from_checkpoint(path).policy):
        assert all(torch.equal(value, seen[name]) for name, value in policy.state_dict().items())


def test_early_stopping_finishes_a_run_from_the_command_line_and_resumes_exactly(capsys):
    line = f"{SCRIPTED} --trainer.callbacks+ {STOCK}.EarlyStopping --trainer.callbacks.monitor eval/return"
    line += f" --trainer.callbacks.mode max --trainer.callbacks+ {STOCK}.ModelCheckpoint"
    line += " --trainer.callbacks.monitor eval/return --trainer.callbacks.mode max"
    summary = fit(line).read_summary()
    assert (summary["status"], summary["step"]) == ("finished", 160)
    assert rl.load_policy("run/checkpoints/epoch=1-step=64.ckpt").state_dict()
    assert fit(line).read_summary() == summary and "EarlyStopping has ended" in capsys.readouterr().out
    assert fit(f"{line} --steps 352 --eval.every 32").read_summary()["step"] > 160


@pytest.mark.parametrize("round", [12, 13])
def test_a_stop_between_evaluations_costs_no_patience(round):
    def attempt(*more, **options):
        callbacks = [Position(), *monitors(), rl.Checkpoints(), *more]
        return train(ppo(), Scripted, 320, callbacks, trainer={"default_root_dir": "a"}, **options, **SMALL)

    assert attempt(stop_at(round)).lightning_module.clock.status == "interrupted"
    trainer = attempt(ckpt_path="last")
    assert (trainer.lightning_module.clock.step, trainer.global_step, trainer.current_epoch) == (160, 20, 5)


def test_a_training_metric_is_fresh_when_it_is_monitored():
    stopper = stock.EarlyStopping("train/updates", mode="max", stopping_threshold=5.5)
    train(model := ppo(), Constant, 160, [stopper, rl.TrainingMetrics(every=1000)], **SMALL)
    assert (model.clock.step, model.clock.status) == (48, "finished")


def test_a_value_that_is_logged_for_an_epoch_can_be_monitored():
    keeper = stock.ModelCheckpoint("kept", "{step}", monitor="callback/mean", save_top_k=-1)
    train(ppo(), Constant, 64, [Talker(), rl.Evaluation(every=32, episodes=1), keeper], **SMALL)
    assert {Path(path).stem: x for path, x in keeper.best_k_models.items()} == {"step=32": 20, "step=64": 52}


def test_a_monitor_of_nothing_is_refused_at_the_first_evaluation():
    with pytest.raises(
        ConfigError, match=r"eval/retrun, which has not been logged\. Did you mean eval/return"
    ):
        train(model := ppo(), Constant, 160, [stock.ModelCheckpoint(monitor="eval/retrun")], **SMALL)
    assert model.clock.step == 16
    with pytest.raises(ConfigError, match="evaluations are off"):
        train(ppo(), Constant, 160, [*monitors(), rl.Evaluation(every=0)], **SMALL)


@pytest.mark.usefixtures("quick_workers")
def test_a_checkpoint_of_a_background_evaluation_has_the_weights_that_were_evaluated():
    model, seen = ppo(lr=0.1), {}

    class Copier(lightning.Callback):
        def on_train_batch_end(self, *args):
            seen[model.clock.step] = {k: v.clone() for k, v in model.state_dict().items()}

    keeper = monitors(save_top_k=-1)[1]
    train(model, Match, 64, [rl.Evaluation(every=16, background=True), keeper, Copier()], **SMALL)
    saved = [torch.load(path, weights_only=True) for path in keeper.best_k_models]
    assert {part["step"] for part in saved} >= {64} and len(saved) >= 1
    for part in saved:
        assert all(torch.equal(value, seen[part["step"]][name]) for name, value in part["state_dict"].items())


@no_warnings
@pytest.mark.parametrize(
    ("when", "steps"),
    [
        ({"every_n_train_steps": 2}, [16, 32]),
        ({"train_time_interval": timedelta(microseconds=1)}, [8, 16, 24, 32]),
    ],
)
def test_model_checkpoint_saves_by_rounds_or_by_the_clock(when, steps):
    train(ppo(), Match, 32, [stock.ModelCheckpoint("kept", "{step}", save_top_k=-1, **when)], **SMALL)
    assert {path.name for path in Path("kept").iterdir()} == {f"step={step}.ckpt" for step in steps}


def test_learning_rates_are_monitored_against_steps():
    options = {"logger": CSVLogger("logs"), "log_every_n_steps": 16}
    model = ppo(lr=1.0e-2, lr_schedule="linear")
    trainer = train(model, Match, 64, [stock.LearningRateMonitor("step")], trainer=options, **SMALL)
    line = f"{POLE} --steps 64 --model.lr 1e-2 --model.lr_schedule linear --log.every 16 --eval.every 0"
    folder = fit(
        f"{line} --trainer.callbacks+ {STOCK}.LearningRateMonitor --trainer.callbacks.logging_interval step"
    )
    for curve in (logged(trainer, "lr-Adam"), read_curve(folder.metrics, "lr-Adam")):
        assert steps_of(curve) == [0, 16, 32, 48]
        assert [rate for _, rate in curve] == pytest.approx([1e-2 * (1 - at / 64) for at in (0, 8, 24, 40)])


@pytest.mark.parametrize("profiler", ["simple", "advanced", "pytorch"])
def test_bars_summaries_timers_and_profilers_work(profiler, capsys, caplog):
    callbacks = [
        stock.RichProgressBar(),
        stock.ModelSummary(),
        timer := stock.Timer(),
        rl.Evaluation(episodes=1),
    ]
    options = {"enable_progress_bar": True, "profiler": profiler}
    caplog.set_level("INFO", "lightning.pytorch")
    train(ppo(), Constant, 80, callbacks, trainer=options, **SMALL)
    assert "eval/return" in capsys.readouterr().out and "FIT Profiler Report" in caplog.text
    assert 0 < timer.time_elapsed("validate") < timer.time_elapsed("train")


def test_bars_summaries_and_profilers_work_from_the_command_line(capfd, caplog):
    parts = " ".join(
        f"--trainer.callbacks+ {STOCK}.{name}" for name in ("RichProgressBar", "ModelSummary", "Timer")
    )
    fit(f"{POLE} --steps 80 {parts} --trainer.profiler simple")
    shown = "".join(capfd.readouterr()) + caplog.text
    assert all(word in shown for word in ("Epoch 9/9", "Trainable params", "train_dataloader_next"))


def test_max_time_stops_a_run_that_can_be_resumed():
    trainer = train(
        model := ppo(compile=False), Constant, 10**9, trainer={"max_time": {"seconds": 0.2}}, **SMALL
    )
    assert model.clock.status == "interrupted" and trainer.current_epoch == 1
    with pytest.raises(SystemExit, match="1"):
        fit(f"{POLE} --steps 1e9 --model.compile false --trainer.max_time 00:00:00:01")
    assert RunFolder("run").read_summary()["status"] == "interrupted"


def test_validate_and_test_play_episodes_and_leave_the_run_as_it_was():
    callbacks = rl.default_callbacks(mlflow={"enabled": False}, eval={"episodes": 3})
    trainer = train(model := ppo(), "CartPole-v1", 64, callbacks, trainer={"default_root_dir": "a"}, **SMALL)
    folder, data = RunFolder("a"), trainer.datamodule
    before = {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}
    curve = dict(read_curve(folder.metrics, "eval/return"))
    assert trainer.validate(model, data)[0]["eval/return"] == curve[64]
    (tested,) = trainer.test(model, data)
    assert tested["test/end/terminated"] == 3 and trainer.test(model, data) == [tested]
    assert tested["test/return"] != curve[64]
    trainer.save_checkpoint("after.ckpt", weights_only=False)
    train(again := ppo(), "CartPole-v1", 96, ckpt_path="after.ckpt", **SMALL)
    train(whole := ppo(), "CartPole-v1", 96, **SMALL)
    assert same_weights(again, whole)

    assert trainer.validate(datamodule=data, ckpt_path="best")[0]["eval/return"] == max(curve.values())
    assert before == {path: path.read_bytes() for path in before} and model.clock.step == 64


def test_a_new_trainer_tests_a_checkpoint_whose_run_had_an_extension():
    folder = fit(f"{POLE} --steps 64 --explore.bonus rnd --eval.episodes 10")
    expected = folder.read_summary()["metrics"]["eval/return"]
    for model, path in ((ppo(), folder.last), (rl.PPO.load_from_checkpoint(folder.last), None)):
        trainer = lightning.Trainer(logger=CSVLogger("logs"))
        trainer.validate(model, rl.EnvDataModule("CartPole-v1", seed=0), ckpt_path=path)
        assert logged(trainer, "eval/return") == [(64, expected)]
    (untrained,) = lightning.Trainer().test(ppo(), rl.EnvDataModule(Constant))
    assert untrained["test/return"] == 4


def test_validating_offline_gives_held_out_losses():
    rl.record("data", Constant, episodes=20)
    trainer, data = lightning.Trainer(logger=False), rl.OfflineDataModule("data", steps=25)
    trainer.fit(model := rl.BC(hidden=[4]), data)
    assert trainer.validate(model, data)[0]["holdout/loss"] == pytest.approx(math.log(2), abs=0.2)
    assert model.clock.updates == 25


def scheduled(make, by_hand=False):
    class Scheduled(rl.PPO):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return {"optimizer": optimizer, "lr_scheduler": make(optimizer, self.trainer)}

        def anneal(self, progress):
            super().anneal(progress)
            if by_hand:
                self.lr_schedulers().step()

    return ppo(Scheduled, lr=1.0)


def halving(**how):
    return lambda optimizer, _: {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)} | how


def on_plateau(optimizer, trainer):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
    return {"scheduler": scheduler, "monitor": "eval/return"}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("make", "by_hand", "halvings"),
    [
        (halving(), False, 5),
        (halving(interval="step"), False, 20),
        (halving(interval="step", frequency=3), False, 6),
        (halving(interval="step"), True, 20),
        (on_plateau, False, 3),
    ],
    ids=["epoch", "step", "frequency", "by hand", "plateau"],
)
def test_a_scheduler_is_stepped_and_resumes(make, by_hand, halvings):
    for path, more in ((None, [stop_at(14)]), ("last", [])):
        callbacks = [Position(), rl.Evaluation(every=32, episodes=1), rl.Checkpoints(), *more]
        trainer = train(scheduled(make, by_hand), Scripted, 160, callbacks, ckpt_path=path, **SMALL)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.5**halvings


def test_a_one_cycle_schedule_can_ask_the_trainer_for_its_length():
    def make(optimizer, trainer):
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, trainer.estimated_stepping_batches)
        return {"scheduler": cycle, "interval": "step"}

    scheduler = train(scheduled(make), Match, 160, **SMALL).lr_scheduler_configs[0].scheduler
    assert scheduler.last_epoch == scheduler.total_steps == 20


@pytest.mark.parametrize("compile", [False, True])
def test_gradient_hooks_fire_with_grad_set_and_change_nothing(compile, caplog):
    class Looker(lightning.Callback):
        def __init__(self):
            self.calls = []

        def on_after_backward(self, trainer, model):
            self.calls.append(("backward", all(x.grad is not None for x in model.own_parameters())))

        def on_before_optimizer_step(self, trainer, model, optimizer):
            self.calls.append(("step", optimizer is trainer.optimizers[0]))

    with traced_only():
        train(model := ppo(compile=compile), Match, 24, [looker := Looker()], **SMALL)
    train(plain := ppo(), Match, 24, **SMALL)
    assert looker.calls == [("backward", True), ("step", True)] * 3 and same_weights(model, plain)
    assert ("a graph cannot call on_after_backward" in caplog.text) == compile
    assert all(x.grad is None for x in plain.parameters())


@pytest.mark.parametrize("frozen", [None, 0.0])
def test_the_step_goes_by_what_a_hook_leaves_in_grad(frozen):
    class Freezing(rl.PPO):
        def on_before_optimizer_step(self, optimizer):
            for param in self.critic.parameters():
                param.grad = frozen if frozen is None else param.grad * frozen

    first, last = (train(ppo(Freezing), Match, steps, **SMALL).lightning_module for steps in (8, 24))
    assert same_weights(first.critic, last.critic) and not same_weights(first.policy, last.policy)


def test_gradient_clip_val_is_max_grad_norm_or_clips_values():
    def trained(trainer=None, **options):
        return train(ppo(**options), "CartPole-v1", 24, trainer=trainer, **SMALL).lightning_module

    clipped = trained({"gradient_clip_val": 1e-4})
    assert same_weights(clipped, trained(max_grad_norm=1e-4)) and not same_weights(clipped, trained())
    assert same_weights(clipped, fit(f"{POLE} --steps 24 --trainer.gradient_clip_val 1e-4"))
    by_value = train(
        ppo(), Match, 8, trainer={"gradient_clip_val": 1e-4, "gradient_clip_algorithm": "value"}, **SMALL
    )
    assert max(x.abs().max() for x in by_value.optimizers[0].first) == pytest.approx(1e-5)


@pytest.mark.parametrize(
    ("options", "evaluated"),
    [
        ({"val_check_interval": 24}, [0, 24, 48, 72, 80]),
        ({"val_check_interval": 0.5}, [0, 40, 80]),
        ({"val_check_interval": "00:01:00:00"}, [0, 80]),
        ({"check_val_every_n_epoch": 4}, [0, 32, 64, 80]),
    ],
    ids=str,
)
def test_the_validation_interval_sets_the_evaluations(options, evaluated):
    trainer = train(ppo(), Constant, 80, trainer=options | {"logger": CSVLogger("logs")}, **SMALL)
    assert steps_of(logged(trainer, "eval/return")) == evaluated
    if interval := options.get("val_check_interval"):
        folder = fit(f"{POLE} --steps 80 --eval.every 8 --trainer.val_check_interval {interval}")
        assert steps_of(read_curve(folder.metrics, "eval/return")) == evaluated


@pytest.mark.parametrize(
    ("options", "steps", "epochs"),
    [
        ({"max_epochs": 1}, 80, 1),
        ({"max_epochs": 5}, 80, 5),
        ({"max_epochs": 2, "limit_train_batches": 3}, 48, 2),
    ],
    ids=str,
)
def test_max_epochs_cuts_the_budget(options, steps, epochs):
    trainer = train(
        model := ppo(), Constant, 80, [rl.Evaluation(every=8, episodes=1)], trainer=options, **SMALL
    )
    assert (model.clock.step, trainer.current_epoch, trainer.max_epochs) == (
        steps,
        epochs,
        options["max_epochs"],
    )


@pytest.mark.parametrize("option", ["max_steps", "min_epochs", "overfit_batches", "accumulate_grad_batches"])
def test_what_has_no_meaning_is_refused_by_name(option):
    with pytest.raises(ConfigError, match=option):
        train(ppo(), Constant, 8, trainer={option: 2}, **SMALL)
    with pytest.raises(ConfigError, match=option):
        fit(f"{POLE} --trainer.{option} 2")


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_fast_dev_run_learns_and_evaluates_once_and_writes_nothing(name, capsys):
    model, callbacks = getattr(rl, name)(hidden=[4]), rl.default_callbacks()
    trainer = train(model, "Pendulum-v1", 10**6, callbacks, trainer={"fast_dev_run": True}, num_envs=1)
    assert model.clock.updates and model.clock.step <= 2048
    assert trainer.callback_metrics["eval/end/time_limit"] == 1
    command(f"--model {name} --data.env Pendulum-v1 --run_dir run --trainer.fast_dev_run true")
    assert "Nothing was saved" in capsys.readouterr().out and not list(Path().iterdir())


def test_default_root_dir_and_enable_checkpointing_from_the_command_line(capsys):
    line = f"{POLE} --steps 16 --mlflow.enabled false --trainer.default_root_dir a"
    command(f"{line} --trainer.enable_checkpointing false")
    assert RunFolder("a").read_summary()["status"] == "finished" and not list(Path().rglob("*.ckpt"))
    assert "No checkpoint" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="another name for --run_dir"):
        command(f"{line} --run_dir b")
    with pytest.raises(ConfigError, match=r"needs --trainer\.enable_checkpointing"):
        command(f"{line} --trainer.enable_checkpointing false --checkpoint.every 8")


class MyData(rl.EnvDataModule):
    pass


class MyRatio(rl.ReplayRatio):
    pass


@pytest.mark.parametrize("order", [1, -1], ids=["subclass first", "subclass last"])
def test_subclasses_resume_their_base_classes_and_the_reverse(order):
    def attempt(data, ratio, folder, *more, **options):
        trainer = lightning.Trainer(
            default_root_dir=folder, callbacks=[ratio(0.3), rl.Checkpoints(), *more], logger=False
        )
        trainer.fit(
            model := rl.DQN(hidden=[4]), data(Match, steps=64, seed=0, warmup_steps=0, **SMALL), **options
        )
        return model

    first, second = [(MyData, MyRatio), (rl.EnvDataModule, rl.ReplayRatio)][::order]
    attempt(*first, "a", stop_at(2))
    saved = torch.load(RunFolder("a").last, weights_only=True)
    assert "EnvDataModule" in saved and saved["callbacks"]["ReplayRatio"] == {"credit": "4/5"}
    assert same_weights(attempt(*second, "a", ckpt_path="last"), attempt(*first, "b"))


def test_a_format_1_checkpoint_of_subclasses_resumes():
    train(rl.DQN(hidden=[4]), Match, 16, [rl.ReplayRatio(0.3), rl.Checkpoints()], warmup_steps=0, **SMALL)
    saved = torch.load(path := "checkpoints/last.ckpt", weights_only=True)
    saved["MyData"], saved["callbacks"]["MyRatio"] = (
        saved.pop("EnvDataModule"),
        saved["callbacks"].pop("ReplayRatio"),
    )
    torch.save(saved, path)
    trainer, model = lightning.Trainer(callbacks=[MyRatio(0.3), watch := Watch()]), rl.DQN(hidden=[4])
    trainer.fit(model, MyData(Match, steps=24, warmup_steps=0, **SMALL), ckpt_path=path)
    assert [batch.updates for batch in watch.rounds] == [3]


def test_a_resume_from_python_compares_options(caplog):
    folder = fit(f"{POLE} --steps 16")

    def resume(model, steps=32, callbacks=(), **data):
        train(model, data.pop("env", "CartPole-v1"), steps, callbacks, ckpt_path=folder.last, **SMALL | data)

    for refused, arguments in {
        "--seed from 0 to 1": {"seed": 1},
        "--data.num_envs from 1 to 2": {"num_envs": 2},
        "--data.env from CartPole-v1 to CartPole-v0": {"env": "CartPole-v0"},
        "--explore.bonus from None to icm": {"callbacks": [rl.Exploration("icm")]},
    }.items():
        with pytest.raises(ConfigError, match=f"cannot change {refused}"):
            resume(ppo(), **arguments)
    with pytest.raises(ConfigError, match=r"--model\.activation from tanh to relu"):
        resume(ppo(activation="relu"))
    with pytest.raises(ConfigError, match="would have no effect"):
        resume(ppo(lr=0.5), 16)
    caplog.clear()
    resume(ppo(lr=0.5), seed=None)
    assert [line.split()[1] for line in caplog.text.splitlines() if "changing" in line] == [
        "--steps",
        "--model.lr",
    ]


@pytest.mark.parametrize("evaluates", [False, True])
def test_a_metric_of_training_is_waited_for(evaluates):
    stoppers = [stock.EarlyStopping(name, patience=99) for name in ("train/return", "loss/q")]
    callbacks = [*stoppers, *[rl.Evaluation(episodes=1)] * evaluates]
    train(rl.DQN(hidden=[4]), Constant, 20, callbacks, warmup_steps=10, num_envs=1, rollout_steps=1)
    assert all(stopper.best_score.isfinite() for stopper in stoppers)


@pytest.mark.parametrize("epochs", [-1, 1])
def test_what_an_epochs_end_logs_can_be_monitored(epochs):
    talk = stock.LambdaCallback(on_train_epoch_end=lambda _, model: model.log("mine", -model.clock.step))
    callbacks = [talk, rl.Evaluation(every=16, episodes=1), keeper := stock.ModelCheckpoint(monitor="mine")]
    train(ppo(), Constant, 64, callbacks, trainer={"max_epochs": epochs}, **SMALL)
    assert keeper.best_model_score == -64


def test_a_scheduler_that_monitors_evaluations_needs_them():
    with pytest.raises(ConfigError, match="Add an Evaluation callback"):
        train(scheduled(on_plateau), Constant, 16, **SMALL)


def test_more_patience_continues_a_stopped_run():
    for patience, path, end in ((1, None, 96), (2, "last", 160)):
        callbacks = [
            Position(),
            stock.EarlyStopping("eval/return", 0, patience, mode="max"),
            rl.Checkpoints(),
        ]
        train(model := ppo(), Scripted, 320, callbacks, ckpt_path=path, **SMALL)
        assert model.clock.step == end


def test_a_trainers_own_settings_are_in_the_config_and_repeat_the_run():
    options = {
        "gradient_clip_val": 1e-4,
        "val_check_interval": 16,
        "log_every_n_steps": 8,
        "default_root_dir": "a",
    }
    callbacks = rl.default_callbacks(mlflow=False, eval={"episodes": 1})
    train(ppo(), "CartPole-v1", 32, callbacks, trainer=options, **SMALL)
    again = fit(f"--config {(ours := RunFolder('a')).config}")
    assert same_weights(ours, again) and points(ours) == points(again)


def test_an_unasked_trainer_evaluates_neither_for_a_hook_nor_after_a_test(caplog):
    trainer = lightning.Trainer(callbacks=[Talker()], logger=False, enable_checkpointing=False)
    trainer.test(model := ppo(), data := rl.EnvDataModule(Constant, steps=16, **SMALL))
    trainer.fit(model, data)
    assert "eval/return" not in model.clock.latest and "on_validation_epoch_end is called only" in caplog.text


def test_a_fitted_trainer_and_datamodule_can_be_copied():
    trainer = train(ppo(), "CartPole-v1", 16, [rl.Evaluation(episodes=1)], **SMALL)
    assert pickle.loads(pickle.dumps(trainer.datamodule)).clock.step == 16
    assert copy.deepcopy(trainer).global_step == 2


def test_weight_averaging_is_refused_by_name():
    with pytest.raises(ConfigError, match="EMAWeightAveraging does not apply"):
        train(ppo(), Constant, 8, [stock.EMAWeightAveraging()], **SMALL)


def test_an_option_that_is_nan_has_not_changed():
    def make(mark):
        return Constant()

    for steps, path in ((8, None), (16, "last")):
        train(
            model := ppo(),
            make,
            steps,
            [rl.Checkpoints()],
            ckpt_path=path,
            env_kwargs={"mark": math.nan},
            **SMALL,
        )
    assert model.clock.step == 16
