"""The β-VAE (Higgins et al., 2017) of recorded observations, and its variant for sets of related ones."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from lightning_rl.config.schema import (
    Count,
    NonNegative,
    Positive,
    UsedWith,
    at_least,
    between,
    check_options,
)
from lightning_rl.core.adam import Adam
from lightning_rl.core.algorithm import Algorithm, Metrics
from lightning_rl.core.batches import Groups, Needs, ReplayNeeds, Transitions
from lightning_rl.core.run import run_of
from lightning_rl.data.offline import table_of
from lightning_rl.errors import ConfigError
from lightning_rl.features.vae.gallery import draw_gallery
from lightning_rl.features.vae.networks import VAEDecoder, elbo_terms, vae_options
from lightning_rl.features.vae.policy import EncodingPolicy
from lightning_rl.functional.gaussians import Gaussian, gaussian_kl, moment_match, set_statistics
from lightning_rl.functional.schedules import Schedule, anneal
from lightning_rl.spaces import Spaces


class VAE(Algorithm):
    """A variational autoencoder of a data set's observations. It ignores actions and rewards.

    The loss is −log p(x | z) + β KL(q(z | x) ‖ N(0, I)) + `set_weight` KL(q(z | x) ‖ q_set). A set is some
    steps of one episode, and q_set is the Gaussian with the mean and variance of their posteriors. It refuses
    `frame_stack`, `encoder`, `encoder_kwargs` and `actor_obs`.

    Args:
        latents: The number of dimensions of the latent space.
        channels: The channel counts of the convolutions, each of which halves the image; `[]` leaves them
            out. Default: as many as reduce the image to about 4 × 4.
        hidden: The widths of the fully connected layers between the convolutions and the latents; `[]` leaves
            them out.
        keys: The parts of the observation to model. They share one VAE, and so must have one shape. Default:
            the images, or else the only part.
        beta: The weight β of the KL divergence from the prior.
        beta_schedule: How the weights of both KL terms rise from 0. With `constant`, they start at their full
            values.
        beta_fraction: The fraction of the budget over which those weights rise.
        set_weight: The weight of the KL divergence from the set's Gaussian, which draws the latents of one
            episode together.
        set_size: Draw each batch as sets of this many steps. With a `set_weight` of 0, this only adds the
            metrics about sets. Default: 8 with a `set_weight`, else no sets.
        lr: Adam's learning rate.
        batch_size: The number of steps in each update's batch.
    """

    fixed_options = Algorithm.fixed_options | {"latents", "channels", "keys"}
    policy: EncodingPolicy
    ramp: Tensor

    def __init__(
        self,
        latents: Count = 16,
        channels: Sequence[Count] | None = None,
        hidden: Sequence[Count] = (128,),
        keys: Sequence[str] | None = None,
        beta: NonNegative = 1.0,
        beta_schedule: Schedule = "linear",
        beta_fraction: Annotated[
            Positive, between(0, 1), UsedWith("beta_schedule", "linear", "cosine")
        ] = 0.3,
        set_weight: NonNegative = 0.0,
        set_size: Annotated[int, at_least(2)] | None = None,
        lr: Positive = 1e-3,
        batch_size: Count = 64,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_options(VAE, "model", locals())
        if self.frame_stack > 1 or self.policy_options["encoder"] or self.policy_options["encoder_kwargs"]:
            raise ConfigError(
                "VAE reads single frames itself: it takes no --model.frame_stack or --model.encoder."
            )
        self.set_size = set_size or (8 if set_weight else None)
        if self.set_size and batch_size % self.set_size:
            raise ConfigError(f"--model.batch_size must be a multiple of --model.set_size, {self.set_size}.")
        groups = Groups(batch_size // self.set_size, "episode") if self.set_size else None
        replay = ReplayNeeds(self.set_size or batch_size, gamma=1.0, groups=groups)
        self.needs = Needs(1, 1, replay, learns_from="dataset", acts=False, rewards=False)
        self.policy_options["vae"] = vae_options(latents, channels, hidden, keys)
        self.lr, self.beta, self.set_weight = lr, beta, set_weight
        self.beta_schedule, self.beta_fraction = beta_schedule, beta_fraction
        self.register_buffer("ramp", torch.ones(()), persistent=False)

    def build(self, spaces: Spaces) -> None:
        self.policy = EncodingPolicy(spaces, **self.policy_options)
        self.decoder = VAEDecoder(self.policy.preprocess.encoder)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        table = table_of(run_of(self.trainer))
        if self.set_size and (table.ends - table.starts).max() < 2:
            raise ConfigError(
                f"A set is some steps of one episode, but each episode of {table.name} has one."
            )

    def configure_optimizers(self) -> Any:
        self.optimizer = Adam(
            [*self.policy.preprocess.encoder.parameters(), *self.decoder.parameters()], self.lr
        )
        return self.optimizer

    def anneal(self, progress: float) -> None:
        super().anneal(progress)
        ramp = 1.0
        if self.beta_schedule != "constant":
            ramp = anneal(self.beta_schedule, progress / self.beta_fraction, 0.0, 1.0)
        self.ramp.fill_(ramp)
        self.meter.add({"train/beta": ramp * self.beta})

    def update(self, batch: Transitions) -> None:
        self.learn(self.step, batch)

    def step(self, batch: Transitions) -> Metrics:
        x = self.policy.preprocess.seen(batch.obs)
        loss, terms = self.objective(x, self.policy.preprocess.encoder(x), self.ramp)
        self.minimize(loss, self.optimizer)
        return {f"loss/{name}": term.detach() for name, term in terms.items()}

    def objective(self, x: Tensor, posterior: Gaussian, ramp: Tensor | float) -> tuple[Tensor, Metrics]:
        reconstruction, kl = elbo_terms(posterior, self.decoder, x)
        terms, penalty = {"reconstruction": reconstruction, "kl": kl}, self.beta * kl
        if self.set_size:
            members = posterior.in_sets(self.set_size)
            terms["set_kl"] = gaussian_kl(members, moment_match(members)).mean()
            penalty = penalty + self.set_weight * terms["set_kl"]
        return reconstruction + ramp * penalty, terms

    def held_out(self, batch: Transitions) -> Metrics:
        """At the final weights, so that the losses from all of a run can be compared."""
        x = self.policy.preprocess.seen(batch.obs)
        posterior = self.policy.preprocess.encoder(x)
        loss, terms = self.objective(x, posterior, 1.0)
        error = (self.decoder.mean(posterior.mean) - x).square().flatten(1).sum(1).mean()
        return terms | {"loss": loss, "squared_error": error}

    def summarize_held_out(self, batches: Iterator[Transitions]) -> Metrics:
        stage = self.policy.preprocess
        examples = [stage.seen(batch.obs) for batch in batches]
        draw_gallery(stage.encoder, self.decoder, examples[0], self)
        if not self.set_size:
            return {}
        posterior = Gaussian(*map(torch.cat, zip(*map(stage.encoder, examples), strict=True)))
        return set_statistics(posterior.in_sets(self.set_size))
