"""Hindsight relabelling of goals."""

from lightning_rl.config.parts import Parts, Section, Stage

PARTS = Parts(sections={"goals": Section("callback:Goals", Stage.EXTEND, "relabel", ("relabel",))})
