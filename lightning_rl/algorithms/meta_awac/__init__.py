"""Offline meta-RL: MetaAWAC, its policy, and measuring how it adapts."""

from lightning_rl.config.parts import Parts, Section, Stage

PARTS = Parts(
    algorithms={"meta_awac": "algorithm:MetaAWAC"},
    sections={"meta": Section("adaptation:Adaptation", Stage.EVALUATE, "sizes")},
    policies={"lightning_rl.networks.contextual.ContextPolicy": "policy:ContextPolicy"},
)
