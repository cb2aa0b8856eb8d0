"""`fit`: train an agent, or resume a run."""

import contextlib
import logging
import os
import re
import secrets
import shlex
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_rl.backend.lightning_import import import_lightning
from lightning_rl.cli import as_program, program
from lightning_rl.config.files import dump_yaml, flatten
from lightning_rl.config.layers import Request, is_offline, model_name, read_request, split_flags
from lightning_rl.config.typos import refuse_typos
from lightning_rl.errors import (
    CheckpointError,
    ConfigError,
    LightningRLError,
    TrainingError,
    show_score,
    users_frames,
)
from lightning_rl.imports import lasting_imports
from lightning_rl.runs import store
from lightning_rl.runs.credentials import hide
from lightning_rl.runs.folder import RunFolder, read_record
from lightning_rl.runs.recovery import restore_config
from lightning_rl.runs.uploader import dismiss_spare, spare_uploader

if TYPE_CHECKING:
    from lightning.pytorch import Callback

    from lightning_rl.cli.common.lightning_cli import FitCLI

# Written out, since asking the parser means importing torch and Lightning first.
HELP = """\
usage: {program} [fit] [--config PRESET_OR_FILE]... [--OPTION VALUE]...

Train an agent. The same command with the same --run_dir resumes it.

  --config NAME                 a preset (see the presets command) or a YAML file; may repeat; flags win
  --model NAME                  PPO, PolicyGradient, DQN, PQN, SAC, TQC, CrossQ, FlashSAC, TD3, DreamerV3,
                                BC, AWAC, IQL or a class path
  --data.env ID                 a Gymnasium id, module:Id, or a factory's import path
  --steps N                     the budget in environment steps, as in 1e6
  --seed N                      one seed for everything
  --run_dir PATH                default: a new folder under mlruns/
  --init_from RUN               start from another run's weights; --init_weights picks some by pattern

  --model.lr X                  and the algorithm's other options: --model.help PPO
  --model.compile WHEN          true, false, or auto: if the budget repays the wait
  --data.num_envs N             copies of the environment
  --data.env_kwargs.KEY VALUE   an argument of the environment
  --data.wrappers '[PATH]'      wrappers, innermost first
  --data.info_keys '[PATTERN]'  log these numbers of the environment's info, as in reward_*
  --data.vectorization MODE     in_process, subprocess, native or envpool
  --data.action_bounds X        keep continuous actions within ±X
  --data.tasks '[TASK, ...]'    variants of the environment, as in {{scale: {{gravity: 2}}}}
  --continual.method NAME       train on them in order: finetune, ewc or dm
  --curriculum.teacher NAME     or choose among them: slope, uniform, hardest or ordered
  --schedule.start '{{g: 0.5}}'   scale attributes of the environment, and anneal them back
  --data.dataset NAME           learn from Minari, .npz, HDF5, CSV or Parquet; --steps is then updates
  --data.columns.KEY NAMES      which of its arrays or columns hold the observations, actions and so on
  --data.prefill NAME           or replay one beside fresh steps; and --data.pretrain_updates
  --explore.bonus NAME          add curiosity: rnd, icm, episodic or landmarks; and --coverage.enabled true
  --goals.relabel future        learn from the goals that were reached (HER)
  --vae.latents N               act on the latents of a VAE that learns from replay
  --agents.self_play true       in a PettingZoo environment; and --agents.policies, --agents.central_critic
  --extensions PATH             add an Extension of your own, and then its options: --extensions.help PATH
  --runners.count N             collect in this many processes; --runners.max_lag 1 lets them work ahead
  --runners.engine ray          run them on Ray; --runners.ray_address joins a cluster
  --ratio.updates_per_step X    replay updates per environment step; or --ratio.replayed_per_step
  --eval.every N                steps between evaluations, 0 for none; or --eval.every_seconds
  --eval.episodes N             episodes per evaluation
  --eval.video WHEN             never, end or always
  --eval.background true        evaluate beside training
  --solved.at X                 stop at this mean return; or success rate, with --solved.metric success_rate
  --checkpoint.every N          steps between checkpoints; or --checkpoint.every_seconds
  --mlflow.experiment NAME      and --mlflow.tracking_uri; default: MLFLOW_TRACKING_URI, else ./mlflow.db
  --trainer.devices N           learner ranks; and --trainer.num_nodes
  --trainer.accelerator gpu     and Lightning's other Trainer options

  --help-all                    every option
  --print_config                the resolved config as YAML
"""


def main(args: list[str]) -> None:
    if {"-h", "--help"} & set(args):
        print(HELP.format(program=program()), end="")
        return
    flags = dict(split_flags(args))
    if "model.help" in flags:
        from lightning_rl.cli.common.lightning_cli import model_class, model_parser

        name = flags["model.help"] or read_request(args).config["model"]["class_path"]
        model_parser(model_class(model_name(name))).print_help()
        return
    if "extensions.help" in flags:
        from lightning_rl.cli.common.lightning_cli import extension_parser

        listed = [entry["class_path"] for entry in read_request(args).config.get("extensions", ())]
        if not listed:
            raise ConfigError("--extensions.help needs a class path.")
        for path in listed:
            extension_parser(path).print_help()
        return
    if "help-all" in flags:
        parse(read_request([])).parser.print_help()
        from lightning_rl.cli.common.lightning_cli import offline_parser

        offline_parser().print_help()
        return
    if run_dir := flags.get("run_dir") or flags.get("trainer.default_root_dir"):
        restore_config(RunFolder(Path(run_dir).expanduser()))
    request = read_request([arg for arg in args if arg != "--print_config"])
    refuse_typos(request.config)
    if "print_config" in flags:
        print(dump_yaml(parse(request).resolved()), end="")
        return
    with uploader_for(request):
        summary = fit(request)
    if summary.get("status") == "interrupted":
        sys.exit(1)


def uploader_for(request: Request) -> AbstractContextManager[None]:
    return spare_uploader(flatten(request.config).get("mlflow.enabled", True))


def parse(request: Request) -> "FitCLI":
    with lasting_imports():
        import_lightning()
        from lightning_rl.cli.common.lightning_cli import FitCLI

    # Hardware banners and tips; the CPU is our deliberate choice for small networks.
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("profilers", "callbacks.model_summary"):  # These speak only when asked to.
        logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)
    for advice in ("PU available but not used", "ranks is zero", "`srun`"):
        warnings.filterwarnings("ignore", f".*{advice}")
    return FitCLI(request)


def fit(request: Request, callbacks: Sequence["Callback"] = ()) -> dict[str, Any]:
    """Train or resume as asked, print how it ended, and return the summary. Ranks but 0 return none."""
    cli = parse(request)
    config = cli.resolved()
    if cli.config.trainer.fast_dev_run:
        return _try_out(cli, config, request)
    folder = RunFolder(Path(cli.config.run_dir or _new_folder(config)).expanduser())
    cli.build(str(folder.path), partial(_as_rank, request))
    if cli.trainer.num_nodes > 1:
        from lightning_rl.cli.common.shared_folder import SharedFolder

        callbacks = [SharedFolder(), *callbacks]
    cli.trainer.callbacks[-1:-1] = callbacks  # type: ignore[attr-defined]
    cli.model.run_config = config
    if request.typed is not None:
        typed = (hide(arg, cli.tracking.tracking_uri) for arg in request.typed)
        cli.tracking.command = f"{program()} {shlex.join(typed)}".strip()
    if _rank(cli):
        return _follow(cli, folder)
    existed, lock = folder.path.exists(), folder.lock()
    try:
        resuming = folder.last.exists()
        print(_check_resume(cli, folder) if resuming else _announce(config, folder), flush=True)
        cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=folder.last if resuming else None)
    except SystemExit as stop:
        if (
            cli.model.built_for is not None
        ):  # Else it stopped in setting up, and any summary is an earlier one.
            _conclude(cli, folder)
        if cli.trainer.received_sigterm and stop.code is None:  # Lightning's own, with no checkpoints.
            sys.exit(128 + signal.SIGTERM)
        if not stop.code:
            raise TrainingError(
                f"sys.exit() was called before the run had ended.{users_frames(stop)}"
            ) from stop
        raise
    except LightningRLError as error:
        if folder.error.exists() and not isinstance(error, ConfigError):
            kept = f" The last good checkpoint is {folder.last}." if folder.last.exists() else ""
            error.add_note(f"The traceback is in {folder.error}.{kept}")
        raise
    finally:
        lock.release()
        if not existed and {path.name for path in folder.path.iterdir()} <= {folder.claim.name}:
            with contextlib.suppress(OSError):  # A refused command leaves nothing behind.
                folder.claim.unlink(missing_ok=True)
                folder.path.rmdir()
    return _conclude(cli, folder)


def _try_out(cli: "FitCLI", config: dict[str, Any], request: Request) -> dict[str, Any]:
    """`fast_dev_run`, which neither reads nor writes the run folder."""
    dismiss_spare()
    with tempfile.TemporaryDirectory() as scratch:
        cli.build(scratch, partial(_as_rank, request))
        cli.model.run_config = config
        cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    clock = cli.model.clock
    if cli.trainer.is_global_zero:
        print(f"The trial ran to step {clock.step:,}, with {clock.updates:,} update(s). Nothing was saved.")
    return {}


def _rank(cli: "FitCLI") -> int:
    """Known before `fit`, which sets it only once all ranks have met."""
    from lightning.pytorch.strategies import ParallelStrategy

    trainer = cli.trainer
    cluster = trainer.strategy.cluster_environment if isinstance(trainer.strategy, ParallelStrategy) else None
    if cluster is None or trainer.num_devices * trainer.num_nodes == 1:
        return 0
    if not cli.config.run_dir and (cluster.creates_processes_externally or trainer.num_nodes > 1):
        raise ConfigError("Ranks that are started apart need a --run_dir that all of them can reach.")
    if trainer.num_nodes > 1 and not (cluster.creates_processes_externally or "MASTER_PORT" in os.environ):
        raise ConfigError("--trainer.num_nodes needs MASTER_ADDR, MASTER_PORT and NODE_RANK on each machine.")
    return cluster.node_rank() * trainer.num_devices + cluster.local_rank()


def _as_rank(request: Request, run_dir: str) -> None:
    with as_program():
        fit(replace(request, config=request.config | {"run_dir": run_dir}))


def _follow(cli: "FitCLI", folder: RunFolder) -> dict[str, Any]:
    """Train as a rank other than 0, which holds the folder."""
    dismiss_spare()
    if resuming := folder.last.exists():
        _check_resume(cli, folder)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=folder.last if resuming else None)
    return {}


def subject(config: dict[str, Any]) -> str:
    """What a run learns from, in a few words."""
    dataset, env = config["data"].get("dataset"), config["data"].get("env")
    return env if dataset is None else dataset if isinstance(dataset, str) else f"{env} recordings"


def _new_folder(config: dict[str, Any]) -> Path:
    name = f"{re.split('[.:]', config['model']['class_path'])[-1]}-{subject(config)}"
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:100]
    return Path("mlruns", f"{slug}-{time.strftime('%y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def _announce(config: dict[str, Any], folder: RunFolder) -> str:
    what = f"{config['model']['class_path']} on {subject(config)}"
    unit = "updates" if is_offline(config) else "steps"
    return f"Training {what} for up to {config['steps']:,} {unit}, in {folder.path}"


def _check_resume(cli: "FitCLI", folder: RunFolder) -> str:
    from lightning_rl.core.resuming import check_changes, why_over
    from lightning_rl.runs.checkpoint_io import read_checkpoint

    saved = read_checkpoint(folder.last)
    if "optimizer_states" not in saved:
        raise CheckpointError(f"{folder.last} holds only weights. Start a new run from it with --init_from.")
    rules = cli.algorithm.fixed_options, cli.datamodule.adjustable_options
    changes = check_changes(saved, cli.model.run_config, cli.defaults, *rules)
    if not changes and (reason := why_over(saved, cli.model.run_config)):
        return f"{reason}."
    return "\n  changing ".join([f"Resuming {folder.path} from step {saved['step']:,}", *changes])


def _viewer(uri: str, folder: RunFolder) -> str:
    """The run's own page, since the UI's front page opens on tracing and hides training runs."""
    page = "/#/experiments/{experiment_id}/runs/{run_id}/model-metrics".format_map(
        read_record(folder.delivered)
    )
    if uri.startswith("http"):
        return uri.rstrip("/") + page
    default = uri == store.resolve_uri(store.DEFAULT_URI)
    command = "mlflow ui" if default else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"
    return f"{command}, then open http://127.0.0.1:5000{page}"


def _conclude(cli: "FitCLI", folder: RunFolder) -> dict[str, Any]:
    summary = folder.read_summary()
    if not summary:
        return summary
    score, where = summary["metrics"].get("eval/return"), shlex.quote(str(folder.path))
    result = f"Run {summary['status']} at step {summary['step']:,} after {summary['wall_seconds']:,.1f} s"
    if score is not None:
        result += f": evaluation return {show_score(score)}"
    elif (loss := summary["metrics"].get("holdout/loss")) is not None:
        result += f": held-out loss {loss:,.4g}"
    lines = [f"{result}.", f"  Folder:  {folder.path}"]
    if (tracking := cli.tracking).delivered:
        lines.append(f"  Curves:  {_viewer(store.public(tracking.uri), folder)}")
    if not folder.last.exists():
        lines.append("  No checkpoint was kept.")
    elif summary["status"] == "interrupted":
        lines.append(f"  Resume:  {program()} --run_dir {where}")
    elif cli.datamodule.source is not None:
        from lightning_rl.runs.environment import named_code, recipe_code
        from lightning_rl.runs.loading import foreign_code

        data, policy = cli.datamodule.options, cli.model.policy
        code = (
            named_code(data)
            or cli.datamodule.source.agents.code()
            or foreign_code(policy.describe())
            or (policy.infers_task and recipe_code(data["dataset"]))
        )
        lines.append(f"  Next:    {program()} evaluate {where}{' --trust_code' * bool(code)}")
    print("\n".join(lines), flush=True)
    return summary
