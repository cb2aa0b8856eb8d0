"""`--model.compile auto` goes by the options alone, and says what it chose."""

import contextlib
import shlex

import lightning
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rl import PPO, Algorithm, EnvDataModule
from lightning_rl.cli import fit as fit_command
from lightning_rl.config.layers import read_request
from lightning_rl.core import compiling
from tests.support.helpers import fit, same_weights, traced_only

POLE, PENDULUM = "--data.env CartPole-v1", "--data.env Pendulum-v1"
SMALL = "--model.hidden [8] --eval.every 0 --mlflow.enabled false --run_dir run"


class Chosen(Exception):
    pass


@pytest.fixture
def choice(monkeypatch, capsys):
    """Whether a run would compile, and what it has printed by then."""

    def stop(algorithm):
        raise Chosen(algorithm.compile_update)

    def of(line, callbacks=()):
        with pytest.raises(Chosen) as chosen:
            fit_command.fit(read_request(shlex.split(f"{SMALL} {line}")), callbacks)
        return chosen.value.args[0], capsys.readouterr().out

    monkeypatch.setattr(Algorithm, "on_train_start", stop)
    monkeypatch.setattr(compiling, "has_compiler", lambda: True)
    monkeypatch.setattr("lightning_rl.callbacks.checkpoints.Checkpoints._save", lambda *_: None)
    return of


@pytest.mark.parametrize(
    ("line", "compiles", "words"),
    [
        (f"--model PPO {POLE} --steps 102400", False, "16,000 updates would not repay"),
        (f"--model PPO {POLE} --steps 409600", True, "64,000 updates will repay"),
        (f"--model PPO {POLE} --steps 409600 --solved.at 400", False, "may be solved early"),
        (f"--model SAC {PENDULUM} --steps 20000", True, "20,000 updates will"),
        (f"--model SAC {PENDULUM} --steps 20000 --ratio.updates_per_step 0.1", False, "2,000 updates would"),
        (f"--model PolicyGradient {POLE} --steps 1e8 --data.rollout_episodes 4", False, "no updates of one"),
    ],
)
def test_it_compiles_when_the_budget_repays_it(choice, line, compiles, words):
    chosen, printed = choice(line)
    assert chosen == compiles and words in printed and printed.lower().count("compiling") == 1


@pytest.mark.parametrize(("asked", "steps"), [(True, 1), (False, 10**8)])
def test_what_the_user_asks_for_holds(choice, asked, steps):
    chosen, printed = choice(f"--model PPO {POLE} --steps {steps} --model.compile {asked}")
    assert chosen == asked and "compiling" not in printed.lower()


def test_code_that_may_change_a_python_value_is_left_eager(choice):
    chosen, printed = choice(f"--model PPO {POLE} --steps 1e7", [LambdaCallback()])
    assert not chosen and "LambdaCallback" in printed

    class Mine(PPO):
        pass

    for kind, compiles in ((Mine, False), (PPO, True)):
        trainer = lightning.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        with contextlib.suppress(Chosen):
            trainer.fit(model := kind(), EnvDataModule("CartPole-v1", steps=10**7))
        assert model.compile_update == compiles


@pytest.mark.parametrize("how", ["datamodule", "module", "weight", "method"])
def test_so_is_code_that_is_reached_in_another_way(choice, how):
    model, kind = PPO(), type("Mine", (EnvDataModule,), {}) if how == "datamodule" else EnvDataModule
    model.build((data := kind("CartPole-v1", steps=10**7)).probe_spaces())
    if how == "module":
        model.critic.register_forward_hook(lambda *_: None)
    elif how == "weight":
        next(model.critic.parameters()).register_hook(lambda _: None)
    elif how == "method":
        model.anneal = lambda progress: None
    with pytest.raises(Chosen, match="False"):
        lightning.Trainer(logger=False, enable_checkpointing=False).fit(model, data)


def test_without_a_compiler_it_says_so_at_once(choice, monkeypatch):
    from lightning_rl.backend.compilation import has_compiler

    monkeypatch.setattr(compiling, "has_compiler", has_compiler)
    monkeypatch.setenv("CXX", "no-such-compiler")
    chosen, printed = choice(f"--model PPO {POLE} --steps 1e7")
    assert not chosen and "no C++ compiler" in printed


@pytest.mark.heavy
def test_a_run_that_chose_to_compile_shows_it_and_learns_as_if_asked(monkeypatch, capsys):
    monkeypatch.setattr(compiling, "has_compiler", lambda: True)
    monkeypatch.setattr(PPO, "compiling_pays", compiling.Payoff(cost=0))
    line = f"--model PPO {POLE} --model.hidden [8] --data.rollout_steps 8 --eval.every 0 --steps 128"
    line += " --trainer.enable_progress_bar true"
    with traced_only():
        chosen, printed = fit(line, "chosen"), capsys.readouterr().out
        assert same_weights(chosen, fit(f"{line} --model.compile true", "asked"))
    assert not same_weights(chosen, fit(f"{line} --model.compile false", "eager"))
    assert printed.count("Compiling acting") == printed.count("Compiling the update") == 1
