"""The manual's commands and snippets run, and what its text names exists."""

import ast
import contextlib
import csv
import importlib
import json
import pkgutil
import re
import shutil
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pytest

from lightning_rl import load_policy
from lightning_rl.cli import COMMANDS
from lightning_rl.cli.common.lightning_cli import model_class, model_parser, offline_parser
from lightning_rl.cli.fit import parse
from lightning_rl.config.files import presets
from lightning_rl.config.layers import FREE_FORM, read_request
from lightning_rl.config.registry import ALGORITHMS
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder
from tests.support.helpers import ROOT
from tests.support.manual import PAGES, Reader, summaries
from tests.support.other_programs import check_words

#: They start Ray or several ranks, or train on every benchmark's suite.
SLOW = {"guides/train-faster.md", "guides/tune-and-compare.md", "results/scores.md"}
GUIDES = [page for name, page in PAGES.items() if name.startswith("guides/")]


@pytest.fixture
def reader(monkeypatch, tracking_uri):
    def download(name, **options):
        pytest.fail(f"The page would download {name}.")

    monkeypatch.setattr("minari.download_dataset", download)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    monkeypatch.syspath_prepend(Path.cwd())
    shutil.copytree(ROOT / "examples", "examples")
    yield Reader(monkeypatch)
    for path in Path().rglob("*.py"):
        sys.modules.pop(path.stem, None)


# How a page is read comes before the `yield`, and what it promises after.


@contextlib.contextmanager
def tutorial(reader, capfd):
    reader.tracked = set(COMMANDS) - (set() if reader.in_full else {"check-env", "sweep", "tune", "compare"})
    yield
    printed = capfd.readouterr().out
    assert "passes the checks" in printed and "Warning:  " not in printed
    assert Path("runs/docking.mp4").stat().st_size and Path("runs/report/report.html").stat().st_size
    with open("runs/report/runs.csv", encoding="utf-8-sig") as table:
        assert len(list(csv.DictReader(table))) == (10 if reader.in_full else 4)
    client = store.open_client(store.resolve_uri(None))
    assert client.get_model_version("docking", "1").tags["env"] == "examples.docking:Docking-v0"
    run_id = json.loads(Path("runs/docking/summary.json").read_text())["mlflow_run_id"]
    metrics = client.get_run(run_id).data.metrics
    assert {"eval/log/speed_mean", "evaluate/last/return", "evaluate/best_wind_3/return"} <= metrics.keys()
    if reader.in_full:
        assert metrics["evaluate/last/return"] > 5 and metrics["eval/end/docked"]
        assert printed.endswith("Docked.\n")


@contextlib.contextmanager
def from_sb3(reader, capfd):
    reader.steps = 4096
    yield
    assert reader.names["mean"] > 50


@contextlib.contextmanager
def deploy(reader, capfd):
    reader.tracked = {"export"}
    yield
    assert reader.names["actions"].shape == (1, 1)
    assert np.shape(json.loads(reader.others.answer)["predictions"]["action"]) == (1, 1)


@contextlib.contextmanager
def export(reader, capfd):
    reader.tracked = {"export"}
    yield
    assert reader.names["actions"].shape == (1, 1)
    policy, state = load_policy("runs/stacked"), None
    for step, observation in enumerate(np.eye(3, dtype=np.float32)):
        wanted, state = policy.predict(observation, state)
        assert reader.names["act"](observation, step == 0) == pytest.approx(wanted, abs=1e-6)


@contextlib.contextmanager
def evaluate(reader, capfd):
    yield
    assert Path("heavy.gif").stat().st_size


@contextlib.contextmanager
def track(reader, capfd):
    yield
    client = store.open_client(store.resolve_uri(None))
    (run,) = client.search_runs([client.get_experiment_by_name("lightning_rl").experiment_id])
    assert "eval/return" in run.data.metrics and run.data.tags["idea"] == "baseline"


@contextlib.contextmanager
def own_parts(reader, capfd):
    reader.least_steps = 256
    yield
    metrics = RunFolder("runs/record").read_summary()["metrics"]
    assert metrics["record/return"] >= metrics["train/return_max"]
    assert RunFolder("runs/effort").read_summary()["metrics"]["effort/mean"] > 0


@contextlib.contextmanager
def own_algorithms(reader, capfd):
    reader.least_steps = 1200  # Past the warm-up of the one with a replay.
    yield


@contextlib.contextmanager
def offline(reader, capfd):
    yield
    assert reader.names["action"].shape == (2,)


@contextlib.contextmanager
def goals(reader, capfd):
    yield
    assert reader.names["action"] in reader.names["maze"].action_space


@contextlib.contextmanager
def agents(reader, capfd):
    yield
    assert "take turns" in (printed := capfd.readouterr().out) and "Against perfect: " in printed
    assert reader.names["action"] in (0, 1) and Path("nim.onnx").stat().st_size


AROUND = {
    "guides/deploy-a-policy.md": deploy,
    "guides/evaluate-a-policy.md": evaluate,
    "guides/learn-from-data.md": offline,
    "guides/move-from-stable-baselines3.md": from_sb3,
    "guides/reach-goals.md": goals,
    "guides/track-runs.md": track,
    "guides/train-several-agents.md": agents,
    "guides/write-a-callback-or-extension.md": own_parts,
    "guides/write-an-algorithm.md": own_algorithms,
    "reference/export.md": export,
    "tutorial.md": tutorial,
}
WITH_COMMANDS = [name for name, page in PAGES.items() if page.blocks or page.commands]


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_workers")
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in WITH_COMMANDS],
)
def test_a_page_runs(name, reader, capfd):
    with AROUND[name](reader, capfd) if name in AROUND else contextlib.nullcontext():
        reader.follow(PAGES[name])


@pytest.mark.slow
def test_the_tutorial_as_written_learns_to_dock(reader, capfd):
    reader.in_full = True
    with tutorial(reader, capfd):
        reader.follow(PAGES["tutorial.md"])


@pytest.mark.slow
def test_the_stuck_agent_shows_the_symptoms_that_its_page_names_and_is_cured(reader):
    reader.in_full = True
    reader.follow(PAGES["guides/my-agent-doesnt-learn.md"])
    points = [point["metrics"] for point in reader.names["points"]]
    assert not any(point.get("train/end/terminated") for point in points)
    assert any(point.get("train/end/time_limit") for point in points)
    assert -5 < [point["eval/return"] for point in points if "eval/return" in point][-1] <= 0
    assert {json.loads(text)["status"] for text in summaries()} == {"finished", "solved"}


@pytest.mark.slow
def test_the_guides_own_bonus_solves_what_the_stuck_agent_could_not(reader):
    page = PAGES["guides/add-an-exploration-bonus.md"]
    Path("my_bonus.py").write_text(page.blocks[-2].text)
    reader.in_full = True
    reader.shell(*page.blocks[-1].lines)
    assert [json.loads(text)["status"] for text in summaries()] == ["solved"]


def test_the_guides_are_short_and_each_opens_with_a_command():
    assert sum(len(page.text.split()) for page in [*GUIDES, PAGES["tutorial.md"]]) < 12_000
    assert GUIDES and all(re.match(r"# .*\n\n```(sh|python)\n", page.text) for page in GUIDES)


def links():
    """Each relative link's page, the file that it points to, and its anchor."""
    for page in PAGES.values():
        for link in page.links:
            if not link.startswith(("http://", "https://")):
                file, _, anchor = link.partition("#")
                yield page, (page.path.parent / file).resolve() if file else page.path, anchor


def test_links_and_anchors_resolve():
    anchors = {page.path: page.anchors for page in PAGES.values()}
    assert not [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links()
        if not target.exists() or (anchor and anchor not in anchors.get(target, ()))
    ]


def test_every_image_is_shown_and_an_overview_links_every_page():
    assert set(ROOT.glob("docs/images/*")) <= {target for _, target, _ in links()}
    overviews = ("index.md", "reference.md", "results/index.md")
    assert set(ROOT.glob("docs/**/*.md")) <= {
        target for page, target, _ in links() if page.name in ("README.md", *overviews)
    }
    assert AROUND.keys() | SLOW <= set(WITH_COMMANDS)


#: git's, MLflow's and Ray's, and one that only shows how flags are written.
OTHER_PROGRAMS_FLAGS = {
    "--ntasks-per-node",
    "--always",
    "--dirty",
    "--abbrev",
    "--exclude",
    "--backend-store-uri",
    "--head",
    "--name",
}


def real_options():
    parsers = [parse(read_request([])).parser, offline_parser()]
    parsers += [model_parser(model_class(name)) for name in ALGORITHMS]
    modules = [f"lightning_rl.cli.{name.replace('-', '_')}" for name in COMMANDS if name != "fit"]
    parsers += [importlib.import_module(module).parser() for module in modules]
    flags = {flag for parser in parsers for action in parser._actions for flag in action.option_strings}
    return flags | {"--help-all", "--version", "--extensions.help"}  # These never reach a parser.


def named_options(page):
    """Those in inline code, also as `.short` after one of their section, or in a table under `--section.`."""
    section = ""
    for code in page.code:
        if section and re.fullmatch(r"\.[a-z_]+(\.KEY)?", code) and code not in (".gif", ".npz", ".onnx"):
            yield section + code
            continue
        section = ""
        if not re.match(
            r"make |python -m (benchmarks|pytest|http)|mlflow |pip |uv |apt-get |--(workloads|peer-)", code
        ):
            for flag in re.findall(r"(?<![\w-])--\w[\w.*…-]*", code):
                section = flag.rpartition(".")[0]
                yield re.sub(r"(?<=\.)(…|OPTION)?$", "*", flag)
    for section, rows in re.findall(r"^\| `(--\w+\.)` \|.*\n((?:\|.*\n)+)", page.prose, re.MULTILINE):
        for row in rows.splitlines():
            yield from (section + name for name in re.findall(r"`([\w.]+)`", row.split("|")[1]))


def test_the_options_named_are_real():
    real = real_options()
    open_ended = tuple(f"--{name}." for name in (*FREE_FORM, "schedule.start", "schedule.end"))
    named = {(page.name, flag) for page in PAGES.values() for flag in named_options(page)}
    assert {("results/goals.md", "--vae.frozen"), ("reference/options.md", "--eval.every_seconds")} <= named
    assert not [
        f"{page}: {flag}"
        for page, flag in sorted(named)
        if not flag.startswith(open_ended) and not any(fnmatchcase(option, flag) for option in real)
    ]


def test_the_options_that_the_source_names_in_messages_are_real():
    real, named = real_options(), set()
    for path in ROOT.glob("lightning_rl/**/*.py"):
        texts = [x.value for x in ast.walk(ast.parse(path.read_bytes())) if isinstance(x, ast.Constant)]
        flags = (
            flag
            for text in texts
            for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*(?:\.[a-z]\w*)?", str(text))
        )
        named |= {(path.name, flag) for flag in flags}
    assert ("algorithm.py", "--model.max_grad_norm") in named
    # A message may complete a flag as it runs.
    unknown = {flag for _, flag in named if not any(option.startswith(flag) for option in real)}
    assert unknown == OTHER_PROGRAMS_FLAGS


def test_the_presets_named_exist():
    families = "|".join({name.partition("/")[0] for name in presets()})
    named = {
        (page.name, name)
        for page in PAGES.values()
        for code in page.code
        for name in re.findall(rf"(?<![\w/.])(?:{families})/[\w-]+(?![\w/.-])", code)
    }
    assert ("results/scores.md", "zoo/dqn-cartpole") in named
    metrics = r"continual/(task|average|forgetting|\w+_transfer)|explore/(bonus|coverage)"
    assert not [
        f"{page}: {name}" for page, name in named if name not in presets() and not re.fullmatch(metrics, name)
    ]


@pytest.mark.parametrize("name", PAGES)
def test_the_commands_files_and_import_paths_named_exist(name):
    for code in PAGES[name].code:
        check_words(code)
        if re.fullmatch(r"(tests|examples|benchmarks|lightning_rl)/[\w/.*]+", code):
            assert list(ROOT.glob(code)), code
        for path in re.findall(r"(?<![\w/])lightning_rl(?:\.\w+)+", code):
            if path.partition(".")[2] not in ("role", "status", "copy_of", "replaces"):  # MLflow tags.
                pkgutil.resolve_name(path)
