"""Shared by the tests of goals."""

from lightning_rl.core.extension import Extension


class Spy(Extension):
    """Keeps what the algorithm is given, and the same rows as the replay has them."""

    def __init__(self):
        super().__init__()
        self.seen, self.rows = [], []

    def rewrite_drawn(self, algorithm, drawn):
        batch, replay, rows = drawn
        self.seen.append((batch, replay.gather(rows), replay.frames.time - replay.locate(rows)[0]))
        self.rows.append(rows)
        return batch
