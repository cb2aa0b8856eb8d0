# SAC with normalised critics, for DeepMind Control from joint states in 100,000 frames. Needs the dmc extra.
steps: 50_000
model:
  class_path: SAC
  init_args:
    lr: 1e-3
    lr_schedule: cosine
    tau: 0.01
    temperature: 0.1
    layer_norm: true
data:
  env: shimmy:dm_control/cartpole-swingup-v0
  action_repeat: 2
  warmup_steps: 1000
eval:
  every: 5000
  episodes: 2
