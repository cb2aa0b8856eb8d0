"""Finishing a save while training goes on."""

import contextlib
import threading
from collections.abc import Mapping, Sequence

from lightning_rl.backend.ranks import Ranks
from lightning_rl.runs import segments
from lightning_rl.runs.checkpoint_io import failing_clearly
from lightning_rl.runs.folder import RunFolder, sync_folder
from lightning_rl.runs.sharing import move_over

POLL_SECONDS = 0.05


class PendingSave:
    """Each rank writes its new segments on a thread. Rank 0's then makes the staged checkpoint the last one.

    It deletes segments only after that, so a kill at any moment leaves `last.ckpt` with all that it names.
    Only the training thread talks to other ranks, and all of them must call `finished` together.
    """

    def __init__(
        self, folder: RunFolder, ranks: Ranks, names: Sequence[str], unwritten: Mapping[str, segments.Content]
    ) -> None:
        self._folder, self._ranks, self._unwritten = folder, ranks, unwritten
        plans = ranks.gather_at_first((names, list(unwritten)))
        self._named = {name for named, _ in plans for name in named}
        self._new = [folder.segments / name for _, new in plans for name in new]
        self._written, self._all_written, self._done, self._given_up = (threading.Event() for _ in range(4))
        self._error: Exception | None = None
        threading.Thread(target=self._work, name="checkpoint", daemon=True).start()

    def _work(self) -> None:
        try:
            for name, content in self._unwritten.items():
                if self._given_up.is_set():
                    return
                segments.write(self._folder.segments, name, content())
            self._written.set()
            if self._ranks.rank == 0 and self._await_others():
                self._commit()
        except Exception as error:
            self._error = error
        finally:
            self._written.set()
            self._done.set()

    def _await_others(self) -> bool:
        """By their files, since the ranks may be evaluating; or by their word, since NFS shows files late."""
        while not (self._all_written.is_set() or all(path.exists() for path in self._new)):
            if self._given_up.wait(POLL_SECONDS):
                return False
        return True

    def _commit(self) -> None:
        folder = self._folder
        with failing_clearly(folder.last):
            sync_folder(folder.segments)
            move_over(folder.staged, folder.last)
            sync_folder(folder.last.parent)
        segments.prune(folder.segments, self._named)

    def _all_reached(self, stage: threading.Event, wait: bool) -> bool:
        news = self._ranks.gather((stage.wait(None if wait else 0), self._error))
        if error := next((error for _, error in news if error), None):
            raise error
        return all(reached for reached, _ in news)

    def finished(self, wait: bool) -> bool:
        """Whether `last.ckpt` is this save. If any rank has failed, all raise its error."""
        if not self._all_reached(self._written, wait):
            return False
        self._all_written.set()
        return self._all_reached(self._done, wait)

    def give_up(self) -> None:
        """Stop after the segment in hand, and unless the save is complete, give its space back."""
        self._given_up.set()
        self._done.wait()
        with contextlib.suppress(OSError):
            if self._ranks.rank == 0:
                self._folder.staged.unlink()  # If it has become `last.ckpt`, this raises, and all stays.
                for path in self._new:
                    path.unlink(missing_ok=True)
