"""What a word means in a file, a flag, a grid and a search space."""

import json
from pathlib import Path

import pytest

from lightning_rl.backend.interpolation import interpolate
from lightning_rl.cli.common.parser import count
from lightning_rl.cli.sweep import read_grid
from lightning_rl.config.files import dump_yaml, flatten, parse_yaml
from lightning_rl.config.layers import flag_value, read_request
from lightning_rl.config.scalars import as_count, escape, unescape
from lightning_rl.errors import ConfigError, notice_once
from lightning_rl.studies.space import Range, read_space

WORDS = ["1.10", "007", "1234e56", "NO", "2024", "true", "1_000", "0x1F", "1e999", ".inf", "100k", "="]


def options(*args):
    return flatten(read_request(list(args)).config)


def from_file(text):
    Path("a.yaml").write_text(text)
    return options("--config", "a.yaml")


@pytest.mark.parametrize("word", WORDS)
def test_text_stays_as_typed(word):
    names = ["mlflow.tags.v", "mlflow.run_name", "mlflow.experiment", "run_dir", "data.env", "data.dataset"]
    for name in [*names, "vae.init_from", "model.encoder"]:
        assert options(f"--{name}", word)[name] == from_file(f"{name}: {word}")[name] == word
        assert from_file(dump_yaml({name: word}))[name] == word
    for name in ("data.env", "data.dataset"):
        assert [flag_value(name, x) for x in read_grid([f"{name}={word},'a,b'"])[name]] == [word, "a,b"]
    space = read_space(parse_yaml(f"data: {{env: [{word}, b]}}", "f"), "f")
    assert space["data.env"].values == [word, "b"]
    tags = f"{{{word}: {word}}}"
    for read in (options("--mlflow.tags", tags), from_file(f"mlflow:\n  tags: {tags}")):
        assert read[f"mlflow.tags.{word}"] == word


def test_text_inside_lists_and_under_lightnings_levels():
    read = from_file(
        "data: {tasks: [{name: 1.10, env: 007, steps: 2k, kwargs: {a: 007}}, {name: 2}]}\n"
        "data.info_keys: [on, 1]\n"
        "trainer: {logger: [{class_path: CSVLogger, init_args: {name: 2024, version: 007}}]}"
    )
    assert read["data.tasks"] == [
        {"name": "1.10", "env": "007", "steps": 2000, "kwargs": {"a": 7}},
        {"name": 2},
    ]
    assert read["data.info_keys"] == ["on", "1"]
    assert read["trainer.logger"][0]["init_args"] == {"name": "2024", "version": "007"}


def test_an_environments_argument_is_not_text_for_its_name():
    for name in ("data.env_kwargs.start_from", "data.env_kwargs.run_dir"):
        assert options(f"--{name}", "5")[name] == from_file(f"{name}: 5")[name] == 5


def test_an_alias_is_read_by_the_option_that_it_stands_under():
    read = from_file("data: {env_kwargs: &a {v: 1.10}}\nmlflow: {tags: {<<: *a}, run_name: null}")
    assert (read["data.env_kwargs.v"], read["mlflow.tags.v"], read["mlflow.run_name"]) == (1.1, "1.10", None)


@pytest.mark.parametrize(
    ("text", "value"),
    [("100000.0", 10**5), ("100k", 10**5), ("1M", 10**6), ("2.5K", 2500), ("4.1M", 4_100_000)],
)
def test_counts(text, value):
    for read in (as_count(text), count(text)):
        assert (read, type(read)) == (value, int)


def test_what_is_no_count_is_left_for_the_error():
    others = ["1.2345k", "1.5", 1.5, "k", "1kk", "1,000", 1e300, None]
    assert list(map(as_count, others)) == others


def test_a_range_takes_counts():
    assert read_space(parse_yaml("steps: {low: 10k, high: 1M}", "f"), "f")["steps"] == Range(10**4, 10**6)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("None", "null"),
        ("(4,4)", "[4, 4]"),
        ("(a, b)", "[4, 4]"),
        ("4,4", "[4, 4]"),
        ("-inf", "-.inf"),
        ("1/60", "in full"),
    ],
)
def test_text_that_looks_like_another_value_gets_a_notice_unless_it_is_quoted(text, advice, caplog):
    name = "data.env_kwargs.x"
    notice_once.cache_clear()
    assert options(f"--{name}", f"'{text}'")[name] == from_file(dump_yaml({name: text}))[name] == text
    options("--mlflow.run_name", text, f"--{name}", "(none) of it")
    assert not caplog.text
    for read in (lambda: options(f"--{name}", text), lambda: from_file(f"data:\n env_kwargs:\n  x: {text}")):
        notice_once.cache_clear()
        caplog.clear()
        assert read()[name] == text
        assert f"--{name} is the text {text}." in caplog.text and advice in caplog.text


@pytest.mark.parametrize("text", ["${HOME}", r"\${a}", r"a\\${b}\c${", "$", "\\", "${${a}}", "???"])
def test_escaped_text_resolves_to_itself(text):
    config = escape({"a": [text]})
    assert unescape(config) == {"a": [text]}
    interpolate(config, json.loads(json.dumps(config)))
    assert config == {"a": [text]}


def tenfold(join):
    return {"a0": "x", **{f"a{i}": join([f"${{a{i - 1}}}"] * 10) for i in range(1, 10)}}


def test_references_within_the_limits_are_resolved():
    config = dict(list(tenfold("".join).items())[:3]) | {"key": "a1", "b": "${${key}}"}
    interpolate(config, dict(config))
    assert (config["a2"], config["b"]) == ("x" * 100, "x" * 10)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"a": "x" * 500_000, "b": "${a}" * 3}, "--b: .* more than 1,000,000 characters"),
        ({"a": "${a}" * 5001}, "--a: .* more than 5,000 references"),
        ({"a": "${" * 1000 + "b" + "}" * 1000}, "--a: .* more than 16 levels"),
        ({f"a{i}": f"${{a{i + 1}}}" for i in range(20)} | {"a20": 1}, "--a0: .* more than 16 levels"),
        ({"a": ["${b}"], "b": ["${a}"]}, "--a.0: "),
        ({"a": "${HOME}"}, r"--a: .*'HOME' not found. To keep \${ as text"),
        ({"a": 1, "b": "${"}, "Cannot resolve --b: "),
    ],
    ids=lambda value: str(value)[:25],
)
def test_references_past_the_limits_are_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        interpolate(config, dict(config))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("data.env_kwargs.x", "[" * 5000 + "]" * 5000, "data.env_kwargs.x is nested more than 32"),
        ("data.env_kwargs" + ".x" * 2000, "1", "data.env_kwargs.x is nested more than 32"),
        ("model.hidden", f"[&a {'x' * 10_000}{', *a' * 200}]", "model.hidden .* 1,000,000 characters"),
    ],
    ids=["brackets", "dots", "aliases"],
)
def test_a_value_past_the_limits_is_refused_by_name(name, text, message):
    for read in (lambda: options(f"--{name}", text), lambda: from_file(f"? {name}\n: {text}")):
        with pytest.raises(ConfigError, match=message):
            read()
