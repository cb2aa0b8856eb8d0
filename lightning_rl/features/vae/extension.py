"""Acting on the latents of a VAE that learns from the agent's replay (Nair et al., arXiv 1807.04742)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.batches import Rollout, Transitions
from lightning_rl.core.clock import Cadence
from lightning_rl.core.extension import Extension
from lightning_rl.errors import ConfigError
from lightning_rl.features.goals.relabelling import newest, replay_of, transitions_refusal
from lightning_rl.features.vae.gallery import draw_gallery
from lightning_rl.features.vae.networks import VAEDecoder, elbo_terms
from lightning_rl.features.vae.preprocess import LatentPreprocess, latent_key

#: Batches from which the latents' mean and spread are estimated.
CALIBRATION_BATCHES = 16
#: Latents that spread less than this differ only by rounding.
MIN_SCALE = 1e-6


class Latents(Extension):
    """Trains the VAE whose encoder is in the policy, and encodes each sampled batch once for all networks.

    Replay keeps raw observations, so no latent is ever older than the encoder.
    """

    name = "vae"
    #: Each latent's standard deviation over the replay, in the policy's units.
    spread: Tensor
    #: Whether it has had its first training.
    begun: bool

    def __init__(
        self, cadence: Cadence, first_updates: int, updates: int, batch_size: int, beta: float, lr: float
    ) -> None:
        super().__init__()
        self.cadence, self.first_updates, self.updates = cadence, first_updates, updates
        self.batch_size, self.beta, self.lr = batch_size, beta, lr

    @classmethod
    def refusal(cls, algorithm: Algorithm) -> str | None:
        return transitions_refusal(algorithm)

    def build(self, algorithm: Algorithm) -> None:
        if not isinstance(algorithm.policy.preprocess, LatentPreprocess):
            raise ConfigError(f"--vae.latents needs {type(algorithm).__name__} to pass on `policy_options`.")
        # In a tuple, or it would be a child of this module too, and be saved twice.
        self._stage: tuple[Any] = (algorithm.policy.preprocess,)
        if not hasattr(self, "decoder"):
            self.decoder = VAEDecoder(self.stage.encoder)
            self.register_buffer("spread", torch.ones_like(self.stage.center))
        self.restore({"begun": False, "last_step": 0})

    @property
    def stage(self) -> LatentPreprocess:
        return self._stage[0]

    def configure_optimizers(self) -> Sequence[Adam]:
        return [Adam([*self.stage.encoder.parameters(), *self.decoder.parameters()], self.lr)]

    def observe(self, algorithm: Algorithm, rollout: Rollout) -> None:
        clock, replay = algorithm.clock, replay_of(algorithm)
        # By the replay and not the clock, since a sequence of tasks empties it.
        warmup = algorithm.trainer.datamodule.warmup_steps / clock.ranks.size
        if len(replay) >= min(warmup, replay.capacity) and (not self.begun or self.cadence.due(clock)):
            self._train(algorithm, self.updates if self.begun else self.first_updates)
            self._calibrate(algorithm)
            self.cadence.done(clock.env_steps)
            self.begun = True

    def _draw(self, algorithm: Algorithm) -> Tensor:
        replay, stage = replay_of(algorithm), self.stage
        obs = replay.frames.observation(
            *replay.locate(torch.randint(len(replay), (self.batch_size,)).numpy())
        )
        return stage.seen({name: newest(replay, obs[name]).to(algorithm.device) for name in stage.keys})

    def _train(self, algorithm: Algorithm, updates: int) -> None:
        for _ in range(updates):
            x = self._draw(algorithm)
            reconstruction, kl = elbo_terms(self.stage.encoder(x), self.decoder, x)
            algorithm.minimize(reconstruction + self.beta * kl, self.optimizers[0])
            algorithm.meter.add(
                {"loss/vae_reconstruction": reconstruction.detach(), "loss/vae_kl": kl.detach()}
            )
        if updates and algorithm.clock.ranks.rank == 0:
            run_dir = algorithm.trainer.default_root_dir
            draw_gallery(self.stage.encoder, self.decoder, x, run_dir, algorithm.clock.step)

    @torch.no_grad()
    def _calibrate(self, algorithm: Algorithm) -> None:
        """Give the replay's latents a mean of 0 and a total variance of 1.

        The agent's inputs and rewards then keep their size as the encoder changes. One scale serves all
        latents, or those that the VAE does not use would be blown up into noise.
        """
        stage, ranks = self.stage, algorithm.clock.ranks
        z = torch.cat([stage.encoder(self._draw(algorithm)).mean for _ in range(CALIBRATION_BATCHES)])
        stage.center.copy_(ranks.mean(z.mean(0)))
        variance = ranks.mean((z - stage.center).square().mean(0))
        stage.scale.copy_(variance.sum().sqrt().where(variance.sum() > MIN_SCALE**2, 1.0))
        self.spread.copy_(variance.sqrt() / stage.scale)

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
