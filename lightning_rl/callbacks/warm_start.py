"""Starting a new run from another's weights."""

import contextlib
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from lightning.pytorch import Callback, Trainer

from lightning_rl.callbacks.tracking import MLflowTracking
from lightning_rl.errors import CheckpointError, ConfigError, notices
from lightning_rl.runs.loading import load_checkpoint
from lightning_rl.spaces import Spaces


def earlier_run(trainer: Any, run: str) -> dict[str, Any]:
    """The checkpoint of a run to take weights from. An id is looked up in the store that this run logs to."""
    uris = (callback.tracking_uri for callback in trainer.callbacks if isinstance(callback, MLflowTracking))
    return load_checkpoint(run, tracking_uri=next(uris, None))


def read_like_earlier_run(trainer: Any, algorithm: Any, run: str) -> None:
    """In `setup`: have the networks built with their parts in the order of a run that lends them weights."""
    if algorithm.built_for is not None:
        return
    # A resumed run needs no such file, and any other fails when it comes to load the weights.
    with contextlib.suppress(CheckpointError):
        trained_on = Spaces.from_description(earlier_run(trainer, run)["policy"]["spaces"])
        # Whether a new run obeys masks is its own affair.
        trainer.datamodule.read_like(algorithm, replace(trained_on, heeds_masks=True))


class WarmStart(Callback):
    """Copies weights and normalisers; optimisers, replay and counters start afresh. A resumed run skips it.

    Args:
        run: A run folder, a checkpoint or an MLflow run id.
        pattern: Copy only the weights whose names match, as in `policy.*`.
    """

    def __init__(self, run: str, pattern: str = "*") -> None:
        self.run, self.pattern = run, pattern

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        read_like_earlier_run(trainer, pl_module, self.run)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.ckpt_path is not None:
            return
        saved = earlier_run(trainer, self.run)
        theirs = saved["state_dict"]
        mine = {name: value for name, value in pl_module.state_dict().items() if "_extra_state" not in name}
        # A run may add an extension, which then begins untrained.
        mine = {name: mine[name] for name in mine if name in theirs or not name.startswith("extensions.")}
        groups = ", ".join(dict.fromkeys(".".join(name.split(".")[:2]) for name in mine))
        chosen = [name for name in mine if fnmatchcase(name, self.pattern)]
        if not chosen:
            raise ConfigError(f"--init_weights {self.pattern} matches nothing. The names begin: {groups}.")
        for name in chosen:
            if name not in theirs or theirs[name].shape != mine[name].shape:
                found = f"has shape {tuple(theirs[name].shape)}" if name in theirs else "is missing"
                raise ConfigError(
                    f"{name} has shape {tuple(mine[name].shape)}, but in {self.run} it {found}. Choose the "
                    f"weights that fit with --init_weights 'PATTERN'. The names begin: {groups}."
                )
        was, now = Spaces.from_description(saved["policy"]["spaces"]), pl_module.policy.spaces
        for old, new in ((was.inputs, now.inputs), (was.action.leaves, now.action.leaves)):
            before, after = [leaf.name for leaf in old], [leaf.name for leaf in new]
            if before != after and sorted(before) == sorted(after):
                raise ConfigError(
                    f"{self.run} has the parts {', '.join(before)}, but this model was already built for "
                    "them in another order. Start from a new model."
                )
            if before != after and len(before) + len(after) > 2:
                notices.warning(
                    f"{self.run} has the parts {', '.join(before)}, and this run has {', '.join(after)}. "
                    "They cannot be matched by name, so the weights go by that order."
                )
        if was.continuous and was.describe()["action"] != now.describe()["action"]:
            notices.warning(
                f"{self.run} acted in {was.action.space}, and this run acts in {now.action.space}. Actions "
                "are learned in units of their bounds, so the same weights now give other actions."
            )
        pl_module.load_state_dict({name: theirs[name] for name in chosen}, strict=False)
