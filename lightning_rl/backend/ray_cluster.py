"""Connecting to Ray: a cluster by its address, or a private instance on loopback.

A private instance belongs to a keeper, which is a process in a group of its own.
So signals to our group miss the instance, and the keeper is there to end it if we are killed.
"""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

from lightning_rl.backend.processes import ROOT, Child, await_parent
from lightning_rl.errors import ConfigError, LightningRLError, missing_extra

CONNECT_SECONDS = 5.0
OBJECT_STORE_BYTES = 512 * 2**20

#: Ray reads these on import, in each of a private instance's processes.
PRIVATE = {
    # Despite its name, on any system. Otherwise Ray swaps 127.0.0.1 for the address that routes to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # At Ray's 15, any other busy process starves them.
}
#: Runs a script of Ray's. Its API server asks cloud metadata addresses where it is, even with statistics off.
WITHOUT_CLOUD_PROBE = """\
import runpy, sys
from ray._common.usage import usage_lib
assert usage_lib.get_cloud_from_metadata_requests
usage_lib.get_cloud_from_metadata_requests = lambda: "unknown"
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@contextlib.contextmanager
def connected(
    address: str | None = None, dashboard: bool = False, cpus: int | None = None
) -> Iterator[ModuleType]:
    """Yield `ray`, initialised. If it already is, the arguments are ignored and it is left running.

    Args:
        address: `HOST:PORT` or `auto`, to join a cluster of which this machine is a node. By default a
            private instance runs on 127.0.0.1 until the block ends.
        dashboard: Serve a private instance's dashboard, and print where.
        cpus: A private instance's logical CPUs. By default, the machine's.
    """
    try:
        import ray
    except ImportError as error:
        raise missing_extra("Running on Ray", "ray") from error
    if ray.is_initialized():
        yield ray
        return
    if address is not None and dashboard:
        raise ConfigError(
            f"The cluster at {address} has its own dashboard, or none. Ask for only one of them."
        )
    with contextlib.ExitStack() as stack:
        if address is None:
            address = stack.enter_context(_private_instance(dashboard, cpus))
        stack.callback(_leave, ray)
        _join(ray, address)
        yield ray


def _join(ray: ModuleType, address: str) -> None:
    from ray._private import ray_constants, utils

    with (
        _handlers_kept(),
        _replaced(utils, "set_sigterm_handler", lambda handler: None),
        _replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),  # It takes SIGTERM for a crash.
        _replaced(
            ray_constants, "ENABLE_RAY_CLUSTER", False
        ),  # As in PRIVATE; other hosts are still reached.
        _replaced(ray_constants, "NUM_REDIS_GET_RETRIES", 1),
    ):
        address = _answering(address)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except ray.exceptions.AuthenticationError as error:
            raise ConfigError(f"Cannot join the Ray cluster at {address}: {error}") from error
        except (ConnectionError, RuntimeError) as error:
            reason = str(error.__cause__ or error).strip().splitlines()[-1]
            raise ConfigError(
                f"Cannot join a Ray cluster at {address} ({reason}). The port must be its head's, and this "
                "machine one of its nodes, with the same versions of Ray and Python."
            ) from error


def _leave(ray: ModuleType) -> None:
    with _handlers_kept():
        ray.shutdown()


def _answering(address: str) -> str:
    """The address as `HOST:PORT`, once something answers there. Ray itself would try for many minutes."""
    if address == "auto":
        from ray._private import services

        try:
            address = services.get_ray_address_from_environment(address, None)
        except ConnectionError:
            raise ConfigError("No Ray cluster is running on this machine. Give its HOST:PORT.") from None
    host, _, port = address.rpartition(":")
    if "/" in host or not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ConfigError(
            f"A Ray address is the HOST:PORT of a cluster's head, or auto, but not '{address}'."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"No Ray cluster answers at {address} ({getattr(error, 'strerror', None) or error}). "
            "Start one with `ray start --head`, or give no address, for a private one."
        ) from None
    return address


@contextlib.contextmanager
def _handlers_kept() -> Iterator[None]:
    on_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None:
                signal.signal(number, handler)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For what Ray has no option for. It fails if a release drops the name, rather than doing nothing."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _private_instance(dashboard: bool, cpus: int | None) -> Iterator[str]:
    """Yield its address."""
    if dashboard:
        from ray._private.utils import get_dashboard_dependency_error

        if get_dashboard_dependency_error():
            raise ConfigError('Ray\'s dashboard needs more packages. Run: pip install "ray[default]"')
    paths = dict.fromkeys(map(os.path.abspath, [*sys.path, os.curdir, ROOT]))
    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        **os.environ,
        **PRIVATE,
        "PYTHONPATH": os.pathsep.join(paths),
    }
    for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS"):
        environment.pop(name, None)
    keeper = Child("service", _keep, dashboard, cpus, environment=environment)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(keeper.finish)
        try:
            address, url = keeper.receive()
        except EOFError:
            cleanup.pop_all()
            raise LightningRLError(f"Ray did not start: {keeper.finish()}") from None
        if dashboard:
            print(f"Ray's dashboard: http://{url}", flush=True)
        yield address


def _keep(pipe: Connection, dashboard: bool, cpus: int | None) -> None:
    """The keeper: start an instance, send its address, and end it when the parent is done or dead."""
    import ray
    from ray._common.usage import usage_lib
    from ray._private import node, ray_constants, services

    start = services.start_ray_process

    def start_without_probe(command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            script = next(index for index, word in enumerate(command) if word.endswith("dashboard.py"))
            command = [*command[:script], "-P", "-c", WITHOUT_CLOUD_PROBE, *command[script:]]
        return start(command, process_type, *args, **kwargs)

    # Each of these is a process: the autoscaler, the forwarder of logs, and the API server.
    unused = ["start_monitor"]
    if not dashboard:
        unused += ["start_log_monitor"] + ([] if usage_lib.usage_stats_enabled() else ["start_api_server"])
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown, wait_for_processes=True)
        stack.enter_context(_replaced(services, "start_ray_process", start_without_probe))
        # `ray.init` would overrule a user who has turned them on.
        stack.enter_context(_replaced(usage_lib, "set_usage_stats_enabled_via_env_var", lambda on: None))
        for name in unused:
            stack.enter_context(_replaced(node.Node, name, lambda *args, **kwargs: None))
        context: Any = ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # Ray describes one by asking a metadata address.
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=dashboard,
            log_to_driver=False,
        )
        pipe.send((context.address_info["gcs_address"], context.dashboard_url))
        await_parent(pipe)
