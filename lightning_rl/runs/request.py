"""`.mlflow/request.json`: which run a folder is, and what its MLflow run should say."""

import contextlib
import re
import time
import uuid
from collections.abc import Mapping
from typing import Any

from lightning_rl.config.files import flatten
from lightning_rl.errors import CheckpointError
from lightning_rl.runs import store
from lightning_rl.runs.folder import RunFolder, is_elsewhere, read_json, read_record, write_json

REQUIRED = {"uid", "start_time", "experiment", "run_name", "params", "tags"}
#: The parameter for an option that changed when the run resumed.
CHANGE = re.compile(r"(.*)\.from_step_(\d+)")


def new_token() -> str:
    return uuid.uuid4().hex


def new_request(folder: RunFolder, config: Mapping[str, Any]) -> dict[str, Any]:
    options, home = flatten(config), folder.path.resolve()
    return {
        "uid": new_token(),
        "home": str(home),
        "start_time": time.time(),
        "uri": options.get("mlflow.tracking_uri") or "",
        "experiment": options.get("mlflow.experiment", store.DEFAULT_EXPERIMENT),
        "run_name": options.get("mlflow.run_name") or home.name,
        "params": dict(options),
        "current": options,
        "tags": {"run_dir": str(home)} | (config.get("mlflow", {}).get("tags") or {}),
    }


def load_request(
    folder: RunFolder, config: Mapping[str, Any] | None = None, uid: str | None = None
) -> dict[str, Any]:
    """Empty if there is none. A damaged one is rebuilt, from a checkpoint's `config` and `uid` if given."""
    request = read_record(folder.tracking)
    if request.keys() >= REQUIRED or not folder.tracking.is_file():
        return request
    with contextlib.suppress(CheckpointError):
        config = config or folder.read_config()
    rebuilt = new_request(folder, config or {}) | {"rebuilt": True, "attempt": new_token()}
    return rebuilt | ({"uid": uid} if uid else {}) | request


def _home(request: Mapping[str, Any]) -> str | None:
    return request.get("home") or request.get("tags", {}).get("run_dir")


def is_copy(folder: RunFolder, request: Mapping[str, Any]) -> bool:
    """Whether the same run is still in the folder where this one last was."""
    if not (home := _home(request)) or not is_elsewhere(home, folder.path):
        return False
    with contextlib.suppress(CheckpointError, OSError):
        return read_json(RunFolder(home).tracking).get("uid") == request["uid"]
    return False


def branch(folder: RunFolder, request: Mapping[str, Any]) -> dict[str, Any]:
    """The request of a run of its own, with this one as its parent."""
    home, name = _home(request), request["run_name"]
    parent = {"uid": request["uid"], "run_id": read_record(folder.delivered).get("run_id"), "home": home}
    folder.delivered.unlink(missing_ok=True)
    if not request.get("current", {}).get("mlflow.run_name"):
        name = folder.path.resolve().name
    return {**request, "uid": new_token(), "parent": parent, "run_name": name, "command": None}


def adopt(folder: RunFolder, request: Mapping[str, Any]) -> dict[str, Any]:
    """The request as this folder's own: a moved folder keeps its run, and a copy gets another."""
    home, here = _home(request), str(folder.path.resolve())
    own = branch(folder, request) if is_copy(folder, request) else dict(request)
    if home and own["tags"].get("run_dir") == home:
        own["tags"] = own["tags"] | {"run_dir": here}
    return own | {"home": here}


def settle(folder: RunFolder) -> dict[str, Any]:
    """Load and adopt the request, and save it if that changed it."""
    if (own := adopt(folder, load_request(folder))) != read_record(folder.tracking):
        write_json(folder.tracking, own)
    return own


def params_from(step: int, params: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of a run that goes on from `step` with `options`.

    MLflow's cannot change, so a new value gets a name of its own. Those of discarded steps are dropped.
    """
    kept, in_force = {}, {}
    for name, value in params.items():  # A change comes after what it changed.
        change = CHANGE.fullmatch(name)
        if change is None or int(change[2]) < step:
            kept[name] = in_force[change[1] if change else name] = value
    for name, value in options.items():
        if str(in_force.get(name, value)) != str(value):
            kept[f"{name}.from_step_{step}"] = value
        kept.setdefault(name, value)
    return kept
