"""Starting a new run from another's weights."""

import contextlib
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_rl.core.callback import RunCallback
from lightning_rl.core.run import Run, run_of
from lightning_rl.errors import CheckpointError, ConfigError, notices
from lightning_rl.runs.loading import learned_policies, load_checkpoint, policy_of, weights_under
from lightning_rl.spaces import Spaces


class EarlierRun:
    """A run that lends weights. Make it in `setup`, so that the networks get their parts in its order."""

    def __init__(self, run: Run, name: str) -> None:
        self.name = name
        self._read: tuple[dict[str, Any], Spaces] | None = None
        run.ready.subscribe(partial(self._read_like, run))

    def _load(self, run: Run) -> tuple[dict[str, Any], Spaces]:
        saved = load_checkpoint(self.name, tracking_uri=run.tracking_uri)
        return saved, Spaces.from_description(saved["policy"]["spaces"])

    def _read_like(self, run: Run) -> None:
        # A resumed run needs no such file, and any other fails when it comes to take the weights.
        with contextlib.suppress(CheckpointError):
            if run.algorithm.built_for is None:
                self._read = self._load(run)
                # Whether a new run obeys masks is its own affair.
                run.data.read_like(replace(self._read[1], heeds_masks=True))

    def take(self, trainer: Trainer) -> tuple[dict[str, Any], Spaces] | None:
        """Its checkpoint and spaces; None for a resumed run."""
        read, self._read = self._read, None
        return None if trainer.ckpt_path is not None else read or self._load(run_of(trainer))


def _weights_for(run: Run, saved: dict[str, Any]) -> dict[str, Any]:
    """Under this run's names. A policy takes the one of its name, or else the one that played its agents."""
    theirs, learned = saved["state_dict"], learned_policies(saved)
    if run.roster is None:
        if len(learned) > 1:
            raise ConfigError(f"--init_from cannot choose among the policies {', '.join(learned)}.")
        return theirs
    renamed: dict[str, Any] = {}
    for name, entry in run.roster.describe()["policies"].items():
        source = name if name in learned else policy_of(saved, entry["agents"])
        old, new = (
            x.removesuffix("policy.") for x in (learned[source]["prefix"] if source else "", entry["prefix"])
        )
        renamed |= {new + key: part for key, part in weights_under(theirs, old).items()}
    return renamed


class WarmStart(RunCallback):
    """Starts a run from another run's weights and normalisers.

    Optimisers, the replay buffer and counters start afresh. A resumed run skips it.

    Args:
        run: The run folder, checkpoint or MLflow run id to copy from.
        pattern: Copy only the weights whose names match this shell pattern, as in `policy.*`.
    """

    def __init__(self, run: str, pattern: str = "*") -> None:
        self.run, self.pattern = run, pattern
        self.described = {"init_from": str(run), "init_weights": pattern}

    def join(self, run: Run) -> None:
        self._earlier = EarlierRun(run, self.run)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (taken := self._earlier.take(trainer)) is None:
            return
        (saved, was), algorithm = taken, run_of(trainer).algorithm
        theirs, now = _weights_for(run_of(trainer), saved), algorithm.policy.spaces
        mine = {name: value for name, value in algorithm.state_dict().items() if "_extra_state" not in name}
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
        for option, keys in algorithm.observation_groups._asdict().items():
            if set(keys or ()) != set((earlier := saved.get("groups", {}).get(option)) or ()):
                notices.warning(
                    f"{self.run} had --model.{option} {earlier}, and this run has {keys}. Its weights are "
                    "given those inputs in place of their own."
                )
        if was.continuous and was.describe()["action"] != now.describe()["action"]:
            notices.warning(
                f"{self.run} acted in {was.action.space}, and this run acts in {now.action.space}. Actions "
                "are learned in units of their bounds, so the same weights now give other actions."
            )
        algorithm.load_state_dict({name: theirs[name] for name in chosen}, strict=False)
