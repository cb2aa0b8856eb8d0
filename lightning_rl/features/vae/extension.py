"""Acting on the latents of a VAE that learns from the agent's replay (Nair et al., arXiv 1807.04742)."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout, Transitions
from lightning_rl.core.clock import Cadence
from lightning_rl.core.extension import Extension
from lightning_rl.core.run import run_of
from lightning_rl.data.online import collecting
from lightning_rl.data.pairing import transitions_refusal
from lightning_rl.data.replay.transitions import Replay
from lightning_rl.errors import ConfigError
from lightning_rl.features.vae.gallery import draw_gallery
from lightning_rl.features.vae.networks import VAEDecoder, elbo_terms
from lightning_rl.features.vae.preprocess import LatentPreprocess, choose_keys, latent_key
from lightning_rl.networks.preprocess import Preprocess
from lightning_rl.spaces import Spaces

#: Batches from which the latents' mean and spread are estimated.
CALIBRATION_BATCHES = 16
#: Latents that spread less than this differ only by rounding.
MIN_SCALE = 1e-6


class Latents(Extension):
    """Trains the VAE whose encoder is in the policy, and encodes each sampled batch once for all networks.

    Replay keeps raw observations, so no latent is ever older than the encoder.
    """

    name = "vae"
    precedence = -2  # The others read the latents that it adds.
    #: Each latent's standard deviation over the replay, in the policy's units.
    spread: Tensor
    #: Whether it has had its first training.
    begun: bool

    def __init__(
        self,
        keys: Sequence[str] | None,
        cadence: Cadence,
        first_updates: int,
        updates: int,
        batch_size: int,
        beta: float,
        lr: float,
    ) -> None:
        super().__init__()
        self.keys, self.cadence, self.first_updates, self.updates = keys, cadence, first_updates, updates
        self.batch_size, self.beta, self.lr = batch_size, beta, lr

    @classmethod
    def refusal(cls, algorithm: Algorithm) -> str | None:
        return transitions_refusal(algorithm)

    def build(self, algorithm: Algorithm) -> None:
        if not isinstance(algorithm.policy.preprocess, LatentPreprocess):
            raise ConfigError(f"--vae.latents needs {type(algorithm).__name__} to pass on `policy_options`.")
        # In a tuple, or it would be a child of this module too, and be saved twice.
        self._stage: tuple[LatentPreprocess] = (algorithm.policy.preprocess,)
        if not self.has_networks:
            self.decoder = VAEDecoder(self.stage.encoder)
            self.register_buffer("spread", torch.ones_like(self.stage.center))
        self.restore({"begun": False, "last_step": 0})

    @property
    def stage(self) -> LatentPreprocess:
        return self._stage[0]

    def configure_optimizers(self) -> Sequence[Adam]:
        return [Adam([*self.stage.encoder.parameters(), *self.decoder.parameters()], self.lr)]

    def observe(self, algorithm: Algorithm, rollout: Rollout) -> None:
        clock, data = algorithm.clock, collecting(run_of(algorithm.trainer), "--vae.latents")
        replay = cast(Replay, data.replay)
        # By the replay and not the clock, since a sequence of tasks empties it.
        warmup = data.warmup_steps / clock.ranks.size
        if len(replay) >= min(warmup, replay.capacity) and (not self.begun or self.cadence.due(clock)):
            self._train(algorithm, replay, self.updates if self.begun else self.first_updates)
            self._calibrate(algorithm, replay)
            self.cadence.done(clock.env_steps)
            self.begun = True

    def _draw(self, replay: Replay) -> Tensor:
        obs = replay.frames.observation(
            *replay.locate(torch.randint(len(replay), (self.batch_size,)).numpy())
        )
        return self.stage.seen(
            {name: replay.frames.newest(obs[name]).to(self.spread.device) for name in self.stage.keys}
        )

    def _train(self, algorithm: Algorithm, replay: Replay, updates: int) -> None:
        for _ in range(updates):
            x = self._draw(replay)
            reconstruction, kl = elbo_terms(self.stage.encoder(x), self.decoder, x)
            algorithm.minimize(reconstruction + self.beta * kl, self.optimizers[0])
            algorithm.meter.add(
                {"loss/vae_reconstruction": reconstruction.detach(), "loss/vae_kl": kl.detach()}
            )
        if updates and algorithm.clock.ranks.rank == 0:
            draw_gallery(self.stage.encoder, self.decoder, x, algorithm)

    @torch.no_grad()
    def _calibrate(self, algorithm: Algorithm, replay: Replay) -> None:
        """Give the replay's latents a mean of 0 and a total variance of 1.

        The agent's inputs and rewards then keep their size as the encoder changes. One scale serves all
        latents, or those that the VAE does not use would be blown up into noise.
        """
        stage, ranks = self.stage, algorithm.clock.ranks
        z = torch.cat([stage.encoder(self._draw(replay)).mean for _ in range(CALIBRATION_BATCHES)])
        stage.center.copy_(ranks.mean(z.mean(0)))
        variance = ranks.mean((z - stage.center).square().mean(0))
        stage.scale.copy_(variance.sum().sqrt().where(variance.sum() > MIN_SCALE**2, 1.0))
        self.spread.copy_(variance.sqrt() / stage.scale)

    def encoded(self, spaces: Spaces) -> list[str]:
        return choose_keys(Preprocess(spaces, 1, False).shapes, self.keys)

    def key(self, name: str) -> str:
        return latent_key(name)

    def embed(self, name: str, stored: Tensor) -> Tensor:
        return self.stage.embed(name, stored)

    def imagine(self, count: int) -> Tensor:
        """Latents from the prior that fits the replay. In N(0, I), unused latents would be out of reach."""
        return self.spread * torch.randn(count, len(self.spread), device=self.spread.device)

    @torch.no_grad()
    def rewrite(self, algorithm: Algorithm, batch: Transitions) -> Transitions:
        """The raw frames stay beside their latents, for other extensions."""
        obs, next_obs, stage = dict(batch.obs), dict(batch.next_obs), self.stage
        shape = (len(batch.reward), *[stage.frames] * (stage.frames > 1), -1)
        for name in stage.keys:
            now, following = obs[name], next_obs[name]
            z = obs[latent_key(name)] = stage.embed(name, now).view(shape)
            same = torch.equal(now, following)  # As a goal is.
            next_obs[latent_key(name)] = z if same else stage.embed(name, following).view(shape)
        return batch._replace(obs=obs, next_obs=next_obs)

    def snapshot(self) -> dict[str, Any]:
        return {"begun": self.begun, "last_step": self.cadence.last_step}

    def restore(self, saved: dict[str, Any]) -> None:
        self.begun = saved["begun"]
        self.cadence.done(saved["last_step"])
