"""Reading files and flags, before any type is checked."""

from pathlib import Path

import pytest

from lightning_rl.config.files import dump_yaml, flatten
from lightning_rl.config.layers import read_request
from lightning_rl.errors import ConfigError

SAMPLE = "# café\nsteps: 1e6\nmodel:\n  class_path: SAC\n  lr: 3e-4\ndata:\n  buffer_size: 1_000_000\n"


def options(*args):
    return flatten(read_request(list(args)).config)


def from_file(content, *args):
    Path("a.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return options("--config", "a.yaml", *args)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_are_read_however_they_were_saved(encoding, newline):
    read = from_file(SAMPLE.replace("\n", newline).encode(encoding))
    assert read == {"steps": 10**6, "model": "SAC", "model.lr": 3e-4, "data.buffer_size": 10**6}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3e-4", 3e-4),
        ("1e6", 10**6),
        ("2.5E3", 2500),
        ("1_000_000", 10**6),
        ("-2e2", -200),
        ("010", 10),
        ("2.0", 2.0),
        (".5", 0.5),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("4x4", "4x4"),
        ("'1e3'", "1e3"),
        ("true", True),
        ("null", None),
        ("[1e2, a]", [100, "a"]),
    ],
)
def test_values_mean_the_same_in_files_and_flags_and_survive_being_written(text, value):
    name = "data.env_kwargs.x"
    for read in (
        options(f"--{name}", text),
        options(f"--{name}={text}"),
        from_file(f"{name}: {text}"),
        from_file(dump_yaml({name: value})),
    ):
        assert (read[name], type(read[name])) == (value, type(value))


@pytest.mark.parametrize("text", ["#fff", "a: b", "*", "- a", "a #b", ""])
def test_a_flag_that_only_looks_like_yaml_is_text(text):
    assert options("--data.env_kwargs.x", text)["data.env_kwargs.x"] == text


def laughs():
    lines = ["a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1, 1]"]
    return "\n".join(lines + [f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]" for i in range(1, 10)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps: 1\nseed: 2\nsteps: 3", "steps is set twice, on lines 1 and 3"),
        ("data:\n  env: a\n  env: b", "env is set twice, on lines 2 and 3"),
        ("data:\n\tenv: a", "a.yaml, line 2.* tabs"),
        ("seed:\xa01\nsteps: 2", "no-break spaces"),
        ("- steps", "must hold `option: value` lines"),
        ("data: CartPole-v1", "such as --data.env"),
        ("model: [PPO]", "model must be"),
        (b"seed: \xe9\xff", "not UTF-8"),
        ("seed: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("a: " + "[" * 40 + "]" * 40, "more than 32 levels"),
        ("a: " + "[" * 600 + "]" * 600, "more than 32 levels"),
        ("a: &a [*a]", "more than 32 levels"),
        (laughs(), "more than 100,000 values"),
        ("#" * 1_000_001, "larger than 1,000,000 bytes"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_file_gets_one_message(content, message):
    with pytest.raises(ConfigError, match=message):
        from_file(content)


def test_mistyped_presets_and_files_get_a_suggestion():
    Path("mine.yaml").touch()
    for typed, meant in (("ppo/cartpol", "ppo/cartpole"), ("mine.yml", "mine.yaml")):
        with pytest.raises(ConfigError, match=f"Did you mean {meant}"):
            options("--config", typed)


def test_later_files_win_and_flags_win_wherever_they_stand():
    Path("a.yaml").write_text("steps: 5\nseed: 5\nmodel: {gamma: 0.5}\neval:\n")
    read = options("--seed", "7", "--config", "ppo/cartpole", "-c", "a.yaml")
    assert (read["steps"], read["seed"], read["model.gamma"]) == (5, 7, 0.5)
    assert read["model.lr"] == options()["model.lr"]
    assert read["eval.every"] == options()["eval.every"]


def test_no_preset_leaks_into_a_named_model_or_environment():
    assert options() == options("--config", "ppo/cartpole")
    assert options("--model", "sac", "--data.env", "X") == {"model": "SAC", "data.env": "X"}
    assert options("--data.env", "X") == {"model": "PPO", "data.env": "X"}


def test_another_algorithm_drops_the_options_written_for_the_first():
    read = options("--config", "sac/pendulum", "--model", "PPO")
    assert read["data.env"] == "Pendulum-v1"
    assert not [name for name in read if name.startswith("model.") or name == "data.buffer_size"]


def test_turning_a_section_off_drops_a_presets_options_for_it():
    assert len(read_request(["--config", "explore/dqn"]).config["explore"]) > 1
    assert read_request(["--config", "explore/dqn", "--explore.bonus", "null"]).config["explore"] == {
        "bonus": None
    }
    both = ["--config", "schedule/annealed", "--schedule.end", "null"]
    assert read_request(both).config["schedule"]["start"]
