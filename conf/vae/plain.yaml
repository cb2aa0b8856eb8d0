# vae/sets, with all of the KL weight on the prior: a plain β-VAE that reconstructs as well.
steps: 3_000
model:
  class_path: VAE
  init_args:
    latents: 8
    channels: []
    hidden: [128, 64]
    lr: 5e-3
    lr_schedule: linear
    set_size: 8
    beta: 0.5
    set_weight: 0
data:
  env: LightningRL/ReachScene-v0
  env_kwargs: {speed: 1}
  dataset:
    episodes: 500
    policies: [{policy: random}]
  holdout: 0.2
