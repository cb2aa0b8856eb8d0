import pytest

from lightning_rl import ConfigError, kit
from lightning_rl.envs.adapters.opening import open_spaces
from lightning_rl.envs.source import EnvSource
from tests.support.helpers import fit, same_weights


@pytest.mark.heavy
@pytest.mark.parametrize(("model", "steps"), [("a2c:A2C", 6400), ("dqn:PlainDQN", 1280)])
def test_an_algorithm_in_one_file_learns_and_resumes(model, steps):
    line = f"--model examples.{model} --data.env tests.support.envs:Detour"
    run = fit(f"{line} --steps {steps}")
    assert run.read_summary()["metrics"]["eval/return"] == 1
    fit(f"{line} --steps 640", "halves")
    assert same_weights(fit(f"{line} --steps {steps}", "halves"), run)


def test_a_policy_refuses_actions_that_it_cannot_give():
    with pytest.raises(
        ConfigError, match=r"DeterministicPolicy cannot serve Discrete.2.: it needs continuous"
    ):
        kit.DeterministicPolicy(open_spaces(EnvSource("CartPole-v1")), [2], "relu", 0.1)
    with pytest.raises(ConfigError, match=r"GreedyPolicy cannot serve Box.*: it needs discrete"):
        kit.GreedyPolicy(open_spaces(EnvSource("Pendulum-v1")), [2], "relu", False)
