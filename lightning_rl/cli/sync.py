"""`sync`: deliver what MLflow has not yet got."""

from pathlib import Path

from lightning_rl.cli.common.options import add_store_option
from lightning_rl.cli.common.parser import Parser
from lightning_rl.errors import ConfigError, LightningRLError
from lightning_rl.runs import store
from lightning_rl.runs.delivery import deliver
from lightning_rl.runs.folder import RunFolder, read_json, write_json


def parser() -> Parser:
    parser = Parser("sync", "RUN... [OPTIONS]")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder")
    add_store_option(parser)
    return parser


def main(args: list[str]) -> None:
    options = parser().parse(args)
    for folder in (RunFolder(path.expanduser()) for path in options.runs):
        if not folder.tracking.is_file():
            raise ConfigError(f"{folder.path} is not a run folder.")
        request = read_json(folder.tracking)
        uri = store.resolve_uri(options.tracking_uri, request)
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
