"""The policy: everything between a raw observation and a valid action, in one standalone module."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_rl.config.registry import POLICIES, policy_name
from lightning_rl.core.arguments import KeepsArguments, code_in, importable, store_call, with_fallback
from lightning_rl.core.batches import Rollout, Transitions
from lightning_rl.core.groups import narrowed
from lightning_rl.core.modes import evaluating
from lightning_rl.core.perception import Perception
from lightning_rl.envs.inputs import read_input
from lightning_rl.envs.reading import EnvironmentFault
from lightning_rl.errors import ConfigError
from lightning_rl.functional.distributions import forbid, group_choices, sample_choices
from lightning_rl.functional.tensors import Observation, State, merge_steps, rows
from lightning_rl.imports import plain
from lightning_rl.networks.actions import ActionMap
from lightning_rl.networks.encoders import DefaultEncoder
from lightning_rl.spaces import MASK, Spaces

#: Rows per pass of `gather_statistics`. Each moves a batch norm's by its momentum, so there should be many.
STATISTICS_BATCH = 64


class Policy(KeepsArguments, Perception):
    """A module that maps a raw observation and a state to an action and the next state.

    Acting never changes the module. Stacked frames, recurrent memory and correlated noise are all in the
    state, so callers pass single observations. A subclass defines `decide`. Its arguments are saved, and
    `load_policy` rebuilds it from them.

    Args:
        spaces: The `kit.Spaces` of the environment.
        normalize_observations: Standardise Box observations, except images, by their running mean and
            standard deviation.
        frame_stack: The number of latest observations that the networks see together.
        encoder: The import path of your own `nn.Module` that turns observations into features. Default: the
            built-in encoder.
        encoder_kwargs: Keyword arguments for the encoder. Default: none.

    Attributes:
        spaces: The `kit.Spaces` that the policy was built for.
        features: The number of features that the policy's output layers read.
        options: A dict of the options that the policy was made with, which checkpoints store.
        preprocess: The module that scales, standardises or one-hot encodes each part of the observation.
        encoder: The module that turns the preprocessed observation into features.
    """

    #: The parts of the state that a rollout keeps for every step.
    recorded: tuple[str, ...] = ()
    #: Whether it is a meta-learner's, which must be given a task's context before it plays.
    infers_task = False
    #: Whether its acting is compiled in a run that compiles.
    compiles = True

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
        actor_obs: Sequence[str] | None = None,
    ) -> None:
        if vae and actor_obs:
            raise ConfigError("--vae.latents cannot be combined with --model.actor_obs. Use --vae.keys.")
        reading = (narrowed(spaces, actor_obs, "actor_obs"), normalize_observations, frame_stack)
        super().__init__(
            *reading,
            encoder,
            encoder_kwargs,
            default_encoder=default_encoder,
            vae=vae,
            keep_shapes=keep_shapes,
        )
        self.spaces, self.actor_obs, self.frame_stack = spaces, actor_obs, frame_stack
        self.options: dict[str, Any] = {
            "normalize_observations": normalize_observations,
            "frame_stack": frame_stack,
            "encoder": encoder,
            "encoder_kwargs": encoder_kwargs,
        }
        rarer = {"vae": vae, "keep_shapes": keep_shapes, "actor_obs": actor_obs}
        self.options |= {name: value for name, value in rarer.items() if value}
        self.action_map = ActionMap(spaces)
        self.register_buffer("_anchor", torch.zeros(0), persistent=False)

    @property
    def needed_spaces(self) -> Spaces:
        """`spaces`, with only the keys that acting needs."""
        return self.spaces.only(self.actor_obs)

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_anchor").device

    def describe(self) -> dict[str, Any]:
        name = policy_name(type(self))
        description = {"class": name, "spaces": self.spaces.describe(), "options": plain(self.options)}
        if name not in POLICIES:
            return description | {"arguments": with_fallback(self._arguments, self.options)}
        if self.options.get("encoder"):  # Its arguments may hold what `plain` would turn into text.
            return description | {"arguments": store_call(type(self), ((self.spaces,), self.options))}
        return description

    def loading_remarks(self) -> Iterator[str]:
        """What will keep another program from loading this policy by its checkpoint alone."""
        description = self.describe()
        arguments, encoder = description.get("arguments", {}), self.options.get("encoder")
        own = [description["class"]] * (description["class"] not in POLICIES) + [encoder] * bool(encoder)
        if lost := [path for path in dict.fromkeys([*own, *code_in(arguments)]) if not importable(path)]:
            names = ", ".join(path.rpartition(".")[2] for path in lost)
            yield (
                f"Other programs cannot import {' or '.join(lost)}, so `evaluate` and `export` will not load "
                f"this policy. Define {names} at the top level of a module that the script imports; or load "
                f"it with load_policy(RUN, classes=[{names}])."
            )
        if unsaved := arguments.get("unsaved"):
            yield (
                f"{type(self).__name__}'s argument {', '.join(unsaved)} is not saved, since it is not "
                "plain data, a class or a named function. Give it again when loading: "
                f"load_policy(RUN, classes=[functools.partial({type(self).__name__}, …)])."
            )

    def copy_for(self, spaces: Spaces, where: str) -> "Policy":
        """A copy in eval mode for `spaces`, which are `like` its own. It obeys a mask that is new to it.

        With `actor_obs`, the observation's other keys may be any.
        """
        mine = self.spaces
        if spaces.masked and not mine.masked and mine.heeds_masks:
            mine = replace(mine, observation=spaces.observation, masked=True)
        needed = self.needed_spaces
        if not needed.serves(spaces.only(self.actor_obs)) or mine.masked != spaces.masked:
            raise ConfigError(f"The policy takes {needed.summary()}, but {where} has {spaces.summary()}.")
        policy = copy.deepcopy(self).eval()
        policy.spaces = replace(mine, observation=spaces.observation) if self.actor_obs else mine
        return policy

    def initial_state(self, batch: int) -> State:
        """Return the dict of tensors that the policy carries between steps, as it is at the start.

        Args:
            batch: The number of environments, each of which gets a row.
        """
        if self.frame_stack == 1:
            return {}
        return {
            f"frames_{leaf.name}": torch.from_numpy(
                np.zeros((batch, self.frame_stack - 1, *leaf.shape), leaf.stored_dtype)
            ).to(self.device)
            for leaf in self.spaces.inputs
        }

    def stack(self, obs: Observation, state: State, first: Tensor) -> tuple[Observation, State]:
        """Add the earlier frames. An episode's first frame stands in for those before it."""
        if self.frame_stack == 1:
            return obs, state
        obs, state = dict(obs), dict(state)
        # A critic's keys are stacked too, where they are given.
        for name in [leaf.name for leaf in self.spaces.inputs if leaf.name in obs]:
            frame = obs[name].unsqueeze(1)
            earlier = torch.where(rows(first, frame), frame, state[f"frames_{name}"])
            obs[name] = torch.cat([earlier, frame], 1)
            state[f"frames_{name}"] = obs[name][:, 1:]
        return obs, state

    def stack_rollout(self, rollout: Rollout) -> tuple[Observation, Observation]:
        """The observations and their successors, as `act` stacked them."""
        if self.frame_stack == 1:
            return rollout.obs, rollout.next_obs
        (steps, count), earlier = rollout.first.shape, self.frame_stack - 1
        # Places in time, where the state's frames come before the rollout's.
        place = torch.arange(steps + earlier, device=rollout.first.device)
        began = (place[earlier:, None] * rollout.first).cummax(0).values
        window = torch.maximum(place.unfold(0, self.frame_stack, 1)[:, None], began[..., None])
        chosen = (window * count + torch.arange(count, device=place.device)[:, None]).flatten()
        obs, next_obs = dict(rollout.obs), dict(rollout.next_obs)
        for name in [leaf.name for leaf in self.spaces.inputs if leaf.name in obs]:
            frames = torch.cat([rollout.state[f"frames_{name}"].transpose(0, 1), obs[name]]).flatten(0, 1)
            obs[name] = frames.index_select(0, chosen).unflatten(0, window.shape)
            next_obs[name] = torch.cat([obs[name][:, :, 1:], next_obs[name].unsqueeze(2)], 2)
        return obs, next_obs

    @torch.no_grad()
    def gather_statistics(self, rollout: Rollout) -> None:
        """Show the encoder a rollout in shuffled batches. In train mode, that updates its batch norms."""
        obs = merge_steps(self.stack_rollout(rollout)[0])
        if (count := rollout.reward.numel()) > 1:
            order = torch.randperm(count, device=self.device)
            for chosen in order.tensor_split(max(count // STATISTICS_BATCH, 1)):
                self.encode({name: part[chosen] for name, part in obs.items()})

    def decide(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool
    ) -> tuple[Tensor, State]:
        """Return the actions and the next state. A subclass defines this.

        An action is flat: the continuous values, in units where their bounds are ±1, and then the index of
        each discrete choice.

        Args:
            obs: A batch of observations as a dict of tensors, with any frames stacked.
            state: A dict of tensors, from `initial_state` or from the previous step.
            first: For each row, whether this is the first step of an episode.
            deterministic: Whether to take the most likely action, instead of exploring.
        """
        raise NotImplementedError

    def having_taken(self, state: State, action: Tensor) -> State:
        """The state that `act` returned, if another flat action than its own was then taken."""
        return state

    def act_randomly(self, obs: Observation, state: State, first: Tensor) -> tuple[Tensor, State]:
        """A uniformly random valid action, for the warm-up."""
        parts = [torch.rand(len(first), self.spaces.continuous, device=first.device) * 2 - 1]
        if choices := self.spaces.choices:
            logits = torch.zeros(len(first), sum(choices), device=first.device)
            logits = forbid(logits, obs[MASK] if self.spaces.masked else None)
            parts.append(sample_choices(group_choices(logits, choices)).float())
        return torch.cat(parts, -1), state

    def act(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool = False, random: bool = False
    ) -> tuple[Tensor, State]:
        """The flat action, which is what algorithms store and learn from."""
        obs, state = self.stack(obs, state, first)
        return (
            self.act_randomly(obs, state, first) if random else self.decide(obs, state, first, deterministic)
        )

    def forward(
        self, obs: Observation, state: State, first: Tensor, deterministic: bool = True
    ) -> tuple[list[Tensor], State]:
        """The environment's action, as one tensor per leaf of its space."""
        flat, state = self.act(obs, state, first, deterministic)
        return self.action_map(flat), state

    @torch.no_grad()
    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """Return the action and the next state for one observation or a batch, as in Stable-Baselines3.

        Args:
            observation: An observation as the environment gives it, or a batch of them.
            state: The state that the previous call returned. Default: start a new episode.
            episode_start: For each row of a batch, whether its episode begins here, which resets its state.
                Default: no row's does.
            deterministic: Take the most likely action, instead of sampling one.
            action_masks: The allowed actions, for an environment that gives its mask outside the observation.
                It takes every form that training does. Default: the mask in the observation, if any.
        """
        obs, batched = self._read(observation, action_masks)
        batch = len(next(iter(obs.values())))
        carried = self.initial_state(batch)
        first = np.full(batch, state is None)
        if state is not None:
            carried = {name: self._tensor(part) for name, part in zip(carried, state, strict=True)}
            first |= np.asarray(False if episode_start is None else episode_start, bool).reshape(-1)
        with evaluating(self) if self.training else nullcontext():
            parts, carried = self(obs, carried, self._tensor(first), deterministic)
        arrays = [part.cpu().numpy() for part in parts]
        if not batched:
            leaves = self.spaces.action.leaves
            # A Discrete action is a scalar, so it can index a dict; a Box's is always an array.
            arrays = [
                a[0] if x.kind == "discrete" else a[0, ...] for a, x in zip(arrays, leaves, strict=True)
            ]
        return self.spaces.action.unflatten(arrays), tuple(s.cpu().numpy() for s in carried.values()) or None

    @torch.no_grad()
    def latents(self, observation: Any) -> dict[str, np.ndarray]:
        """Return the latents of the policy's VAE, as a dict with an array for each part that it encodes.

        Args:
            observation: An observation as the environment gives it, or a batch of them.
        """
        obs, batched = self._read(observation, None, acting=False)
        if not (found := {name: z.cpu().numpy() for name, z in self.preprocess.latents(obs).items()}):
            raise ValueError("This policy was trained without a VAE.")
        return found if batched else {name: z[0] for name, z in found.items()}

    def adapt(self, observations: Any, actions: Any, rewards: Any) -> np.ndarray:
        """Infer a task from steps taken in it, and act for that task from now on. Returns the latent z.

        Only a meta-learner's policy can do so. The steps may be in any order, and replace any earlier ones.

        Args:
            observations: A batch of observations as the environment gives them, with a row for each step.
            actions: The action taken at each step.
            rewards: The reward of each step.
        """
        raise ValueError("This policy is no meta-learner's, and takes no context.")

    def condition(self, context: Transitions) -> None:
        """`adapt`, for transitions in the form that a replay holds."""
        raise NotImplementedError

    def _tensor(self, value: Any, dtype: np.dtype | None = None) -> Tensor:
        return torch.from_numpy(np.array(value, dtype, order="C")).to(self.device)

    def _read(self, observation: Any, mask: Any, acting: bool = True) -> tuple[Observation, bool]:
        """Through training's own reader. Unless `acting`, no mask is owed."""
        spaces = self.needed_spaces
        given = list(map(str, observation.keys())) if isinstance(observation, Mapping) else spaces.keys
        if self.actor_obs and (missing := [key for key in spaces.keys if key not in given]):
            raise ValueError(f"The policy needs {', '.join(missing)}, which this observation lacks.")
        try:
            arrays, batched = read_input(spaces, observation, mask, acting)
        except EnvironmentFault as error:
            raise ValueError(f"The policy cannot read this input: {error}.") from None
        return {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}, batched
