"""The LightningCLI that checks `fit`'s options and builds the model, datamodule and trainer."""

import argparse
import copy
import pkgutil
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
import yaml
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import LightningEnum

from lightning_rl.backend.interpolation import interpolate
from lightning_rl.backend.lightning_cli import (
    RaisingParser,
    UnseededCLI,
    hint_of,
    last_group,
    retype,
    typed_options,
)
from lightning_rl.backend.rank_launcher import RankLauncher
from lightning_rl.callbacks.defaults import default_callbacks
from lightning_rl.callbacks.extensions import extension_class
from lightning_rl.callbacks.progress import Progress
from lightning_rl.callbacks.tracking import MLflowTracking
from lightning_rl.cli import program
from lightning_rl.config.files import flatten, to_yaml
from lightning_rl.config.layers import Request, is_offline
from lightning_rl.config.messages import has_parts, reword, wrong_type
from lightning_rl.config.registry import ALGORITHMS, CALLBACKS
from lightning_rl.config.scalars import TEXT
from lightning_rl.config.schema import members, options_of
from lightning_rl.config.settling import settle, with_defaults
from lightning_rl.config.typos import no_such_option
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.extension import Extension
from lightning_rl.core.trainer import REFUSED_OPTIONS, check_trainer, refuse
from lightning_rl.data.collect.runners import Runners
from lightning_rl.data.offline import OfflineDataModule
from lightning_rl.data.online import EnvDataModule
from lightning_rl.data.pairing import collects_nothing
from lightning_rl.envs.agents.options import Agents
from lightning_rl.errors import ConfigError, LightningRLError, suggest
from lightning_rl.imports import import_object, path_of, plain
from lightning_rl.runs.credentials import public_options

# Inside a `dict[str, Any]` the parser would read text as YAML again, and turn "no" into false.
UNTYPED = {
    "data.env_kwargs": dict | None,
    "mlflow.tags": dict | None,
    "data.dataset": str | dict,
    "data.prefill": str | dict | None,
    "data.columns": dict | None,
    "data.wrappers": list,
    "data.tasks": list,
    "agents.policies": dict | None,
    "agents.opponents": str | dict | list | None,
    "schedule.start": dict | None,
    "schedule.end": dict | None,
}
TRAINER_DEFAULTS = {"logger": False, "devices": 1, "enable_model_summary": False}


def model_class(name: str) -> type[Algorithm]:
    if name in ALGORITHMS:
        return pkgutil.resolve_name(ALGORITHMS[name])
    if "." not in name and ":" not in name:
        hint = suggest(name, ALGORITHMS) or f" Use {', '.join(ALGORITHMS)} or a class path."
        raise ConfigError(f"There is no algorithm {name}.{hint}")
    found = import_object(name)
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise ConfigError(f"{name} is not a subclass of lightning_rl.Algorithm.")
    return found


def model_parser(algorithm: type[Algorithm]) -> LightningArgumentParser:
    """An algorithm's options, under the names that users type."""
    usage = f"{program()} --model {algorithm.__name__} [--model.OPTION VALUE]..."
    parser = LightningArgumentParser(usage=usage, description="", add_help=False)
    parser.add_class_arguments(algorithm, "model", fail_untyped=False)
    return parser


def offline_parser() -> LightningArgumentParser:
    """The options that only a run on a data set has."""
    parser = LightningArgumentParser(usage=argparse.SUPPRESS, description="", add_help=False)
    online = set(options_of(EnvDataModule))
    parser.add_class_arguments(OfflineDataModule, "data", skip=online & set(options_of(OfflineDataModule)))
    return parser


def extension_parser(path: str) -> RaisingParser:
    usage = f"{program()} --extensions {path.replace('%', '%%')} [--extensions.OPTION VALUE]..."
    parser = RaisingParser(usage=usage, description="", add_help=False)
    parser.add_class_arguments(extension_class(path), "extensions", fail_untyped=False)
    return parser


def _checked_extension(entry: dict[str, Any]) -> dict[str, Any]:
    """With every argument's value."""
    parser, given = extension_parser(path := entry["class_path"]), {"extensions": entry["init_args"]}
    hints = {name: hint_of(option) for name, option in typed_options(parser).items()}
    for name in given["extensions"]:
        if (flag := f"extensions.{name}") not in hints:
            close = suggest(f"--{flag}", (f"--{known}" for known in hints))
            raise ConfigError(f"{path} has no option --{flag}.{close}")
    try:
        parsed = parser.parse_object(settle(given, hints) if hints else {})
    except argparse.ArgumentError as error:
        raise reword(str(error), hints, flatten(given)) from error
    return {
        "class_path": path,
        "init_args": yaml.safe_load(parser.dump(parsed, skip_unset=False)).get("extensions") or {},
    }


def _build_extension(entry: dict[str, Any]) -> Extension:
    parser = extension_parser(entry["class_path"])
    parsed = parser.parse_object({"extensions": entry["init_args"]} if entry["init_args"] else {})
    return parser.instantiate(parsed).get("extensions") or extension_class(entry["class_path"])()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class FitCLI(UnseededCLI):
    """Parses on construction. `build` then makes the parts, once the run folder is known."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.algorithm = model_class(request.config["model"]["class_path"])
        self.offline = is_offline(request.config)
        super().__init__(
            Algorithm,
            OfflineDataModule if self.offline else EnvDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            parser_class=RaisingParser,
            parser_kwargs={"allow_abbrev": False, "prog": f"{program()} fit"},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add(
            "--seed",
            type=int,
            default=0,
            help="The seed of the networks, environments, replay buffer and evaluation.",
        )
        add(
            "--steps",
            type=int,
            default=100_000,
            help="The budget in environment steps, or with a data set, in updates. The last round is "
            "finished, so a run can end a little later.",
        )
        add(
            "--run_dir",
            type=str | None,
            help="The run's folder. If it holds a checkpoint, the run resumes. Default: a new folder under "
            "`mlruns/`.",
        )
        add(
            "--init_from",
            type=str | None,
            help="A run folder, checkpoint or MLflow run id whose weights and normalisers the run starts "
            "from. Default: random weights.",
        )
        add(
            "--init_weights",
            type=str,
            default="*",
            help="With --init_from, take only the weights whose names match this shell pattern, as in "
            "`policy.*`.",
        )
        add(
            "--extensions",
            type=list,
            default=[],
            help="The import path of an `Extension` of your own. It may be repeated, and each may be "
            "followed by its arguments, as flags under the same prefix.",
        )
        add(
            "--threads",
            type=int | None,
            help="The number of threads that torch uses. Default: `OMP_NUM_THREADS` if set, else up to 8, by "
            "the size of the networks.",
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for key, section in CALLBACKS.items():
            parser.add_class_arguments(pkgutil.resolve_name(section.callback), key, instantiate=False)
            if "enabled" in section.switches:
                last_group(parser).add_argument(
                    f"--{key}.enabled", type=bool, help="Turn this feature on or off."
                )
        parser.add_class_arguments(Runners, "runners")
        parser.add_class_arguments(Agents, "agents")
        for key in () if self.offline else ("runners", "agents"):
            parser.link_arguments(key, f"data.{key}", apply_on="instantiate")
        parser.link_arguments("seed", "data.seed")
        parser.link_arguments("steps", "data.steps")
        parser.set_defaults({"data.wrappers": [], "data.tasks": [], "data.info_keys": []})
        for name, action in typed_options(parser).items():
            key, _, option = name.partition(".")
            if key == "trainer" and option in REFUSED_OPTIONS:
                action.help = argparse.SUPPRESS
            if key in CALLBACKS and option in CALLBACKS[key].switches:  # Off until set.
                action.default = None
                retype(action, hint_of(action) | None)
            if name in UNTYPED:
                retype(action, UNTYPED[name])

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        config = self.request.config
        given = flatten(config)
        options = typed_options(parser) | typed_options(model_parser(self.algorithm))
        hints = {name: hint_of(option) for name, option in options.items()}
        #: Every option's default, under its flag's name.
        self.defaults = {name: plain(option.default) for name, option in options.items()}
        for name, value in given.items():
            self._check_option(name, value, hints)
        if "data.env" not in given and not self.offline:
            raise ConfigError("Name an environment with --data.env, or a preset with --config.")
        config, extra = self._interpolated()
        config = settle(config, hints)
        config["model"]["class_path"] = path_of(self.algorithm)
        try:
            self.config = parser.parse_args([f"--config={to_yaml(config)}", *extra])
        except argparse.ArgumentError as error:
            raise reword(str(error), hints, flatten(config)) from error
        for name, value in flatten(config).items():
            # The parser reads text as YAML once more, where `#1` is a comment and so no value.
            is_text = TEXT.fullmatch(name) and isinstance(value, str) and value.lower() != "null"
            if is_text and name in hints and name in self.config and self.config[name] is None:
                self.config[name] = value
        self.extensions = [_checked_extension(entry) for entry in self.config.extensions]

    def _interpolated(self) -> tuple[dict[str, Any], list[str]]:
        """The parser's own interpolation has no limits, and reads all text as YAML once more."""
        flags = [flag[2:].partition("=") for flag in self.request.extra]
        values = {f"{name} ({place})": text for place, (name, _, text) in enumerate(flags, 1)}
        config = copy.deepcopy(self.request.config) | values
        interpolate(config, with_defaults(config, self.defaults))
        pairs = zip(flags, map(config.pop, values), strict=True)
        return config, [f"--{name}{equals}{value}" for (name, equals, _), value in pairs]

    def _check_option(self, name: str, value: Any, hints: dict[str, Any]) -> None:
        section, _, option = name.partition(".")
        if section == "trainer" and option in REFUSED_OPTIONS:
            raise refuse(option)
        if section == "data" and f"data.{(first := option.partition('.')[0])}" not in hints:
            if self.offline and first in options_of(EnvDataModule):
                raise collects_nothing(f"--data.{first}")
            if not self.offline and first in options_of(OfflineDataModule):
                raise ConfigError(f"--data.{first} needs a data set in --data.dataset.")
        if name in hints:
            if value is None and not {NoneType, Any} & set(members(hints[name])):  # The parser lets it pass.
                raise wrong_type(name, hints[name], value)
        elif not any(
            name.startswith(f"{known}.") for known in hints if known != "model" and has_parts(hints[known])
        ):
            raise no_such_option(name, hints, self.algorithm.__name__)

    def instantiate_classes(self) -> None:
        """Put off until `build`."""

    def resolved(self) -> dict[str, Any]:
        """Every option's value, less the folder, so that the file can start the same run elsewhere."""
        for callback in filter(None, _listed(self.config["trainer.callbacks"])):
            for name, value in callback.get("init_args", {}).items():
                if isinstance(value, LightningEnum):  # A default of Timer's, which YAML cannot write.
                    callback.init_args[name] = value.value
        config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False, skip_validation=True))
        config["trainer"] = {
            key: value for key, value in config["trainer"].items() if value != self.defaults[f"trainer.{key}"]
        }
        config["model"]["class_path"] = self.request.config["model"]["class_path"]
        config |= {key: public_options(config[key]) for key in ("mlflow", "trainer")}
        config["extensions"], keys = self.extensions, config["data"]["info_keys"]
        config["data"]["info_keys"] = _listed(keys)
        del config["run_dir"]
        return config

    def build(self, run_dir: str, as_rank: Callable[[str], None] | None = None) -> None:
        """`as_rank` is what the other learner ranks run, if there are any."""
        config = self.config
        saves = config.trainer.enable_checkpointing is not False
        if not saves and (changed := self._changed("checkpoint")) and config.checkpoint[changed[0]]:
            raise ConfigError(f"--checkpoint.{changed[0]} needs --trainer.enable_checkpointing.")
        for key in ("runners", "agents"):
            if self.offline and (changed := self._changed(key)):
                raise collects_nothing(f"--{key}.{changed[0]}")
        try:
            sections = {key: self._is_on(key) and config[key].as_dict() for key in CALLBACKS}
            sections["checkpoint"] = saves and sections["checkpoint"]
            extensions = list(map(_build_extension, self.extensions))
            extra = default_callbacks(
                extensions, config.init_from, config.init_weights, config.threads, **sections
            )
            self.tracking = next(part for part in extra if isinstance(part, MLflowTracking))
            self.config_init = self.parser.instantiate(config)
            self.datamodule, self.model = self.config_init.data, self.config_init.model
            given = self.config_init.trainer
            if any(isinstance(plugin, CheckpointIO) for plugin in _listed(given.plugins)):
                raise ConfigError(
                    "--trainer.plugins cannot replace how checkpoints are written. Use --run_dir."
                )
            has_bar = any(isinstance(callback, ProgressBar) for callback in _listed(given.callbacks))
            if given.enable_progress_bar is not False and not has_bar:
                extra.append(Progress())
            self.trainer_defaults = {"callbacks": extra}
            self.trainer = self.instantiate_trainer(
                default_root_dir=run_dir, max_epochs=-1, accelerator=self._accelerator()
            )
            check_trainer(self.trainer)
            if as_rank and isinstance(strategy := self.trainer.strategy, DDPStrategy):
                RankLauncher(strategy, as_rank).install()
        except LightningRLError:
            raise
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, LightningRLError):
                cause = cause.__cause__
            raise cause or ConfigError(str(error).strip()) from error

    def _changed(self, key: str) -> list[str]:
        options = self.config[key].as_dict().items()
        return [name for name, value in options if plain(value) != self.defaults[f"{key}.{name}"]]

    def _is_on(self, key: str) -> bool:
        section, changed = CALLBACKS[key], self._changed(key)
        on = section.is_on(self.config[key].as_dict())
        if not on and (stranded := [name for name in changed if name != section.switches[0]]):
            raise ConfigError(f"--{key}.{stranded[0]} needs --{key}.{section.switches[0]}.")
        if on and section.switches and self.offline:
            switch = next(name for name in changed if name in section.switches)
            raise collects_nothing(f"--{key}.{switch} {self.config[key][switch]}")
        return on

    def _accelerator(self) -> Any:
        """`auto` takes a GPU only for images, or for a simulator that is on one."""
        if (chosen := self.config_init.trainer.accelerator) != "auto":
            return chosen
        if not torch.cuda.is_available():
            return "cpu"
        return "gpu" if self.datamodule.wants_gpu(self.model) else "cpu"
