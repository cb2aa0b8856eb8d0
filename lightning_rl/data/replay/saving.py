"""Whether a replay is saved inside a checkpoint or on a shelf beside it. All ranks decide alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_rl.backend.ranks import Ranks
from lightning_rl.data.replay import shelf
from lightning_rl.data.replay.sequences import SequenceReplay
from lightning_rl.data.replay.transitions import Replay
from lightning_rl.errors import CheckpointError
from lightning_rl.runs.folder import SEGMENTS, RunFolder


class ReplaySaver:
    def __init__(self) -> None:
        #: Within `shelving`: what stands for the replay in a checkpoint.
        self._shelved: dict[str, Any] | None = None

    @contextmanager
    def shelving(
        self, replay: Replay | SequenceReplay | None, folder: Path, ranks: Ranks
    ) -> Iterator[shelf.Shelf | None]:
        if replay is None or sum(ranks.gather(replay.filled_bytes)) < shelf.INLINE_BYTES:
            yield None
            return
        self._shelved = replay.state_dict(planned := shelf.Shelf(folder)) | {"shelved": True}
        try:
            yield planned
        finally:
            self._shelved = None

    def state_of(self, replay: Replay | SequenceReplay | None) -> dict[str, Any] | None:
        return None if replay is None else self._shelved or replay.state_dict()


def unshelve(
    replay: Replay | SequenceReplay, state: dict[str, Any], checkpoint: Path, run: RunFolder, ranks: Ranks
) -> None:
    """From beside the checkpoint that `run` resumes. If any rank fails, all raise its error."""
    folder, problem = checkpoint.resolve().with_name(SEGMENTS), None
    try:
        replay.load_state_dict(state, shelf.Shelf(folder, folder.resolve() != run.segments.resolve()))
    except CheckpointError as error:
        problem = error
    if problem := next(filter(None, ranks.gather(problem)), None):
        raise problem
