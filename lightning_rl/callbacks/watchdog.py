"""Reporting a run that has stalled, and ending one that cannot reach the end of its round in time."""

import signal
import threading
import time

from lightning.pytorch import LightningModule, Trainer

from lightning_rl.backend import sentinel
from lightning_rl.backend.pulse import PULSE, stack_of
from lightning_rl.backend.signals import signal_main_thread
from lightning_rl.backend.stopping import say
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.run import Run, run_of
from lightning_rl.core.trainer import out_of_time

#: Without a step or an update, before that is reported; and the same once the run has been told to stop.
STALL_SECONDS, STOPPING_SECONDS = 30.0, 5.0
#: A pause counts as a stall only if it is also this many times the longest that has ended by itself.
SLACK = 3
#: Over `ECHO_SECONDS`, so that the signals of two ticks count as two.
TICK_SECONDS = 1.0
STACK_DEPTH = 8


class Watchdog(RunCallback):
    """Watches a run's progress from another thread. Every trainer gets one."""

    _thread: threading.Thread | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._done, watched = threading.Event(), threading.current_thread()
        self._thread = threading.Thread(target=self._watch, args=(run_of(trainer), watched), daemon=True)
        self._thread.start()

    def _watch(self, run: Run, watched: threading.Thread) -> None:
        assert watched.ident is not None
        seen, longest, reported = (0, 0), 0.0, False
        since = now = time.monotonic()
        while not self._rest(max(STALL_SECONDS, SLACK * longest)):
            before, now = now, time.monotonic()
            since += max(now - before - 2 * TICK_SECONDS, 0)  # The process was suspended, as by Ctrl-Z.
            progress, signals = (PULSE.beats, run.clock.updates), run.signals
            if progress != seen or PULSE.excuses:
                seen, since, longest, reported = progress, now, max(longest, now - since), False
            late, pause = out_of_time(run.algorithm.trainer), now - since
            patience = STOPPING_SECONDS if late or signals.received else STALL_SECONDS
            if pause > max(patience, SLACK * longest) and not reported:
                _report(run, watched.ident, pause, late)
                reported = True
            if late and pause > max(STALL_SECONDS, SLACK * longest) and watched is threading.main_thread():
                signal_main_thread(signal.SIGTERM if signals.held else signal.SIGINT)
            elif signals.held and signals.waited > STOPPING_SECONDS and run.clock.section == "evaluate":
                # Callbacks act on its result in this round, so a checkpoint from here would not be exact.
                say("The evaluation is given up. A resumed run plays it again.")
                signal_main_thread(signal.SIGTERM)
                break
        sentinel.expect_word(None)

    def _rest(self, stall: float) -> bool:
        """Native code that keeps the interpreter's lock silences this thread too, but not the sentinel."""
        sentinel.expect_word(stall + 2 * TICK_SECONDS)
        return self._done.wait(TICK_SECONDS)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._done.set()
            thread.join()
            del self._done  # It could not be pickled.

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)


def _report(run: Run, thread: int, seconds: float, late: bool) -> None:
    ending = "A second signal ends it" if run.signals.received else "Two signals end it"
    if late:
        ending = "--trainer.max_time is up, so it will be ended"
    say(
        f"\nThe run has made no step or update for {seconds:.0f} s, at step {run.clock.step:,}. {ending} "
        f"without a save. It is waiting here:\n{stack_of(thread, STACK_DEPTH)}"
    )
