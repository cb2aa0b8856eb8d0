"""The LightningCLI that checks `fit`'s options and builds the model, datamodule and trainer."""

import json
import re
from typing import Any, NoReturn

import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_rl import algorithms, callbacks
from lightning_rl.cli import program
from lightning_rl.cli.options import FREE_FORM, Request
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.trainer_checks import REFUSED_OPTIONS, refuse
from lightning_rl.data.datamodule import EnvDataModule
from lightning_rl.data.torchrl_envs import spaces_of
from lightning_rl.errors import ConfigError, LightningRLError, suggest
from lightning_rl.imports import import_object, path_of
from lightning_rl.runs import store
from lightning_rl.runs.folder import flatten

# Each has a key of its own, since a second config file would replace a list of callbacks. In running order.
CALLBACKS: dict[str, type[Callback]] = {
    "mlflow": callbacks.MLflowTracking,
    "ratio": callbacks.ReplayRatio,
    "eval": callbacks.Evaluation,
    "solved": callbacks.SolvedAt,
    "log": callbacks.TrainingMetrics,
    "checkpoint": callbacks.Checkpoints,
}
TRAINER_DEFAULTS = {"logger": False, "devices": 1, "enable_model_summary": False}


def model_class(name: str) -> type[Algorithm]:
    if name in algorithms.__all__:
        return getattr(algorithms, name)
    if "." not in name and ":" not in name:
        hint = suggest(name, algorithms.__all__) or f" Use {', '.join(algorithms.__all__)} or a class path."
        raise ConfigError(f"There is no algorithm {name}.{hint}")
    found = import_object(name)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise ConfigError(f"{name} is not a subclass of lightning_rl.Algorithm.")
    return found


class Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # A union's complaint lists every member; its first and last lines are the useful ones.
        lines = [line.strip() for line in message.splitlines() if line.strip()]
        keys = re.findall(r'Parser key "([^"]+)"', message)
        if not keys:
            raise ConfigError(" ".join(lines)) from ex
        expected = re.findall(r"Expected an? (.+?)(?:\. Got value.*)?$", message, re.MULTILINE)
        given = re.findall(r"(?:Got|Given) value: (.*)$", message, re.MULTILINE)
        if not (expected and given):
            raise ConfigError(f"--{'.'.join(keys)}: {lines[-1]}") from ex
        kinds = " or ".join(
            dict.fromkeys(re.sub(r"<class '(.*)'>|typing\.", r"\1", kind) for kind in expected)
        )
        raise ConfigError(
            f"--{'.'.join(keys)} must be {kinds.replace('NoneType', 'null')}, but is {given[-1]}."
        ) from ex


class FitCLI(LightningCLI):
    """Parses on construction. `build` then makes the parts, once the run folder is known."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.algorithm = model_class(request.config["model"]["class_path"])
        super().__init__(
            Algorithm,
            EnvDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            parser_class=Parser,
            # Plain "omegaconf" ignores a flag that overrides an interpolated value.
            parser_kwargs={"parser_mode": "omegaconf+", "allow_abbrev": False, "prog": f"{program()} fit"},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--seed", type=int, default=0, help="One seed for everything.")
        add("--steps", type=int, default=100_000, help="The budget in environment steps.")
        add("--run_dir", type=str | None, help="The run's folder. The same command resumes it.")
        add(
            "--init_from",
            type=str | None,
            help="A run folder, checkpoint or MLflow run id to take weights from.",
        )
        add("--init_weights", type=str, default="*", help="Take only the weights whose names match.")
        add("--threads", type=int | None, help="torch's threads. Default: by the networks' size.")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key, callback in CALLBACKS.items():
            parser.add_lightning_class_args(callback, key)
        parser.link_arguments("seed", "data.seed")
        parser.link_arguments("steps", "data.steps")

    def _set_seed(self) -> None:
        """The datamodule seeds everything, so that Python users get the same runs."""

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        config = self.request.config
        self._check_names(parser, flatten(config))
        model = config["model"] | {"class_path": path_of(self.algorithm)}
        text = json.dumps(config | {"model": model})
        self.config = parser.parse_args([f"--config={text}", *self.request.extra])

    def _check_names(self, parser: LightningArgumentParser, given: dict[str, Any]) -> None:
        own = LightningArgumentParser()
        own.add_class_arguments(self.algorithm, "model", fail_untyped=False)
        actions = [*parser._actions, *own._actions]
        known = {name[2:] for action in actions for name in action.option_strings if "+" not in name}
        known -= {"data.seed", "data.steps", "model.help"}
        nested = (*FREE_FORM, "trainer.logger", "trainer.profiler", "trainer.strategy", "trainer.max_time")
        for name in given:
            if name.removeprefix("trainer.") in REFUSED_OPTIONS and name.startswith("trainer."):
                raise refuse(name.removeprefix("trainer."))
            if name in known or any(name.startswith(f"{prefix}.") for prefix in nested):
                continue
            last = name.rpartition(".")[2]
            moved = [
                other
                for other in sorted(known)
                if other.rpartition(".")[2] == last and "trainer." not in other
            ]
            hint = (
                f" Did you mean --{' or --'.join(moved)}?"
                if moved
                else suggest(f"--{name}", (f"--{k}" for k in known))
            )
            owner = self.algorithm.__name__ if name.startswith("model.") else "fit"
            raise ConfigError(f"{owner} has no option --{name}.{hint}")
        if "data.env" not in given and not any(
            flag.endswith(".help") or ".help=" in flag for flag in self.request.extra
        ):
            raise ConfigError("Name an environment with --data.env, or a preset with --config.")

    def instantiate_classes(self) -> None:
        """Put off until `build`."""

    def resolved(self) -> dict[str, Any]:
        """Every option's value, less the folder, so that the file can start the same run elsewhere."""
        config = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        defaults = yaml.safe_load(
            self.parser.dump(self.parser.get_defaults(), skip_none=False, skip_validation=True)
        )
        config["trainer"] = {
            key: value for key, value in config["trainer"].items() if value != defaults["trainer"][key]
        }
        config["model"]["class_path"] = self.request.config["model"]["class_path"]
        if config["mlflow"]["tracking_uri"]:
            config["mlflow"]["tracking_uri"] = store.public(config["mlflow"]["tracking_uri"])
        del config["run_dir"]
        return config

    def build(self, run_dir: str) -> None:
        config = self.config
        if config.init_weights != "*" and not config.init_from:
            raise ConfigError("--init_weights needs --init_from.")
        try:
            self.config_init = self.parser.instantiate(config)
            self.datamodule, self.model = self.config_init.data, self.config_init.model
            extra: list[Callback] = [callbacks.Threads(config.threads)]
            if config.init_from:
                extra.append(
                    callbacks.WarmStart(config.init_from, config.init_weights, config.mlflow.tracking_uri)
                )
            if config.trainer.enable_progress_bar is not False:
                extra.append(callbacks.Progress())
            self.trainer_defaults = {"callbacks": extra}
            self.trainer = self.instantiate_trainer(
                default_root_dir=run_dir, max_epochs=-1, accelerator=self._accelerator()
            )
        except LightningRLError:
            raise
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, LightningRLError):
                cause = cause.__cause__
            raise cause or ConfigError(str(error).strip()) from error

    def _accelerator(self) -> Any:
        """`auto` takes a GPU only for images: small networks spend longer reaching one than they save."""
        if (chosen := self.config_init.trainer.accelerator) != "auto":
            return chosen
        if not torch.cuda.is_available():
            return "cpu"
        envs = self.datamodule.source.open(1)
        try:
            return "gpu" if spaces_of(envs, False).has_images else "cpu"
        finally:
            envs.close()
