"""Learned distances and locomotion, the bonuses that use them, and walking to a goal."""

from lightning_rl.config.parts import Parts, Section, Stage

PARTS = Parts(
    algorithms={"distance": "algorithms:Distance", "locomotion": "algorithms:Locomotion"},
    sections={
        "distance": Section("callbacks:DistanceLearning", Stage.EXTEND, "enabled", ("enabled", "init_from")),
        "locomotion": Section(
            "callbacks:LocomotionLearning", Stage.EXTEND, "enabled", ("enabled", "init_from")
        ),
    },
    bonuses={"episodic": "bonuses:Episodic", "landmarks": "bonuses:Landmarks"},
)
