"""Where the episodes in a replay end."""

import numpy as np

from lightning_rl.data.replay.frames import FrameStore

#: An end is kept as environment × STRIDE + time, so that one sorted array serves all environments.
STRIDE = 2**40


class EpisodeEnds:
    """An index over a `FrameStore`, which it follows by reading only the new steps. It needs no saving."""

    def __init__(self, frames: FrameStore) -> None:
        self.frames = frames
        self._keys, self._read = np.zeros(0, np.int64), 0

    def last(self, time: np.ndarray, env: np.ndarray) -> np.ndarray:
        """The time of the last stored step of each of these steps' episodes."""
        if self._read != self.frames.time:
            self._catch_up()
        place = np.searchsorted(self._keys, env * STRIDE + time)
        newest = self.frames.time - 1
        if not len(self._keys):
            return np.full_like(time, newest)
        # With no end ahead in its own stream, a step finds another's, or the last of all.
        end = self._keys.take(place, mode="clip") - env * STRIDE
        return np.where((time <= end) & (end < newest), end, newest)

    def _catch_up(self) -> None:
        frames = self.frames
        oldest = max(frames.time - (frames.ring.rows - frames.stack), 0)
        # The step that was newest is read again, since `cut` may have ended its episode since.
        times = np.arange(max(self._read - 1, oldest), frames.time)
        row, env = np.nonzero(frames.ended(times[:, None], np.arange(frames.num_envs)))
        if len(row):
            self._keys = np.union1d(self._keys[self._keys % STRIDE >= oldest], env * STRIDE + times[row])
        self._read = frames.time
