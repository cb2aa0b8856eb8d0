"""The options and the encoder that give a critic its own view of the observation."""

from collections.abc import Sequence
from typing import Annotated, Any

from torch import Tensor

from lightning_rl.config.schema import Count, Requires, check_options
from lightning_rl.core.algorithm import Algorithm
from lightning_rl.core.groups import Keys, narrowed, read_keys
from lightning_rl.core.perception import Perception
from lightning_rl.errors import ConfigError
from lightning_rl.functional.tensors import Observation
from lightning_rl.imports import plain
from lightning_rl.spaces import Spaces


class ActorCritic(Algorithm):
    """An algorithm whose critic may read other keys than its actor. `build` calls `build_critic_input`.

    Args:
        critic_obs: The keys of a Dict observation that the critic reads. If this or `actor_obs` is set, the
            critic gets an encoder and a normaliser of its own. Default: `critic` if there are keys `policy`
            and `critic`, else all.
        critic_hidden: The widths of the critic's hidden layers. Default: the same as `hidden`.
        critic_encoder: The import path of an `nn.Module` that encodes observations for the critic alone.
            Default: the actor's encoder, or a built-in one if the critic has keys of its own.
        critic_encoder_kwargs: Keyword arguments for the critic's encoder. Default: none.
    """

    fixed_options = Algorithm.fixed_options | {"critic_obs", "critic_hidden"}
    fixed_options |= {"critic_encoder", "critic_encoder_kwargs"}
    group_options = ("actor_obs", "critic_obs")
    #: None where the critic reads the policy's features.
    critic_input: Perception | None

    def __init__(
        self,
        critic_obs: Keys | None = None,
        critic_hidden: Sequence[Count] | None = None,
        critic_encoder: str | None = None,
        critic_encoder_kwargs: Annotated[dict[str, Any] | None, Requires("critic_encoder")] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_options(ActorCritic, "model", locals())
        self.observation_groups = self.asked_groups = self.observation_groups._replace(
            critic_obs=read_keys("critic_obs", critic_obs)
        )
        self._critic_hidden = critic_hidden
        self._critic_encoder = plain(critic_encoder), critic_encoder_kwargs
        self.critic_input = None

    @property
    def valuing(self) -> Perception:
        """What turns an observation into the critic's features."""
        return self.critic_input or self.policy

    def critic_widths(self, hidden: Sequence[int]) -> Sequence[int]:
        return hidden if self._critic_hidden is None else self._critic_hidden

    def build_critic_input(self, spaces: Spaces) -> None:
        (encoder, arguments), options, self.critic_input = self._critic_encoder, self.policy_options, None
        if not (self.observation_groups.apart or encoder):
            return
        if "vae" in options:
            raise ConfigError("--vae.latents cannot be combined with --model.critic_obs or its encoder.")
        self.critic_input = Perception(
            narrowed(spaces, self.observation_groups.critic_obs, "critic_obs"),
            options["normalize_observations"],
            options["frame_stack"],
            encoder,
            # The built-in encoder's arguments hold for both.
            arguments if encoder or options["encoder"] else options["encoder_kwargs"],
            keep_shapes=options.get("keep_shapes", False),
        )

    def perceptions(self) -> list[Perception]:
        return [self.policy] if self.critic_input is None else [self.policy, self.critic_input]

    def actor_features(self, obs: Observation, of_critic: Tensor) -> Tensor:
        """For an actor's loss, which trains an encoder of its own but is known to damage a shared one."""
        return of_critic.detach() if self.critic_input is None else self.policy.encode(obs)

    def actor_encoder_parameters(self) -> list[Tensor]:
        """Those that `actor_features` trains."""
        return [] if self.critic_input is None else list(self.policy.encoder.parameters())
