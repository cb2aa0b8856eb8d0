# The slope teacher leads PPO to MountainCar through stronger cars. Four of the cars can never get there.
steps: 600_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    epochs: 4
    batch_size: 256
    entropy_coef: 0.01
    compile: true
data:
  env: MountainCar-v0
  num_envs: 16
  rollout_steps: 64
  tasks:
    - {name: x0.1, scale: {force: 0.1}}
    - {name: x2, scale: {force: 2}}
    - {name: x0, scale: {force: 0}}
    - {name: target}
    - {name: x4, scale: {force: 4}}
    - {name: x0.2, scale: {force: 0.2}}
    - {name: x1.5, scale: {force: 1.5}}
    - {name: x0.05, scale: {force: 0.05}}
    - {name: x3, scale: {force: 3}}
eval:
  every: 5120
  episodes: 10
  task: target
solved:
  at: -115
  by: evaluation
curriculum:
  teacher: slope
