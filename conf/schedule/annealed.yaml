# PPO on a weak mountain car, whose engine starts three times as strong and is annealed to its own.
steps: 150_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    epochs: 4
    batch_size: 256
data:
  env: MountainCarContinuous-v0
  time_limit: 300
  tasks: [{name: weak, scale: {power: 0.5}}]
  num_envs: 8
  rollout_steps: 128
eval:
  every: 10_240
  episodes: 10
solved:
  at: 85
  by: evaluation
schedule:
  start: {power: 3}
  fraction: 0.5
