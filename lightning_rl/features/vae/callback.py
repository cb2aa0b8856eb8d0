"""Acting on the latents of a VAE that is trained alongside."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback

from lightning_rl.callbacks.warm_start import earlier_run, read_like_earlier_run
from lightning_rl.core.clock import Cadence
from lightning_rl.core.extension import Extension
from lightning_rl.errors import ConfigError, at_least, idle, positive
from lightning_rl.features.goals.relabelling import transitions_refusal
from lightning_rl.features.vae.extension import Latents
from lightning_rl.features.vae.networks import vae_options
from lightning_rl.runs.loading import weights_under

NAME = "vae"


class OnlineVAE(Callback):
    """Shows SAC, TD3 or DQN the latents of its images, and retrains their VAE from replay on a schedule.

    Args:
        latents: The size of the latent space.
        channels: Widths of the convolutions, each of which halves the image. Default: down to about 4 × 4.
        hidden: Widths of the layers between those and the latents.
        keys: The parts of the observation to encode, all of one shape. Default: the images.
        beta: The weight of the KL term.
        lr: Adam's learning rate.
        batch_size: Steps per update.
        first_updates: Updates when the warm-up ends, before the agent's first.
        updates: Updates at each later retraining.
        every: Steps between retrainings. 0 turns them off.
        frozen: Never train it. The encoder stays random, or as `init_from` has it.
        init_from: Start from the VAE of this run folder, checkpoint or MLflow run id.
    """

    fixed_options = frozenset({"latents", "channels", "hidden", "keys", "init_from"})

    def __init__(
        self,
        latents: int = 16,
        channels: Sequence[int] | None = None,
        hidden: Sequence[int] = (128,),
        keys: Sequence[str] | None = None,
        beta: float = 1.0,
        lr: float = 1e-3,
        batch_size: int = 64,
        first_updates: int = 2000,
        updates: int = 100,
        every: int = 1000,
        frozen: bool = False,
        init_from: str | None = None,
    ) -> None:
        positive(NAME, lr=lr)
        at_least(0, NAME, beta=beta, first_updates=first_updates, updates=updates, every=every)
        at_least(1, NAME, batch_size=batch_size)
        #: The policy's `vae` option.
        self.options = vae_options(NAME, latents, channels, hidden, keys)
        if frozen:
            training = {"beta": beta, "lr": lr, "first_updates": first_updates, "updates": updates}
            idle(OnlineVAE, NAME, "with --vae.frozen true", **training)
        self.every, self.init_from = every, init_from
        self.training = (*((0, 0) if frozen else (first_updates, updates)), batch_size, beta, lr)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        require_transitions("--vae.latents", pl_module, trainer.datamodule)
        if hasattr(pl_module, "policy") and pl_module.policy.options.get("vae") != self.options:
            raise ConfigError(f"This {type(pl_module).__name__} was built with another VAE, or with none.")
        pl_module.policy_options["vae"] = self.options
        if self.init_from is not None:
            read_like_earlier_run(trainer, pl_module, self.init_from)
        if NAME not in pl_module.extensions:  # A second `fit` keeps the decoder.
            install(pl_module, NAME, Latents(Cadence(NAME, self.every, None), *self.training))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self.init_from is None or trainer.ckpt_path is not None:
            return
        saved, latents = earlier_run(trainer, self.init_from), pl_module.extensions[NAME]
        if (theirs := saved["policy"]["options"].get("vae")) is None:
            raise ConfigError(f"--vae.init_from {self.init_from} holds no VAE.")
        standardised = (
            options["normalize_observations"]
            for options in (saved["policy"]["options"], pl_module.policy.options)
        )
        if not latents.decoder.is_image and any(standardised):
            raise ConfigError(
                "--vae.init_from cannot serve vectors under --model.normalize_observations: each run has "
                "statistics of its own."
            )
        # The decoder belongs to the algorithm `VAE`, or to this extension.
        weights = {key.removeprefix(f"extensions.{NAME}."): part for key, part in saved["state_dict"].items()}
        halves = {"policy.preprocess.encoder.": latents.stage.encoder, "decoder.": latents.decoder}
        for prefix, half in halves.items():
            try:
                half.load_state_dict(weights_under(weights, prefix))
            except RuntimeError as error:
                needed = [
                    f"--vae.{name} '{'null' if value is None else value}'"
                    for name, value in theirs.items()
                    if name != "keys" and value != self.options[name]
                ]
                advice = f"Pass {' '.join(needed)}." if needed else "It was trained on another shape."
                raise ConfigError(f"The VAE in {self.init_from} does not fit. {advice}") from error


def require_transitions(option: str, algorithm: Any, data: Any) -> None:
    """Asked before the networks are built, where a fault of the observations would hide this one."""
    if data.clock.offline:
        raise ConfigError(f"{option} serves training in an environment, and not from a data set.")
    if reason := transitions_refusal(algorithm):
        raise ConfigError(f"{option} cannot extend {type(algorithm).__name__}: {reason}")


def install(algorithm: Any, name: str, extension: Extension, after: str | None = None) -> None:
    """Put an extension first, or else second to `after`: a reward that it replaces must hold no bonus yet."""
    others = {key: algorithm.extensions.pop(key) for key in list(algorithm.extensions) if key != after}
    others.pop(name, None)
    algorithm.extensions.update({name: extension} | others)
