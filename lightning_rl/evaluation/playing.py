"""Playing a policy to score or film it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from lightning_rl.config.schema import Count, check_options
from lightning_rl.core.batches import Episode, Rollout, Transitions
from lightning_rl.core.policy import Policy
from lightning_rl.core.randomness import own_randomness
from lightning_rl.core.run import Run
from lightning_rl.data.collect.collector import Collector
from lightning_rl.data.collect.whole_episodes import (
    MAX_COPIES,
    MAX_EPISODE_STEPS,
    Play,
    frozen_collector,
    play_waves,
)
from lightning_rl.envs.filming import for_filming
from lightning_rl.envs.rendering import render_without_display
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import notice_once
from lightning_rl.evaluation.video import Video
from lightning_rl.policies.team import Team


def copies_for(episodes: int, source: EnvSource, training_copies: int) -> int:
    """How many environments a run evaluates in. A process per episode would cost more than it saves."""
    most = training_copies if source.vectorization == "subprocess" else MAX_COPIES
    return max(min(episodes, most), 1)


def collector_for(run: Run, episodes: int) -> AbstractContextManager[Collector]:
    """For a run's present policy, in environments like those that it is evaluated in."""
    source = cast(EnvSource, run.data.source)
    return closing(
        frozen_collector(run.algorithm.policy, source, copies_for(episodes, source, run.data.num_envs))
    )


def play_tasks(
    collector: Collector,
    play: Play,
    mixes: Sequence[TaskMix | None],
    contexts: Sequence[Transitions] = (),
    keep: Callable[[Rollout], None] | None = None,
    on_step: Callable[[], None] | None = None,
) -> list[Episode]:
    """Each mix, or each opponent, gets all the episodes, on the same seeds.

    A meta-learner is first shown the mix's context.
    """
    played, opponents = [], collector.policy.opponents if isinstance(collector.policy, Team) else None
    for place, mix in enumerate(mixes):
        collector.assign(mix)
        if contexts:
            collector.policy.condition(contexts[place])
        for opponent in opponents.each_alone() if opponents else [None]:
            with own_randomness(play.seed):
                for episodes, wave in play_waves(collector, play, keep is not None, on_step):
                    played += [replace(episode, opponent=opponent) for episode in episodes]
                    if keep is not None and wave is not None:
                        keep(wave)
    return played


def play_in(
    source: EnvSource, copies: int, policy: Policy, play: Play, contexts: Sequence[Transitions] = ()
) -> list[Episode]:
    """On each of the source's tasks, in environments that are made for it."""
    mixes = source.each_task()
    with closing(frozen_collector(policy, source, min(copies, play.episodes))) as collector:
        return play_tasks(collector, play, mixes, contexts)


def evaluate_policy(
    policy: Policy,
    env: str | Callable[..., Any] | EnvSource,
    episodes: Count = 10,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: Count = MAX_EPISODE_STEPS,
) -> list[Episode]:
    """Play episodes with a policy, and return an `Episode` for each.

    Args:
        policy: The `Policy`, for example from `load_policy`.
        env: A Gymnasium id, or a class or function that makes the environment.
        episodes: The number of episodes to play.
        seed: The seed of the episodes.
        deterministic: Take the most likely action, instead of sampling one.
        max_steps: Cut an episode off after this many steps.
    """
    check_options(evaluate_policy, "", locals())
    notice_once.cache_clear()
    source = env if isinstance(env, EnvSource) else EnvSource(env)
    return play_in(source, MAX_COPIES, policy, Play(episodes, seed, deterministic, max_steps))


def record_video(
    path: Path, source: EnvSource, policy: Policy, play: Play, contexts: Sequence[Transitions] = ()
) -> None:
    """Play in one rendering copy of the environment, and write what it shows. Needs no display."""
    render_without_display()
    with closing(frozen_collector(policy, for_filming(source), 1)) as collector:
        video = Video(path, collector.envs.frames_per_second / source.action_repeat)
        play_tasks(
            collector, play, source.each_task(), contexts, on_step=lambda: video.add(collector.envs.render)
        )
    video.write()
