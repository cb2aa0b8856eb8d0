"""Steps per second of a few workloads on a GPU, eager and compiled. It needs neither MLflow nor a network."""

import argparse
import contextlib
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks import report

SERVOS = "--data.env lightning_rl.envs.builtin.servos:Servos --data.env_kwargs.device {device}"
#: A run's flags. Its speed is that of the last logging interval, so compiling is no part of it.
WORKLOADS = {
    "PPO, Servos × 4,096": f"--config speed/batched {SERVOS} --steps 1_966_080 --log.every 983_040",
    "SAC, Servos × 1,024": f"--model SAC {SERVOS} --data.num_envs 1024 --data.action_bounds 1 "
    "--model.batch_size 1024 --data.warmup_steps 4096 --ratio.updates_per_step 0.002 --steps 163_840 "
    "--log.every 81_920",
    "DreamerV3, Pendulum": "--model DreamerV3 --data.env Pendulum-v1 --report.every 0 --steps 1024 "
    "--log.every 512",
}
#: Nothing but training, and no MLflow to import.
QUIET = (
    "--mlflow.enabled false --eval.every 0 --seed 1 --trainer.devices 1 --trainer.enable_progress_bar false"
)
PROGRAM = "import sys; sys.modules['mlflow'] = None; from lightning_rl.cli import main; main()"

Run = dict[str, Any]


def time_run(flags: str, seconds: float) -> Run:
    """In a process of its own, which is stopped after `seconds`. A run that does not count has a `fault`."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-c", PROGRAM, "fit", *shlex.split(flags), "--run_dir", folder]
        started, process = time.monotonic(), psutil.Popen(command, stdout=log, stderr=log)
        try:
            code = process.wait(seconds)
        except psutil.TimeoutExpired:
            for part in [*process.children(recursive=True), process]:  # The compiler has workers.
                with contextlib.suppress(psutil.NoSuchProcess):
                    part.kill()
            process.wait()
            return {"fault": "out of time"}
        log.seek(0)
        if "Could not compile" in (output := log.read()) or code:
            report.progress(output)
            return {"fault": "failed" if code else "did not compile"}
        metrics = json.loads(Path(folder, "summary.json").read_text(encoding="utf-8"))["metrics"]
    return {"steps_per_second": metrics["perf/steps_per_second"], "seconds": time.monotonic() - started}


def cell(run: Run) -> str:
    return run.get("fault") or f"{run['steps_per_second']:,.0f} ({run['seconds']:.0f} s)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seconds", type=float, default=450, help="what is unfinished by then is stopped")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no CUDA device. To time the CPU: make bench-gpu DEVICE=cpu")
    deadline, runs = time.monotonic() + options.seconds, {name: dict[str, Run]() for name in WORKLOADS}
    # The eager runs come first, so that a slow compiler costs only the last cells.
    for mode, compiled in (("Eager", "false"), ("Compiled", "true")):
        for name, flags in WORKLOADS.items():
            line = f"{flags} {QUIET} --model.compile {compiled} --trainer.accelerator {{device}}"
            left = max(deadline - time.monotonic(), 0)
            runs[name][mode] = time_run(line.format(device=options.device), left)
            report.progress(f"{name}, {mode.lower()}: {cell(runs[name][mode])}")
    rows = [{"Workload": name} | {mode: cell(run) for mode, run in own.items()} for name, own in runs.items()]
    where = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU, with no GPU"
    report.publish("gpu", rows, runs, [f"Steps per second on {where}, and each whole run's time."])
    if any("fault" in run for own in runs.values() for run in own.values()):
        sys.exit("Some runs did not count.")


if __name__ == "__main__":
    main()
