"""Getting a trained policy back."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from lightning_rl.config.registry import POLICIES
from lightning_rl.core.arguments import SCRIPTS, restore
from lightning_rl.core.perception import find_encoder
from lightning_rl.core.policy import Policy
from lightning_rl.core.resuming import last_name
from lightning_rl.errors import CheckpointError, ConfigError, notices, suggest
from lightning_rl.imports import allow_local_imports, import_object
from lightning_rl.runs import store
from lightning_rl.runs.checkpoint_io import read_checkpoint
from lightning_rl.runs.folder import RunFolder
from lightning_rl.spaces import Spaces

Which = Literal["last", "best"]
Classes = Sequence[Callable[..., Any]] | Mapping[str, Callable[..., Any]]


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


def _by_name(classes: Classes) -> dict[str, Any]:
    if isinstance(classes, Mapping):
        return {last_name(name): thing for name, thing in classes.items()}
    listed = [classes] if callable(classes) else classes
    if not all(map(callable, listed)):
        raise ConfigError(f"`classes` takes classes and functions themselves, not {classes!r}.")
    return {(x.func if isinstance(x, partial) else x).__name__: x for x in listed}


def _find(given: Mapping[str, Any], trust_code: bool, model: str, path: str) -> Any:
    """The class or function that a file names. `model` is the path of the file's algorithm."""
    if (name := last_name(path)) in given:
        return given[name]
    if path in POLICIES:
        return import_object(path)
    module, file = path.rpartition(".")[0], model.rpartition(":")[0]
    if "<" in path or (module in SCRIPTS and not hasattr(sys.modules.get(module), name)):
        raise CheckpointError(
            f"This policy needs {name}, which was defined as {path} and so cannot be imported. Load it in "
            f"Python, with load_policy(RUN, classes=[{name}])."
        )
    if not trust_code:
        raise CheckpointError(
            f"This policy needs {path} to be imported. If you trust the file, pass trust_code=True "
            "(--trust_code on the command line)."
        )
    if file.endswith(".py") and Path(file).is_file():  # Its folder was importable in training too.
        allow_local_imports(str(Path(file).resolve().parent))
    try:
        return import_object(path)
    except ConfigError as error:
        raise ConfigError(f"{error} If it has moved, use load_policy(RUN, classes=[{name}]).") from error


def learned_policies(saved: dict[str, Any]) -> dict[str, Any]:
    """Of a run with several agents, by their names; none for any other."""
    return saved.get("agents", {}).get("policies", {})


def policy_of(saved: dict[str, Any], agents: Iterable[str]) -> str | None:
    """The name of the policy that played these agents; None if the run has only one."""
    if len(policies := learned_policies(saved)) < 2:
        return None
    agents = list(agents)
    if len(names := [name for name, x in policies.items() if not set(x["agents"]).isdisjoint(agents)]) != 1:
        raise ConfigError(
            f"The run learned {', '.join(policies)}, and {len(names) or 'none'} of them played "
            f"{', '.join(agents)}. Choose one by its name."
        )
    return names[0]


def one_policy(saved: dict[str, Any], agent: str | None = None) -> dict[str, Any]:
    """A checkpoint that holds nothing but the policy of this agent, or of this name."""
    if not (policies := learned_policies(saved)) and agent is not None:
        raise ConfigError(f"This run has one agent, so there is no {agent} to choose.")
    known = {name: entry for entry in policies.values() for name in entry["agents"]} | policies
    if agent is None and len(policies) > 1:
        raise ConfigError(
            f"This run learned the policies {', '.join(policies)}. Choose one with agent=NAME (--agent on "
            "the command line)."
        )
    if agent is not None and str(agent) not in known:
        hint = suggest(str(agent), known) or f" It learned {', '.join(policies)}."
        raise ConfigError(f"This run learned no policy for {agent}.{hint}")
    usual = next(iter(policies.values()), {"policy": saved["policy"], "prefix": "policy."})
    entry = usual if agent is None else known[str(agent)]
    weights = weights_under(saved["state_dict"], entry["prefix"])
    return {
        "policy": entry["policy"],
        "state_dict": {f"policy.{name}": part for name, part in weights.items()},
        "config": {"model": {"class_path": saved.get("config", {}).get("model", {}).get("class_path", "")}},
    }


def build_policy(
    saved: dict[str, Any], trust_code: bool = False, classes: Classes = (), agent: str | None = None
) -> Policy:
    """The policy inside a checkpoint's content."""
    saved = one_policy(saved, agent)
    description, model = saved["policy"], saved["config"]["model"]["class_path"]
    find = partial(_find, _by_name(classes), trust_code, model)
    spaces, make = Spaces.from_description(description["spaces"]), find(description["class"])
    call = restore(description.get("arguments", {}), spaces, find)
    args, kwargs = call.get("args", [spaces]), call.get("kwargs", description["options"])
    given, name = make.keywords if isinstance(make, partial) else {}, last_name(description["class"])
    advice = f"load_policy(RUN, classes=[functools.partial({name}, …)])"
    if unsaved := [key for key in call.get("unsaved", ()) if key not in given]:
        notices.warning(f"{name}'s argument {', '.join(unsaved)} was not saved. Give it with {advice}.")
    token = find_encoder.set(find)
    try:
        # The initial weights are thrown away, and should cost the caller no draws.
        with torch.random.fork_rng(devices=[]):
            policy: Policy = make(*args, **(kwargs | given))
        policy.load_state_dict(weights_under(saved["state_dict"], "policy."))
    except (TypeError, RuntimeError) as error:
        raise CheckpointError(
            f"{name} cannot be rebuilt as it was trained. If its code has changed or an argument was not "
            f"saved, use {advice}. The cause: {error}"
        ) from error
    finally:
        find_encoder.reset(token)
    return policy.eval().requires_grad_(False)


def load_policy(
    run: str | os.PathLike[str],
    checkpoint: Which = "last",
    trust_code: bool = False,
    tracking_uri: str | None = None,
    classes: Classes = (),
    agent: str | None = None,
) -> Policy:
    """Return the trained `Policy` of a run, on the CPU. Nothing is unpickled.

    Args:
        run: A run folder, a checkpoint file or an MLflow run id.
        checkpoint: Which of a run's checkpoints to load: the latest, or the one that evaluated best.
        trust_code: Allow importing a policy or encoder class that the checkpoint names.
        tracking_uri: The MLflow store in which to look up a run id. Default: `MLFLOW_TRACKING_URI`, else
            `./mlflow.db`.
        classes: Your own classes and functions, to use instead of importing those of the same names; or a
            mapping from the names in the checkpoint to them. A `functools.partial` overrides saved arguments.
        agent: The name of an agent or of a policy, which is needed if the run learned several policies.
            Default: the only policy.
    """
    return build_policy(load_checkpoint(run, checkpoint, tracking_uri), trust_code, classes, agent)
