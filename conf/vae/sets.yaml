# A set VAE of pictures with two dots, which it records on first use. A set is an episode: one dot stays put.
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
    beta: 0.25
    set_weight: 0.25
data:
  env: LightningRL/ReachScene-v0
  env_kwargs: {speed: 1}
  dataset:
    episodes: 500
    policies: [{policy: random}]
  holdout: 0.2
