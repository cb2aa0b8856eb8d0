"""`sync`: deliver what MLflow has not yet got."""

from pathlib import Path

from lightning_rl.cli.common.options import add_store_option
from lightning_rl.cli.common.parser import Parser
from lightning_rl.errors import ConfigError, LightningRLError
from lightning_rl.runs import store
from lightning_rl.runs.delivery import Incomplete, deliver
from lightning_rl.runs.folder import RunFolder, write_json
from lightning_rl.runs.recovery import restore_config
from lightning_rl.runs.request import load_request


def parser() -> Parser:
    parser = Parser("sync", "RUN... [OPTIONS]")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the run folders to send")
    add_store_option(parser)
    return parser


def main(args: list[str]) -> None:
    options = parser().parse(args)
    folders, problems = [RunFolder(path.expanduser()) for path in options.runs], []
    for folder in folders:
        if not folder.tracking.is_file():
            raise ConfigError(f"{folder.path} is not a run folder.")
    for folder in folders:  # One run's trouble does not hold up the others.
        uri = store.resolve_uri(options.tracking_uri, load_request(folder))
        try:
            print(f"{folder.path} is run {_sync(folder, uri)} in {store.public(uri)}.")
        except ConfigError:
            raise
        except Exception as error:
            what = f"all of {folder.path}" if isinstance(error, Incomplete) else folder.path
            problems.append(
                f"Cannot deliver {what} to {store.public(uri)}: {store.describe_error(error, uri)}"
            )
    if problems:
        raise LightningRLError("\n".join(problems))


def _sync(folder: RunFolder, uri: str) -> str:
    def remember() -> None:
        """The store in which a resume goes on."""
        write_json(folder.tracking, load_request(folder) | {"uri": store.public(uri)})

    lock = folder.lock()
    try:
        restore_config(folder)
        run_id = deliver(folder, uri)
        remember()
    except Incomplete:
        remember()
        raise
    finally:
        lock.release()
    return run_id
