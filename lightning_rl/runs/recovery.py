"""A run's config and summary, from its checkpoint where their files are damaged. Only that needs torch."""

import contextlib
import math
from pathlib import Path
from typing import Any

from lightning_rl.config.files import dump_yaml
from lightning_rl.config.layers import is_offline
from lightning_rl.errors import CheckpointError, notices
from lightning_rl.runs.folder import RunFolder, read_record, write_text
from lightning_rl.runs.summary import summarize_run


def _read(path: Path) -> dict[str, Any]:
    from lightning_rl.runs.checkpoint_io import read_checkpoint

    return read_checkpoint(path)


def config_of(folder: RunFolder) -> dict[str, Any]:
    """Raises CheckpointError if neither the file nor a checkpoint has it."""
    with contextlib.suppress(CheckpointError):
        if (config := folder.read_config()).keys() >= {"steps", "model", "data"}:
            return config
    problem = f"{folder.config} is {'damaged' if folder.config.exists() else 'missing'}"
    if not folder.last.exists():
        raise CheckpointError(f"{problem}, and no checkpoint can stand in for it.")
    config = _read(folder.last)["config"]
    notices.warning(f"{problem}, so the options are taken from {folder.last}.")
    return config


def restore_config(folder: RunFolder) -> None:
    """Write `config.yaml` anew if nothing is left of it. One with a slip in it is its user's to mend."""
    # A bad checkpoint or a folder that cannot be written is reported by whatever needs it.
    with contextlib.suppress(CheckpointError, OSError):
        if folder.last.is_file() and not (
            folder.config.exists() and folder.config.read_bytes().strip(b"\0 \r\n")
        ):
            write_text(folder.config, dump_yaml(config_of(folder)))


def summary_of(folder: RunFolder) -> dict[str, Any]:
    """Empty if the run is live or was killed, or if nothing can stand in for a damaged file."""
    if (summary := folder.read_summary()) or not (folder.summary.exists() and folder.last.exists()):
        return summary

    from lightning_rl.core.clock import Clock
    from lightning_rl.core.state_keys import data_key

    best = None
    with contextlib.suppress(CheckpointError):
        saved = _read(folder.best)
        best = {"step": saved["step"], "score": saved.get("score", math.nan)}
    with contextlib.suppress(CheckpointError, KeyError):
        saved = _read(folder.last)
        clock = Clock(saved["config"]["steps"], offline=is_offline(saved["config"]))
        clock.load_state_dict(saved[data_key(saved) or ""]["clock"])
        status = "failed" if folder.error.exists() else clock.status
        return summarize_run(clock, status, best, read_record(folder.delivered).get("run_id"))
    return {}
