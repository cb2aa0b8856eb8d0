"""Reads the manual's pages, and does what their blocks say."""

import ast
import contextlib
import json
import re
import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import lightning_rl
from lightning_rl.cli import COMMANDS
from lightning_rl.cli.fit import parse
from lightning_rl.config.files import flatten, read_yaml
from lightning_rl.config.layers import is_offline, read_request
from lightning_rl.data.rounds import RoundDataModule
from lightning_rl.runs.folder import RunFolder
from lightning_rl.studies.space import read_space
from tests.support.helpers import ROOT, UNINSTALLED, command
from tests.support.other_programs import OtherPrograms

FENCE = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)
PROGRAM = re.compile(r"(python run\.py|lightning-rl|python -m lightning_rl)( |$)")


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """The name in a first line such as `# my_nets.py`, under which the reader saves the block."""
        return (named := re.match(r"# (\w+\.(py|yaml))\n", self.text)) and named[1]

    @property
    def is_space(self):
        return self.language == "yaml" and "low:" in self.text

    @property
    def lines(self):
        """Of a shell block, less the comments."""
        split = (shlex.split(line, comments=True) for line in self.text.replace("\\\n", "").splitlines())
        return [shlex.join(words) for words in split if words]


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.relative_to(ROOT).as_posix().removeprefix("docs/")
        self.text = text = path.read_text(encoding="utf-8")
        self.blocks = [Block(*found) for found in FENCE.findall(text) if found[0] != "text"]
        self.prose = FENCE.sub("", text)
        self.code = re.findall(r"`([^`]+)`", self.prose)
        #: Whole training commands that stand in a sentence or a table.
        self.commands = [
            code for code in self.code if re.match(rf"{PROGRAM.pattern}(fit )?--config [a-z]", code)
        ]
        words = re.sub(r"`[^`]+`", "code", self.prose)
        self.links = re.findall(r"\]\(([^)]+)\)", words)
        headings = re.findall(r"^#+ (.*)", self.prose, re.MULTILINE)
        self.anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


PAGES = {
    page.name: page
    for page in map(Page, [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))])
}


def brief_training(args, least_steps):
    """Flags that cut a run to a few updates. The page's own are parsed first, since later ones hide them."""
    request = read_request(args)
    config = flatten(parse(request).resolved())
    assert not config["runners.ray_address"], "A test cannot join a cluster."
    model = request.config["model"]["class_path"]
    flags, steps = {"eval.episodes": 1, "eval.max_steps": 10, "threads": 1}, least_steps
    if config["eval.every"] != 0:
        flags["eval.every"] = 10_000
    if config["solved.at"] is not None:  # A cut episode loses so little that it could count as solved.
        flags["solved.at"] = 10**9
    if config.get("model.compile"):
        flags["model.compile"] = False
    if is_offline(request.config):
        steps = 2
        if "data.dataset.episodes" in config:
            flags["data.dataset.episodes"] = 10
    elif model in ("Distance", "Locomotion"):  # They learn in bursts.
        flags, steps = flags | {"data.num_envs": 1, "data.rollout_steps": 512}, 512
    else:
        flags |= {"data.num_envs": 2, "data.rollout_steps": 8}
        if model in ("DQN", "SAC", "TQC", "CrossQ", "FlashSAC", "TD3", "AWAC", "IQL", "DreamerV3"):
            flags |= {"data.warmup_steps": 16, "data.buffer_size": 1000, "ratio.updates_per_step": 0.125}
        if model == "DreamerV3":
            flags |= {"model.length": 4, "model.batch_size": 2, "model.horizon": 2, "report.batches": 1}
        flags |= {"data.pretrain_updates": 2} if config["data.pretrain_updates"] else {}
        flags |= {"vae.first_updates": 2} if config["vae.latents"] else {}
    if (folder := RunFolder(request.config.get("run_dir") or "new")).last.exists():
        steps += folder.read_summary()["step"]
    flags["steps"] = steps
    return " ".join(f"--{name} {json.dumps(value)}" for name, value in flags.items())


#: What is appended to the other commands. A later flag wins.
BRIEF = {
    "evaluate": "--episodes 2",
    "record": "--episodes 8 --max_steps 10",
    "check-env": "--seconds 0.02 --max_envs 1 --episodes 2",
    "sweep": "--seeds 2",
    "tune": "--trials 2 --confirm_seeds 1",
}
#: A study's own options are not `fit`'s, and its runs may be of any algorithm.
BRIEF_STUDY = "--steps 512 --eval.every 512 --eval.episodes 1 --eval.max_steps 10 --eval.video never"


class Reader:
    """Follows a page from top to bottom in the working folder, with small budgets unless `in_full`."""

    def __init__(self, monkeypatch, in_full=False):
        self.monkeypatch, self.in_full = monkeypatch, in_full
        self.others = OtherPrograms()
        #: The commands that log to MLflow.
        self.tracked = set()
        #: What the page's Python has defined, or assumes.
        self.names = {}
        #: The budget of an online run from Python.
        self.steps = 1024
        #: And from the command line.
        self.least_steps = 32

    def follow(self, page):
        with contextlib.closing(self.others):
            self.run_blocks(page)
        for line in page.commands:
            if all(find_spec(module) for preset, module in UNINSTALLED.items() if preset in line):
                self.shell(line)

    def run_blocks(self, page):
        for block in page.blocks:
            if block.file:
                Path(block.file).write_text(block.text, encoding="utf-8")
        for block in page.blocks:
            if block.language == "sh":
                for line in block.lines:
                    self.shell(line)
            elif block.language == "python":
                self.python(block.text, page.name)
            elif block.is_space:
                read_space(read_yaml(Path(block.file)), page.name)
            elif block.language == "yaml":
                Path("block.yaml").write_text(block.text, encoding="utf-8")
                self.shell("lightning-rl --config block.yaml")
            else:
                raise AssertionError(f"No test knows what to do with ```{block.language}.")

    def shell(self, line):
        print("$", line)
        if not PROGRAM.match(line):
            self.others.run(line)
            return
        args = shlex.split(PROGRAM.sub("", line, count=1))
        name = args.pop(0) if args and args[0] in COMMANDS else "fit"
        line = shlex.join([name, *args])
        if name in ("presets", "sync") or any(re.search(r"[-.]help|^--print_config", arg) for arg in args):
            command(line)
            return
        if name in ("fit", "sweep", "tune", "check-env") and name not in self.tracked:
            line += " --mlflow.enabled false"
        elif name in ("evaluate", "export", "compare"):
            line += f" --mlflow.enabled {str(name in self.tracked).lower()}"
        if not self.in_full:
            line += f" {brief_training(args, self.least_steps) if name == 'fit' else BRIEF.get(name, '')}"
            line += f" {BRIEF_STUDY}" * (name in ("sweep", "tune"))
        before = summaries()
        command(line)
        if name in ("fit", "sweep", "tune"):
            assert (runs := summaries() - before), f"Nothing was trained by: {line}"
            assert any(json.loads(text)["updates"] for text in runs), f"Nothing was learned by: {line}"

    def python(self, text, name):
        check_public(text)
        construct = RoundDataModule.__init__

        def with_small_budget(data, kind, arguments, offline):
            steps = min(arguments["steps"], 2 if offline else self.steps)
            construct(data, kind, arguments | {"steps": steps}, offline)

        with self.monkeypatch.context() as patch:
            if not self.in_full:
                patch.setattr(RoundDataModule, "__init__", with_small_budget)
            exec(compile(text, name, "exec"), self.names)


def summaries():
    return {path.read_text() for path in Path().rglob("summary.json")}


def check_public(source):
    """A snippet uses no more of the package than its public names."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
        for name in names:
            if found := re.match(r"lightning_rl\.(\w+)", name):
                public = found[1] in (*lightning_rl.__all__, "kit", "__version__")
                assert public or name.startswith("lightning_rl.envs.wrappers."), f"{name} is not public."
