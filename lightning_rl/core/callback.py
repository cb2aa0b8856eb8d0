"""The base of our callbacks."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_rl.config.schema import check_options, defaults_of
from lightning_rl.core.run import Run, run_of
from lightning_rl.imports import plain


class RunCallback(Callback):
    """Joins each run once, so that `Trainer.test` after `fit` leaves its state as it is."""

    #: The options that a resumed run cannot change.
    fixed_options: frozenset[str] = frozenset()
    #: Its part of a run's config.
    described: Mapping[str, Any] = {}
    #: Whether it was added only for a `validate` or `test`.
    for_one_call = False
    _joined: Run | None = None

    def take_options(self, kind: type, section: str, given: Mapping[str, Any]) -> None:
        """Check the arguments of `kind`, usually its `locals()`, and keep them for the config."""
        check_options(kind, section, given)
        options = {name: given.get(name, default) for name, default in defaults_of(kind).items()}
        self.described = {section: plain(options)}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if (run := run_of(trainer)) is not self._joined:
            self._joined = run
            run.options |= self.described
            self.join(run)

    def join(self, run: Run) -> None:
        """Offer, subscribe, and forget any earlier run."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_joined": None}
