"""What Lightning's loggers get besides scalars: the run's options, pictures and videos."""

import importlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_rl.config.files import flatten
from lightning_rl.config.registry import CALLBACKS
from lightning_rl.runs.keys import Keys

SHOWING = (TensorBoardLogger, WandbLogger, MLFlowLogger)


def log_options(trainer: Trainer, config: Mapping[str, Any]) -> None:
    """With the algorithm's, which Lightning logs next, since TensorBoard keeps only the first set."""
    if not (trainer.enable_autolog_hparams and trainer.is_global_zero):
        return
    off = [key for key, section in CALLBACKS.items() if not section.is_on(config.get(key, {}))]
    rest = {key: part for key, part in config.items() if key not in ("mlflow", "trainer", *off)}
    options = flatten(rest | {"model": config["model"]["class_path"]})
    for logger in trainer.loggers:
        if isinstance(logger, MLFlowLogger):  # A resumed run's parameters cannot change.
            known = logger.experiment.get_run(logger.run_id).data.params
            logger.log_hyperparams({k: x for k, x in Keys().rename(options).items() if k not in known})
        else:
            logger.log_hyperparams(options | dict(trainer.lightning_module.hparams_initial))


def show(logger: Logger, path: Path, root: Path, step: int) -> None:
    """A PNG or GIF file under `root`. Its name there, less any step, names the series."""
    name = path.relative_to(root)
    series = re.sub(r"[/_]step_\d+$", "", name.with_suffix("").as_posix())
    if isinstance(logger, MLFlowLogger):
        logger.experiment.log_artifact(logger.run_id, str(path), name.parent.as_posix())
    elif isinstance(logger, WandbLogger) and path.suffix == ".gif":
        logger.log_video(series, [str(path)], step, format=["gif"])
    elif isinstance(logger, WandbLogger):
        logger.log_image(series, [str(path)], step)
    elif isinstance(logger, TensorBoardLogger):
        _show_in_tensorboard(logger.experiment, path, series, step)


def _show_in_tensorboard(writer: Any, path: Path, series: str, step: int) -> None:
    """As the file is. `add_video` would make the same GIF again, and needs MoviePy for it."""
    from PIL import Image

    is_x = type(writer).__module__.startswith("tensorboardX")
    summary = importlib.import_module(
        f"{'tensorboardX' if is_x else 'tensorboard.compat'}.proto.summary_pb2"
    ).Summary
    with Image.open(path) as picture:
        width, height = picture.size
    image = summary.Image(width=width, height=height, colorspace=3, encoded_image_string=path.read_bytes())
    writer.file_writer.add_summary(summary(value=[summary.Value(tag=series, image=image)]), step)
