# PPO docks the craft of examples/docking.py.
steps: 10_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
data:
  env: examples.docking:Docking-v0
  num_envs: 8
  rollout_steps: 64
eval:
  every: 1024
