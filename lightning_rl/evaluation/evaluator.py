"""Playing a policy to score it."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from lightning_rl.algorithms.meta_awac.policy import ContextPolicy
from lightning_rl.core.batches import Episode, Rollout, Transitions
from lightning_rl.core.policy import Policy
from lightning_rl.core.randomness import own_randomness
from lightning_rl.data.collect.collector import RolloutCollector
from lightning_rl.envs.adapters.gymnasium import EnvBatch
from lightning_rl.envs.adapters.torchrl import close_envs, open_collector, spaces_of
from lightning_rl.envs.rendering import render_without_display
from lightning_rl.envs.seeding import derive_seed
from lightning_rl.envs.source import EnvSource
from lightning_rl.envs.tasks import TaskMix
from lightning_rl.errors import ConfigError, at_least, notice_once
from lightning_rl.evaluation.video import Video
from lightning_rl.spaces import Spaces

MAX_COPIES = 20
MAX_EPISODE_STEPS = 10_000
STEPS_AT_ONCE = 10
#: The end reason of an episode that evaluation stopped.
CUT = "cut"


def acting_copy(policy: Policy, spaces: Spaces, where: str) -> Policy:
    """A frozen copy of a policy for `spaces`, which are `like` its own. It obeys a mask that is new to it."""
    mine = policy.spaces
    if spaces.masked and not mine.masked and mine.heeds_masks:
        mine = dataclasses.replace(mine, observation=spaces.observation, masked=True)
    if not _serves(policy.spaces, spaces) or mine.masked != spaces.masked:
        raise ConfigError(f"The policy takes {policy.spaces.summary()}, but {where} has {spaces.summary()}.")
    policy = copy.deepcopy(policy).eval()
    policy.spaces = mine
    return policy


def _serves(mine: Spaces, theirs: Spaces) -> bool:
    """Whether weights made for `mine` can act in `theirs`. Their actions' bounds may lie within those."""

    def signature(spaces: Spaces) -> Any:
        actions = [(leaf.signature, leaf.dtype.kind) for leaf in spaces.action.leaves]
        return [(leaf.name, leaf.signature) for leaf in spaces.inputs], actions

    pairs = zip(mine.action.leaves, theirs.action.leaves, strict=True)
    return signature(mine) == signature(theirs) and all(
        (a.low >= b.low).all() and (a.high <= b.high).all() for a, b in pairs
    )


def open_spaces(source: EnvSource) -> Spaces:
    envs = source.open(1)
    try:
        return spaces_of(envs, source.action_masks, source.like)
    finally:
        close_envs(envs)


def copies_for(episodes: int, source: EnvSource, training_copies: int) -> int:
    """How many environments a run evaluates in. A process per episode would cost more than it saves."""
    most = training_copies if source.vectorization == "subprocess" else MAX_COPIES
    return max(min(episodes, most), 1)


def for_evaluation(source: EnvSource, policy: Policy) -> EnvSource:
    masks = source.action_masks or policy.spaces.masked
    return dataclasses.replace(
        source, time_limit_jitter=0.0, lifelong=None, action_masks=masks, like=policy.spaces
    )


def play(
    collector: RolloutCollector,
    episodes: int,
    seed: int,
    deterministic: bool = True,
    max_steps: int = MAX_EPISODE_STEPS,
    on_step: Callable[[], None] | None = None,
    keep: Callable[[Rollout], Any] | None = None,
    mixes: Sequence[TaskMix | None] = (None,),
    contexts: Sequence[Transitions] = (),
) -> list[Episode]:
    """Play one episode in each copy, as often as needed: the first episodes to end would be short ones.

    `on_step` is called before each step of the first copy, and `keep` with each wave's experience. With
    several `mixes`, each gets that many episodes, on the same seeds. A `ContextPolicy` is first given the
    mix's own of the `contexts`.
    """
    if len(mixes) > 1:
        how = (episodes, seed, deterministic, max_steps, on_step, keep)
        each = (play(collector, *how, [mix], contexts[at : at + 1]) for at, mix in enumerate(mixes))
        return [episode for group in each for episode in group]
    collector.assign(mixes[0])
    if contexts:
        cast(ContextPolicy, collector.agent).condition(contexts[0])
    played: list[Episode] = []
    with own_randomness(seed):
        while len(played) < episodes:
            collector.begin(derive_seed(seed, len(played)))
            copies = range(min(collector.n_env, episodes - len(played)))
            ended: dict[int, Episode] = {}
            steps, stretches = 0, []
            while steps < max_steps and not ended.keys() >= set(copies):
                if on_step is not None and 0 not in ended:
                    on_step()
                stretch = 1 if on_step else min(STEPS_AT_ONCE, max_steps - steps)
                rollout = collector.collect(stretch, deterministic=deterministic)
                if keep is not None:
                    stretches.append(rollout)
                for episode in rollout.episodes:
                    ended.setdefault(episode.env, episode)
                steps += stretch
            if keep is not None:
                wave = Rollout.chain(stretches)
                wave.truncated[-1] |= ~wave.terminated[-1]
                keep(wave)
            for env in set(copies) - ended.keys():
                ended[env] = collector.tracker.finish(env, CUT)
                ended[env].task = None if rollout.task is None else int(rollout.task[-1, env])
            played += [ended[env] for env in copies]
    return played


class Evaluator:
    """Its own environments, and a frozen copy of a policy to play in them."""

    def __init__(self, policy: Policy, source: EnvSource, num_envs: int) -> None:
        source, self.mixes = for_evaluation(source, policy), source.each_task()
        with own_randomness(0):
            self.envs = source.open(num_envs)
            try:
                spaces = spaces_of(self.envs, source.action_masks, source.like)
                self.policy = acting_copy(policy, spaces, source.name)
                self.collector = open_collector(self.envs, self.policy)
            except Exception:
                close_envs(self.envs)
                raise

    def play(
        self,
        episodes: int,
        seed: int,
        deterministic: bool = True,
        max_steps: int = MAX_EPISODE_STEPS,
        on_step: Callable[[], None] | None = None,
        keep: Callable[[Rollout], Any] | None = None,
        contexts: Sequence[Transitions] = (),
    ) -> list[Episode]:
        """The function `play`, in these environments and on each of their tasks."""
        return play(
            self.collector, episodes, seed, deterministic, max_steps, on_step, keep, self.mixes, contexts
        )

    def render(self) -> Any:
        if not isinstance(self.envs, EnvBatch):
            raise ConfigError("Only Gymnasium environments can be rendered.")
        return self.envs.render()

    def close(self) -> None:
        self.collector.shutdown(raise_on_error=False)


def evaluate_policy(
    policy: Policy,
    env: str | Callable[..., Any] | EnvSource,
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int = MAX_EPISODE_STEPS,
) -> list[Episode]:
    """Play `episodes` episodes in an environment given by id or factory. None lasts over `max_steps`."""
    at_least(1, "", episodes=episodes, max_steps=max_steps)
    notice_once.cache_clear()
    source = env if isinstance(env, EnvSource) else EnvSource(env)
    evaluator = Evaluator(policy, source, min(episodes, MAX_COPIES))
    try:
        return evaluator.play(episodes, seed, deterministic, max_steps)
    finally:
        evaluator.close()


def record_video(
    policy: Policy,
    source: EnvSource,
    path: Path,
    episodes: int = 1,
    seed: int = 0,
    deterministic: bool = True,
    max_steps: int = MAX_EPISODE_STEPS,
    contexts: Sequence[Transitions] = (),
) -> list[Episode]:
    """Play in one rendering copy of the environment, and write what it shows. Needs no display."""
    render_without_display()
    evaluator = Evaluator(policy, source.rendering("rgb_array"), 1)
    try:
        vector = getattr(evaluator.envs, "vector", None)
        video = Video(
            path, (vector.metadata.get("render_fps") or 30 if vector else 30) / source.action_repeat
        )
        how = (episodes, seed, deterministic, max_steps)
        played = evaluator.play(*how, lambda: video.add(evaluator.render), contexts=contexts)
    finally:
        evaluator.close()
    video.write()
    return played
