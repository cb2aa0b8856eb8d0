"""What a run of the algorithm `VAE` leaves in place of a policy."""

from typing import Any, NoReturn

from lightning_rl.core.policy import Policy
from lightning_rl.errors import ConfigError
from lightning_rl.features.vae.preprocess import LatentPreprocess


class EncodingPolicy(Policy):
    """Gives `latents`, and no actions."""

    preprocess: LatentPreprocess

    def decide(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(
            "A VAE does not act. Use load_policy(RUN).latents(observation), or train an agent on its latents "
            "with --vae.init_from RUN."
        )
