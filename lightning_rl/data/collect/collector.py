"""TorchRL's collector, with a rollout that stays in numpy."""

import copy
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import Collector
from torchrl.data import Unbounded
from torchrl.envs import EnvBase

from lightning_rl.core.batches import Rollout, State, move
from lightning_rl.core.policy import Policy
from lightning_rl.data.actor import Actor
from lightning_rl.data.collect.episodes import EpisodeTracker
from lightning_rl.data.collect.messages import to_arrays, to_tensors
from lightning_rl.envs.adapters.gymnasium import EnvBatch, Step
from lightning_rl.envs.lifelong import WINDOW
from lightning_rl.envs.positions import COLUMNS
from lightning_rl.envs.reading import Arrays
from lightning_rl.envs.scores import take_scores
from lightning_rl.envs.tasks import TASK, TaskMix

# Steps, over all copies, that end a round of whole episodes in an environment that never ends.
MAX_ROUND_STEPS = 100_000


class Host(EnvBase):
    """Carries an `EnvBatch` through TorchRL's constructors, which accept only their own environments."""

    def __init__(self, envs: EnvBatch) -> None:
        super().__init__(batch_size=torch.Size([envs.num_envs]))
        self.envs, self.is_closed = envs, False
        self.action_spec = Unbounded((envs.num_envs, envs.spaces.action_size))

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        return TensorDict(batch_size=self.batch_size)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise TypeError("Only RolloutCollector steps these environments.")

    def _set_seed(self, seed: int | None) -> None:
        self.envs.reset(seed or 0)

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.envs.close()
        self.is_closed = True


class RolloutCollector(Collector):
    """Runs a `Policy` in Gymnasium environments.

    TorchRL's own rollout builds several TensorDicts per step, which costs four times what CartPole and a
    small policy do together. The constructor is TorchRL's, so its process and Ray collectors run this class.
    """

    #: Steps into the current `collect`, the one under way included, so that an error can name its step.
    steps_taken = 0

    _tasks: TaskMix | None = None

    def __init__(
        self,
        create_env_fn: Any,
        policy: Policy | None = None,
        policy_factory: Callable[[], Policy] | None = None,
        **kwargs: Any,
    ) -> None:
        env = create_env_fn if isinstance(create_env_fn, EnvBase) else create_env_fn()
        self.agent = policy_factory() if policy_factory else cast(Policy, policy)
        self.actor = Actor(self.agent)
        kwargs |= {"trust_policy": True, "use_buffers": False, "auto_register_policy_transforms": False}
        super().__init__(*self._adapt(env), **kwargs)
        self.begin(None)

    def _adapt(self, env: EnvBase) -> tuple[EnvBase, Any]:
        """The environment and the policy as TorchRL's constructor should get them."""
        return env, self.agent

    def _maybe_make_final_rollout(self, make_rollout: bool) -> None:
        """TorchRL would call the policy on a TensorDict here, to size buffers that we do not use."""

    def begin(self, seed: int | None) -> None:
        """Start new episodes from `seed`; None only forgets the running ones."""
        if seed is not None:
            self.env.envs.reset(seed)
        self.tracker = EpisodeTracker(self.n_env)
        self.state = self.agent.initial_state(self.n_env)

    def open(self, seed: int, tasks: TaskMix | None, saved: dict[str, Any] | None) -> np.ndarray:
        """Begin from `seed`, or go on from a snapshot. Returns which copies began a new episode."""
        self.assign(tasks)
        if saved is not None:
            return self.restore(saved)
        self.begin(seed)
        return np.ones(self.n_env, bool)

    def assign(self, tasks: TaskMix | None) -> None:
        """Have each copy draw from these tasks, from its next reset on."""
        if tasks != self._tasks:
            self.env.envs.assign(tasks)
            self._tasks = tasks

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """What `Worker` calls, since TorchRL reaches a remote collector only by a method's name."""
        return function(self, *args)

    @torch.no_grad()
    def collect(
        self, steps: int = 0, episodes: int = 0, random_steps: int = 0, deterministic: bool = False
    ) -> Rollout:
        """`steps` steps of every copy, or as many as it takes for `episodes` episodes to end.

        The first `random_steps` steps act uniformly at random.
        """
        envs, actor = self.env.envs, self.actor
        start_state, seen, firsts, actions, results = self.state, [], [], [], []
        states = []
        for t in range(steps or MAX_ROUND_STEPS // envs.num_envs + 1):
            self.steps_taken = (t + 1) * envs.num_envs
            seen.append(envs.obs)
            firsts.append(envs.first)
            flat, action, self.state = actor(
                envs.obs, self.state, envs.first, deterministic, t < random_steps
            )
            actions.append(flat)
            if self.agent.recorded:
                states.append(self._recorded())
            step = envs.step(action)
            results.append(step)
            if episodes:
                episodes -= min(episodes, int(((step.terminated | step.truncated) & step.valid).sum()))
                if not episodes:
                    break
        rollout = self._assemble(seen, firsts, actions, results, start_state)
        rollout.recorded = stack_states(states)
        return rollout

    def _recorded(self) -> State:
        return {name: self.state[name].cpu() for name in self.agent.recorded}

    def _assemble(
        self,
        seen: list[Arrays],
        firsts: list[np.ndarray],
        actions: list[np.ndarray],
        results: list[Step],
        state: Any,
    ) -> Rollout:
        next_obs, reward, terminated, truncated, valid, logs, reasons = zip(*results, strict=True)
        rewards, ended, cut, real = map(np.array, (reward, terminated, truncated, valid))
        missing = np.full(self.n_env, np.nan)
        keys = dict.fromkeys(key for step in logs for key in step)
        columns = {key: np.array([step.get(key, missing) for step in logs]) for key in keys}
        tasks = position = None
        if COLUMNS[0] in columns:
            position = torch.from_numpy(np.stack([columns.pop(key) for key in COLUMNS], -1))
        if self._tasks is not None or TASK in columns:
            stamps = columns.pop(TASK, np.full(rewards.shape, np.nan))
            tasks = np.nan_to_num(stamps, nan=-1).astype(np.int64)
        why = {(t, env): reason for t, step in enumerate(reasons) for env, reason in step.items()}
        counted = cut.copy()
        for place, reason in why.items():
            counted[place] |= reason == WINDOW
        episodes = self.tracker.add(
            take_scores(rewards, real, columns),
            ended,
            counted,
            real,
            logs=columns,
            reasons=why,
            tasks=tasks,
        )
        return Rollout(
            obs={name: _stack([step[name] for step in seen]) for name in seen[0]},
            action=_stack(actions),
            reward=torch.from_numpy(rewards.astype(np.float32)),
            next_obs={name: _stack([step[name] for step in next_obs]) for name in seen[0]},
            terminated=torch.from_numpy(ended),
            truncated=torch.from_numpy(cut),
            first=_stack(firsts),
            valid=torch.from_numpy(real),
            state=move(state, torch.device("cpu")),
            episodes=episodes,
            task=None if tasks is None else torch.from_numpy(tasks),
            position=position,
        )

    def rollout(self) -> TensorDictBase:
        """One batch in TorchRL's layout, [environment, time], for iterating over the collector."""
        rollout = self.collect(self.frames_per_batch)
        names = [
            name
            for name, part in vars(rollout).items()
            if name not in ("state", "episodes") and part is not None
        ]
        return TensorDict({name: getattr(rollout, name) for name in names}, rollout.reward.shape).transpose(
            0, 1
        )

    def snapshot(self) -> dict[str, Any]:
        state = {name: part.clone() for name, part in self.state.items()}
        return {
            "envs": to_tensors(self._save_envs()),
            "episodes": copy.deepcopy(self.tracker.running),
            "state": state,
        }

    def restore(self, saved: dict[str, Any]) -> np.ndarray:
        """Continue from a snapshot. Returns which copies could not, and began a new episode."""
        cut = self._load_envs(to_arrays(saved["envs"]))
        self.state = move(saved["state"], self.agent.device)
        self.tracker.running = copy.deepcopy(saved["episodes"])
        for env in np.flatnonzero(cut).tolist():
            self.tracker.drop(env)
        return cut

    def _save_envs(self) -> dict[str, Any]:
        return self.env.envs.state_dict()

    def _load_envs(self, saved: dict[str, Any]) -> np.ndarray:
        return self.env.envs.load_state_dict(saved)


def stack_states(states: list[State]) -> State:
    return {name: torch.stack([state[name] for state in states]) for name in states[0]} if states else {}


def _stack(arrays: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.array(arrays))
