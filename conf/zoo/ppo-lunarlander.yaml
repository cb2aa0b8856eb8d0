# PPO on LunarLander, for its final score. Needs the box2d extra.
steps: 393_216
model:
  class_path: PPO
  init_args:
    lr: 2e-3
    lr_schedule: linear
    gamma: 0.995
    epochs: 10
    batch_size: 256
    entropy_coef: 0.005
    compile: true
data:
  env: LunarLander-v3
  num_envs: 16
  rollout_steps: 128
