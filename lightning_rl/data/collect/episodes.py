"""Episode statistics."""

import copy
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_rl.core.batches import Episode, Rollout
from lightning_rl.envs.agents.options import OPPONENT
from lightning_rl.envs.batch import Step
from lightning_rl.envs.infos import CARRIED, RETURN_OF, SUCCESS
from lightning_rl.envs.lifelong import WINDOW
from lightning_rl.envs.positions import COLUMNS
from lightning_rl.envs.reading import LOG_PREFIX, Arrays
from lightning_rl.envs.scores import take_scores
from lightning_rl.envs.tasks import TASK
from lightning_rl.errors import notice_once

REWARD_CHANGE = 0.01
OUTCOMES = {"wins": 1.0, "draws": 0.5, "losses": 0.0}
#: Each end reason is a metric, so an environment may have only this many besides ours.
MAX_REASONS, OTHER = 20, "other"
OWN_REASONS = ("terminated", "time_limit", "cut", WINDOW, OTHER)


class EpisodeTracker:
    """Follows each copy's running episode across rollouts, working on whole stretches to stay cheap."""

    def __init__(self, num_envs: int) -> None:
        self.running: list[dict[str, Any]] = [self._fresh() for _ in range(num_envs)]

    @staticmethod
    def _fresh() -> dict[str, Any]:
        return {"return": 0.0, "length": 0, "changes": 0, "last_reward": 0.0, "logs": {}}

    def drop(self, env: int) -> None:
        self.running[env] = self._fresh()

    def state_dict(self) -> Any:
        return copy.deepcopy(self.running)

    def load_state_dict(self, state: Any, lost: list[int]) -> None:
        self.running = copy.deepcopy(state)
        for env in lost:
            self.drop(env)

    def follow(
        self, rollout: Rollout, reward: Tensor, steps: Sequence[Step[Tensor]], with_tasks: bool
    ) -> tuple[list[Episode], Tensor | None, Tensor | None, Tensor | None]:
        """The episodes that ended, in order of time; and each step's task, position and carried numbers.

        `reward` is the rollout's before it was rounded to float32.
        """
        flags = (rollout.terminated, rollout.truncated, rollout.valid)
        terminated, truncated, valid = (flag.numpy(force=True) for flag in flags)
        logs, tasks, position = _log_columns(steps, valid.shape), None, None
        if COLUMNS[0] in logs:
            position = torch.from_numpy(np.stack([logs.pop(key) for key in COLUMNS], -1))
        columns = [logs.pop(key) for key in sorted(logs) if key.startswith(CARRIED)]
        carried = torch.from_numpy(np.stack(columns, -1)) if columns else None
        if with_tasks or TASK in logs:
            tasks = np.nan_to_num(logs.pop(TASK, np.full(valid.shape, np.nan)), nan=-1).astype(np.int64)
        scores, ended = take_scores(reward.numpy(force=True), valid, logs), terminated | truncated
        reasons = {(t, env): reason for t, step in enumerate(steps) for env, reason in step.reasons.items()}
        for place, reason in reasons.items():
            ended[place] |= reason == WINDOW
        episodes, starts = [], [0] * len(self.running)
        for t, env in np.argwhere(ended).tolist():
            if valid[t, env]:
                self._extend(env, slice(starts[env], t + 1), scores, logs)
                default = "terminated" if terminated[t, env] else "time_limit"
                episodes.append(self.finish(env, reasons.get((t, env), default)))
                if tasks is not None and tasks[t, env] >= 0:
                    episodes[-1].task = int(tasks[t, env])
            starts[env] = t + 1
        for env, start in enumerate(starts):
            if start < len(scores):
                self._extend(env, slice(start, None), scores, logs)
        return episodes, None if tasks is None else torch.from_numpy(tasks), position, carried

    def _extend(self, env: int, span: slice, reward: np.ndarray, logs: Arrays) -> None:
        episode, rewards = self.running[env], reward[span, env].tolist()
        previous = episode["last_reward"] if episode["length"] else rewards[0]
        for value in rewards:  # In order, so that the sum does not depend on where rounds end.
            episode["return"] += value
            episode["changes"] += abs(value - previous) >= REWARD_CHANGE
            previous = value
        episode["last_reward"] = previous
        episode["length"] += len(rewards)
        if "success" in episode:
            episode["success"] = 0.0  # Only the last step counts.
        for key, column in logs.items():
            values = column[span, env]
            if key == SUCCESS:
                if not np.isnan(values).all():
                    episode["success"] = float(np.nan_to_num(values[-1]))
            elif (values := values[~np.isnan(values)]).size:
                total, count, top = episode["logs"].get(key, (0.0, 0, -np.inf))
                episode["logs"][key] = (
                    total + float(values.sum()),
                    count + values.size,
                    max(top, float(values.max())),
                )

    def finish(self, env: int, reason: str) -> Episode:
        episode, logs = self.running[env], dict[str, float]()
        sides = [key for key in episode["logs"] if key.startswith(RETURN_OF)]
        returns = {key.removeprefix(RETURN_OF): episode["logs"].pop(key)[0] for key in sides}
        for key, (total, count, top) in episode["logs"].items():
            name = key.removeprefix(LOG_PREFIX)
            logs |= {f"{name}_mean": total / count, f"{name}_max": top, f"{name}_sum": total}
        self.drop(env)
        rate = episode["changes"] / max(episode["length"] - 1, 1)
        success = episode.get("success")
        return Episode(env, episode["return"], episode["length"], reason, rate, logs, None, success, returns)


def _log_columns(steps: Sequence[Step[Tensor]], shape: tuple[int, ...]) -> Arrays:
    columns: Arrays = defaultdict(lambda: np.full(shape, np.nan))
    for t, step in enumerate(steps):
        for key, values in step.logs.items():
            columns[key][t] = values.numpy(force=True)
    return columns


def count_ends(episodes: Sequence[Episode], known: Iterable[str] = ()) -> dict[str, int]:
    """Episodes by their end reason. The `known` reasons keep their names, and then the commonest."""
    counts, named = Counter(episode.end_reason for episode in episodes), {*OWN_REASONS, *known}
    new = [reason for reason, _ in counts.most_common() if reason not in named]
    room = max(MAX_REASONS + len(OWN_REASONS) - len(named), 0)
    if surplus := new[room:]:
        notice_once(
            f'info["end_reason"] has over {MAX_REASONS} values, so further ones count as end/{OTHER}. '
            'Keep numbers out of it, and report them as info["log/NAME"].'
        )
        counts[OTHER] += sum(counts.pop(reason) for reason in surplus)
    return dict(counts)


def summarize(
    episodes: Sequence[Episode], group: str, with_success: bool = False, logged: Iterable[str] = ()
) -> dict[str, float]:
    """Metrics of some episodes under `group/`; none if there are no episodes.

    There is a success rate if any of them reports success or failure, or `with_success`.
    `logged` names the run's earlier metrics.
    """
    if not episodes:
        return {}
    metrics = {"return": mean_return(episodes)}  # First, since MLflow lists metrics in this order.
    if with_success or any(episode.success is not None for episode in episodes):
        metrics["success_rate"] = success_rate(episodes)
    columns = {"return": [e.total_reward for e in episodes], "length": [float(e.length) for e in episodes]}
    for name, values in columns.items():
        metrics |= {
            name: statistics.fmean(values),
            f"{name}_median": statistics.median(values),
            f"{name}_min": min(values),
            f"{name}_max": max(values),
        }
    metrics["reward_rate"] = statistics.fmean(episode.reward_rate for episode in episodes)
    known = (name.removeprefix(f"{group}/end/") for name in logged if name.startswith(f"{group}/end/"))
    ends = {"terminated": 0, "time_limit": 0} | count_ends(episodes, known)
    metrics |= {f"end/{reason}": count for reason, count in ends.items()}
    logs = defaultdict(list)
    for episode in episodes:
        for name, value in episode.logs.items():
            logs[name].append(value)
    metrics |= {f"log/{name}": statistics.fmean(values) for name, values in logs.items()}
    metrics |= _of_games(episodes)
    return {f"{group}/{name}": value for name, value in metrics.items()}


def _of_games(games: Sequence[Episode]) -> dict[str, float]:
    """With several agents: each policy's return, and how self-play's games ended."""
    names = games[0].returns
    metrics = {f"policy/{x}/return": statistics.fmean(game.returns[x] for game in games) for x in names}
    if OPPONENT not in names:
        return metrics
    groups = {"": games} | {
        f"opponent/{name}/": [game for game in games if game.opponent == name]
        for name in dict.fromkeys(game.opponent for game in games if game.opponent)
    }
    for prefix, played in groups.items():
        counts = Counter(map(outcome, played))
        metrics |= {prefix + name: counts[score] / len(played) for name, score in OUTCOMES.items()}
    return metrics


def outcome(game: Episode) -> float:
    """Of a game of self-play: 1 if the learner's return beat its opponents' mean, ½ if level, else 0."""
    own, theirs = game.total_reward, game.returns[OPPONENT]
    return OUTCOMES["draws"] if math.isclose(own, theirs, abs_tol=1e-9) else float(own > theirs)


def by_task(episodes: Sequence[Episode], count: int) -> list[list[Episode]]:
    return [[episode for episode in episodes if episode.task == place] for place in range(count)]


def mean_return(episodes: Sequence[Episode]) -> float:
    return statistics.fmean(episode.total_reward for episode in episodes)


def success_rate(episodes: Sequence[Episode]) -> float:
    """Many environments say nothing when they fail."""
    return statistics.fmean(episode.success or 0.0 for episode in episodes)
