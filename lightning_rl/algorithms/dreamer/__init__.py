"""DreamerV3, with its world model, optimiser and report."""

from lightning_rl.config.parts import Parts, Section, Stage

PARTS = Parts(
    algorithms={"dreamer": "algorithm:DreamerV3"},
    sections={"report": Section("report:Report", Stage.OBSERVE, "every")},
    policies={"lightning_rl.networks.latent.LatentPolicy": "policy:LatentPolicy"},
)
