"""The machine's load, for MLflow's tab of system metrics."""

import contextlib
import os
import time

SECONDS = 10.0


class SystemMetrics:
    """MLflow's own monitors, without the thread and the second client that it would run them in."""

    def __init__(self) -> None:
        from mlflow.system_metrics.metrics import cpu_monitor, disk_monitor, gpu_monitor

        self._monitors = [cpu_monitor.CPUMonitor(), disk_monitor.DiskMonitor()]
        with contextlib.suppress(ImportError, RuntimeError):  # It needs nvidia-ml-py, and a GPU.
            self._monitors.append(gpu_monitor.GPUMonitor())
        if os.environ.get("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "").lower() in ("false", "0"):
            self._monitors = []
        self.sample()  # A processor's load is measured since the call before.

    @property
    def due(self) -> bool:
        return time.monotonic() - self._sampled >= SECONDS

    def sample(self) -> dict[str, float]:
        self._sampled, metrics = time.monotonic(), dict[str, float]()
        for monitor in self._monitors:
            monitor.clear_metrics()
            monitor.collect_metrics()
            metrics |= {f"system/{name}": value for name, value in monitor.aggregate_metrics().items()}
        return metrics
