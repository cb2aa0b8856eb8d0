"""The built-in algorithms and the sections of `fit`'s options, by name. No torch here."""

from collections.abc import Mapping
from typing import Any, NamedTuple

#: The algorithms that learn any task online, by their modules, which are also their short names.
AGENTS = {
    "PPO": "ppo",
    "PolicyGradient": "policy_gradient",
    "DQN": "dqn",
    "SAC": "sac",
    "TD3": "td3",
    "DreamerV3": "dreamer",
}
ALGORITHMS = AGENTS | {
    "RandomAgent": "random",
    "Distance": "distance",
    "Locomotion": "locomotion",
    "BC": "bc",
    "AWAC": "awac",
    "IQL": "iql",
    "MetaAWAC": "meta_awac",
    "VAE": "vae",
}


class Section(NamedTuple):
    """A callback's options. A resumed run cannot change those in the callback's `fixed_options`."""

    callback: str
    #: An option to show in messages.
    example: str
    #: The callback is left out until one of these is set. An `enabled` here is not one of its arguments.
    switches: tuple[str, ...] = ()
    #: Whether it acts only through further training.
    learning: bool = True

    def is_on(self, options: Mapping[str, Any]) -> bool:
        if "enabled" in self.switches and options.get("enabled") is False:
            return False
        values = [options.get(name) for name in self.switches]
        return not values or any(value not in (None, {}) for value in values)


#: In running order. Each callback has a key of its own, since a second config file would replace a list.
CALLBACKS = {
    "mlflow": Section("MLflowTracking", "enabled", learning=False),
    "ratio": Section("ReplayRatio", "updates_per_step"),
    "vae": Section("OnlineVAE", "latents", ("latents",)),
    "goals": Section("Goals", "relabel", ("relabel",)),
    "explore": Section("Exploration", "bonus", ("bonus",)),
    "distance": Section("DistanceLearning", "enabled", ("enabled", "init_from")),
    "locomotion": Section("LocomotionLearning", "enabled", ("enabled", "init_from")),
    "eval": Section("Evaluation", "every"),
    "solved": Section("SolvedAt", "at"),
    "meta": Section("Adaptation", "sizes"),
    "continual": Section("TaskSequence", "method", ("method",)),
    "curriculum": Section("Curriculum", "teacher", ("teacher",)),
    "schedule": Section("ParameterSchedule", "start", ("start", "end")),
    "coverage": Section("Coverage", "enabled", ("enabled",), learning=False),
    "report": Section("Report", "every", learning=False),
    "log": Section("TrainingMetrics", "every", learning=False),
    "checkpoint": Section("Checkpoints", "every", learning=False),
}
