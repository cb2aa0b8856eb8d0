"""Acting on the latents of a VAE that is trained alongside."""

from collections.abc import Sequence
from typing import Annotated, cast

from lightning.pytorch import LightningModule, Trainer

from lightning_rl.callbacks.warm_start import EarlierRun
from lightning_rl.config.schema import Count, NonNegative, Positive, UsedWith, Whole
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.clock import Cadence
from lightning_rl.core.run import Run, run_of
from lightning_rl.data.online import collecting
from lightning_rl.data.pairing import require_transitions
from lightning_rl.errors import ConfigError
from lightning_rl.features.vae.extension import Latents
from lightning_rl.features.vae.networks import vae_options
from lightning_rl.runs.loading import weights_under

NAME = "vae"
TRAINED = UsedWith("frozen", False)


class OnlineVAE(RunCallback):
    """Replaces images by the latents of a VAE, which it trains on the replay buffer as the run goes on.

    It works with DQN, TD3, and SAC and its variants.

    Args:
        latents: The number of dimensions of the latent space.
        channels: The channel counts of the convolutions, each of which halves the image; `[]` leaves them
            out. Default: as many as reduce the image to about 4 × 4.
        hidden: The widths of the fully connected layers between the convolutions and the latents; `[]` leaves
            them out.
        keys: The parts of the observation to encode. They share one VAE, and so must have one shape. Default:
            the images.
        beta: The weight β of the KL term.
        lr: Adam's learning rate.
        batch_size: The number of frames in each update of the VAE.
        first_updates: The number of VAE updates when the warm-up ends, before the agent's first update. The
            warm-up's random steps are their only data, so set --data.warmup_steps to some thousands.
        updates: The number of VAE updates in each later retraining.
        every: The number of steps between retrainings. 0 turns them off.
        frozen: Never train the VAE. Its encoder stays random, or as `init_from` has it.
        init_from: Start from the VAE of this run folder, checkpoint or MLflow run id. It may have been
            trained alone or online, and must have the same layers. Default: random weights.
    """

    fixed_options = frozenset({"latents", "channels", "hidden", "keys", "init_from"})

    def __init__(
        self,
        latents: Count = 16,
        channels: Sequence[Count] | None = None,
        hidden: Sequence[Count] = (128,),
        keys: Sequence[str] | None = None,
        beta: Annotated[NonNegative, TRAINED] = 1.0,
        lr: Annotated[Positive, TRAINED] = 1e-3,
        batch_size: Count = 64,
        first_updates: Annotated[Whole, TRAINED] = 2000,
        updates: Annotated[Whole, TRAINED] = 100,
        every: Whole = 1000,
        frozen: bool = False,
        init_from: str | None = None,
    ) -> None:
        self.take_options(OnlineVAE, NAME, locals())
        #: The policy's `vae` option.
        self.options = vae_options(latents, channels, hidden, keys)
        self.every, self.init_from = every, init_from
        self.training = (*((0, 0) if frozen else (first_updates, updates)), batch_size, beta, lr)

    def join(self, run: Run) -> None:
        algorithm = run.algorithm
        collecting(run, "--vae.latents")
        require_transitions("--vae.latents", algorithm)
        if algorithm.built_for is not None and algorithm.policy.options.get("vae") != self.options:
            raise ConfigError(f"This {type(algorithm).__name__} was built with another VAE, or with none.")
        algorithm.policy_options["vae"] = self.options
        if NAME not in algorithm.extensions:  # A second `fit` keeps the decoder.
            algorithm.extensions[NAME] = Latents(self.options["keys"], Cadence(self.every), *self.training)
        run.latent_space = cast(Latents, algorithm.extensions[NAME])
        run.add_ons.add(NAME)
        self._earlier = None if self.init_from is None else EarlierRun(run, self.init_from)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._earlier is None or (taken := self._earlier.take(trainer)) is None:
            return
        saved, algorithm = taken[0], run_of(trainer).algorithm
        latents = cast(Latents, algorithm.extensions[NAME])
        if (theirs := saved["policy"]["options"].get("vae")) is None:
            raise ConfigError(f"--vae.init_from {self.init_from} holds no VAE.")
        standardised = (
            options["normalize_observations"]
            for options in (saved["policy"]["options"], algorithm.policy.options)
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
