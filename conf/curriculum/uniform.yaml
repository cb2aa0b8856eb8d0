# curriculum/teacher's baseline: every lock alike.
steps: 150_000
model:
  class_path: PPO
  init_args:
    lr: 3e-3
    gamma: 0.95
    epochs: 4
    batch_size: 128
    entropy_coef: 0.1
data:
  env: LightningRL/Lock-v0
  num_envs: 8
  rollout_steps: 16
  tasks:
    - {name: jammed-17, set: {length: 17, jammed: true}}
    - {name: target, set: {length: 24}}
    - {name: jammed-23, set: {length: 23, jammed: true}}
    - {name: jammed-11, set: {length: 11, jammed: true}}
    - {name: jammed-19, set: {length: 19, jammed: true}}
    - {name: jammed-3, set: {length: 3, jammed: true}}
    - {name: 12, set: {length: 12}}
    - {name: 22, set: {length: 22}}
    - {name: 20, set: {length: 20}}
    - {name: 14, set: {length: 14}}
    - {name: 2, set: {length: 2}}
    - {name: 16, set: {length: 16}}
    - {name: 4, set: {length: 4}}
    - {name: jammed-15, set: {length: 15, jammed: true}}
    - {name: jammed-9, set: {length: 9, jammed: true}}
    - {name: jammed-1, set: {length: 1, jammed: true}}
    - {name: jammed-21, set: {length: 21, jammed: true}}
    - {name: jammed-5, set: {length: 5, jammed: true}}
    - {name: jammed-7, set: {length: 7, jammed: true}}
    - {name: 8, set: {length: 8}}
    - {name: 18, set: {length: 18}}
    - {name: 6, set: {length: 6}}
    - {name: jammed-13, set: {length: 13, jammed: true}}
    - {name: 10, set: {length: 10}}
eval:
  every: 4096
  episodes: 1  # The lock and the greedy policy are both deterministic.
  task: target
solved:
  at: 1
  by: evaluation
curriculum:
  teacher: uniform
