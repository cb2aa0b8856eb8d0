"""Learning from goals that were reached in place of those that were set."""

from functools import partial
from typing import cast

import gymnasium as gym
from lightning.pytorch import LightningModule, Trainer

from lightning_rl.config.schema import Proportion
from lightning_rl.core.callback import RunCallback
from lightning_rl.core.randomness import own_randomness
from lightning_rl.core.run import Run
from lightning_rl.data.online import EnvDataModule, collecting
from lightning_rl.data.pairing import require_transitions
from lightning_rl.data.replay.transitions import Replay
from lightning_rl.envs.making import construct
from lightning_rl.envs.scores import wrappers_of
from lightning_rl.errors import ConfigError
from lightning_rl.features.goals.functions import NAMES, find_leaf, goal_function, needed_info
from lightning_rl.features.goals.infos import CarryInfo
from lightning_rl.features.goals.relabelling import GoalSpace, Relabelling, Strategy
from lightning_rl.features.goals.remainder import RemainderCheck
from lightning_rl.features.goals.spaces import EnvGoals, LatentGoals
from lightning_rl.features.goals.stored_infos import StoredInfos
from lightning_rl.spaces import Leaf, label
from lightning_rl.spaces.layout import ACHIEVED, DESIRED

LATENT_PRIOR = 0.5
#: Under these, a step that pays something else than `compute_reward` may well do so for its goal.
SUSPECTS = (gym.RewardWrapper, gym.wrappers.NormalizeReward, gym.ObservationWrapper)


class Goals(RunCallback):
    """Hindsight experience replay (HER), for DQN, TD3, and SAC and its variants.

    It relabels the goals of each sampled batch, and leaves the replay buffer as it is. A Gymnasium goal
    environment's `compute_reward` and `compute_terminated` judge the new goals. If an `OnlineVAE` encodes the
    goal, the reward is instead minus the distance between the latents.

    Args:
        relabel: Where a new goal comes from. `future` takes one that the episode reached at this step or a
            random later one, and `final` the one at its last stored step.
        kept: The fraction of transitions that keep their own goal.
        prior: The fraction of transitions whose goal is drawn from the VAE's prior. It needs a VAE that
            encodes the goal. Default: for latent goals 0.5, and at most 1 − `kept`; else 0.
    """

    def __init__(
        self, relabel: Strategy = "future", kept: Proportion = 0.2, prior: Proportion | None = None
    ) -> None:
        self.take_options(Goals, "goals", locals())
        if kept + (prior or 0) > 1 + 1e-9:
            raise ConfigError(
                f"--goals.kept and --goals.prior are shares, but add up to {kept + (prior or 0):g}."
            )
        self.relabel, self.kept, self.prior = relabel, kept, prior
        self._env: gym.Env | None = None

    def join(self, run: Run) -> None:
        data = collecting(run, "--goals.relabel")
        require_transitions("--goals.relabel", run.algorithm)
        run.add_ons.add("goals")
        run.ready.subscribe(partial(self._extend, run, data))

    def _extend(self, run: Run, data: EnvDataModule) -> None:
        encoded = run.latent_space.encoded(data.spaces) if run.latent_space else []
        achieved, desired = self._leaves(data, encoded)
        goals: GoalSpace
        if run.latent_space and desired.name in encoded:
            goals = LatentGoals(run.latent_space, achieved, desired)
            prior = min(LATENT_PRIOR, 1 - self.kept) if self.prior is None else self.prior
        elif self.prior:
            raise ConfigError(f"--goals.prior needs latent goals: a {DESIRED} that --vae.latents encodes.")
        else:
            goals, prior = self._env_goals(data, achieved, desired), 0.0
        run.algorithm.extensions["goals"] = Relabelling(goals, self.relabel, self.kept, prior)

    def _leaves(self, data: EnvDataModule, encoded: list[str]) -> tuple[Leaf, Leaf]:
        achieved, desired = find_leaf(data.spaces, ACHIEVED), find_leaf(data.spaces, DESIRED)
        if desired is not None and desired.name in encoded:
            achieved = achieved or find_leaf(data.spaces, "observation")
        if achieved is None or desired is None:
            raise ConfigError(
                f"--goals.relabel needs an observation with the arrays {ACHIEVED} and {DESIRED}; or, with "
                f"--vae.latents, the images observation and {DESIRED}. {data.source.name} has "
                f"{data.spaces.observation.space}."
            )
        pair = f"{label(achieved.path)} and {label(desired.path)}"
        if achieved.signature[1:] != desired.signature[1:]:
            raise ConfigError(f"--goals.relabel needs {pair} to have the same space.")
        if (achieved.name in encoded) != (desired.name in encoded):
            raise ConfigError(f"--goals.relabel needs --vae.keys to name both of {pair}, or neither.")
        return achieved, desired

    def _env_goals(self, data: EnvDataModule, achieved: Leaf, desired: Leaf) -> EnvGoals:
        source = data.source
        if source.action_repeat > 1:
            raise ConfigError(
                "--goals.relabel cannot serve --data.action_repeat: a step's reward sums frames that replay "
                "does not keep."
            )
        with own_randomness(0):
            env = self._env = source.make()
            if not isinstance(env, gym.Env):
                raise ConfigError(
                    f"--goals.relabel needs single Gymnasium environments, and {source.name} is not one."
                )
            construct(source.name, lambda: env.reset(seed=0))
            layout, info = construct(source.name, lambda: needed_info(env, desired))
            reward, terminated = (goal_function(env, name, desired, info) for name in NAMES)
            if reward is None:
                raise ConfigError(
                    f"--goals.relabel needs compute_reward, and {source.name} has none. For goals that are "
                    "images, set --vae.latents."
                )
            if layout is not None:
                data.add_wrapper({CarryInfo: {"layout": layout}})
        infos = StoredInfos(layout, lambda: cast(Replay, data.replay)) if layout else None
        suspects = [type(layer).__name__ for layer in wrappers_of(env) if isinstance(layer, SUSPECTS)]
        check = RemainderCheck(data.reward_clip, "a task" if source.tasks else next(iter(suspects), None))
        return EnvGoals(achieved, desired, reward, terminated, check, infos)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
