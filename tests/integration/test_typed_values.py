"""Values from the command line to a run's records, and back again for a resume."""

import json
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

import pytest
import torch
import yaml

from lightning_rl import PPO
from lightning_rl.backend.lightning_cli import hint_of, typed_options
from lightning_rl.cli import evaluate
from lightning_rl.cli.common.lightning_cli import model_class, model_parser, offline_parser
from lightning_rl.cli.common.options import parse_with_env
from lightning_rl.cli.fit import parse
from lightning_rl.config.files import flatten
from lightning_rl.config.layers import read_request
from lightning_rl.config.registry import ALGORITHMS
from lightning_rl.config.scalars import TEXT
from lightning_rl.config.schema import members
from lightning_rl.errors import ConfigError
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder
from tests.support.helpers import command, fit
from tests.support.user_code import CARTPOLE
from tests.unit.test_typed_values import tenfold

TAGS = {"a": "1.10", "b": "007", "c": "1234e56", "d": "NO", "e": "${HOME}", "f": "${model.lr}"}
FILE = r"""
log.every: ${steps}
mlflow:
  experiment: 1e3
  run_name: 2024
  tags: {a: 1.10, b: 007, c: 1234e56, d: NO, e: '\${HOME}', f: '\${model.lr}'}
"""


def resolved(line):
    return flatten(parse(read_request(shlex.split(line))).resolved())


def test_text_reaches_mlflow_as_typed_and_survives_a_resume(tracking_uri, capsys):
    Path("a.yaml").write_text(FILE)
    command(f"fit {CARTPOLE} -c a.yaml --steps 32 --run_dir run")
    written = RunFolder("run").config.read_text()
    command("fit --run_dir run --steps 64 --log.every 32")
    changes = [line for line in capsys.readouterr().out.splitlines() if "changing" in line]
    assert changes == ["  changing --steps from 32 to 64"]
    assert RunFolder("run").config.read_text() == written.replace("\nsteps: 32", "\nsteps: 64")
    assert RunFolder("run").read_config()["mlflow"]["tags"] == TAGS
    client = store.open_client(tracking_uri)
    (run,) = client.search_runs([client.get_experiment_by_name("1e3").experiment_id])
    assert run.info.run_name == "2024" and TAGS.items() <= run.data.tags.items()


def test_a_run_that_stored_its_tags_as_numbers_resumes_unchanged(capsys):
    folder = fit(f"{CARTPOLE} --steps 32 --data.tasks '[{{name: 1}}]'")
    saved = torch.load(folder.last, weights_only=True)
    saved["config"]["mlflow"]["tags"] = {"a": 1.1, "b": 7, "c": 1.234e59, "d": False, "e": 1e-5, 2024: "x"}
    torch.save(saved, folder.last)
    folder.config.write_text(yaml.safe_dump(saved["config"], sort_keys=False))
    fit("--steps 64 --mlflow.tags.b 8")
    changes = [line.split()[1] for line in capsys.readouterr().out.splitlines() if "changing" in line]
    assert changes == ["--steps", "--mlflow.tags.b"]


def test_every_option_whose_annotation_says_text_is_read_as_text():
    parsers = [parse(read_request([])).parser, offline_parser()]
    parsers += [model_parser(model_class(name)) for name in ALGORITHMS]
    hints = {name: hint_of(x) for parser in parsers for name, x in typed_options(parser).items()}
    text = {name for name, hint in hints.items() if {str, Sequence[str], list[str]} & set(members(hint))}
    choices = {name for name in text if name.startswith("trainer.")} | {"model.size"}
    assert "mlflow.run_name" in text and not [name for name in text - choices if not TEXT.fullmatch(name)]


def test_text_that_yaml_takes_for_nothing_stays_and_null_unsets():
    config = resolved(
        "--mlflow.run_name '#1' --mlflow.experiment '${seed}' --init_from null --vae.init_from &a"
    )
    names = ["mlflow.run_name", "mlflow.experiment", "init_from", "vae.init_from"]
    assert [config[name] for name in names] == ["#1", "0", None, "&a"]


def test_references_in_lists_and_in_lightnings_own_flags():
    config = resolved(
        """--seed 3 --model.hidden '[${seed}, 2]' --mlflow.tags '{a: 007, b: "h${model.gamma}"}' """
        "--model.gamma 0.5 --data.info_keys+=k${seed} --data.env_kwargs.x ${model.init_args.gamma}"
    )
    names = ["model.hidden", "mlflow.tags.a", "mlflow.tags.b", "data.info_keys", "data.env_kwargs.x"]
    assert [config[name] for name in names] == [[3, 2], "007", "h0.5", ["k3"], 0.5]


class Labelled(PPO):
    def __init__(self, label: str = "", memories: int = 1, **options) -> None:
        super().__init__(**options)


def test_a_users_own_options_take_counts_and_ask_for_quotes_around_text():
    line = f"--model {__name__}.Labelled --data.env CartPole-v1 --model.memories 2k --model.label"
    config = resolved(f"""{line} "'007'" """)
    assert (config["model.label"], config["model.memories"]) == ("007", 2000)
    with pytest.raises(ConfigError, match=r"--model.label must be text.* quote it"):
        resolved(f"{line} 007")


def test_counts_in_files_and_flags():
    given = {
        "steps": "1M",
        "data.buffer_size": "100k",
        "eval.every": "100000.0",
        "model.hidden": "[1k, 64.0]",
    }
    Path("a.yaml").write_text("".join(f"{name}: {text}\n" for name, text in given.items()))
    for line in ("-c a.yaml", " ".join(f"--{name} '{text}'" for name, text in given.items())):
        config = resolved(f"-c dqn/cartpole {line}")
        assert repr([config[name] for name in given]) == "[1000000, 100000, 100000, [1000, 64]]"
    options = parse_with_env(evaluate.parser(), ["run", "--data.time_limit", "1k", "--episodes", "2.0"])
    assert repr((options.overrides, options.episodes)) == "({'data.time_limit': 1000}, 2)"
    for line in ("--steps 1.2345k", "--checkpoint.every_seconds 5m"):
        with pytest.raises(ConfigError, match=f"{line.split()[0]} must be .* but is {line.split()[1]}"):
            resolved(line)


@pytest.mark.heavy
@pytest.mark.parametrize("join", ["".join, list, lambda parts: "".join(parts).replace("${", "${oc.select:")])
def test_nine_tenfold_levels_of_references_are_refused_in_seconds(join):
    levels = {name: json.dumps(x).replace("a", "data.env_kwargs.a") for name, x in tenfold(join).items()}
    Path("a.yaml").write_text("".join(f"data.env_kwargs.{name}: {x}\n" for name, x in levels.items()))
    start = time.process_time()
    with pytest.raises(
        ConfigError, match=r"^Cannot resolve --data.env_kwargs.a\d.* expands to more than [^\n]*$"
    ):
        resolved("-c ppo/cartpole -c a.yaml")
    assert time.process_time() - start < 10


@pytest.mark.heavy
def test_a_search_takes_counts_and_keeps_escaped_text():
    Path("space.yaml").write_text("model.epochs: {low: 1.0, high: 3.0}\neval.max_steps: [1k]")
    command(
        f"tune {CARTPOLE} --steps 32 --eval.every 32 --space space.yaml --trials 1 --confirm_seeds 1 "
        r"--tune_dir t --mlflow.enabled false --mlflow.tags.home '\${HOME}'"
    )
    (path,) = Path("t/confirm").rglob("config.yaml")
    config = flatten(RunFolder(path.parent).read_config())
    assert (config["mlflow.tags.home"], config["eval.max_steps"]) == ("${HOME}", 1000)
    assert config["model.epochs"] in (1, 2, 3)
