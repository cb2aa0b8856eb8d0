# The slope teacher leads PPO to a 24-digit lock through shorter ones. Four of the ten locks never open.
steps: 300_000
model:
  class_path: PPO
  init_args:
    lr: 1e-3
    gamma: 0.95
    epochs: 4
    batch_size: 256
    entropy_coef: 0.1
data:
  env: LightningRL/Lock-v0
  num_envs: 8
  rollout_steps: 64
  tasks:
    - {name: 16, set: {length: 16}}
    - {name: jammed-6, set: {length: 6, jammed: true}}
    - {name: 8, set: {length: 8}}
    - {name: target, set: {length: 24}}
    - {name: jammed-22, set: {length: 22, jammed: true}}
    - {name: jammed-10, set: {length: 10, jammed: true}}
    - {name: 4, set: {length: 4}}
    - {name: 20, set: {length: 20}}
    - {name: jammed-14, set: {length: 14, jammed: true}}
    - {name: 12, set: {length: 12}}
eval:
  every: 2048
  episodes: 1  # The lock and the greedy policy are both deterministic.
  task: target
solved:
  at: 1
  by: evaluation
curriculum:
  teacher: slope
  window: 2000
