"""Whole episodes of a frozen policy, for evaluating and recording."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

from lightning_rl.core.batches import Episode, Rollout
from lightning_rl.core.policy import Policy
from lightning_rl.core.randomness import own_randomness
from lightning_rl.data.collect.collector import Collector
from lightning_rl.envs.adapters.opening import open_batch
from lightning_rl.envs.seeding import derive_seed
from lightning_rl.envs.source import EnvSource
from lightning_rl.policies.team import Team

MAX_COPIES = 20
MAX_EPISODE_STEPS = 10_000
STEPS_AT_ONCE = 10
#: The end reason of an episode that was stopped at `max_steps`.
CUT = "cut"


class Play(NamedTuple):
    episodes: int
    seed: int
    deterministic: bool = True
    max_steps: int = MAX_EPISODE_STEPS


def frozen_collector(policy: Policy, source: EnvSource, num_envs: int, seed: int = 0) -> Collector:
    """With environments of its own, and a copy of the policy. `seed` is for what making them draws."""
    with own_randomness(seed), ExitStack() as on_failure:
        envs = on_failure.enter_context(closing(open_batch(source.for_evaluation(policy.spaces), num_envs)))
        if envs.seating is None or isinstance(policy, Team):
            played = policy.copy_for(envs.spaces, source.name)
        else:  # It plays every agent.
            sides = envs.seating.sides
            copies = {x.name: policy.copy_for(x.own.like(policy.spaces), str(x.agents[0])) for x in sides}
            played = Team(envs.seating, copies)
        collector = Collector(envs, played)
        on_failure.pop_all()
    return collector


def play_waves(
    collector: Collector, play: Play, keep: bool = False, on_step: Callable[[], None] | None = None
) -> Iterator[tuple[list[Episode], Rollout | None]]:
    """Play one episode in each copy, as often as needed: the first episodes to end would be short ones.

    Yields each wave's episodes and, with `keep`, its steps. `on_step` is called before the first copy's.
    """
    count = collector.envs.num_envs
    for played in range(0, play.episodes, count):
        collector.begin(derive_seed(play.seed, played))
        copies, ended = range(min(count, play.episodes - played)), dict[int, Episode]()
        steps, stretches = 0, []
        while steps < play.max_steps and not ended.keys() >= set(copies):
            if on_step is not None and 0 not in ended:
                on_step()
            stretch = 1 if on_step else min(STEPS_AT_ONCE, play.max_steps - steps)
            rollout = collector.collect(stretch, deterministic=play.deterministic)
            stretches += [rollout] * keep
            for episode in rollout.episodes:
                ended.setdefault(episode.env, episode)
            steps += stretch
        for env in set(copies) - ended.keys():
            ended[env] = collector.tracker.finish(env, CUT)
            ended[env].task = None if rollout.task is None else int(rollout.task[-1, env])
        if (wave := Rollout.chain(stretches) if keep else None) is not None:
            wave.truncated[-1] |= ~wave.terminated[-1]
        yield [ended[env] for env in copies], wave
