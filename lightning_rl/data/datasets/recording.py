"""Playing episodes into a Minari data set."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import minari
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import create_namespace, list_local_namespaces
from minari.storage import get_dataset_path

from lightning_rl.config.schema import Count, Whole, check_options
from lightning_rl.core.batches import Rollout
from lightning_rl.core.policy import Policy
from lightning_rl.core.randomness import own_randomness
from lightning_rl.data.collect.whole_episodes import (
    MAX_COPIES,
    MAX_EPISODE_STEPS,
    Play,
    frozen_collector,
    play_waves,
)
from lightning_rl.data.datasets.cache import build_once, progress_bar
from lightning_rl.data.datasets.minari_files import ID, SCORE, TASK, download_mark
from lightning_rl.data.datasets.storing import NOTE, note_on, stored_space, stored_value
from lightning_rl.envs.adapters.opening import open_spaces
from lightning_rl.envs.reading import masks_as_given
from lightning_rl.envs.seeding import RECORDING, derive_seed
from lightning_rl.envs.source import EnvSource
from lightning_rl.errors import ConfigError, TrainingError, notice_once
from lightning_rl.policies.behaviour import Behaviour, BehaviourPolicy, raw_leaves, read_behaviours
from lightning_rl.spaces import MASK, Spaces
from lightning_rl.version import __version__

# Whole episodes are in memory until the longest of them ends.
MAX_IMAGE_COPIES = 4


def record(
    output: str | os.PathLike[str],
    env: str | Callable[..., Any] | EnvSource,
    policies: Sequence[Any] = ("random",),
    episodes: int = 100,
    seed: int = 0,
    max_steps: int = MAX_EPISODE_STEPS,
) -> minari.MinariDataset:
    """Record episodes as a new Minari data set, and return it. It appears only once it is complete.

    Args:
        output: A Minari id that ends in a version, such as `arm/mixed-v0`, for Minari's own store; or else a
            folder. It must not exist yet.
        env: A Gymnasium id, or a class or function that makes the environment.
        policies: The policies that act. Each is `random`, a `Policy` or a function from an observation to an
            action; or a mapping with one of those as `policy`, and its `share`, `noise`, `epsilon`, `sticky`
            or `sampled`.
        episodes: The number of episodes, which the policies divide by their shares.
        seed: The seed of the episodes. The same seed records the same data.
        max_steps: Truncate an episode after this many steps.
    """
    notice_once.cache_clear()
    named = isinstance(output, str) and ID.fullmatch(output)
    target = get_dataset_path(str(output)) if named else Path(output).expanduser()
    dataset_id = str(output) if named else id_for(target.name)
    source = env if isinstance(env, EnvSource) else EnvSource(env)
    how = (dataset_id, source, read_behaviours(policies), episodes, seed, max_steps)
    if not build_once(target, lambda folder: record_into(folder, *how)):
        raise ConfigError(f"{target} exists, and is left as it is. Choose another --output.")
    if named:  # Left by a killed download, it would have this recording downloaded over.
        download_mark(dataset_id).unlink(missing_ok=True)
    if (namespace := dataset_id.rpartition("/")[0]) and namespace not in list_local_namespaces():
        create_namespace(namespace)
    return minari.MinariDataset(target.resolve() / "data")


def id_for(name: str) -> str:
    return name if ID.fullmatch(name) else f"{re.sub(r'[^A-Za-z0-9]+', '-', name).strip('-') or 'data'}-v0"


def record_into(
    folder: Path,
    dataset_id: str,
    source: EnvSource,
    behaviours: Sequence[Behaviour],
    episodes: Count,
    seed: Whole,
    max_steps: Count,
) -> None:
    check_options(record_into, "", locals())
    shares = [behaviour.share for behaviour in behaviours]
    bounds = np.rint(np.cumsum([0, *shares]) / sum(shares) * episodes)
    if not (counts := np.diff(bounds).astype(int)).all():
        raise ConfigError(f"{episodes} episodes are too few to give every policy its share.")
    with own_randomness(0):
        spaces = open_spaces(source)
        for policy in (behaviour.policy for behaviour in behaviours):
            if isinstance(policy, Policy):  # The set obeys only the masks that all of its policies do.
                known = spaces.like(policy.spaces)
                spaces = dataclasses.replace(spaces, masked=known.masked, heeds_masks=known.heeds_masks)
        players = [BehaviourPolicy(spaces, behaviour) for behaviour in behaviours]
        storage = _new_storage(folder, dataset_id, source, spaces)
    tasks = [task.name for task in source.tasks]
    with progress_bar(f"Recording {source.name}", episodes * len(tasks or [None])) as advance:
        for part, (player, count) in enumerate(zip(players, counts.tolist(), strict=True)):
            own_seed = derive_seed(seed, RECORDING, part)
            for place, buffers, scores in _waves(player, spaces, source, count, own_seed, max_steps):
                start = storage.total_episodes
                storage.update_episodes(buffers)
                notes = [
                    {"behaviour": part, "rewards_sum": float(np.sum(buffer.rewards))}
                    | ({TASK: tasks[place]} if tasks else {})
                    | ({} if np.isclose(score, np.sum(buffer.rewards, dtype=float)) else {SCORE: score})
                    for buffer, score in zip(buffers, scores, strict=True)
                ]
                storage.update_episode_metadata(notes, range(start, start + len(buffers)))
                advance(len(buffers))


def _new_storage(folder: Path, dataset_id: str, source: EnvSource, spaces: Spaces) -> MinariStorage:
    storage = MinariStorage.new(
        folder.resolve() / "data",  # Minari cannot measure a relative one.
        stored_space(spaces.observation.space),
        stored_space(spaces.action.space),
        _spec(source),
        jpeg_encoding=False,  # A policy would learn from images that the environment never shows.
    )
    about = f"Recorded in {source.name} by lightning_rl {__version__}."
    storage.update_metadata(
        {"dataset_id": dataset_id, "minari_version": minari.__version__, "description": about}
        | {NOTE: note_on(spaces)}
    )
    return storage


def _spec(source: EnvSource) -> EnvSpec | None:
    """For Minari's `recover_environment`, where a spec can say all that shaped the episodes."""
    if source.tasks or source.action_repeat > 1 or source.vectorization in ("native", "envpool"):
        return None
    with contextlib.closing(source.make()) as env:
        spec = env.spec if isinstance(env, gym.Env) else None
    if spec is None or any(wrapper.kwargs is None for wrapper in spec.additional_wrappers):
        return None
    spec = dataclasses.replace(spec, max_episode_steps=source.time_limit or spec.max_episode_steps)
    try:
        spec.to_json()
    except (TypeError, ValueError):
        return None
    return spec


def _waves(
    policy: BehaviourPolicy, stored: Spaces, source: EnvSource, episodes: int, seed: int, max_steps: int
) -> Iterator[tuple[int, list[EpisodeBuffer], list[float]]]:
    """Each task's place, with as many of its episodes as are played at once, and their returns."""
    few = policy.spaces.has_images or source.vectorization == "subprocess"
    copies = min(episodes, MAX_IMAGE_COPIES if few else MAX_COPIES)
    with contextlib.closing(frozen_collector(policy, source, copies)) as collector:
        copies = collector.envs.num_envs
        for (place, mix), done in itertools.product(
            enumerate(source.each_task()), range(0, episodes, copies)
        ):
            play = Play(min(episodes - done, copies), derive_seed(seed, place, done), True, max_steps)
            try:
                collector.assign(mix)
                with own_randomness(play.seed):
                    ((played, wave),) = play_waves(collector, play, keep=True)
            except TrainingError as error:
                raise TrainingError(f"Recording in {source.name} failed: {error}.") from error
            assert wave is not None
            buffers = [_first_episode(policy, stored, wave, env) for env in range(play.episodes)]
            yield place, buffers, [episode.total_reward for episode in played]


def _first_episode(policy: BehaviourPolicy, stored: Spaces, wave: Rollout, env: int) -> EpisodeBuffer:
    spaces, steps = policy.spaces, int(wave.done[:, env].int().argmax()) + 1
    obs = {
        name: torch.cat([part[:steps, env], wave.next_obs[name][steps - 1 : steps, env]])
        for name, part in wave.obs.items()
    }
    taken = zip(spaces.action.leaves, policy.action_map(wave.action[:steps, env]), strict=True)
    beside = spaces.masked and not spaces.mask_leaves
    columns: dict[str, Any] = {
        "rewards": wave.reward,
        "terminations": wave.terminated,
        "truncations": wave.truncated,
    }
    return EpisodeBuffer(
        observations=stored_value(stored.observation.space, raw_leaves(spaces, obs)),
        actions=stored_value(stored.action.space, {leaf.path: part.numpy() for leaf, part in taken}),
        infos=masks_as_given(spaces, obs[MASK].numpy()) if beside else {},
        **{name: column[:steps, env].numpy() for name, column in columns.items()},
    )
