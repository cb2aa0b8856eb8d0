"""`sync`: deliver what MLflow has not yet got."""

import argparse
import os

from lightning_rl.cli import COMMANDS, program
from lightning_rl.errors import ConfigError, LightningRLError
from lightning_rl.runs import store
from lightning_rl.runs.delivery import deliver
from lightning_rl.runs.folder import RunFolder, read_json, write_json


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser(f"{program()} sync", description=COMMANDS["sync"], allow_abbrev=False)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    parser.add_argument("--mlflow.tracking_uri", dest="uri", help="default: the store that the run logged to")
    options = parser.parse_args(args)
    for folder in map(RunFolder, options.runs):
        if not folder.tracking.is_file():
            raise ConfigError(f"{folder.path} is not a run folder.")
        chosen = options.uri or os.environ.get("MLFLOW_TRACKING_URI")
        request = read_json(folder.tracking)
        uri = store.resolve_uri(chosen or store.earlier_uri(request))
        lock = folder.lock()
        try:
            run_id = deliver(folder, uri)
            write_json(folder.tracking, request | {"uri": store.public(uri)})  # Where a resume goes on.
        except Exception as error:
            reason = store.describe_error(error)
            raise LightningRLError(
                f"Cannot deliver {folder.path} to {store.public(uri)}: {reason}"
            ) from error
        finally:
            lock.release()
        print(f"{folder.path} is run {run_id} in {store.public(uri)}.")
