"""Variational autoencoders of observations, trained on a data set or beside an agent."""

from lightning_rl.config.parts import Parts, Section, Stage

PARTS = Parts(
    algorithms={"vae": "algorithm:VAE"},
    sections={"vae": Section("callback:OnlineVAE", Stage.EXTEND, "latents", ("latents",))},
    policies={"lightning_rl.networks.encoding.EncodingPolicy": "policy:EncodingPolicy"},
    preprocessors={"vae": "preprocess:LatentPreprocess"},
)
