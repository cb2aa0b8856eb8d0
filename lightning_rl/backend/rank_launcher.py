"""Starting the other learner ranks of a command."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from lightning_rl.backend.processes import Child, end_all, variables
from lightning_rl.backend.stopping import Abandoned
from lightning_rl.errors import ConfigError, LightningRLError, TrainingError

#: Names the folder in which the ranks of one machine find each other.
MEETING = "LIGHTNING_RL_MEETING"
EXIT_SECONDS = 30.0


class _RankLost(TrainingError):
    pass


class RankLauncher(_SubprocessScriptLauncher):
    """Replaces the launcher of Lightning's `ddp`.

    That one repeats the process's own command line, which is wrong inside a sweep or a program, and answers
    a failed rank with SIGKILL. And its ranks meet at a port that is open to the network, where on one
    machine a file will do.
    """

    def __init__(self, strategy: DDPStrategy, train: Callable[[str], None]) -> None:
        """`train` is what the other ranks run, given the run's folder."""
        cluster = strategy.cluster_environment
        if isinstance(cluster, SLURMEnvironment) and cluster.world_size() == strategy.num_nodes == 1:
            # Lightning would wait for SLURM to start the others, and SLURM has started all that it will.
            strategy.cluster_environment = LightningEnvironment()
            strategy.set_world_ranks()
        assert strategy.cluster_environment is not None
        super().__init__(strategy.cluster_environment, strategy.num_processes, strategy.num_nodes)
        self._strategy, self._train, self._children = strategy, train, list[Child]()

    def install(self) -> None:
        self._strategy._launcher = self

    def kill(self, signum: int) -> None:
        for child in self._children:
            child.send_signal(signum)

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        cluster = self.cluster_environment
        try:
            cluster.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
        except ValueError as error:
            raise ConfigError(f"--trainer.devices and num_nodes do not suit the job. {error}") from error
        with contextlib.ExitStack() as cleanup:
            if not cluster.creates_processes_externally:
                cleanup.enter_context(self._others(trainer.default_root_dir))
            elif MEETING in os.environ:
                Path(os.environ[MEETING], f"ready{cluster.local_rank()}").touch()
            if self.num_nodes == 1 and MEETING in os.environ:
                torch.distributed.init_process_group(
                    self._strategy._get_process_group_backend(),
                    Path(os.environ[MEETING], "store").as_uri(),
                    self._strategy._timeout,
                    self.num_processes,
                    cluster.local_rank(),
                )
            cleanup.callback(_leave_group)  # Which tells a rank that is waiting for us to give up.
            try:
                return function(*args, **kwargs)
            except RuntimeError as error:
                if not isinstance(error, torch.distributed.DistError) and "gloo" not in str(error):
                    raise
                raise _RankLost("Another learner rank has died or stopped answering.") from error

    @contextlib.contextmanager
    def _others(self, run_dir: str) -> Iterator[None]:
        cluster, threads = self.cluster_environment, torch.get_num_threads()
        share = max(threads // self.num_processes, 1)
        with tempfile.TemporaryDirectory(prefix="lightning_rl") as meeting:
            shared = {
                MEETING: meeting,
                "MASTER_ADDR": cluster.main_address,
                "MASTER_PORT": str(cluster.main_port),
            }
            loopback = self.num_nodes == 1 and "lo" in psutil.net_if_addrs()
            if loopback and "GLOO_SOCKET_IFNAME" not in os.environ:
                shared["GLOO_SOCKET_IFNAME"] = "lo"
            torch.set_num_threads(share)
            self._children = []
            try:
                with variables(**shared):
                    for rank in range(1, self.num_processes):
                        environment = os.environ | {"LOCAL_RANK": str(rank)}
                        self._children.append(
                            Child("rank", _serve, self._train, run_dir, share, environment=environment)
                        )
                    self._await_start(Path(meeting))
                    yield
            except (Abandoned, KeyboardInterrupt):
                end_all(self._children, 0)  # They hear no signal of ours, and have nothing to save.
                raise
            except _RankLost as lost:
                end_all(self._children, EXIT_SECONDS)
                reasons = sorted(path.read_text("utf-8") for path in Path(meeting).glob("error*"))
                raise TrainingError(" ".join(reasons) or str(lost)) from lost
            finally:
                end_all(self._children, EXIT_SECONDS)
                torch.set_num_threads(threads)

    def _await_start(self, meeting: Path) -> None:
        """torch would wait half an hour for a rank that died in starting, deaf to Ctrl-C."""
        try:
            while len(list(meeting.glob("ready*"))) < len(self._children):
                for rank, child in enumerate(self._children, 1):
                    if (code := child.wait(0)) is not None:
                        raise _RankLost(f"Learner rank {rank} ended in starting (exit code {code}).")
                time.sleep(0.05)
        except BaseException:
            end_all(self._children, 0)
            raise


def _leave_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _serve(pipe: Connection, train: Callable[[str], None], run_dir: str, threads: int) -> None:
    torch.set_num_threads(threads)
    try:
        train(run_dir)
    except LightningRLError as error:
        # Rank 0 usually has the same error. If not, it reports this one.
        if not isinstance(error, _RankLost):
            rank = os.environ["LOCAL_RANK"]
            report = Path(os.environ[MEETING], f"error{rank}")
            report.write_text(f"Learner rank {rank} failed: {error}", "utf-8")
        sys.exit(1)
