"""Run folders that are written without training, and a reader of reports."""

from html.parser import HTMLParser
from pathlib import Path

from lightning_rl.config.files import dump_yaml
from lightning_rl.runs.folder import RunFolder, write_json, write_text
from lightning_rl.runs.journal import Journal
from lightning_rl.studies.results import METRIC
from lightning_rl.version import FORMAT_VERSION


def write_run(path, score, seed=0, lr=0.1, env="A-v0", steps=100, solved=None, status="finished", **config):
    """A run whose return rises evenly from 0 to `score`, at ten steps a second."""
    folder, end = RunFolder(path), solved or steps
    model = {"class_path": "PPO", "init_args": {"lr": lr}}
    config |= {"seed": seed, "steps": steps, "model": model, "data": {"env": env}, "solved": {"at": 9}}
    write_text(folder.config, dump_yaml(config))
    journal = Journal(folder.metrics)
    for step in range(0, end + 1, 10):
        journal.write({METRIC: score * step / end}, step, step / 10)
    journal.close()
    summary = {"format_version": FORMAT_VERSION, "status": "solved" if solved else status, "env_steps": end}
    summary |= {"solved_at_step": solved, "wall_seconds": end / 10, "mlflow_run_id": None}
    write_json(folder.summary, summary | {"metrics": {METRIC: score}})
    return folder


def write_runs(path, scores, **options):
    return [write_run(f"{path}/{seed}", score, seed, **options) for seed, score in enumerate(scores)]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), [], []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data.strip())
