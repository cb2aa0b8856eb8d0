"""Getting a trained policy back."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any, Literal

import torch

from lightning_rl.config.registry import POLICIES
from lightning_rl.core.policy import Policy
from lightning_rl.errors import CheckpointError, suggest
from lightning_rl.imports import import_object
from lightning_rl.runs import store
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.folder import RunFolder
from lightning_rl.spaces import Spaces

Which = Literal["last", "best"]


def load_checkpoint(
    run: str | os.PathLike[str], checkpoint: Which = "last", tracking_uri: str | None = None
) -> dict[str, Any]:
    """The content of a checkpoint file, or of a run folder's or an MLflow run's last or best one."""
    if checkpoint not in ("last", "best"):
        raise CheckpointError(f"The checkpoint must be last or best, not {checkpoint}.")
    path = Path(run).expanduser()
    if path.is_dir():
        folder = RunFolder(path)
        return read_checkpoint(folder.best if checkpoint == "best" else folder.last)
    if path.exists():
        return read_checkpoint(path)
    if re.fullmatch(r"[0-9a-f]{32}", str(run)):
        return _download(str(run), checkpoint, store.resolve_uri(tracking_uri))
    hint = suggest(str(path), map(str, path.parent.glob("*")))
    raise CheckpointError(f"{run} is not a run folder, a checkpoint or an MLflow run id.{hint}")


def _download(run_id: str, checkpoint: Which, uri: str) -> dict[str, Any]:
    if (database := store.database_path(uri)) is not None and not database.exists():
        raise CheckpointError(f"There is no MLflow store at {database}. Set MLFLOW_TRACKING_URI.")
    name = "checkpoints/best.ckpt" if checkpoint == "best" else "policy.ckpt"
    with tempfile.TemporaryDirectory() as scratch, store.impatient():
        try:
            path = store.open_client(uri).download_artifacts(run_id, name, scratch)
        except Exception as error:
            reason = store.describe_error(error, uri)
            raise CheckpointError(
                f"Cannot get {name} of run {run_id} from {store.public(uri)}: {reason}"
            ) from None  # The cause may repeat a password.
        return read_checkpoint(Path(path))


def weights_under(weights: dict[str, Any], prefix: str) -> dict[str, Any]:
    """One module's part of a state dict, under the names that it knows."""
    return {name.removeprefix(prefix): part for name, part in weights.items() if name.startswith(prefix)}


def foreign_code(description: dict[str, Any]) -> str | None:
    """The class that rebuilding a described policy would import, if any."""
    return description["options"].get("encoder") if description["class"] in POLICIES else description["class"]


def build_policy(saved: dict[str, Any], trust_code: bool = False) -> Policy:
    """The policy inside a checkpoint's content."""
    description = saved["policy"]
    name, options = description["class"], description["options"]
    if (foreign := foreign_code(description)) and not trust_code:
        raise CheckpointError(
            f"This policy needs {foreign} to be imported. If you trust the file, pass trust_code=True "
            "(--trust_code on the command line)."
        )
    policy_class = import_object(name)
    # The initial weights are thrown away, and should cost the caller no draws.
    with torch.random.fork_rng(devices=[]):
        policy: Policy = policy_class(Spaces.from_description(description["spaces"]), **options)
    policy.load_state_dict(weights_under(saved["state_dict"], "policy."))
    return policy.eval().requires_grad_(False)


def load_policy(
    run: str | os.PathLike[str],
    checkpoint: Which = "last",
    trust_code: bool = False,
    tracking_uri: str | None = None,
) -> Policy:
    """A trained policy, on the CPU. Nothing is unpickled.

    Args:
        run: A run folder, a checkpoint file or an MLflow run id.
        checkpoint: Which of a run's checkpoints to take.
        trust_code: Allow importing a policy or encoder class that the file names.
        tracking_uri: Where to look up an MLflow run id. Default: as for training.
    """
    return build_policy(load_checkpoint(run, checkpoint, tracking_uri), trust_code)
