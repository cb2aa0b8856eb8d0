"""From raw observations to features: the first half of a policy, and of a critic with keys of its own."""

import pkgutil
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rl.config.registry import PREPROCESSORS
from lightning_rl.core.batches import Rollout
from lightning_rl.core.modes import evaluating
from lightning_rl.errors import ConfigError, TooLarge
from lightning_rl.functional.tensors import Observation, merge_steps, split_rows
from lightning_rl.imports import import_object, path_of
from lightning_rl.networks.encoders import ENCODED_AT_ONCE, DefaultEncoder
from lightning_rl.networks.preprocess import Preprocess
from lightning_rl.spaces import Spaces

#: From an encoder's path to its class. While a file is loaded, its caller's classes and trust decide.
find_encoder: ContextVar[Callable[[str], Any]] = ContextVar("find_encoder", default=import_object)


class Perception(nn.Module):
    """Preprocesses and encodes the inputs of `spaces`. An observation may hold other arrays beside them."""

    def __init__(
        self,
        spaces: Spaces,
        normalize_observations: bool = False,
        frame_stack: int = 1,
        encoder: str | None = None,
        encoder_kwargs: dict[str, Any] | None = None,
        *,
        default_encoder: tuple[type[nn.Module], dict[str, Any]] = (DefaultEncoder, {}),
        vae: dict[str, Any] | None = None,
        keep_shapes: bool = False,
    ) -> None:
        super().__init__()
        reading = (spaces, frame_stack, normalize_observations)
        self.preprocess: Preprocess = (
            pkgutil.resolve_name(PREPROCESSORS["vae"])(*reading, **vae) if vae else Preprocess(*reading)
        )
        self.has_own_encoder = bool(encoder)
        if encoder:
            self.preprocess.serve_own_encoder(keep_shapes)
        shapes = self.preprocess.shapes
        encoder_class, arguments = (find_encoder.get()(encoder), {}) if encoder else default_encoder
        try:
            self.encoder: nn.Module = encoder_class(dict(shapes), **(arguments | (encoder_kwargs or {})))
            with torch.no_grad(), evaluating(self.encoder):
                sample = self.encoder({name: torch.zeros(2, *shape) for name, shape in shapes.items()})
            _, self.features = sample.shape
        except TooLarge:
            raise
        except Exception as error:
            raise ConfigError(
                f"The encoder {path_of(encoder_class)} must take the input shapes {shapes} and map a dict of "
                f"such batches to [batch, features], but: {error}"
            ) from error
        self._in_chunks = self.has_own_encoder or spaces.has_images or bool(vae)
        self._reuses_features = spaces.has_images

    def encode(self, obs: Observation) -> Tensor:
        """Preprocess and encode observations, and return their features as [batch, features].

        Args:
            obs: A batch of observations as a dict of tensors, with any frames stacked.
        """
        return self.encoder(self.preprocess(obs))

    def encode_steps(self, obs: Observation) -> Tensor:
        """Of [time, environment, ...]."""
        return self._encode_many(merge_steps(obs)).unflatten(0, next(iter(obs.values())).shape[:2])

    def encode_both(self, obs: Observation, next_obs: Observation, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Of a rollout's stacked observations, and of their successors."""
        features = self.encode_steps(obs)
        if not self._reuses_features:
            return features, self.encode_steps(next_obs)
        return features, of_successors(features, next_obs, rollout, self._encode_many)

    def _encode_many(self, steps: Observation) -> Tensor:
        """Only what passes through layers needs small batches."""
        chunks = split_rows(steps, ENCODED_AT_ONCE) if self._in_chunks else [steps]
        return torch.cat(list(map(self.encode, chunks)))


def of_successors(
    known: Tensor, next_obs: Observation, rollout: Rollout, compute: Callable[[Observation], Tensor]
) -> Tensor:
    """`compute` of each successor. Within an episode, that is what is `known` of the next step."""
    following, unknown = known.roll(-1, 0), rollout.done | rollout.first.roll(-1, 0)
    unknown[-1] = True
    where = unknown.nonzero().unbind(1)
    following[where] = compute({name: part[where] for name, part in next_obs.items()})
    return following
