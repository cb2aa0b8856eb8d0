"""The first promise: what a release made public stays."""

import re
import subprocess
import sys

import pytest

import lightning_rl
from lightning_rl import kit
from lightning_rl.config.registry import ALGORITHMS, CALLBACKS
from tests.support.helpers import ROOT, Watch, train
from tools import generate, interface


def test_nothing_public_is_lost_and_nothing_new_is_unrecorded():
    now, promised = interface.lines(), generate.promised()
    assert not sorted(promised - now), "Programs written for a release rely on these. Bring them back."
    assert not sorted(now - promised), "These will be public for good. If that is meant, run `make docs`."


def test_the_public_attributes_exist():
    watch = Watch()
    trainer = train(
        model := lightning_rl.PPO(epochs=1), "CartPole-v1", 128, [watch], num_envs=1, rollout_steps=128
    )
    (batch,), spaces = watch.rounds, model.policy.spaces
    bounded = lightning_rl.EnvDataModule("Pendulum-v1").probe_spaces()
    instances = {
        "Algorithm": model,
        "EnvDataModule": trainer.datamodule,
        "Episode": batch.episodes[0],
        "Extension": lightning_rl.Extension(),
        "Policy": model.policy,
        "kit.Bonus": kit.Bonus(),
        "kit.DeterministicPolicy": kit.DeterministicPolicy(bounded, [2], "relu", 0.1),
        "kit.GreedyPolicy": kit.GreedyPolicy(spaces, [2], "relu", False),
        "kit.Rollout": batch.rollout,
        "kit.Round": batch,
        "kit.Spaces": spaces,
        "kit.SquashedGaussianPolicy": kit.SquashedGaussianPolicy(bounded, [2], "relu"),
        "kit.StochasticPolicy": model.policy,
        "kit.Transitions": kit.Transitions,
        "algorithm.clock": model.clock,
        "algorithm.clock.ranks": model.clock.ranks,
        "judge(…)": kit.judge(batch.rollout, model.policy, model.critic, 1, 1),
    }
    wanted = [(name, key) for name in interface.public() for key in interface.attributes(name)]
    assert (
        len(wanted) > 50 and [(name, key) for name, key in wanted if not hasattr(instances[name], key)] == []
    )


def test_whatever_the_command_line_names_is_public():
    assert {*ALGORITHMS, *(section.name for section in CALLBACKS.values())} < set(lightning_rl.__all__)


def test_the_docs_and_examples_import_only_public_modules():
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.py")]
    text = "".join(path.read_text(encoding="utf-8") for path in files)
    imported = set(re.findall(r"(?:from|import) (lightning_rl[\w.]*)", text))
    named_by_path = {part.__module__ for part in interface.named_by_path()}
    assert imported - named_by_path == {"lightning_rl", "lightning_rl.kit"}


@pytest.mark.slow
def test_a_type_checker_sees_through_the_lazy_names(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import lightning_rl\nlightning_rl.PPO(lr='high')\nlightning_rl.load_policy('a').predict([0.0])\n"
    )
    result = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r":(\d+): error", result.stdout) == ["2"], result.stdout
