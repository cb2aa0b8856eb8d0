"""Imported by the fork server, to do once what every process would do again."""

import contextlib
import gc
import importlib

from lightning_rl.cli.fit import parse
from lightning_rl.config.layers import read_request

for name in ("mlflow.store.tracking.sqlalchemy_store", "mujoco", "tests.support.processes", "pytest"):
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
parse(read_request([])).build("unused")
gc.freeze()
