"""Curiosity bonuses, and measuring coverage."""

from lightning_rl.config.parts import Parts, Section, Stage

PARTS = Parts(
    sections={
        "explore": Section("callback:Exploration", Stage.EXTEND, "bonus", ("bonus",)),
        "coverage": Section("coverage:Coverage", Stage.OBSERVE, "enabled", ("enabled",)),
    },
    bonuses={"icm": "icm:ICM", "rnd": "rnd:RND"},
)
