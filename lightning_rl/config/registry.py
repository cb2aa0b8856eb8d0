"""Every built-in part by name. A class is imported only when it is asked for."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from lightning_rl.config.parts import Parts, Section, Stage

#: Each holds its `PARTS`. Deleting a folder and its line here leaves the rest working.
FOLDERS = [
    "algorithms.dreamer",
    "algorithms.meta_awac",
    "features.vae",
    "features.goals",
    "features.exploration",
    "features.navigation",
    "features.tasks",
]
BASE = Parts(
    algorithms={
        "ppo": "algorithms.ppo:PPO",
        "policy_gradient": "algorithms.policy_gradient:PolicyGradient",
        "dqn": "algorithms.dqn:DQN",
        "pqn": "algorithms.pqn:PQN",
        "sac": "algorithms.sac:SAC",
        "tqc": "algorithms.tqc:TQC",
        "crossq": "algorithms.crossq:CrossQ",
        "flashsac": "algorithms.flashsac:FlashSAC",
        "td3": "algorithms.td3:TD3",
        "random": "algorithms.random:RandomAgent",
        "bc": "algorithms.bc:BC",
        "awac": "algorithms.awac:AWAC",
        "iql": "algorithms.iql:IQL",
        "distillation": "algorithms.distillation:Distillation",
    },
    sections={
        "mlflow": Section("callbacks.tracking:MLflowTracking", Stage.RECORD, "enabled"),
        "ratio": Section("callbacks.ratio:ReplayRatio", Stage.EXTEND, "updates_per_step"),
        "eval": Section("callbacks.evaluation:Evaluation", Stage.EVALUATE, "every"),
        "solved": Section("callbacks.solved:SolvedAt", Stage.EVALUATE, "at"),
        "log": Section("callbacks.metrics:TrainingMetrics", Stage.SAVE, "every"),
        "checkpoint": Section("callbacks.checkpoints:Checkpoints", Stage.SAVE, "every"),
    },
    policies={
        "lightning_rl.networks.greedy.GreedyPolicy": "policies.greedy:GreedyPolicy",
        "lightning_rl.networks.squashed.DeterministicPolicy": "policies.deterministic:DeterministicPolicy",
        "lightning_rl.networks.squashed.SquashedGaussianPolicy": (
            "policies.squashed_gaussian:SquashedGaussianPolicy"
        ),
        "lightning_rl.networks.stochastic.StochasticPolicy": "policies.stochastic:StochasticPolicy",
        "lightning_rl.networks.wandering.RandomPolicy": "policies.random:RandomPolicy",
        "lightning_rl.policies.renormalized.RenormalizedPolicy": "policies.renormalized:RenormalizedPolicy",
        "lightning_rl.policies.unit_residual.UnitResidualPolicy": "policies.unit_residual:UnitResidualPolicy",
    },
)
#: A trainer that lacks one of these gets it. The last runs after all other callbacks but the checkpoints.
ESSENTIAL_CALLBACKS = (
    "lightning_rl.callbacks.ratio:ReplayRatio",
    "lightning_rl.callbacks.metrics:TrainingMetrics",
    "lightning_rl.callbacks.threads:Threads",
    "lightning_rl.callbacks.watchdog:Watchdog",
    "lightning_rl.callbacks.epochs:Epochs",
)
#: The algorithms that learn any task online.
AGENTS = ("PPO", "PolicyGradient", "DQN", "PQN", "SAC", "TQC", "CrossQ", "FlashSAC", "TD3", "DreamerV3")

_PACKAGES = [f"lightning_rl.{folder}" for folder in FOLDERS]
_PARTS = {"lightning_rl": BASE} | {name: importlib.import_module(name).PARTS for name in _PACKAGES}


def _paths(kind: Callable[[Parts], dict[str, str]]) -> dict[str, str]:
    return {key: f"{home}.{path}" for home, parts in _PARTS.items() for key, path in kind(parts).items()}


def _sections() -> Iterator[tuple[str, Section]]:
    for home, parts in _PARTS.items():
        for key, section in parts.sections.items():
            yield key, replace(section, callback=f"{home}.{section.callback}")


_SHORT = _paths(lambda parts: parts.algorithms)
#: Import paths by the class's name; and that name by each spelling of it.
ALGORITHMS = {path.rpartition(":")[2]: path for path in _SHORT.values()}
MODELS = {
    alias: name for short, name in zip(_SHORT, ALGORITHMS, strict=True) for alias in (name.lower(), short)
}
MODELS["pg"] = "PolicyGradient"
CALLBACKS = dict(sorted(_sections(), key=lambda entry: entry[1].stage))
POLICIES = _paths(lambda parts: parts.policies)
BONUSES = _paths(lambda parts: parts.bonuses)
PREPROCESSORS = _paths(lambda parts: parts.preprocessors)


def policy_name(kind: type) -> str:
    """What a checkpoint calls a policy's class."""
    path = f"{kind.__module__}:{kind.__qualname__}"
    return next((name for name, place in POLICIES.items() if place == path), path.replace(":", "."))
