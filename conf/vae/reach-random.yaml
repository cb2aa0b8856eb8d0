# vae/reach, with an encoder that stays random.
steps: 8_000
model:
  class_path: SAC
  init_args:
    lr: 3e-3
    gamma: 0.8
    tau: 0.05
    batch_size: 128
    temperature: 0.1
    hidden: [64, 64]
data:
  env: LightningRL/ReachPictures-v0
  env_kwargs: {noise: 0.2}
  num_envs: 4
  rollout_steps: 5
  warmup_steps: 2_000
ratio:
  updates_per_step: 0.5
eval:
  every: 1_000
  episodes: 100
vae:
  latents: 16
  channels: []
  hidden: [128, 64]
  frozen: true
goals:
  relabel: future
