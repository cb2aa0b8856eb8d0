"""What a save costs a DQN run whose replay is full of 84×84 frames.

The replay is filled with noise directly, since playing a million steps would take hours. Saves are the real
ones, and the run trains while each is written. It needs 8 GB of memory and 15 GB of disk.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import lightning
import numpy as np
import psutil
import torch

import lightning_rl
from benchmarks import report
from lightning_rl.callbacks.checkpoints import DEFAULT_SECONDS
from lightning_rl.core.batches import Rollout
from lightning_rl.data.replay.transitions import Replay
from lightning_rl.runs.folder import RunFolder

SHAPE, EPISODE, BLOCK = (84, 84), 1000, 1000


class Noise(gym.Env[np.ndarray, Any]):
    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, SHAPE, np.uint8)
        self.action_space = gym.spaces.Discrete(6)

    def _frame(self) -> np.ndarray:
        return self.np_random.integers(256, size=SHAPE, dtype=np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._frame(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self._frame(), 0.0, self.np_random.random() < 1 / EPISODE, False, {}


def fill(replay: Replay, steps: int) -> None:
    frames = {
        name: torch.randint(256, (BLOCK, 1, *column.shape[1:]), dtype=column.dtype)
        for name, column in replay.frames.ring.columns.items()
    }
    ended, zeros = (torch.arange(BLOCK) % EPISODE == EPISODE - 1)[:, None], torch.zeros(BLOCK, 1)
    flags = ended, zeros.bool(), ended.roll(1), ~zeros.bool()
    for _ in range(steps // BLOCK):
        replay.extend(Rollout(frames, zeros[..., None], zeros, frames, *flags, {}))


def fit(folder: RunFolder, frames: int, *callbacks: lightning.Callback, resume: bool = False) -> None:
    data = lightning_rl.EnvDataModule(Noise, 1, 10**9, 0, buffer_size=frames, warmup_steps=0, rollout_steps=4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder.path,
        callbacks=[lightning_rl.Threads(1), lightning_rl.ReplayRatio(0.25), *callbacks],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(
        lightning_rl.DQN(batch_size=32, frame_stack=4), data, ckpt_path=folder.last if resume else None
    )


class Script(lightning.Callback):
    """Measures the saves of one run. Each `yield` lets it train for a round."""

    def __init__(self, checkpoints: lightning_rl.Checkpoints, options: argparse.Namespace) -> None:
        self.checkpoints, self.options = checkpoints, options
        self.saves: dict[int, list[dict[str, float]]] = {}
        self.whole: dict[str, float] = {}

    def on_train_start(self, trainer: lightning.Trainer, model: lightning.LightningModule) -> None:
        self._rounds = self._script(trainer, cast(lightning_rl.Algorithm, model))

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        trainer.should_stop = next(self._rounds, True)

    def _script(self, trainer: lightning.Trainer, model: lightning_rl.Algorithm) -> Iterator[bool]:
        replay, options = cast(Any, trainer).datamodule.replay, self.options
        for steps in (options.frames, *options.new_steps * options.repeats):
            fill(replay, steps)
            save = yield from self._save(model)
            self.saves.setdefault(steps, []).append(save)
            report.progress(f"{steps:,} new steps: {save}")
        path, began = Path(trainer.default_root_dir, "whole.ckpt"), time.perf_counter()
        trainer.save_checkpoint(path)
        self.whole = {"seconds": time.perf_counter() - began, "bytes": path.stat().st_size}
        path.unlink()

    def _save(self, model: lightning_rl.Algorithm) -> Generator[bool, None, dict[str, float]]:
        def counters() -> dict[str, float]:
            return {
                "stall": model.clock.sections["save"],
                "writing": time.perf_counter(),
                "writer_cpu": time.process_time() - time.thread_time(),
                "bytes": psutil.Process().io_counters().write_chars,
            }

        before, cadence = counters(), self.checkpoints.cadence
        cadence.every_seconds = 0.0
        yield False
        cadence.every_seconds = None
        while self.checkpoints._pending is not None:
            yield False
        return {name: value - before[name] for name, value in counters().items()}


class Resume(lightning.Callback):
    def setup(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_train_start(self, trainer: lightning.Trainer, model: lightning.LightningModule) -> None:
        self.seconds, trainer.should_stop = time.perf_counter() - self.began, True


def row(steps: int, saves: list[dict[str, float]]) -> dict[str, str]:
    def column(name: str, spec: str, scale: float = 1.0) -> str:
        return report.spread([save[name] * scale for save in saves], spec)

    written = statistics.median(save["bytes"] for save in saves)
    return {
        "New steps": f"{steps:,}",
        "Stall, s": column("stall", ".2f"),
        f"Share of {DEFAULT_SECONDS:.0f} s, %": column("stall", ".2f", 100 / DEFAULT_SECONDS),
        "Written, MB": f"{written / 1e6:,.0f}",
        "Done after, s": column("writing", ".1f"),
        "Writer's CPU, s": column("writer_cpu", ".2f"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=1_000_000)
    parser.add_argument("--new_steps", type=int, nargs="+", default=[12_000, 36_000, 120_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path(__file__).parent / "work", help="the disk to use")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        folder, checkpoints = RunFolder(scratch), lightning_rl.Checkpoints(every=0)
        fit(folder, options.frames, script := Script(checkpoints, options), checkpoints)
        saves, whole = script.saves, script.whole
        disk = sum(path.stat().st_size for path in folder.segments.glob("*"))  # A small replay has none.
        fixed = folder.last.stat().st_size + folder.policy.stat().st_size
        del script, checkpoints
        gc.collect()  # The first replay.
        fit(folder, options.frames, resume := Resume(), lightning_rl.Checkpoints(every=0), resume=True)
    notes = [
        f"The segments took {disk / 1e9:.2f} GB at the end. `last.ckpt` and `policy.ckpt` are "
        f"{fixed / 1e6:.0f} MB of each save. Resuming took {resume.seconds:.1f} s.",
        f"One self-contained file of {whole['bytes'] / 1e9:.2f} GB stalled for {whole['seconds']:.1f} s.",
    ]
    report.publish("checkpoints", [row(*entry) for entry in saves.items()], saves, notes)


if __name__ == "__main__":
    main()
